"""Small conversions that the operations share."""

from typing import Any

from torch import Tensor

from recurra.kernels.cpu.simd.vectors import Array, inlined


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, keeping its last axis."""
    return x.reshape(-1, x.shape[-1])


def like(y: Tensor, x: Tensor) -> Tensor:
    """`y` in the dtype of `x`."""
    return y if y.dtype == x.dtype else y.to(x.dtype)


def summed(parts: Tensor | None) -> Any:
    """The total of the threads' partial sums, which lie along the first axis."""
    if parts is None:
        return None
    return parts[0] if len(parts) == 1 else parts[0] + parts[1] if len(parts) == 2 else parts.sum(0)


@inlined
def length_of(lengths: Array, row: int, steps: int) -> int:
    """How many steps of a row are real. Bounded here too, as a compiled graph may check the lengths later."""
    return min(max(lengths[row], 0), steps) if lengths.size else steps
