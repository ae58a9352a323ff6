"""Dense linear maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra.kernels.cpu.dense import outer, project
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import FEW_ROWS
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.host import MULTIPLIES_BFLOAT16

NARROW_INPUTS = (1,)  # The weight.


def accepts(x: Tensor, weight: Tensor, bias: Tensor | None, lengths: Tensor | None) -> bool:
    """Float32 inputs may meet bfloat16 weights. Products in 16 bits are PyTorch's, where it is the faster."""
    if torch.is_autocast_enabled("cpu") or not weight.numel():
        return False
    if x.dtype == weight.dtype == torch.bfloat16:
        return not MULTIPLIES_BFLOAT16 or x.numel() <= FEW_ROWS * x.shape[-1]
    return x.dtype == torch.float32 and weight.dtype in (torch.float32, torch.bfloat16)


def forward(
    planner: Planner, training: bool, x: View, weight: View, bias: View | None, lengths: View | None
) -> tuple[Sequence[View], Sequence[View]]:
    y = planner.empty(*x.shape[:-1], weight.shape[0])
    project(planner, planner.rows(x), weight.mT, bias, lengths, planner.rows(y))
    return (y,), ()


def backward(
    planner: Planner,
    gradients: Sequence[View],
    tape: Sequence[View],
    needed: Sequence[bool],
    x: View,
    weight: View,
    bias: View | None,
    lengths: View | None,
) -> Sequence[View | None]:
    needs_dx, needs_d_weight, needs_d_bias, _ = needed
    dy, dx, d_weight, d_bias = planner.rows(gradients[0]), None, None, None
    dy = dy if dy.strides[1] == 1 else planner.contiguous(dy)  # Once, for both products.
    if needs_dx:
        dx = planner.empty(*x.shape)
        project(planner, dy, weight, None, lengths, planner.rows(dx))
    if needs_d_weight or needs_d_bias:
        d_weight, d_bias = outer(planner, dy[None], planner.rows(x)[None], lengths, needs_d_bias)
    return dx, d_weight and d_weight[0], d_bias and d_bias[0], None
