"""Turn one step of inference into something that repeats cheaply."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Advance = Callable[[], tuple[Tensor, Sequence[Tensor]]]


def replayed(advance: Advance, x: Tensor, state: Sequence[Tensor], recordable: bool) -> Callable[[], Tensor]:
    """Return a function that takes one step, updates `state` in place and returns a fresh output.

    `advance` reads the buffers `x` and `state`, and returns the output and the new state. It is `recordable` if it
    does the same work whatever they hold. Recording it may overwrite `state`.
    """

    @torch.no_grad()
    def step() -> Tensor:
        y, new_state = advance()
        y = y.clone()
        for buffer, tensor in zip(state, new_state, strict=True):
            buffer.copy_(tensor)
        return y

    return step
