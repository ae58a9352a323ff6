"""One step of a built-in cell."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.recording import recording
from recurra.kernels.traced import TracedCell
from recurra.ops.backends import backend_for
from recurra.ops.operation import PLAIN, needs_plain_pytorch
from recurra.ops.recurrences import ScanWeights, scan

_FLOAT = torch.float32


def step(cell: TracedCell, x: Tensor, *tensors: Any) -> Sequence[Tensor]:
    """The state after `x` (B, I), from torch.nn's two weights, its two biases or None, and the state's fields."""
    input_weight, recurrent_weight, input_bias, recurrent_bias, *state = tensors
    weights = ScanWeights(input_weight, input_bias, recurrent_weight[None], recurrent_bias)
    return scan(cell, x[:, None], weights, state, None, None)[1:]


@lru_cache(256)
def _plan(cell: TracedCell, shape: torch.Size, input_size: int, width: int) -> tuple[Callable[..., None], list] | None:
    """The kernel for an input of this shape, and the shapes that it takes for granted."""
    from recurra.kernels.cpu.step import stepping

    if len(shape) not in (1, 2) or shape[-1] != input_size:
        return None
    run, rows = stepping(cell, shape[:-1].numel(), input_size, width), cell.input_terms * width
    shapes = [shape, (rows, input_size), (rows, width), (rows,), (rows,), *[(*shape[:-1], width)] * len(cell.initial)]
    return run and (run, shapes)


def direct_step(cell: TracedCell, input_size: int, width: int, tensors: Sequence[Any]) -> list[Tensor] | None:
    """What `step` gives for a small, plain float32 call on a CPU that needs no gradient; None for any other call.

    `tensors` are the arguments of `step`, unchecked.
    """
    x = tensors[0]
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu or x.dtype is not _FLOAT:
        return None
    if needs_plain_pytorch(False) or recording.current or torch.is_autocast_enabled("cpu") or backend_for(x) != "cpu":
        return None
    plan, differentiating = _plan(cell, x.shape, input_size, width), torch.is_grad_enabled()
    if plan is None or len(tensors) not in (5, len(plan[1])):
        return None
    (run, shapes), addresses = plan, [0] * 13
    for index, tensor in enumerate(tensors):
        if tensor is None and index in (3, 4):
            continue
        if type(tensor) not in PLAIN or (differentiating and tensor.requires_grad) or tensor.shape != shapes[index]:
            return None
        if not (tensor.dtype is _FLOAT and tensor.is_cpu and tensor.is_contiguous()):
            return None
        addresses[index] = tensor.data_ptr()
    fields = []
    for index in range(9, 4 + len(shapes)):
        fields.append(field := torch.empty_like(tensors[5]) if addresses[5] else x.new_empty(shapes[5]))
        addresses[index] = field.data_ptr()
    run(*addresses)
    return fields
