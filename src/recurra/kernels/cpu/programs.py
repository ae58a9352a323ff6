"""Compile a pointwise program into a kernel over matrices.

Each matrix holds one or more of the program's operands side by side, `width` columns each.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recurra.kernels.cpu.runtime.frames import ArrayKind
from recurra.kernels.cpu.runtime.kernel import Kernel, emit_solo_call
from recurra.kernels.cpu.runtime.team import Team, partial_sum, share
from recurra.kernels.cpu.simd.elementary import PRIMITIVES
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.lanes import I64, Lanes
from recurra.kernels.cpu.simd.tiles import Grid
from recurra.kernels.program import Program

# What a matrix is for, and how many operands it holds. A "sum" holds partial sums, to which all rows are added.
Role = tuple[Literal["in", "out", "sum"], int]


def _emit(
    builder: Any, program: Program, places: Sequence[tuple[str, Any]], column: Any, lanes: int, count: Any
) -> None:
    pointers = [(role, builder.gep(start, [column])) for role, start in places]
    results = program.evaluate(
        [Lanes.load(builder, pointer, count, lanes) for role, pointer in pointers if role == "in"],
        lambda number: Lanes.of(builder, number, lanes),
        lambda name, *operands: PRIMITIVES[name](*operands),
    )
    for (role, pointer), result in zip(pointers[program.inputs :], results, strict=True):
        (result + Lanes.load(builder, pointer, count, lanes) if role == "sum" else result).store(pointer, count)


def _row_function(program: Program, roles: tuple[Role, ...]) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        row, part, width = values[1:]
        places = []
        for (role, operands), matrix in zip(roles, cgutils.unpack_tuple(builder, values[0]), strict=True):
            grid = Grid(context, builder, signature.args[0].dtype, matrix)
            index = part if role == "sum" else row
            places += [(role, grid.along(index, builder.mul(width, I64(n)))) for n in range(operands)]
        # Several vectors at a time, since one vector's steps mostly wait for each other.
        start = I64(0)
        for lanes in (4 * LANES, 2 * LANES):
            stop = builder.and_(width, I64(-lanes))
            with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (column, _):
                _emit(builder, program, places, column, lanes, None)
            start = stop
        with cgutils.for_range_slice(builder, start, width, I64(LANES)) as (column, _):
            _emit(builder, program, places, column, LANES, builder.sub(width, column))

    return intrinsic(lambda _, matrices, row, part, width: (types.void(matrices, *[types.intp] * 3), build))


@cache
def program_kernel(program: Program, roles: tuple[Role, ...]) -> Kernel:
    """A kernel of `(width, *matrices)`. The inputs come first and the sums last. The first sets the number of rows."""
    run_row, has_sums = _row_function(program, roles), any(role == "sum" and count for role, count in roles)

    def run(team: Team, width: int, *matrices: Any) -> None:
        for row in share(team, len(matrices[0])):
            run_row(matrices, row, partial_sum(team, matrices[-1], row >> 4) if has_sums else 0, width)

    digest = hashlib.sha256(repr((program, roles)).encode()).hexdigest()[:16]
    return Kernel(f"recurra_program_{digest}", run, [int] + [ArrayKind(2)] * len(roles))


@intrinsic
def run_program(_: Any, address: Any, arguments: Any) -> Any:
    """From inside a kernel, run the program kernel at `address` on the tuple `(width, *matrices)`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_solo_call(context, builder, values[0], [int] + [ArrayKind(2)] * (len(arguments) - 1), arguments, values[1])

    return types.void(types.int64, arguments), build
