"""How PyTorch's operators are spelled in a program's primitives.

Operators not listed here go through PyTorch's own decompositions. Those take a second to import, so everything
that the built-in equations reach is listed.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from recurra.kernels.program import Value, as_value


class Unfusable(Exception):
    """The function does something that a pointwise program cannot."""


exp, sigmoid, where, eq = (partial(Value, name) for name in ("exp", "sigmoid", "where", "eq"))


def _power(x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value) and exponent.name == "constant":
        exponent = float(exponent.operands[0])
    if isinstance(exponent, Value):
        return _any_power(as_value(x), exponent)
    if exponent * 2 % 1:  # A negative base gives NaN, as it does in the gradient.
        return exp(Value("log", x) * exponent)
    if abs(exponent) > 16:
        raise Unfusable("a power above 16")
    if exponent < 0:
        return 1 / _power(x, -exponent)
    return math.prod([x] * int(exponent), start=Value("sqrt", x) if exponent % 1 else as_value(1))


def _any_power(x: Value, exponent: Value) -> Value:
    """A negative base has a power only if the exponent is whole, and then its sign is the exponent's parity."""
    size, half = exp(Value("log", Value("abs", x)) * exponent), exponent * 0.5
    signed = where(eq(Value("floor", half), half), size, where(eq(Value("floor", exponent), exponent), -size, math.nan))
    return where(eq(exponent, 0), 1, where(eq(x, 1), 1, where(x < 0, signed, size)))


def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Unfusable("rounded division")
    return x / y


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else Value("maximum", x, min)
    return x if max is None else Value("minimum", x, max)


def _logsigmoid_slope(x: Value) -> Value:
    small = exp(-Value("abs", x))  # The same exponential as the forward step's, so it is computed once.
    return where(x < 0, 1, small) / (1 + small)


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * Value("erf", x * math.sqrt(0.5))


def _gelu(x: Value, approximate: str = "none") -> Value:
    return x * _normal_cdf(x) if approximate == "none" else NotImplemented


def _gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Value:
    slope = _normal_cdf(x) + x * exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return gradient * slope if approximate == "none" else NotImplemented


_PRIMITIVES = ["neg", "abs", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sqrt", "floor"]
_COPIES = ["alias", "view_of", "clone", "detach", "lift_fresh", "_to_copy", "convert_element_type"]
# These leave the elements in order, and the tracer refuses a shape in which they would mean something else.
_COPIES += ["broadcast_in_dim", "expand", "squeeze", "unsqueeze", "view", "_unsafe_view"]

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(Value, name) for name in [*_PRIMITIVES, "maximum", "minimum", "where", "eq", "lt", "le"]},
    **{name: lambda x, *_, **__: x for name in _COPIES},
    "copy": lambda _, source, *__: source,
    "scalar_tensor": lambda number, **_: number,
    **{name: lambda _, number, **__: number for name in ("full", "full_like", "fill")},
    **{name: lambda *_, **__: 0 for name in ("zeros", "zeros_like", "new_zeros", "zero")},
    **{name: lambda *_, **__: 0 for name in ("empty", "empty_like", "empty_permuted", "empty_strided")},
    **{name: lambda *_, **__: 1 for name in ("ones", "ones_like", "new_ones")},
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": lambda x, y: x * y,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: _power(x, -0.5),
    "pow": _power,
    "ceil": lambda x: -Value("floor", -x),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: Value("log", x) * (1 / math.log(2)),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "ne": lambda x, y: 1 - eq(x, y),
    "logical_and": lambda x, y: where(x, y, 0),
    "logical_or": lambda x, y: where(x, 1, y),
    "logical_not": lambda x: eq(x, 0),
    "masked_fill": lambda x, mask, filling: where(mask, filling, x),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "relu": lambda x: _clamp(x, as_value(0)),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "log_sigmoid_forward": lambda x: (Value("logsigmoid", x), 0),
    "log_sigmoid_backward": lambda gradient, x, _: gradient * _logsigmoid_slope(x),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda gradient, x: gradient * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
}


# Takes a value, and whether to sum it or to find its largest element, over the axes that the operator names.
type Reduce = Callable[[Value, str], Value]


def _variance(reduce: Reduce, count: int, x: Value, correction: float) -> tuple[Value, Value]:
    mean = reduce(x, "row_sum") * (1 / count)
    offset, divisor = x - mean, count - correction
    return reduce(offset * offset, "row_sum") * (1 / divisor if divisor > 0 else math.inf), mean


# Each takes a `Reduce`, the number of elements that go into each result, the operand and any `correction`.
REDUCTION_RULES: dict[str, Callable[..., Any]] = {
    "sum": lambda reduce, count, x: reduce(x, "row_sum"),
    "mean": lambda reduce, count, x: reduce(x, "row_sum") * (1 / count),
    "amax": lambda reduce, count, x: reduce(x, "row_max"),
    "amin": lambda reduce, count, x: -reduce(-x, "row_max"),
    "var": lambda *arguments, **options: _variance(*arguments, **options)[0],
    "std": lambda *arguments, **options: Value("sqrt", _variance(*arguments, **options)[0]),
    "var_mean": _variance,
}
