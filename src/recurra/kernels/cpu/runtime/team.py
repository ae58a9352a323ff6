"""The team of threads that runs a kernel, as the kernel sees it. Every member runs the same code on its own share."""

import ctypes
import os
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from recurra.kernels.cpu.simd.host import IS_X86
from recurra.kernels.cpu.simd.lanes import I32, I64, call
from recurra.kernels.cpu.simd.vectors import Array, inlined

Team = Any  # Three words: this member's rank, the team's size, and the address of its barrier.
RANK, SIZE, BARRIER = range(3)

# A barrier's words. OpenMP's own makes a system call each time, which takes longer than a step of a small layer.
_ARRIVED, _ROUND, _YIELD = range(3)
BARRIER_BYTES = 128
_SPINS = 500  # Some microseconds, after which the thread that is awaited may need this core.


@intrinsic
def call_address(_: Any, address: Any) -> Any:
    """Call a C function that takes nothing and returns an int, or nothing that is used."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(I32, []).as_pointer()), [])

    return types.int32(types.int64), build


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), build


@intrinsic
def _add_atomically(_: Any, address: Any, number: Any) -> Any:
    """Return the word as it was."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), build


@intrinsic
def _poll(_: Any, address: Any) -> Any:
    """Read a word that another thread will write."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), build


@intrinsic
def _pause(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), build


def clear_barrier(words: Any) -> None:
    words[:] = 0
    if os.name == "posix":  # Elsewhere OpenMP is out of reach, and no barrier is used.
        words[_YIELD] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


@inlined
def meet(barrier: int, size: int) -> None:
    """Wait until `size` threads have come. Each then sees what the others wrote before."""
    this_round = _poll(barrier + 8 * _ROUND)
    if _add_atomically(barrier + 8 * _ARRIVED, 1) == size - 1:
        words_at(barrier)[_ARRIVED] = 0
        _add_atomically(barrier + 8 * _ROUND, 1)
        return
    spins = 0
    while _poll(barrier + 8 * _ROUND) == this_round:
        spins += 1
        if spins < _SPINS or not words_at(barrier)[_YIELD]:
            _pause()
        else:
            call_address(words_at(barrier)[_YIELD])


@inlined
def share(team: Team, count: int) -> range:
    """This member's part of `range(count)`. It depends on the team's size alone, so results repeat exactly."""
    if team[SIZE] == 1:
        return range(count)
    return range(count * team[RANK] // team[SIZE], count * (team[RANK] + 1) // team[SIZE])


@inlined
def partial_sum(team: Team, sums: Array, turn: int) -> int:
    """Which of `Planner.partial_sums` this member adds to. Successive turns go round those that are its own."""
    return team[RANK] + team[SIZE] * (turn % (len(sums) // team[SIZE]) if len(sums) > team[SIZE] else 0)


@inlined
def wait(team: Team) -> None:
    """Wait until every member has come this far. Only for kernels that are launched on all threads."""
    if team[SIZE] > 1:
        meet(team[BARRIER], team[SIZE])
