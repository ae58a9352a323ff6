"""Turn one step of inference into something that repeats cheaply."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from recurra.kernels import CompileError
from recurra.kernels.lowering import Unfusable
from recurra.kernels.outside import refusing_random_numbers
from recurra.ops.backends import backend_for, give_up

if TYPE_CHECKING:
    from recurra.kernels.cpu.replay import RecordedStep

# Maps an input and the state's tensors to the output and the next state's.
Advance = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


def record(advance: Advance, x: Tensor, state: Sequence[Tensor], changing: Sequence[Tensor]) -> "RecordedStep | None":
    """`advance` as one plan for the CPU, or None if it cannot be one. See `RecordedStep`."""
    if not x.is_cpu or backend_for(x) != "cpu":
        return None
    from recurra.kernels.cpu.replay import RecordedStep, Unrecordable

    try:
        with refusing_random_numbers():
            return RecordedStep(advance, x, state, changing)
    except (Unrecordable, Unfusable):
        return None
    except CompileError as error:
        give_up("cpu", error)
        return None


def in_place(advance: Advance, x: Tensor, state: Sequence[Tensor], repeats: bool) -> Callable[[], Tensor]:
    """A function that takes a step from the buffers `x` and `state`, updates `state`, and returns a fresh output.

    If `advance` `repeats` the same work whatever the buffers hold, a GPU replays it as a graph.
    """

    @torch.no_grad()
    def step() -> Tensor:
        y, final = advance(x, state)
        y, places = y.clone(), {buffer.untyped_storage() for buffer in state}
        final = [field.clone() if field.untyped_storage() in places else field for field in final]  # They may swap.
        for buffer, field in zip(state, final, strict=True):
            buffer.copy_(field)
        return y

    if repeats and x.is_cuda and backend_for(x) == "triton":
        from recurra.kernels.gpu import graphs

        return graphs.replayed(step, state)
    return step
