# mypy: allow-untyped-defs
"""What the kernels share that treat a tensor as rows of its last axis.

A program takes a run of rows, a tile at a time. It writes its own share of each weight's gradient, and PyTorch adds the
shares. Atomic additions would not give the same sum twice.
"""

import triton
import triton.language as tl
from torch import Tensor

from recurra.kernels.gpu.launching import card_of, tiles_in

PROGRAMS_PER_MULTIPROCESSOR = 4


def split_rows(x: Tensor, rows: int, tile_rows: int, programs_across: int) -> tuple[int, int]:
    """How many rows a run has, and how many runs there are: as few as keep the card of `x` busy."""
    wanted = tiles_in(PROGRAMS_PER_MULTIPROCESSOR * card_of(x.device).multiprocessors, programs_across)
    run = tiles_in(tiles_in(rows, tile_rows), wanted) * tile_rows
    return run, tiles_in(rows, run)


@triton.jit
def run_bounds(rows, run):
    """This program's first row, and the one after its last."""
    first = tl.program_id(0).to(tl.int64) * run
    return first, tl.minimum(first + run, rows)


@triton.jit
def load_float(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)
