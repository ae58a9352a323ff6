# mypy: allow-untyped-defs
"""Arithmetic inside kernels. Its formulas are its own, so that Triton's interpreter tests those that a GPU runs."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))


@triton.jit
def product(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b` in float32, at the precision of the narrower operand. PRECISION is that of float32 operands."""
    if INTERPRETED:  # The interpreter multiplies bfloat16's bits as integers.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype != b.dtype:  # TF32 has float16's digits and float32's range.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32")
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def scaled(x, factor):
    """`x * factor`, in which a factor of 0 also clears NaN."""
    return tl.where(factor != 0, x * factor, 0.0)


@triton.jit
def maximum(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x, y):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def exp(x):
    """A GPU flushes subnormal results to 0, which takes it half the instructions."""
    return tl.exp(x) if INTERPRETED else libdevice.fast_expf(x)


@triton.jit
def _quotient(x, y):
    """For a `y` that is not subnormal, and a result that may be flushed likewise."""
    return x / y if INTERPRETED else libdevice.fast_dividef(x, y)


@triton.jit
def expm1(x):
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return tl.where(tl.abs(x) < 0.35, x * series, exp(x) - 1)


@triton.jit
def log1p(x):
    rounded = 1 + x  # The quotient below undoes this rounding.
    return tl.where((rounded == 1) | (x == INF), x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def tanh(x):
    drop = expm1(-2 * tl.abs(x))
    return _quotient(tl.where(x < 0, drop, -drop), drop + 2)


@triton.jit
def sigmoid(x):
    return _quotient(tl.full(x.shape, 1.0, tl.float32), 1 + exp(-x))


@triton.jit
def logsigmoid(x):
    return tl.where(x < 0, x, 0.0) - log1p(exp(-tl.abs(x)))


@triton.jit
def _units(x, WIDTH: tl.constexpr, padding):
    return tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x, padding)


@triton.jit
def row_sum(x, WIDTH: tl.constexpr):
    """For a tile that holds whole rows of WIDTH units."""
    return tl.broadcast_to(tl.sum(_units(x, WIDTH, 0.0), 1)[:, None], x.shape)


@triton.jit
def row_max(x, WIDTH: tl.constexpr):
    """Triton's own passes over NaN, which the sum brings back."""
    return tl.max(_units(x, WIDTH, -INF), 1)[:, None] + row_sum(tl.where(x == x, 0.0, x), WIDTH)
