"""mLSTM's gating, stabiliser and read-out, for every backend.

With an input gate exp(i) and a forget gate f, the recurrence is

    C′ = f C + exp(i) k vᵀ        n′ = f n + exp(i) k        h = qᵀC′ / max(|q·n′|, 1)

To stay finite, C and n are stored divided by exp(m). The stabiliser m is the least number, not below 0, that keeps
the factors of a step at most 1. It cancels in h, so it is a constant under differentiation.

The functions here are PyTorch as they stand, and `compiled_with` makes them of Numba's or Triton's primitives. They
have one rule for NaN: it passes through every `maximum`.

Each backend keeps two things to itself, because they follow from how it multiplies matrices:

- The weight of one step at a later one. The CPU finds m step by step and multiplies the factors. PyTorch and Triton
  take a whole chunk at once, so they sum the log forget gates over each segment and take m as a running maximum.
- Keeping NaN from earlier steps, which 0 × NaN in a chunk's product would reach. The CPU ends the chunk there. The
  others have chunks of a fixed size, so they leave the step out of the product and put its NaN back afterwards.
"""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace

import torch
from torch import Tensor, where

EPSILON = 1e-6
constant = Tensor.detach


def maximum(x: Tensor, y: Tensor | float) -> Tensor:
    return torch.maximum(x, y) if isinstance(y, Tensor) else x.clamp(min=y)


def stabiliser(i: Tensor, carried: Tensor) -> Tensor:
    """A step's m. `carried` is its log forget gate plus the m before it. Without the 0, exp(−m) could overflow."""
    return constant(maximum(maximum(i, 0.0), carried))


def gate(i: Tensor, log_f: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logarithms of `keep` and `write` in C′ = keep·C + write·k vᵀ, and the next m."""
    carried = log_f + m
    next_m = stabiliser(i, carried)
    return carried - next_m, i - next_m, next_m


def divisor(normaliser: Tensor, floor: Tensor) -> Tensor:
    """What qᵀC is divided by, given q·n. The `floor` is exp(−m), which is what the recurrence's 1 has become."""
    return maximum(abs(normaliser), floor) + EPSILON


def divisor_slope(normaliser: Tensor, floor: Tensor) -> Tensor:
    """The derivative of `divisor` by the normaliser, for the backward passes that are written by hand."""
    return where(abs(normaliser) > floor, where(normaliser < 0, -1.0, 1.0), 0.0)


def compiled_with(compiler: Callable[[FunctionType], object], **primitives: object) -> SimpleNamespace:
    """The four equations as `compiler` makes them, with `primitives` for `maximum`, `where` and the other names."""
    names = globals() | primitives
    equations = [stabiliser, gate, divisor, divisor_slope]
    compiled = {equation.__name__: compiler(FunctionType(equation.__code__, names)) for equation in equations}
    names.update(compiled)  # They call each other.
    return SimpleNamespace(**compiled)
