"""The sizes of chunks and tiles that mLSTM's kernels use on a card."""

from typing import NamedTuple

import torch
import triton

from recurra.kernels.gpu.launching import Card

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


class Tiles(NamedTuple):
    """The largest tiles of one kernel, along the two widths that it loops or spreads over."""

    first: int
    second: int
    warps: int
    stages: int = 2


class ChunkTiling(NamedTuple):
    """The steps in a chunk, and the tiles of each kernel: keys by values, or for `read` inner by outer."""

    chunk: int
    survey: Tiles
    carry: Tiles
    carry_back: Tiles
    probe: Tiles
    weigh: Tiles
    weigh_back: Tiles
    read: Tiles
    read_back: Tiles


def _uniform(tile: int, warps: int) -> ChunkTiling:
    tiles, wide = Tiles(tile, tile, warps), Tiles(tile, tile, 8)
    return ChunkTiling(64, Tiles(32, 32, 2), tiles, tiles, tiles, wide, wide, tiles, tiles)


SMALL_16_BIT, SMALL_32_BIT = _uniform(64, warps=4), _uniform(32, warps=8)
LARGE = ChunkTiling(
    chunk=128,
    survey=Tiles(32, 32, 4),
    carry=Tiles(128, 128, 8, 3),
    carry_back=Tiles(64, 128, 4, 3),
    probe=Tiles(64, 128, 8, 3),
    weigh=Tiles(64, 64, 8, 3),
    weigh_back=Tiles(64, 64, 8, 3),
    read=Tiles(64, 128, 8, 3),
    read_back=Tiles(64, 128, 8, 3),
)


def choose_tiling(card: Card, dtype: torch.dtype, keys: int, values: int) -> ChunkTiling:
    """Longer chunks store fewer memories, which is most of the traffic when heads are wide."""
    if dtype != torch.bfloat16 or not card.has_tensor_cores:
        tiling = SMALL_32_BIT
    else:
        tiling = LARGE if card.capability == (9, 0) and min(keys, values) > 64 else SMALL_16_BIT
    if card.capability[0] == 10 and TRITON_VERSION < (3, 8):
        # Loops of this form race on Blackwell's tensor memory (triton-lang/triton#9871), which two warps do not use.
        carry = tiling.carry._replace(warps=2)
        return tiling._replace(carry=carry, carry_back=carry)
    return tiling
