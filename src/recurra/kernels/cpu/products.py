"""The single-threaded matrix routines that every kernel shares.

The right operand of a product is (panels, k, n). With one panel it is a plain matrix, whose rows or columns have
adjacent elements. With several it is packed: each panel holds PANEL columns, so that it is read in one stream.
"""

from recurra.kernels.cpu.copying import copy_matrix
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime.frames import Floats2, Strided2, Strided3
from recurra.kernels.cpu.runtime.kernel import routine
from recurra.kernels.cpu.runtime.team import Team
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.host import PANEL, TILE_ROWS
from recurra.kernels.cpu.simd.tiles import DOT_COLUMNS, DOT_ROWS, ROW_TILE, dot_tile, prefetch, product_tile, row_tile
from recurra.kernels.cpu.simd.vectors import Array, inlined, spliced

# Up to this many rows, packing the right operand costs more than it saves.
FEW_ROWS = 12


@inlined
def multiply_by_dots(out: Array, a: Array, b: Array, start: Array, scale: float) -> None:
    rows, columns = out.shape
    for top in range(0, rows, 4 * DOT_ROWS):
        for column in range(0, columns, DOT_COLUMNS):
            for row in range(top, min(top + 4 * DOT_ROWS, rows), DOT_ROWS):
                dot_tile(out, a, b, start, scale, row, column, min(DOT_ROWS, rows - row))


@routine
def multiply(
    team: Team, out: Floats2, a: Strided2, b: Strided3, start: Floats2, scale: float, soon: Floats2, backwards: bool
) -> None:
    """out = scale·start + a @ b. `start` may be `out`, one row for all, or None. The last two are optional.

    `soon` is a matrix that the caller is about to need, and whose fetching hides behind the arithmetic. A caller that
    multiplies by one `b` again and again goes `backwards` every other time, to begin with what is still in the cache.
    """
    if b.strides[1] == 4 and b.strides[2] != 4:
        multiply_by_dots(out, a, b, start, scale)
        return
    rows, columns = out.shape
    wide = ROW_TILE if rows == 1 else ROW_TILE // 2
    done, fetched = columns & -wide if 0 < rows <= 2 else 0, 0
    for column in range(0, done, wide):
        row_tile(out, a, b, start, scale, 0, done - wide - column if backwards else column, rows)
    for ahead in range(done, columns, PANEL):
        column = (columns - 1) // PANEL * PANEL + done - ahead if backwards else ahead
        row = 0
        while row < rows:
            left = rows - row
            # The last two tiles share their rows evenly, as a very low tile is slow.
            height = left if left <= TILE_ROWS else TILE_ROWS if left >= 2 * TILE_ROWS else (left + 1) >> 1
            progress = column * rows + (row + height) * min(PANEL, columns - column)
            while fetched * out.size < len(soon) * progress:
                for line in range(0, soon.shape[1], 16):
                    prefetch(soon, fetched, line)
                fetched += 1
            product_tile(out, a, b, start, scale, row, column, height)
            row += height


@inlined
def pack_panel(packed: Array, matrix: Array, panel: int) -> None:
    columns = matrix[:, panel * PANEL : (panel + 1) * PANEL]
    copy_matrix(packed[panel, : len(matrix), : columns.shape[1]], columns)


@spliced
def columns_from(b: Array, column: int) -> Array:
    """A right operand without its first columns, which must be whole panels."""
    return b[:, :, column:] if len(b) == 1 else b[column // PANEL :]


def plain(planner: Planner, matrices: View) -> View:
    """`matrices` with adjacent elements along one of their two axes."""
    return matrices if 1 in matrices.strides[-2:] else planner.contiguous(matrices)


def right_operands(planner: Planner, matrices: View | None, rows: int, transposed: bool = False) -> View | None:
    """(count, k, n) or (k, n) matrices as (count, panels, k, n) operands, for a thread that has `rows` rows in all."""
    if matrices is None:
        return None
    matrices = matrices.mT if transposed else matrices
    matrices, constant = matrices[None] if matrices.ndim == 2 else matrices, matrices.buffer.constant
    count, depth, width = matrices.shape
    # Unpacked columns are taken as dot products, whose sums across a vector weigh the more the shorter they are.
    few = FEW_ROWS if matrices.strides[2] == 1 else min(max(depth // 8, 2), 16)
    if rows <= few and not constant:  # A constant is packed only once.
        return plain(planner, matrices)[:, None]
    whole, rest = divmod(width, PANEL)
    packed = planner.empty(count, whole + bool(rest), depth, PANEL, constant=constant)
    panels = planner.reshape(matrices[:, :, : width - rest], (count, depth, whole, PANEL)).transpose(1, 2)
    planner.copy(packed[:, :whole], panels)
    planner.copy(packed[:, -1, :, :rest], matrices[:, :, width - rest :])
    return packed
