"""Block-diagonal linear maps."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra.kernels.cpu.dense import outer, project
from recurra.kernels.cpu.runtime.memory import empty
from recurra.kernels.cpu.tensors import like


def _by_group(groups: int, x: Tensor) -> Tensor:
    return x.reshape(-1, groups, x.shape[-1] // groups).transpose(0, 1)


def forward(training: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    groups, outputs, _ = weight.shape
    y, bias = empty(*x.shape[:-1], groups * outputs), None if bias is None else bias.reshape(groups, outputs)
    project(_by_group(groups, x), weight.mT, bias, None, _by_group(groups, y))
    return (like(y, x),), ()


def backward(gradients: Sequence[Tensor], tape: Any, needed: Any, x: Tensor, weight: Tensor, bias: Any) -> Any:
    dy, dx = _by_group(len(weight), gradients[0]), empty(*x.shape)
    project(dy, weight, None, None, _by_group(len(weight), dx))
    d_weight, d_bias = outer(dy, _by_group(len(weight), x), None, needed[2])
    return dx, d_weight, None if d_bias is None else d_bias.flatten()
