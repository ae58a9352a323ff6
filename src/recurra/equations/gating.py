"""The pointwise work around the recurrences."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "relu": torch.relu,
    "relu^2": lambda x: torch.relu(x).square(),
    "selu": functional.selu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


def activated(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x)


def gated(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    return activated(gate, activation) * x


def gated_with_skip(gate: Tensor, x: Tensor, skipped: Tensor, skip_weight: Tensor) -> Tensor:
    return gated(gate, x + skip_weight * skipped, "silu")


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x * (1 / cap))
