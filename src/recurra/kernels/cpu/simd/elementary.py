"""Elementary functions of vectors: within a few units of float32 rounding, right at ±inf, and passing NaN on."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from recurra.kernels.cpu.simd.lanes import Lanes

# ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves round(x) + 127 in the lowest bits of a float32.
_ROUNDER = 1.5 * 2**23 + 127


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[Any]:
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return fitted.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _fit(function: Callable[[float], float], low: float, high: float, degree: int, x: Lanes) -> Lanes:
    """The polynomial that follows `function` from `low` to `high`, at `x`."""
    *lower, highest = _coefficients(function, low, high, degree)
    result = x.like(highest)
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return result


def _clamp(x: Lanes, low: float, high: float) -> Lanes:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """(s, r) with exp(x) = s·exp(r) and |r| ≤ ln 2 / 2, for x from −88, where s is 0, to 89, where it is inf."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    power = rounded - _ROUNDER
    return rounded.bitwise("shl", 23), x - power * _LN2_HIGH - power * _LN2_LOW


def _expm1_over(rest: Lanes) -> Lanes:
    """expm1(r) / r."""
    return _fit(lambda r: (math.expm1(r) - r) / r**2, -0.347, 0.348, 4, rest) * rest + 1


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """(s, p) with exp(x) = s·(1 + p)."""
    scale, rest = _reduce(x)
    return scale, _expm1_over(rest) * rest


def exp(x: Lanes) -> Lanes:
    scale, fraction = _split_exp(_clamp(x, -88, 89))
    return scale * (fraction + 1)


def expm1(x: Lanes) -> Lanes:
    scale, fraction = _split_exp(_clamp(x, -88, 88))
    return (x > 88).select(math.inf, scale * fraction + (scale - 1))


def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp(-x))


def tanh(x: Lanes) -> Lanes:
    scale, fraction = _split_exp(_clamp(x + x, -20, 20))
    rise = scale * fraction + (scale - 1)
    return rise / (rise + 2)


def logsigmoid(x: Lanes) -> Lanes:
    small = exp(-abs(x))
    return (x < 0).select(x, 0) - small * _fit(lambda z: math.log1p(z) / z, 0, 1, 8, small)


def log(x: Lanes) -> Lanes:
    # Shifting the bits by those of √½ splits x into 2^power and a mantissa between √½ and √2.
    shifted = x.bitwise("add", 0x3F800000 - 0x3F3504F3)
    power = shifted.bitwise("lshr", 23).bitwise("or_", 0x4B000000) - (2**23 + 127)
    mantissa = shifted.bitwise("and_", 0x007FFFFF).bitwise("add", 0x3F3504F3)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _fit(lambda square: 2 * math.atanh(square**0.5) / square**0.5, 0, 0.03, 3, ratio * ratio)
    result = (x < math.inf).select(ratio * series + power * math.log(2), x)
    return (x <= 0).select(x.equals(0).select(-math.inf, math.nan), result)


def log1p(x: Lanes) -> Lanes:
    rounded = 1 + x
    return log(rounded) + (abs(x) < 1).select((x - (rounded - 1)) / rounded, 0)


def erf(x: Lanes) -> Lanes:
    size = _clamp(abs(x), 0, 4)
    near = size * _fit(lambda square: math.erf(square**0.5) / square**0.5, 0, 1, 6, size * size)
    far = 1 - exp(_fit(lambda s: math.log(math.erfc(s + 2.5)), -1.5, 1.5, 9, size - 2.5))
    return (size < 1).select(near, far).intrinsic("copysign", x)


def where(condition: Lanes, chosen: Any, otherwise: Any) -> Lanes:
    return condition.select(chosen, otherwise)


def maximum(x: Lanes, y: Lanes) -> Lanes:
    return x.equals(x).select((x > y).select(x, y), x)


def minimum(x: Lanes, y: Lanes) -> Lanes:
    return x.equals(x).select((x < y).select(x, y), x)


PRIMITIVES: dict[str, Callable[..., Lanes]] = {
    **{f.__name__: f for f in (exp, expm1, sigmoid, tanh, logsigmoid, log, log1p, erf, where, maximum, minimum)},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le")},
    "div": operator.truediv,
    "eq": Lanes.equals,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
}
