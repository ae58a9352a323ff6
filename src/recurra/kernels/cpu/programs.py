"""Compile a program into a kernel over matrices.

Each matrix holds one or more of the program's operands side by side, `width` columns each. A pointwise program takes
one sweep along each row. One with sums over the row takes a sweep for each group of sums that do not depend on each
other, and a last one for its outputs.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from numba import types
from numba.extending import intrinsic

from recurra.kernels.cpu.numba_internals import cgutils
from recurra.kernels.cpu.runtime.frames import ArrayKind
from recurra.kernels.cpu.runtime.kernel import Kernel, emit_solo_call
from recurra.kernels.cpu.runtime.team import Team, partial_sum, share
from recurra.kernels.cpu.simd.elementary import PRIMITIVES, maximum
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.lanes import FLOAT, I32, I64, Lanes
from recurra.kernels.cpu.simd.tiles import Grid
from recurra.kernels.program import REDUCTIONS, Program

# What a matrix is for, and how many operands it holds. A "sum" holds partial sums, to which all rows are added.
type Role = tuple[Literal["in", "out", "sum"], int]
_COMBINE: dict[str, tuple[Callable[[Lanes, Lanes], Lanes], float]] = {
    "row_sum": (Lanes.__add__, 0.0),
    "row_max": (maximum, -math.inf),
}


class _Sweep(NamedTuple):
    """The values that one sweep computes, in order, and the reductions that it forms."""

    computed: list[int]
    reductions: list[int]


def _sweeps(program: Program) -> tuple[list[_Sweep], set[int]]:
    """The sweeps, and the values that one of them keeps for a later one. Each is computed as late as it can be."""
    steps = dict(enumerate(program.steps, program.inputs))
    depth, varies = dict.fromkeys(range(program.inputs), 0), set(range(program.inputs))
    for number, (name, *operands) in steps.items():
        operands = [] if name == "constant" else operands
        depth[number] = max((depth[operand] for operand in operands), default=0) + (name in REDUCTIONS)
        if name not in REDUCTIONS and varies.intersection(operands):
            varies.add(number)

    sweeps, kept, earlier = [], set(), set[int]()
    for level in range(1, max(depth.values(), default=0) + 2):
        reductions = [number for number, step in steps.items() if step[0] in REDUCTIONS and depth[number] == level]
        wanted, computed = {steps[number][1] for number in reductions} or set(program.outputs), []
        for number in reversed(steps):
            if number in wanted and number in earlier:
                kept.add(number)
            elif number in wanted:
                computed.append(number)
                wanted.update(() if steps[number][0] in ("constant", *REDUCTIONS) else steps[number][1:])
        earlier |= varies.intersection(computed)  # What is the same for the whole row, LLVM moves out of the loop.
        sweeps.append(_Sweep(computed[::-1], reductions))
    return sweeps, kept


class _RowEmitter:
    """Emits a program's work on one row. `places` has the role and the address of each input, then of each output."""

    def __init__(self, builder: Any, program: Program, places: Sequence[tuple[str, Any]], width: Any) -> None:
        self.builder, self.program, self.places, self.width = builder, program, places, width
        self.steps = dict(enumerate(program.steps, program.inputs))
        self.sweeps, kept = _sweeps(program)
        self.kept = {
            number: cgutils.alloca_once(builder, FLOAT, (program.width or 0) + LANES) for number in sorted(kept)
        }
        self.results: dict[int, Any] = {}  # Of reductions: a vector's slot while they are formed, and then a scalar.

    def emit(self) -> None:
        builder = self.builder
        for sweep in self.sweeps:
            for number in sweep.reductions:
                neutral = Lanes.of(builder, _COMBINE[self.steps[number][0]][1])
                self.results[number] = cgutils.alloca_once_value(builder, neutral.value)
            self._along_row(sweep)
            for number in sweep.reductions:
                lanes = Lanes(builder, builder.load(self.results[number])).fold(1, _COMBINE[self.steps[number][0]][0])
                self.results[number] = builder.extract_element(lanes.value, I32(0))

    def _along_row(self, sweep: _Sweep) -> None:
        # Several vectors at a time, since one vector's steps mostly wait for each other.
        builder, start, known = self.builder, I64(0), self.program.width
        for lanes in (4 * LANES, 2 * LANES) if known is None else (2 * LANES,):
            stop = builder.and_(self.width, I64(-lanes))
            with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (column, _):
                self._at_column(sweep, column, lanes, None)
            start = stop
        if known is None or known % (2 * LANES):
            with cgutils.for_range_slice(builder, start, self.width, I64(LANES)) as (column, _):
                self._at_column(sweep, column, LANES, builder.sub(self.width, column))

    def _at_column(self, sweep: _Sweep, column: Any, lanes: int, count: Any) -> None:
        builder = self.builder
        values: dict[int, Lanes] = {}

        def value(number: int) -> Lanes:
            if number not in values:
                start, size = (self.kept[number], None) if number in self.kept else (self.places[number][1], count)
                values[number] = Lanes.load(builder, builder.gep(start, [column]), size, lanes)
            return values[number]

        for number in sweep.computed:
            name, *operands = self.steps[number]
            if name == "constant":
                values[number] = Lanes.of(builder, float(operands[0]), lanes)
            elif name in REDUCTIONS:
                values[number] = Lanes.of(builder, self.results[number], lanes)
            else:
                values[number] = PRIMITIVES[name](*map(value, operands))
            if number in self.kept:
                values[number].store(builder.gep(self.kept[number], [column]))
        for number in sweep.reductions:
            (combine, neutral), slot = _COMBINE[self.steps[number][0]], self.results[number]
            terms = value(self.steps[number][1]).first(count, neutral).fold(LANES, combine)
            builder.store(combine(Lanes(builder, builder.load(slot)), terms).value, slot)
        if not sweep.reductions:
            results = [value(number) for number in self.program.outputs]  # All first: an output may replace an input.
            for (role, start), result in zip(self.places[self.program.inputs :], results, strict=True):
                pointer = builder.gep(start, [column])
                (result + Lanes.load(builder, pointer, count, lanes) if role == "sum" else result).store(pointer, count)


def _row_function(program: Program, roles: tuple[Role, ...]) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        row, part, width = values[1], values[2], values[3] if program.width is None else I64(program.width)
        places = []
        for (role, operands), matrix in zip(roles, cgutils.unpack_tuple(builder, values[0]), strict=True):
            grid = Grid(context, builder, signature.args[0].dtype, matrix)
            index = part if role == "sum" else row
            places += [(role, grid.along(index, builder.mul(width, I64(n)))) for n in range(operands)]
        _RowEmitter(builder, program, places, width).emit()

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
