"""The private names of Numba that the kernels use.

If a release drops one, this import or a kernel's compilation fails, and plain PyTorch runs instead, with a warning.
"""

from typing import Any

from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler

__all__ = ["WITHOUT_RUNTIME", "ForInlining", "array_value", "cgutils", "get_host_cpu_features"]

WITHOUT_RUNTIME = {"_nrt": False}  # No allocation and no reference counts.


def array_value(context: Any, builder: Any, kind: Any, data: Any, shape: Any, strides: Any, itemsize: Any) -> Any:
    """Emit an array of the type `kind` that does not own its `data`."""
    array = context.make_array(kind)(context, builder)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()


class _Unbuilt(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # Numba keeps this copy for the callers.
        self._finalized = False
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM makes no code for these.


class ForInlining(Compiler):
    """A pipeline for functions that are only ever inlined.

    Numba optimises every function on its own and makes machine code of it, and then does both again in each caller.
    That first round is a fifth of the time to compile a kernel.
    """

    def __init__(self, typing: Any, target: Any, library: Any, *others: Any) -> None:
        super().__init__(typing, target, library or _Unbuilt(target.codegen(), "inlined"), *others)
