"""The team of threads that runs a kernel, as the kernel sees it. Every member runs the same code on its own share."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from recurra.kernels.cpu.simd.lanes import I32
from recurra.kernels.cpu.simd.vectors import Array, inlined

Team = Any  # Three words: this member's rank, the team's size, and the address of its barrier.
RANK, SIZE, BARRIER = range(3)


@intrinsic
def call_address(_: Any, address: Any) -> Any:
    """Call a C function that takes nothing and returns an int, or nothing that is used."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(I32, []).as_pointer()), [])

    return types.int32(types.int64), build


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
        call_address(team[BARRIER])
