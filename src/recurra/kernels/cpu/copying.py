"""Kernels that copy and add whole arrays."""

from recurra.kernels.cpu.runtime.frames import Floats1, Floats2, Floats4, Matrices, Strided2, Strided4, matrix_at
from recurra.kernels.cpu.runtime.kernel import kernel, routine
from recurra.kernels.cpu.runtime.team import Team, share
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.tiles import split_fours, transpose_tile
from recurra.kernels.cpu.simd.vectors import add_rows, copy, fill

_COPIED_ROWS = 256
_SUMMED_COLUMNS = 1024
_SUMMED_ROWS = 64  # Rows are added in groups, so that rounding errors grow with the number of groups.


@routine
def copy_matrix(team: Team, out: Floats2, source: Strided2) -> None:
    rows, columns = out.shape
    if source.strides[1] == 4:
        for row in range(rows):
            copy(out[row], source[row])
        return
    if source.strides[1] == 0:  # Such as the gradient of a sum.
        for row in range(rows):
            fill(out[row], source[row, 0])
        return
    tiled_rows, tiled_columns = rows & -LANES if source.strides[0] == 4 else 0, columns & -LANES
    for column in range(0, tiled_columns, LANES):
        if rows == 4 and source.strides == (4, 16):  # The taps of a convolution, or the paper's 4 × 4 blocks.
            split_fours(out, source, column)
            tiled_rows = 4
        else:
            for row in range(0, tiled_rows, LANES):
                transpose_tile(out, source, row, column)
    for row in range(0 if tiled_columns < columns else tiled_rows, rows):
        for column in range(tiled_columns if row < tiled_rows else 0, columns):
            out[row, column] = source[row, column]


@kernel
def copy_array(team: Team, out: Floats4, source: Strided4) -> None:
    blocks = (out.shape[2] + _COPIED_ROWS - 1) // _COPIED_ROWS
    for task in share(team, out.shape[0] * out.shape[1] * blocks):
        matrix, block = divmod(task, blocks)
        outer, inner = divmod(matrix, out.shape[1])
        rows = slice(block * _COPIED_ROWS, (block + 1) * _COPIED_ROWS)
        copy_matrix(out[outer, inner, rows], source[outer, inner, rows])


@kernel
def sum_rows(team: Team, out: Floats1, matrices: Matrices) -> None:
    """`out` becomes the sum of every row of every matrix, which is 0 if there are none."""
    for block in share(team, (len(out) + _SUMMED_COLUMNS - 1) // _SUMMED_COLUMNS):
        columns = slice(block * _SUMMED_COLUMNS, (block + 1) * _SUMMED_COLUMNS)
        total = out[columns]
        fill(total, 0)
        for index in range(len(matrices)):
            rows = matrix_at(matrices, index)[:, columns]
            for top in range(0, len(rows), _SUMMED_ROWS):
                add_rows(total, rows[top : top + _SUMMED_ROWS])
