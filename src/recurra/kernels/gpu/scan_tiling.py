"""How the scan spreads a head over a card's multiprocessors."""

from functools import cache
from typing import NamedTuple

import torch

from recurra.equations import cells
from recurra.kernels.gpu.launching import Card, power_of_two, tile_for, tiles_in
from recurra.kernels.traced import TracedCell

ROWS = 16
PARTS_AT_ONCE = 4  # The backward pass holds this many parts of the later step's gradient in shared memory.
WHOLE_BYTES = 64 << 10  # With more weights than this, reading them from shared memory takes longer than a barrier.
SPARE_BYTES = 16 << 10  # Shared memory for changes of layout.


class ScanTiling(NamedTuple):
    """A program takes `ROWS` rows and `tile` units of one head through time.

    Attributes:
        whole: Whether it needs no other program's units. If not, the head's programs meet after each step.
        held: Whether it keeps its weights on chip, and does not read them at each step.
        slices: Into how many parts it cuts the sum of a matrix product, one for each warp.
        depth: How many terms of that sum a slice takes at once.
        stages: With more than 1, the coming steps' inputs are fetched ahead into shared memory.
    """

    tile: int
    whole: bool
    held: bool
    warps: int
    slices: int = 1
    depth: int = 16
    stages: int = 1


@cache
def _has_corner(cell: TracedCell) -> bool:
    """Rounding a term across a corner such as ReLU's changes its gradient outright, so such cells keep all of float32.

    The corner in sLSTM only picks the stabiliser, which cancels.
    """
    cornered = any(step[0] in ("abs", "eq", "floor", "le", "lt", "maximum", "minimum") for step in cell.forward.steps)
    return cornered and cell.cell not in cells.SLSTM.values()


def sums_over_units(cell: TracedCell) -> bool:
    return bool(cell.forward.width or cell.backward.width)


def operand_dtype(cell: TracedCell, dtype: torch.dtype) -> torch.dtype:
    """What the scan's matrix products take, for an input of `dtype`."""
    return torch.float32 if _has_corner(cell) else dtype


def choose_precision(card: Card, cell: TracedCell) -> str:
    """How they multiply float32.

    Over the short sums of one step, three TF32 products of high and low parts are as exact as one in float32. A cell
    that needs its head in one tile has no room for both parts.
    """
    if card.float32_precision() == "tf32" and not _has_corner(cell):
        return "tf32"
    return "tf32x3" if card.has_tensor_cores and not sums_over_units(cell) else "ieee"


@cache
def choose_tiling(card: Card, cell: TracedCell, width: int, dtype: torch.dtype, precision: str) -> ScanTiling:
    """For operands of `dtype`, which if it is float32 are multiplied at `precision`."""
    copies = 2 if dtype == torch.float32 and precision == "tf32x3" else 1  # A high and a low part.
    itemsize = dtype.itemsize if card.has_tensor_cores else 4
    link_bytes = cell.recurrent_terms * itemsize  # Of the weights from one unit to another.
    room, tile = card.shared_memory - SPARE_BYTES, tile_for(width, 128)
    weight_bytes = link_bytes * max(tile, power_of_two(width)) ** 2
    if weight_bytes <= WHOLE_BYTES and (needed := copies * (weight_bytes + link_bytes * ROWS * tile)) <= room:
        step_bytes = (cell.forward.inputs + 1) * ROWS * tile * 4
        return ScanTiling(tile, True, True, 8 if tile >= 64 else 4, stages=2 if needed + step_bytes <= room else 1)
    tile, slices, depth = 16, 8, 16
    part_bytes = link_bytes * slices * depth * tile  # Of the weights, and as much again of the rows that meet them.
    if sums_over_units(cell) or 2 * part_bytes > room:
        return ScanTiling(tile_for(width, 64), False, False, 8)
    parts = tiles_in(width, slices * depth)
    return ScanTiling(tile, False, copies * part_bytes * (parts + min(parts, PARTS_AT_ONCE)) <= room, 8, slices, depth)
