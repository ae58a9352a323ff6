"""Checked calls of the operations around the recurrences; `recurra.kernels.reference.layers` defines them."""

from collections.abc import Sequence

from torch import Tensor

from recurra.kernels.traced import TracedMap
from recurra.ops.checks import check_shape
from recurra.ops.operation import Operation

_linear = Operation("linear", lambda x, weight, *_: [(*x.shape[:-1], weight.shape[0])])
_block_linear = Operation("block_linear", lambda x, weight, _: [(*x.shape[:-1], weight.shape[0] * weight.shape[1])])
_query_key_value = Operation(
    "query_key_value", lambda x, *rest: [x.shape] * 3 + [(*x.shape[:-1], len(rest[-1]))], sequences=4
)
_norm = Operation("norm", lambda groups, centre, eps, x, *_: [x.shape])
_pointwise = Operation("pointwise", lambda traced, x, *_: [x.shape])
_causal_conv = Operation("causal_conv", lambda x, weight, *_: [x.shape, (x.shape[0], weight.shape[1] - 1, x.shape[2])])


def _check_bias(bias: Tensor | None, width: int) -> None:
    if bias is not None:
        check_shape("the bias", bias, (width,))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, lengths: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`. Given int64 `lengths` (B,), x is (B, T, I); padding is skipped and gives 0."""
    check_shape("the weight", weight, ("out", x.shape[-1]))
    _check_bias(bias, weight.shape[0])
    if lengths is not None:
        check_shape("x", x, (lengths.numel(), "T", "I"))
    return _linear((), x, weight, bias, lengths)[0]


def block_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_shape("the weight", weight, ("blocks", "out", x.shape[-1] / weight.shape[0]))  # type: ignore[arg-type]
    _check_bias(bias, weight.shape[0] * weight.shape[1])
    return _block_linear((), x, weight, bias)[0]


def query_key_value(
    convolved: Tensor, x: Tensor, maps: Sequence[Tensor], gate_weight: Tensor, gate_bias: Tensor
) -> Sequence[Tensor]:
    width, size = x.shape[-1], maps[0].shape[-1]
    check_shape("the convolved input", convolved, tuple(x.shape))
    for weight in maps:
        check_shape("the weight", weight, (width / size, size, size))  # type: ignore[arg-type]
    check_shape("the gates' weight", gate_weight, ("gates", 3 * width))
    _check_bias(gate_bias, gate_weight.shape[0])
    return _query_key_value((), convolved, x, *maps, gate_weight, gate_bias)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, centre: bool, eps: float) -> Tensor:
    check_shape("the norm's weight", weight, (x.shape[-1],))
    _check_bias(bias, x.shape[-1])
    return _norm((groups, centre, eps), x, weight, bias)[0]


def pointwise(traced: TracedMap, *tensors: Tensor) -> Tensor:
    shape = tuple(tensors[0].shape)
    for index in range(1, len(tensors)):
        check_shape("an operand", tensors[index], shape if index < traced.inputs else shape[-1:])
    return _pointwise((traced,), *tensors)[0]


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor, history: Tensor | None, lengths: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_shape("the convolution's weight", weight, (x.shape[2], "K"))
    _check_bias(bias, x.shape[2])
    if history is not None:
        check_shape("the state's history", history, (x.shape[0], weight.shape[1] - 1, x.shape[2]))
    y, history = _causal_conv((), x, weight, bias, lengths, resets, history)
    return y, history
