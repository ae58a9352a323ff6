"""Padding and reversal of batch-first sequences, and the precision that recurrences run in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def real_steps(x: Tensor, lengths: Tensor) -> Tensor:
    """(B, T), true where `x` (B, T, ...) is not padding."""
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]


def choose(mask: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
    """`torch.where` for a mask over the leading axes of `x`."""
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), x, other)


def fill_padding(x: Tensor, lengths: Tensor | None, value: float = 0) -> Tensor:
    return x if lengths is None else choose(real_steps(x, lengths), x, value)


def real_resets(resets: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    return resets if resets is None or lengths is None else resets & real_steps(resets, lengths)


def reverse(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverse each row's real steps, leaving its padding where it is."""
    if lengths is None:
        return x.flip(1)
    steps = torch.arange(x.shape[1], device=x.device)
    order = torch.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    return x[torch.arange(x.shape[0], device=x.device)[:, None], order]


def reverse_resets(resets: Tensor | None, lengths: Tensor | None) -> Tensor | None:
    """The flags that cut the reversed rows between the same pairs of steps."""
    if resets is None:
        return None
    return real_resets(torch.cat([torch.zeros_like(resets[:, :1]), reverse(resets, lengths)[:, :-1]], 1), lengths)


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which PyTorch 2.11 takes to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def pin_length(x: Tensor) -> Tensor:
    """`x`. A traced graph is unrolled over its length, so in one this step fails at any other."""
    if not (torch.jit.is_tracing() or is_exporting()):
        return x
    return torch.cat([x, x.new_zeros(1, int(x.shape[1]), *x.shape[2:])])[:-1]


def state_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def without_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
