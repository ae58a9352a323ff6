"""The tiles of matrix products fit the vector registers of the machine that compiles them."""

import re

import numba
import pytest
from numba import types

from recurra.kernels.cpu.simd import tiles
from recurra.kernels.cpu.simd.host import LANES, PANEL, TILE_ROWS
from recurra.kernels.cpu.simd.vectors import OPTIONS

# A label, straight-line code, and a branch back to that label.
LOOP = re.compile(r"^(\.?LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbn?z)\t(?:\w+, )?\1$", re.MULTILINE)
PRODUCT = re.compile(r"\t(?:vfmadd\w+ps|v?mulps|fmla)\b")
VECTOR_ON_STACK = re.compile(r"\t.*(?:mm\d.*\(%rsp\)|\(%rsp\).*mm\d|\bq\d+, \[sp).*")


@pytest.mark.parametrize(
    ("tile", "sums"),
    [
        (tiles.product_tile, TILE_ROWS * PANEL // LANES),
        (tiles.row_tile, tiles.ROW_TILE // LANES),
        (tiles.dot_tile, tiles.DOT_ROWS * tiles.DOT_COLUMNS),
    ],
    ids=["product", "row", "dot"],
)
def test_no_inner_loop_spills_a_vector(tile, sums):
    matrix, panels = types.float32[:, :], types.float32[:, :, :]

    @numba.njit(types.void(matrix, matrix, panels, matrix, types.intp), no_cpython_wrapper=True, **OPTIONS)
    def multiply(out, a, b, start, rows):
        tile(out, a, b, start, 1.0, 0, 0, rows)

    (assembly,) = multiply.inspect_asm().values()
    loops = [body for _, body in LOOP.findall(assembly)]
    assert max(len(PRODUCT.findall(body)) for body in loops) >= sums, "the largest tile's loop was not found"
    assert [line for body in loops for line in VECTOR_ON_STACK.findall(body)] == []
