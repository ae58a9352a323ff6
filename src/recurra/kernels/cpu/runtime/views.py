"""Buffers and strided views of them, which stand for tensors while a call is planned. They have no addresses."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

type Sizes = tuple[int, int, int, int]  # 1, B, T and B·T.


def sizes_of(batch: int, steps: int) -> Sizes:
    return 1, batch, steps, batch * steps


@dataclass(slots=True)
class Dynamic:
    """A size, stride or offset that depends on the batch size B and the length T, which each launch binds.

    It has no order and cannot be divided, so a plan cannot come to depend on it by accident.

    Attributes:
        factors: What it has of 1, of B, of T and of B·T.
        limits: The most that those can be.
    """

    factors: tuple[int, ...]
    limits: Sizes

    def __add__(self, other: "Extent") -> "Dynamic":
        factors = other.factors if type(other) is Dynamic else (other, 0, 0, 0)
        return Dynamic(tuple(map(operator.add, self.factors, factors)), self.limits)

    def __mul__(self, other: "Extent") -> "Extent":
        one, batch, steps, tokens = self.factors
        if type(other) is not Dynamic:
            return other and Dynamic((one * other, batch * other, steps * other, tokens * other), self.limits)
        other_one, other_batch, other_steps, other_tokens = other.factors
        assert not (tokens or other_tokens or (batch and other_batch) or (steps and other_steps))
        cross = batch * other_steps + steps * other_batch
        factors = one * other_one, one * other_batch + batch * other_one, one * other_steps + steps * other_one, cross
        return Dynamic(factors, self.limits)

    __radd__, __rmul__ = __add__, __mul__


Extent = Any  # An int, or a Dynamic.


def dynamic_sizes(batch: int, steps: int) -> tuple[Extent, Extent]:
    """B and T for a plan that serves all the sizes with as many bits as these. Only 1 has one bit."""
    limits = sizes_of((1 << batch.bit_length()) - 1, (1 << steps.bit_length()) - 1)
    return (1 if batch == 1 else Dynamic((0, 1, 0, 0), limits)), (1 if steps == 1 else Dynamic((0, 0, 1, 0), limits))


def at(extent: Extent, sizes: Sizes) -> int:
    return sum(map(operator.mul, extent.factors, sizes)) if type(extent) is Dynamic else extent


def at_most(extent: Extent) -> int:
    return at(extent, extent.limits) if type(extent) is Dynamic else extent


def typical(size: Extent) -> int:
    """What to base a plan's choices on, for B or T: the middle of the sizes that it serves."""
    return (3 * at_most(size) + 1) // 4 if type(size) is Dynamic else size


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory that a plan names.

    Attributes:
        size: How many elements it holds.
        constant: Whether it holds the same at every launch, so that it need be filled only once.
        may_overwrite: An input whose place it may take, because its kernel reads each element before writing it.
    """

    size: int
    dtype: torch.dtype = torch.float32
    constant: bool = False
    may_overwrite: "View | None" = None


def contiguous_strides(shape: Sequence[Extent]) -> tuple[Extent, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return tuple(reversed(strides))


@dataclass(slots=True)
class View:
    """Part of a buffer, with the few methods of a tensor that planning needs. Offsets and strides count elements."""

    buffer: Buffer
    offset: Extent
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> "View":
        return self.transpose(-2, -1)

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    def numel(self) -> int:
        """The most elements that it can have."""
        return at_most(math.prod(self.shape))

    def permute(self, *axes: int) -> "View":
        shape, strides = ([extents[axis] for axis in axes] for extents in (self.shape, self.strides))
        return self.strided(shape, strides)

    def transpose(self, first: int, second: int) -> "View":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(*axes)

    def strided(self, shape: Sequence[Extent], strides: Sequence[Extent], shift: Extent = 0) -> "View":
        """Another view of the same buffer, starting `shift` elements further on."""
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides))

    def expand(self, shape: Sequence[int]) -> "View":
        padded = self[(None,) * (len(shape) - self.ndim)]
        axes = zip(padded.shape, padded.strides, shape, strict=True)
        return self.strided(shape, [stride if size == wanted else 0 for size, stride, wanted in axes])

    def __getitem__(self, index: Any) -> "View":
        """Index by integers, slices of step 1 and None."""
        shape, strides, shift, axis = [], [], 0, 0
        for item in index if type(index) is tuple else (index,):
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            size, stride, axis = self.shape[axis], self.strides[axis], axis + 1
            if type(item) is int:
                shift += item % size * stride
                continue
            if item != slice(None):
                start, stop, _ = item.indices(size)
                shift, size = shift + start * stride, stop - start
            shape.append(size)
            strides.append(stride)
        return self.strided((*shape, *self.shape[axis:]), (*strides, *self.strides[axis:]), shift)

    def reshaped(self, shape: Sequence[Extent]) -> "View | None":
        """The same elements in another shape, or None if the strides do not allow it."""
        if self.strides == contiguous_strides(self.shape) or not self.numel():
            return self.strided(shape, contiguous_strides(shape))
        runs, strides = _runs(self), []
        left, stride = 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.strided(shape, strides[::-1])

    def fills_buffer(self) -> bool:
        """Whether it has each element of its buffer exactly once, so that a tensor of its layout can be the buffer."""
        if self.strides == contiguous_strides(self.shape):
            return self.offset == 0 and self.numel() == self.buffer.size
        axes = sorted((at_most(stride), at_most(size)) for size, stride in zip(self.shape, self.strides, strict=True))
        expected = 1
        for stride, size in axes:
            if size > 1 and stride != expected:
                return False
            expected *= size
        return self.offset == 0 and expected == self.buffer.size


def _runs(view: View) -> list[tuple[int, int]]:
    """The sizes and strides of the view's axes, with neighbours merged wherever one continues the other."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    return runs


def new_view(
    shape: Sequence[Extent],
    dtype: torch.dtype = torch.float32,
    constant: bool = False,
    may_overwrite: View | None = None,
) -> View:
    """The contiguous view of a new buffer."""
    buffer = Buffer(at_most(math.prod(shape)), dtype, constant, may_overwrite)
    return View(buffer, 0, tuple(shape), contiguous_strides(shape))
