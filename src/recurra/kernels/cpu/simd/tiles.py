"""The register tiles of matrix products and transposes. Each size is unrolled, with its sums in registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from recurra.kernels.cpu.numba_internals import cgutils
from recurra.kernels.cpu.simd.host import LANES, PANEL, REGISTERS, TILE_ROWS, TILE_VECTORS
from recurra.kernels.cpu.simd.lanes import I16, I32, I64, Lanes, call

ROW_TILE = 8 * LANES  # A tile needs this many independent sums to hide the latency of adding.
DOT_ROWS, DOT_COLUMNS = REGISTERS // 8, 4
_BYTES = ir.IntType(8).as_pointer()


class Grid:
    """A Numba array in a function that is being built."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        fields = context.make_array(kind)(context, builder, value)
        self.builder, self.data = builder, fields.data
        self.shape, self.strides = (
            cgutils.unpack_tuple(builder, fields.shape),
            cgutils.unpack_tuple(builder, fields.strides),
        )

    def at(self, *indices: Any) -> Any:
        """The address of an element; trailing indices that are left out are 0."""
        pointer = self.builder.bitcast(self.data, _BYTES)
        for index, stride in zip(indices, self.strides, strict=False):
            pointer = self.builder.gep(pointer, [self.builder.mul(_integer(index), stride)])
        return self.builder.bitcast(pointer, self.data.type)

    def along(self, row: Any, column: Any) -> Any:
        """The same for a matrix whose rows have adjacent elements."""
        return self.builder.gep(self.at(row), [_integer(column)])

    def move(self, *indices: Any) -> None:
        self.data = self.at(*indices)

    def if_present(self) -> Any:
        return self.builder.if_then(cgutils.is_not_null(self.builder, self.data))


def _integer(index: Any) -> Any:
    return I64(index) if isinstance(index, int) else index


def _smaller(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.icmp_signed("<", x, y), x, y)


