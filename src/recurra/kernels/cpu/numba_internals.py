"""A Numba pipeline for functions that are only ever inlined.

Numba optimises every function on its own and makes machine code of it, and then does both again in each caller. That
first round is a fifth of the time to compile a kernel. If Numba drops the hook used here, only that time is lost.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unbuilt(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # Numba keeps this copy for the callers.
        self._finalized = False
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM makes no code for these.


class ForInlining(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *others: Any) -> None:
        super().__init__(typing, target, library or _Unbuilt(target.codegen(), "inlined"), *others)
