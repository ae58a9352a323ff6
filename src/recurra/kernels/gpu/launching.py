"""What the launchers share. It needs no Triton."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Card(NamedTuple):
    """What a launch may count on. `shared_memory` is the most that one program can have, in bytes."""

    multiprocessors: int
    shared_memory: int
    capability: tuple[int, int]

    @property
    def has_tensor_cores(self) -> bool:
        """Triton uses none before Ampere."""
        return self.capability >= (8, 0)

    def float32_precision(self) -> str:
        """How `tl.dot` multiplies float32."""
        return "tf32" if self.has_tensor_cores and allows_tf32() else "ieee"


# Triton's interpreter runs one program at a time.
INTERPRETER = Card(multiprocessors=1, shared_memory=99 << 10, capability=(8, 6))


@cache
def _ask_card(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # AMD's generations are numbered otherwise, and have no opt-in limit.
        return Card(found.multi_processor_count, found.shared_memory_per_block, (0, 0))
    return Card(found.multi_processor_count, found.shared_memory_per_block_optin, (found.major, found.minor))


def card_of(device: torch.device) -> Card:
    return _ask_card(device) if device.type == "cuda" else INTERPRETER


def launcher(kernel: Any, *grid: int, warps: int = 4, stages: int = 2, **options: Any) -> Callable[..., None]:
    """Runs `kernel` on the device of its first argument. Fused multiply-adds are named as Triton's default varies."""

    def run(first: Tensor, /, *arguments: Any, **named: Any) -> None:
        with torch.cuda.device_of(first):
            kernel[grid](
                first, *arguments, **named, **options, num_warps=warps, num_stages=stages, enable_fp_fusion=True
            )

    return run


def dense(x: Tensor | None, dtype: torch.dtype | None = torch.float32) -> Any:
    """`x` contiguous and aligned to 16 bytes, in `dtype` or for None its own. None stays None."""
    if x is None:
        return None
    if dtype is not None and x.dtype != dtype:
        x = x.to(dtype, memory_format=torch.contiguous_format)
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def padding(x: Tensor, lengths: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Lengths and resets for `x` (B, T, ...), spelled out if absent so that one binary serves all calls."""
    return (
        x.new_full(x.shape[:1], x.shape[1], dtype=torch.int64) if lengths is None else dense(lengths, torch.int64),
        x.new_zeros(x.shape[:2], dtype=torch.bool) if resets is None else dense(resets, torch.bool),
    )


def allows_tf32() -> bool:
    """Whether the user has let PyTorch round float32 matrices to 11 bits."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def power_of_two(size: int) -> int:
    """The least one that covers `size`."""
    return 1 << (size - 1).bit_length()


def tile_for(width: int, largest: int) -> int:
    """The power of two that covers `width`, within 16 (the least that `tl.dot` takes) and `largest`."""
    return min(largest, max(16, power_of_two(width)))


def tiles_in(width: int, tile: int) -> int:
    return (width + tile - 1) // tile