def _cases(builder: Any, selector: Any, values: Sequence[int]) -> Iterator[int]:
    """Build a switch: the body of the caller's loop becomes the case for each value."""
    end = builder.append_basic_block()
    switch = builder.switch(selector, end)
    for value in values:
        switch.add_case(I64(value), block := builder.append_basic_block())
        builder.position_at_end(block)
        yield value
        builder.branch(end)
    builder.position_at_end(end)


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM may not unroll: a tile's body is long already, and copies only slow the compiler."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last = builder.block
    node = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    node.operands = (node, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    last.terminator.set_metadata("llvm.loop", node)


def _opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, with its origin hidden, or LLVM spends seconds looking for the best way to step it."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def _prefetch(builder: Any, pointer: Any, locality: int) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, _BYTES), I32(0), I32(locality), I32(1))


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start to fetch an element's cache line into the second-level cache."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _prefetch(builder, Grid(context, builder, matrix, values[0]).along(*values[1:]), 2)

    return types.void(matrix, types.intp, types.intp), build


class _Sum:
    def __init__(self, builder: Any) -> None:
        self.builder, self.slot = builder, cgutils.alloca_once_value(builder, Lanes.of(builder, 0).value)

    def get(self) -> Lanes:
        return Lanes(self.builder, self.builder.load(self.slot))

    def add_product(self, x: Lanes, y: Lanes) -> None:
        self.builder.store(x.intrinsic("fmuladd", y, self.get()).value, self.slot)


def _tile(emit: Callable[..., None]) -> Any:
    """An intrinsic for `out[row:, column:] = scale·start + a @ b` over one tile of `rows` rows."""

    @intrinsic
    def tile(_: Any, out: Any, a: Any, b: Any, start: Any, scale: Any, row: Any, column: Any, rows: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
            grids = [Grid(context, builder, *pair) for pair in zip((out, a, b, start), values, strict=False)]
            factor, top, left, height = values[4:]
            present = cgutils.is_not_null(builder, grids[3].data)
            for grid in (grids[0], grids[3]):
                grid.data = grid.along(top, left)
            grids[3].data = builder.select(present, grids[3].data, grids[3].data.type(None))
            grids[1].move(top)
            emit(builder, *grids, factor, left, height, builder.sub(grids[0].shape[1], left))

        return types.void(out, a, b, start, types.float32, *[types.intp] * 3), build

    return tile


def _emit_product(builder: Any, out: Grid, a: Grid, b: Grid, start: Grid, scale: Any, rows: int, counts: list) -> None:
    """`counts` has an entry for each vector of the tile: None if it is whole, or else how many lanes it has."""
    sums = {(i, j): _Sum(builder) for i in range(rows) for j in range(len(counts))}
    for i, j in sums:
        if j * LANES % 16 == 0:  # Fetch the result's cache lines while the sums are formed.
            _prefetch(builder, out.along(i, j * LANES), 3)
    starts = [_opaque(builder, builder.bitcast(a.at(i), _BYTES)) for i in range(rows)]
    with _rolled_loop(builder, a.shape[1]) as depth:
        pointers = [builder.gep(b.at(j // TILE_VECTORS, depth), [I64(j * LANES % PANEL)]) for j in range(len(counts))]
        right = [Lanes.load(builder, *pair) for pair in zip(pointers, counts, strict=True)]
        offset = builder.mul(depth, a.strides[1])
        for i in range(rows):
            left = Lanes.of(builder, builder.load(builder.bitcast(builder.gep(starts[i], [offset]), a.data.type)))
            for j in range(len(counts)):
                sums[i, j].add_product(left, right[j])
    with start.if_present():
        for (i, j), total in sums.items():
            total.add_product(Lanes.load(builder, start.along(i, j * LANES), counts[j]), Lanes.of(builder, scale))
    for (i, j), total in sums.items():
        total.get().store(out.along(i, j * LANES), counts[j])


def _select_panel(builder: Any, b: Grid, column: Any) -> None:
    lone = builder.icmp_signed("==", b.shape[0], I64(1))
    b.strides[0] = builder.select(lone, I64(4 * PANEL), b.strides[0])
    b.move(builder.udiv(column, I64(PANEL)))


@_tile
def product_tile(
    builder: Any, out: Grid, a: Grid, b: Grid, start: Grid, scale: Any, column: Any, rows: Any, left: Any
) -> None:
    """Up to TILE_ROWS rows and PANEL columns."""
    _select_panel(builder, b, column)
    width = _smaller(builder, left, I64(PANEL))
    whole, rest = builder.udiv(width, I64(LANES)), builder.urem(width, I64(LANES))
    ragged = builder.zext(cgutils.is_not_null(builder, rest), I64)
    for shape in _cases(builder, builder.add(builder.add(whole, whole), ragged), range(1, 2 * TILE_VECTORS + 1)):
        for height in _cases(builder, rows, range(1, TILE_ROWS + 1)):
            _emit_product(builder, out, a, b, start, scale, height, [None] * (shape // 2) + [rest] * (shape % 2))


@_tile
def row_tile(
    builder: Any, out: Grid, a: Grid, b: Grid, start: Grid, scale: Any, column: Any, rows: Any, _: Any
) -> None:
    """One or two rows, and exactly ROW_TILE // rows columns."""
    _select_panel(builder, b, column)
    for height in _cases(builder, rows, (1, 2)):
        _emit_product(builder, out, a, b, start, scale, height, [None] * (ROW_TILE // LANES // height))


def _add_across(sums: Sequence[Lanes]) -> Lanes:
    """Four lanes that hold the totals of four vectors."""

    def merge(x: Lanes, y: Lanes, pattern: Sequence[int], step: int) -> Lanes:
        lanes = [group + lane for group in range(0, LANES, 4) for lane in pattern]
        return x.shuffle(lanes, y) + x.shuffle([lane + step for lane in lanes], y)

    first, second = (merge(x, y, (0, LANES, 1, LANES + 1), 2) for x, y in (sums[:2], sums[2:]))
    return merge(first, second, (0, 1, LANES, LANES + 1), 2).fold(4)


def _add_dots(
    builder: Any, sums: list[list[_Sum]], a: Grid, columns: list[Any], ahead: Any, index: Any, count: Any
) -> None:
    left = [Lanes.load(builder, a.along(i, index), count) for i in range(len(sums))]
    for j, column in enumerate(columns):
        right = Lanes.load(builder, builder.gep(column, [index]), count)
        if column.type.pointee == I16:  # Such weights come from memory, in runs too short for the hardware to foresee.
            _prefetch(builder, builder.gep(builder.bitcast(builder.gep(column, [index]), _BYTES), [ahead]), 3)
        for i, row in enumerate(sums):
            row[j].add_product(left[i], right)


@_tile
def dot_tile(
    builder: Any, out: Grid, a: Grid, b: Grid, start: Grid, scale: Any, column: Any, rows: Any, left: Any
) -> None:
    """Up to DOT_ROWS rows and DOT_COLUMNS columns, for a `b` of one panel whose columns have adjacent elements."""
    width, rest = _smaller(builder, left, I64(DOT_COLUMNS)), builder.urem(a.shape[1], I64(LANES))
    whole, last = builder.sub(a.shape[1], rest), builder.sub(width, I64(1))
    columns = [b.at(0, 0, builder.add(column, _smaller(builder, I64(j), last))) for j in range(DOT_COLUMNS)]
    for height in _cases(builder, rows, range(1, DOT_ROWS + 1)):
        sums = [[_Sum(builder) for _ in columns] for _ in range(height)]
        add = partial(_add_dots, builder, sums, a, columns, builder.mul(b.strides[2], I64(2 * DOT_COLUMNS)))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (index, _):
            add(index, None)
        with builder.if_then(cgutils.is_not_null(builder, rest)):
            add(whole, rest)
        totals = [_add_across([total.get() for total in row]) for row in sums]
        for kind in _cases(builder, builder.udiv(width, I64(DOT_COLUMNS)), (0, 1)):
            count = None if kind else width
            for absent in _cases(builder, builder.zext(cgutils.is_null(builder, start.data), I64), (0, 1)):
                for i, total in enumerate(totals):
                    if not absent:
                        total += Lanes.load(builder, start.at(i), count, DOT_COLUMNS) * scale
                    total.store(out.at(i), count)


@intrinsic
def transpose_tile(_: Any, out: Any, source: Any, row: Any, column: Any) -> Any:
    """Copy LANES × LANES elements at [row, column] from a `source` whose columns have adjacent elements."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, origin = Grid(context, builder, out, values[0]), Grid(context, builder, source, values[1])
        target.move(*values[2:])
        origin.move(*values[2:])
        rows = [Lanes.load(builder, origin.at(0, j)) for j in range(LANES)]
        # Swap the off-diagonal blocks, of each size in turn.
        for size in (2**power for power in range(LANES.bit_length() - 1)):
            low = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
            for i in (i for i in range(LANES) if not i & size):
                x, y = rows[i], rows[i + size]
                rows[i], rows[i + size] = x.shuffle(low, y), x.shuffle([lane + size for lane in low], y)
        for i, lanes in enumerate(rows):
            lanes.store(target.at(i))

    return types.void(out, source, types.intp, types.intp), build


@intrinsic
def split_fours(_: Any, out: Any, source: Any, column: Any) -> Any:
    """Copy 4 × LANES elements at [0, column] from a `source` of four rows that lies column by column, with no gaps."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, origin = Grid(context, builder, out, values[0]), Grid(context, builder, source, values[1])
        columns = Lanes.load(builder, origin.at(0, values[2]), None, 4 * LANES)
        for row in range(4):
            columns.shuffle(range(row, 4 * LANES, 4)).store(target.along(row, values[2]))

    return types.void(out, source, types.intp), build
