"""Turn one step of inference into something that repeats cheaply."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from recurra.ops.backends import backend_for

Advance = Callable[[], tuple[Tensor, Sequence[Tensor]]]


def replayed(advance: Advance, x: Tensor, state: Sequence[Tensor], recordable: bool) -> Callable[[], Tensor]:
    """Return a function that takes one step, updates `state` in place and returns a fresh output.

    `advance` reads the buffers `x` and `state`, and returns the output and the new state. It is `recordable` if it
    does the same work whatever they hold. Recording it may overwrite `state`.
    """

    @torch.no_grad()
    def step() -> Tensor:
        y, new_state = advance()
        for buffer, tensor in zip(state, new_state, strict=True):
            if buffer.data_ptr() != tensor.data_ptr():  # Unless a kernel has updated it in place.
                buffer.copy_(tensor)
        return y

    if recordable and backend_for(x) == "cpu":
        from recurra.kernels.cpu import replay

        return replay.replayed(step, x, state)
    if recordable and x.is_cuda and backend_for(x) == "triton":
        from recurra.kernels.gpu import graphs

        return graphs.replayed(lambda: step().clone(), state)
    return lambda: step().clone()
