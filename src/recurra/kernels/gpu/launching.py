"""What the launchers share. It needs no Triton."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from recurra.equations import cells
from recurra.kernels.traced import TracedCell

# The most of a head's weights that the scan holds on chip, out of the 99 KB that every card since Ampere grants.
ON_CHIP_BYTES = 64 << 10


def launcher(kernel: Any, *grid: int, warps: int = 4) -> Callable[..., Any]:
    """Two stages keep shared memory small. Fused multiply-adds are named since Triton's default is changing."""
    return partial(kernel[grid], num_warps=warps, num_stages=2, enable_fp_fusion=True)


def dense(x: Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
    """`x` in `dtype`, contiguous and aligned to 16 bytes; None stays None."""
    if x is None:
        return None
    x = x.to(dtype).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def padding(x: Tensor, lengths: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Lengths and resets for `x` (B, T, ...), spelled out if absent so that one binary serves all calls."""
    return (
        x.new_full(x.shape[:1], x.shape[1], dtype=torch.int32) if lengths is None else dense(lengths, torch.int32),
        x.new_zeros(x.shape[:2], dtype=torch.int8) if resets is None else dense(resets, torch.int8),
    )


def allows_tf32() -> bool:
    """Whether the user has let PyTorch round float32 matrices to 11 bits."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def tile_for(width: int, largest: int) -> int:
    """The power of two that covers `width`, within 16 (the least that `tl.dot` takes) and `largest`."""
    return min(largest, max(16, 1 << (width - 1).bit_length()))


def tiles_in(width: int, tile: int) -> int:
    return (width + tile - 1) // tile


@cache
def operand_dtype(cell: TracedCell, dtype: torch.dtype) -> torch.dtype:
    """What the scan's matrix products take, for an input of `dtype`.

    Rounding a term across a corner such as ReLU's changes its gradient outright, so cells with one stay in float32.
    The corner in sLSTM only picks the stabiliser, which cancels.
    """
    cornered = any(step[0] in ("abs", "eq", "floor", "le", "lt", "maximum", "minimum") for step in cell.forward.steps)
    return torch.float32 if cornered and cell.cell not in cells.SLSTM.values() else dtype


def head_bytes(cell: TracedCell, width: int, dtype: torch.dtype) -> int:
    """The size of a head's recurrent weights as whole tiles."""
    return cell.recurrent_terms * tile_for(width, 2 * width + 16) ** 2 * operand_dtype(cell, dtype).itemsize
