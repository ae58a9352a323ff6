"""The operations around the recurrences."""

import torch
from torch import Tensor
from torch.nn import functional

from recurra.kernels.reference.sequences import choose, fill_padding, real_resets, state_dtype
from recurra.kernels.traced import TracedMap


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, lengths: Tensor | None) -> tuple[Tensor]:
    """`x @ weight.T + bias`. With `lengths`, x is (B, T, I) and padded steps give 0."""
    if x.dtype == torch.float32 and weight.dtype == torch.bfloat16:  # Weights kept narrow to be read faster.
        weight, bias = weight.float(), None if bias is None else bias.float()
    return (fill_padding(functional.linear(fill_padding(x, lengths), weight, bias), lengths),)


def block_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor]:
    """A block-diagonal map: slice g of the last axis goes through `weight[g]`, which is (out, in)."""
    slices = torch.unflatten(x, -1, (weight.shape[0], weight.shape[2]))
    y = torch.einsum("...gi,goi->...go", slices, weight).flatten(-2)
    return (y if bias is None else y + bias.to(y.dtype),)


def query_key_value(
    convolved: Tensor, x: Tensor, query: Tensor, key: Tensor, value: Tensor, gate_weight: Tensor, gate_bias: Tensor
) -> tuple[Tensor, ...]:
    """q and k from `convolved` and v from `x`, by three block-diagonal weights; then a linear map of all three."""
    qkv = [block_linear(*pair, None)[0] for pair in ((convolved, query), (convolved, key), (x, value))]
    return *qkv, linear(torch.cat(qkv, -1), gate_weight, gate_bias, None)[0]


def norm(groups: int, centre: bool, eps: float, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor]:
    """Layer norm, or RMS norm if not `centre`, over each of `groups` slices of the last axis."""
    width = x.shape[-1] // groups
    slices = torch.unflatten(x.to(state_dtype(x)), -1, (groups, width))
    if centre:
        slices = slices - slices.mean(-1, keepdim=True)
    y = (slices * torch.rsqrt(slices.square().mean(-1, keepdim=True) + eps)).flatten(-2) * weight
    return ((y if bias is None else y + bias).to(x.dtype),)


def pointwise(traced: TracedMap, *tensors: Tensor) -> tuple[Tensor]:
    return (traced.function(*tensors, *traced.constants).to(tensors[0].dtype),)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None, resets: Tensor | None, history: Tensor | None
) -> tuple[Tensor, Tensor]:
    """SiLU of a depthwise convolution of `x` (B, T, D) by `weight` (D, K), and the last K − 1 inputs.

    The last tap meets the current step, and `history` (B, K − 1, D) stands before the first.
    """
    (batch, steps, width), past = x.shape, weight.shape[1] - 1
    dtype = state_dtype(x)
    history = x.new_zeros(batch, past, width, dtype=dtype) if history is None else history.to(dtype)
    inputs = torch.cat([history, fill_padding(x, lengths).to(dtype)], 1)
    taps = [inputs[:, tap : tap + steps] for tap in range(past + 1)]
    rows = torch.arange(batch, device=x.device)[:, None]
    ends = rows.new_full((batch, 1), steps) if lengths is None else lengths[:, None]
    last = ends + torch.arange(past, device=x.device)
    history = inputs[:, steps:].clone() if lengths is None else inputs[rows, last]
    resets = real_resets(resets, lengths)
    if resets is not None:
        document = functional.pad(resets.cumsum(1), (past, 0))
        taps = [choose(document[:, tap : tap + steps] == document[:, past:], taps[tap], 0) for tap in range(past + 1)]
        history = choose(document[rows, last] == document[:, -1:], history, 0)
    y = bias
    for tap, values in enumerate(taps):
        y = y + values * weight[:, tap]
    return fill_padding(functional.silu(y), lengths).to(x.dtype), history
