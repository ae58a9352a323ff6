"""One step of a built-in cell."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.recording import recording
from recurra.kernels.traced import TracedCell
from recurra.ops.backends import backend_for
from recurra.ops.operation import PLAIN, Eager, Operation, needs_plain_pytorch
from recurra.ops.recurrences import ScanWeights, scan

_FLOAT = torch.float32
_step = Operation("step", lambda *_: ())  # Never compiled, so it needs no shapes.


def step(cell: TracedCell, x: Tensor, *tensors: Any) -> Sequence[Tensor]:
    """The state after `x` (B, I), from torch.nn's two weights, its two biases or None, and the state's fields."""
    input_weight, recurrent_weight, input_bias, recurrent_bias, *state = tensors
    weights = ScanWeights(input_weight, input_bias, recurrent_weight[None], recurrent_bias)
    return scan(cell, x[:, None], weights, state, None, None)[1:]


@lru_cache(256)
def _kernels(cell: TracedCell, shape: torch.Size, input_size: int, width: int) -> Any:
    from recurra.kernels.cpu.step import Step

    fits = len(shape) in (1, 2) and shape[-1] == input_size
    return kernels if fits and (kernels := Step(cell, shape, width)).suits else None


def direct_step(cell: TracedCell, input_size: int, width: int, tensors: Sequence[Any]) -> Sequence[Tensor] | None:
    """What `step` gives for a small, plain float32 call on a CPU, or None for any other. `tensors` are unchecked."""
    x = tensors[0]
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu or needs_plain_pytorch(False):
        return None
    if recording.current or torch.is_autocast_enabled("cpu") or backend_for(x) != "cpu":
        return None
    kernels = _kernels(cell, x.shape, input_size, width)
    if kernels is None or len(tensors) not in (5, len(kernels.shapes)):
        return None
    for index, tensor in enumerate(tensors):
        if type(tensor) in PLAIN:
            if tensor.shape != kernels.shapes[index] or tensor.dtype is not _FLOAT or not tensor.is_cpu:
                return None
            if not tensor.is_contiguous():
                tensors = (*tensors[:index], tensor.contiguous(), *tensors[index + 1 :])
        elif tensor is not None or index not in (3, 4):
            return None
    if torch.is_grad_enabled():
        return Eager.apply(_step, kernels, (cell,), *tensors)
    return kernels.forward(False, cell, *tensors)[0]
