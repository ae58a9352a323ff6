"""The private parts of PyTorch that make calls cheap. Each has a public stand-in, in case a release drops it."""

from collections.abc import Callable, Sequence
from operator import is_

import torch
from torch import Tensor

type Extents = Sequence[Sequence[int | None]]  # For each tensor, each axis's size or stride; None admits any.

_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def tensor_guard(tensors: Sequence[Tensor], sizes: Extents, strides: Extents) -> Callable[..., bool]:
    """A test that as many tensors are like these in all but their values and addresses."""
    first = {id(x): index for index, x in reversed(list(enumerate(tensors)))}
    distinct, sources = sorted(first.values()), [first[id(x)] for x in tensors]
    if hasattr(_guards, "TensorGuards") and all(sizes[n] == size for n, size in zip(sources, sizes, strict=True)):
        check = _guards.TensorGuards(  # type: ignore[union-attr]
            *[tensors[n] for n in distinct],
            dynamic_dims_sizes=[sizes[n] for n in distinct],
            dynamic_dims_strides=[strides[n] for n in distinct],
        ).check

        def with_repeats(*given: Tensor) -> bool:
            """PyTorch's guard fails on seeing one tensor twice, as in a state of (zeros, zeros)."""
            return all(map(is_, given, [given[n] for n in sources])) and check(*[given[n] for n in distinct])

        return check if len(distinct) == len(tensors) else with_repeats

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
