"""Run a list of kernel calls on PyTorch's own OpenMP threads, or on a thread pool where those cannot be reached.

Numba's threading layer is avoided: it competes with PyTorch's spinning workers, and does not survive a fork.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recurra.kernels.cpu.runtime.cache import compile_function
from recurra.kernels.cpu.runtime.frames import WORDS
from recurra.kernels.cpu.runtime.team import call_address
from recurra.kernels.cpu.simd.host import IS_X86
from recurra.kernels.cpu.simd.lanes import I32, I64, call

# A plan is a header and then calls. A call is its kernel's address, its own length, its most threads, and a frame.
_HEADER = struct.Struct("5q")  # Rank, size, barrier, whether the first two are functions, and the calls' length.
CALL_WORDS = 3
_FLUSH_DENORMALS = 0x8040


def _find_openmp() -> Any:
    try:
        library = ctypes.CDLL(torch._C.__file__)  # Symbols resolve to the runtime that PyTorch is linked with.
        functions = library.omp_get_thread_num, library.omp_get_num_threads, library.GOMP_barrier
        library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    except (AttributeError, OSError):
        return None
    return library.GOMP_parallel, [ctypes.cast(function, ctypes.c_void_p).value for function in functions]


openmp = _find_openmp()
# Fewer multiplications than this do not pay for waking a thread.
_WORK_PER_THREAD = 100_000 if openmp else 4_000_000
_pool = ThreadPoolExecutor(thread_name_prefix="recurra")
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # The parent's threads are gone, and OpenMP would wait for them forever.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def all_threads() -> int:
    return 1 if _forked else torch.get_num_threads()


def threads_for(work: int, tasks: int = 1 << 30) -> int:
    """How many threads suit a job of about `work` multiplications that splits into at most `tasks` parts."""
    if work < 2 * _WORK_PER_THREAD:
        return 1
    return max(1, min(all_threads(), tasks, work // _WORK_PER_THREAD))


def call_kernel(builder: Any, function: Any, frame: Any, team: list[Any]) -> None:
    """Emit the call of a kernel, given by name or by address."""
    words = cgutils.alloca_once(builder, I64, size=len(team))
    for index, word in enumerate(team):
        builder.store(word, builder.gep(words, [I64(index)]))
    if isinstance(function, str):
        call(builder, function, ir.VoidType(), frame, words)
    else:
        kind = ir.FunctionType(ir.VoidType(), [frame.type, words.type])
        builder.call(builder.inttoptr(function, kind.as_pointer()), [frame, words])


@intrinsic
def _call_at(_: Any, plan: Any, position: Any, rank: Any, size: Any, barrier: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.gep(values[0], [values[1]])
        call_kernel(builder, builder.load(start), builder.gep(start, [I64(CALL_WORDS)]), values[2:])

    return types.void(WORDS, *[types.int64] * 4), build


@intrinsic
def _swap_float_mode(_: Any, kept: Any, added: Any) -> Any:
    """Set this thread's floating-point flags to `flags & kept | added`, and return what they were."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not IS_X86:  # Denormal numbers are not slow there.
            return I32(0)
        slot = cgutils.alloca_once(builder, I32)
        call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        before = builder.load(slot)
        builder.store(builder.or_(builder.and_(before, values[0]), values[1]), slot)
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        return before

    return types.int32(types.int32, types.int32), build


def _run_plan(plan: Any) -> None:
    rank, size, barrier = plan[0], plan[1], plan[2]
    if plan[3]:  # OpenMP may grant fewer threads than were asked for.
        rank, size = call_address(rank), call_address(size)
    mode = _swap_float_mode(-1, _FLUSH_DENORMALS)
    position, end, previous = 5, 5 + plan[4], 0
    while position < end:
        members = min(size, plan[position + 2])
        if previous and max(previous, members) > 1:
            call_address(barrier)
        if rank < members:
            _call_at(plan, position, rank, members, barrier)
        position, previous = position + plan[position + 1], members
    _swap_float_mode(0, mode)


@cache
def runner() -> tuple[Any, Any]:
    """The compiled function that runs a plan, and its Python wrapper."""
    function = compile_function("run_plan", _run_plan, types.void(WORDS))
    return function, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(function.address)


def _run_on_pool(calls: bytes, threads: int) -> None:
    """With no barrier at hand, the team meets by returning to Python after each call."""
    run, words = runner()[1], memoryview(calls).cast("q")
    while words:
        one, size = words[: words[1]], min(threads, words[2])
        plans = [_HEADER.pack(rank, size, 0, False, len(one)) + one for rank in range(size)]
        others = [_pool.submit(run, plan) for plan in plans[1:]]
        try:
            run(plans[0])
        finally:  # Even on Ctrl-C, the buffers must outlive the threads that write to them.
            for other in others:
                other.result()
        words = words[len(one) :]


def _on_team(calls: bytes, most: int) -> Callable[[], None]:
    # Even for a small job the team has every thread: OpenMP ends those left out, and must then start them again.
    if openmp is None:
        return lambda: _run_on_pool(calls, min(most, all_threads()))
    (parallel, addresses), address = openmp, runner()[0].address
    plan = _HEADER.pack(*addresses, True, len(calls) // 8) + calls
    return lambda: prepare(calls, 1)() if _forked else parallel(address, plan, min(most, torch.get_num_threads()), 0)


def prepare(calls: bytes, threads: int) -> Callable[[], None]:
    """A function that runs the calls in order. None of them asks for more than `threads`."""
    if threads == 1:
        return partial(runner()[1], solo_header(len(calls)) + calls)
    return _on_team(calls, all_threads())


def solo_header(size: int) -> bytes:
    """The start of a plan for one thread, with `size` bytes of calls."""
    return _HEADER.pack(0, 1, 0, False, size // 8)
