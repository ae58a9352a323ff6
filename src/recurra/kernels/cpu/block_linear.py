"""Block-diagonal linear maps."""

from collections.abc import Sequence

from recurra.kernels.cpu.dense import outer, project
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime.views import View


def _by_group(planner: Planner, groups: int, x: View) -> View:
    return planner.reshape(x, (x.numel() // x.shape[-1], groups, x.shape[-1] // groups)).transpose(0, 1)


def forward(
    planner: Planner, training: bool, x: View, weight: View, bias: View | None
) -> tuple[Sequence[View], Sequence[View]]:
    groups, outputs, _ = weight.shape
    y, bias = planner.empty(*x.shape[:-1], groups * outputs), bias and planner.reshape(bias, (groups, outputs))
    project(planner, _by_group(planner, groups, x), weight.mT, bias, None, _by_group(planner, groups, y))
    return (y,), ()


def backward(
    planner: Planner,
    gradients: Sequence[View],
    tape: Sequence[View],
    needed: Sequence[bool],
    x: View,
    weight: View,
    bias: View | None,
) -> Sequence[View | None]:
    groups, (_, _, needs_d_bias) = weight.shape[0], needed
    dy, dx = _by_group(planner, groups, gradients[0]), planner.empty(*x.shape)
    project(planner, dy, weight, None, None, _by_group(planner, groups, dx))
    d_weight, d_bias = outer(planner, dy, _by_group(planner, groups, x), None, needs_d_bias)
    return dx, d_weight, d_bias and planner.reshape(d_bias, (d_bias.numel(),))
