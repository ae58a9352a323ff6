"""Checked calls of the operations around the recurrences; `recurra.kernels.reference.layers` defines them."""

from collections.abc import Sequence

from torch import Tensor

from recurra.kernels.traced import TracedMap
from recurra.ops.checks import check_padding, check_shape, describe
from recurra.ops.operation import Operation


def _width(x: Tensor) -> int:
    if not isinstance(x, Tensor) or not x.is_floating_point() or not x.ndim:
        raise TypeError(f"the input must be a floating-point tensor with at least one axis, got {describe(x)}")
    return x.shape[-1]


def _check_bias(bias: Tensor | None, width: int) -> None:
    if bias is not None:
        check_shape("the bias", bias, (width,))


def _check_linear(x: Tensor, weight: Tensor, bias: Tensor | None, lengths: Tensor | None) -> None:
    check_shape("the weight", weight, ("out", _width(x)))
    _check_bias(bias, weight.shape[0])
    if lengths is not None:
        if not isinstance(lengths, Tensor) or lengths.ndim != 1 or lengths.is_floating_point():
            raise TypeError(f"lengths must be an integer tensor of shape (B,), got {describe(lengths)}")
        check_shape("x", x, (lengths.shape[0], "T", "I"))


_linear = Operation("linear", _check_linear, lambda x, weight, *_: [(*x.shape[:-1], weight.shape[0])], pooled=True)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, lengths: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`. Given int64 `lengths` (B,), x is (B, T, I); padding is skipped and gives 0."""
    return _linear((), x, weight, bias, lengths)[0]


def _check_block_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_shape("the weight", weight, ("blocks", "out", "in"))
    if weight.shape[0] * weight.shape[2] != _width(x):
        raise ValueError(f"a weight of shape {tuple(weight.shape)} does not fit an input of shape {tuple(x.shape)}")
    _check_bias(bias, weight.shape[0] * weight.shape[1])


_block_linear = Operation(
    "block_linear",
    _check_block_linear,
    lambda x, weight, _: [(*x.shape[:-1], weight.shape[0] * weight.shape[1])],
    pooled=True,
)


def block_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _block_linear((), x, weight, bias)[0]


def _check_query_key_value(
    convolved: Tensor, x: Tensor, query: Tensor, key: Tensor, value: Tensor, gate_weight: Tensor, gate_bias: Tensor
) -> None:
    width = _width(x)
    check_shape("the convolved input", convolved, tuple(x.shape))
    for weight in (query, key, value):
        check_shape("the weight", weight, ("blocks", 4, 4))
        _check_block_linear(x, weight, None)
    check_shape("the gates' weight", gate_weight, ("gates", 3 * width))
    check_shape("the gates' bias", gate_bias, (gate_weight.shape[0],))


_query_key_value = Operation(
    "query_key_value",
    _check_query_key_value,
    lambda x, *rest: [x.shape] * 3 + [(*x.shape[:-1], len(rest[-1]))],
    sequences=4,
    pooled=True,
)


def query_key_value(
    convolved: Tensor, x: Tensor, maps: Sequence[Tensor], gate_weight: Tensor, gate_bias: Tensor
) -> Sequence[Tensor]:
    """For three maps whose blocks are 4 × 4."""
    return _query_key_value((), convolved, x, *maps, gate_weight, gate_bias)


def _check_norm(groups: int, centre: bool, eps: float, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_shape("the norm's weight", weight, (_width(x),))
    _check_bias(bias, x.shape[-1])
    if groups < 1 or x.shape[-1] % groups:
        raise ValueError(f"the norm's width must be a multiple of its groups, got {x.shape[-1]} and {groups}")


_norm = Operation("norm", _check_norm, lambda groups, centre, eps, x, *_: [x.shape])


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, centre: bool, eps: float) -> Tensor:
    return _norm((groups, centre, eps), x, weight, bias)[0]


def _check_pointwise(traced: TracedMap, *operands: Tensor) -> None:
    shape = (*operands[0].shape[:-1], _width(operands[0]))
    for index, operand in enumerate(operands):
        check_shape("an operand", operand, shape if index < traced.inputs else shape[-1:])


_pointwise = Operation("pointwise", _check_pointwise, lambda traced, x, *_: [x.shape])


def pointwise(traced: TracedMap, *operands: Tensor) -> Tensor:
    return _pointwise((traced,), *operands)[0]


def _check_causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None, resets: Tensor | None, history: Tensor | None
) -> None:
    check_shape("the convolution's input", x, ("B", "T", "D"))
    check_shape("the convolution's weight", weight, (x.shape[2], "K"))
    _check_bias(bias, x.shape[2])
    check_padding(x.shape[:2], lengths, resets)
    if not weight.shape[1]:
        raise ValueError(f"the convolution's weight needs at least one tap, got shape {tuple(weight.shape)}")
    if history is not None:
        check_shape("the state's history", history, (x.shape[0], weight.shape[1] - 1, x.shape[2]))


_causal_conv = Operation(
    "causal_conv",
    _check_causal_conv,
    lambda x, weight, *_: [x.shape, (x.shape[0], weight.shape[1] - 1, x.shape[2])],
    pooled=True,
)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor, history: Tensor | None, lengths: Tensor | None, resets: Tensor | None
) -> Sequence[Tensor]:
    """The outputs, and the history to carry on from."""
    return _causal_conv((), x, weight, bias, lengths, resets, history)
