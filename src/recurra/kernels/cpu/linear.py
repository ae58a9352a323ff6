"""Dense linear maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.cpu.dense import outer, project
from recurra.kernels.cpu.runtime.memory import empty
from recurra.kernels.cpu.tensors import as_rows


def accepts(x: Tensor, weight: Tensor, *_: Any) -> bool:
    """Products in 16 bits are PyTorch's; float32 inputs may meet bfloat16 weights."""
    wide = x.dtype == torch.float32 and weight.dtype in (torch.float32, torch.bfloat16)
    return wide and weight.numel() > 0 and not torch.is_autocast_enabled("cpu")


def forward(training: bool, x: Tensor, weight: Tensor, bias: Tensor | None, lengths: Tensor | None) -> Any:
    y = empty(*x.shape[:-1], weight.shape[0])
    project(as_rows(x), weight.t(), bias, lengths, as_rows(y))
    return (y,), ()


def backward(
    gradients: Sequence[Tensor], tape: Any, needed: Any, x: Tensor, weight: Tensor, bias: Any, lengths: Any
) -> Any:
    dy, dx = as_rows(gradients[0]).contiguous(), None
    if needed[0]:
        dx = empty(*x.shape)
        project(dy, weight, None, lengths, as_rows(dx))
    sums = outer(dy[None], as_rows(x)[None], lengths, needed[2]) if needed[1] or needed[2] else (None, None)
    return dx, *(None if total is None else total[0] for total in sums), None
