"""The private parts of PyTorch that make calls cheap. Each has a public stand-in, in case a release drops it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Extents = Sequence[Sequence[int | None]]  # For each tensor, each axis's size or stride; None admits any.

_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def tensor_guard(tensors: Sequence[Tensor], sizes: Extents, strides: Extents) -> Callable[..., bool]:
    """A test that as many tensors are like these in all but their values and addresses."""
    if hasattr(_guards, "TensorGuards"):
        return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check

    def traits(x: Tensor) -> tuple:
        return type(x), x.dtype, x.device, x.layout, x.ndim, x.requires_grad, x.is_neg()

    expected = [(traits(x), (*size, *stride)) for x, size, stride in zip(tensors, sizes, strides, strict=True)]
    return lambda *given: all(
        isinstance(x, Tensor)
        and traits(x) == kind
        and all(wanted in (None, found) for wanted, found in zip(extents, (*x.shape, *x.stride()), strict=True))
        for x, (kind, extents) in zip(given, expected, strict=True)
    )


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


empty_strided = getattr(_guards, "_empty_strided_cpu", _empty_strided)
