"""Kernels: Numba functions that a team of threads runs on tensors."""

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from recurra.kernels.cpu.numba_internals import cgutils
from recurra.kernels.cpu.runtime import frames
from recurra.kernels.cpu.runtime.cache import compile_function
from recurra.kernels.cpu.runtime.frames import WORDS, Kind
from recurra.kernels.cpu.simd.lanes import I64, call
from recurra.kernels.cpu.simd.vectors import inlined

_ROUTINES: list["Kernel"] = []
_compiling = threading.RLock()
body: Any = None  # Each kernel compiles `_entry` with its own `body` and `read_frame`.
read_frame: Any = None


def _entry(frame: Any, team: Any) -> None:
    body(team, *read_frame(frame))


class Kernel:
    """A function of a team and of arguments of the given kinds. It is compiled, or loaded, on first use."""

    def __init__(self, name: str, function: Callable[..., None], kinds: Sequence[Kind]) -> None:
        self.name, self.function, self.kinds = name, function, kinds
        self._compiled: Any = None

    @property
    def address(self) -> int:
        if self._compiled is None:
            with _compiling:
                for other in _ROUTINES if self not in _ROUTINES else ():
                    llvm.add_symbol(other.name, other.address)
                names = {"body": inlined(self.function), "read_frame": frames.frame_reader(self.kinds)}
                self._compiled = self._compiled or compile_function(
                    self.name, _entry, types.void(WORDS, WORDS), **names
                )
        return self._compiled.address

    def __repr__(self) -> str:
        return self.name


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a kernel of a function whose first parameter is its team. Plans give a thread count in its place."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    name = f"{function.__module__}.{function.__name__}".replace(".", "_")
    return Kernel(name, function, [frames.kind_of(parameter.annotation) for parameter in parameters])


def call_kernel(builder: Any, function: Any, frame: Any, team: Sequence[Any]) -> None:
    """Emit the call of a kernel, given by name or by address."""
    words = cgutils.alloca_once(builder, I64, size=len(team))
    for index, word in enumerate(team):
        builder.store(word, builder.gep(words, [I64(index)]))
    if isinstance(function, str):
        call(builder, function, ir.VoidType(), frame, words)
    else:
        kind = ir.FunctionType(ir.VoidType(), [frame.type, words.type])
        builder.call(builder.inttoptr(function, kind.as_pointer()), [frame, words])


def emit_solo_call(context: Any, builder: Any, function: Any, kinds: Sequence[Kind], given: Any, values: Any) -> None:
    """Emit the call of a kernel by a team of one, on a tuple of arguments."""
    frame = frames.write_frame(context, builder, kinds, given, cgutils.unpack_tuple(builder, values))
    call_kernel(builder, function, frame, [I64(0), I64(1), I64(0)])


def routine(function: Callable[..., None]) -> Any:
    """A kernel that other kernels call, leaving out the team. They link to it, so it is compiled only once."""
    shared = kernel(function)
    _ROUTINES.append(shared)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_solo_call(context, builder, shared.name, shared.kinds, signature.args[0], values[0])

    @intrinsic
    def call_routine(_: Any, *arguments: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(arguments)), build

    return call_routine
