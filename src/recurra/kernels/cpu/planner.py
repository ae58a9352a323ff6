"""What an operation writes its plan with."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch

from recurra.kernels.cpu.copying import copy_array, sum_rows
from recurra.kernels.cpu.runtime import launch
from recurra.kernels.cpu.runtime.frames import ArrayKind
from recurra.kernels.cpu.runtime.kernel import Kernel
from recurra.kernels.cpu.runtime.plan import Call
from recurra.kernels.cpu.runtime.views import Extent, View, new_view

# Fewer multiplications than this do not pay for waking a thread.
_WORK_PER_THREAD = 100_000 if launch.openmp else 4_000_000
_COPY_WORK = 8  # What moving an element costs, in multiplications of a matrix product.
# A float32 sum of this many terms is good to about 1e-5, even if they all round the same way.
_TERMS_PER_SUM = 1024


class Planner:
    """Collects kernel calls on views, for a team of `threads`. Nothing runs and nothing is allocated.

    A call that touches only constant buffers goes into `setup`, to be run once. The others go into `calls`.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.setup: list[Call] = []
        self.calls: list[Call] = []
        self._stage = 0
        self._lane: int | None = None

    def threads_for(self, work: int, tasks: int = 1 << 30) -> int:
        """How many threads suit a job of about `work` multiplications that splits into at most `tasks` parts."""
        return max(1, min(self.threads, tasks, work // _WORK_PER_THREAD))

    def call(self, kernel: Kernel, threads: int, *arguments: Any) -> None:
        """Add a call. An input whose rows are not laid out as the kernel needs is copied first."""
        arguments = tuple(map(self._fitted, kernel.kinds, arguments))
        self._stage += self._lane is None
        call = Call(kernel, threads, arguments, self._stage, self._lane)
        (self.setup if all(buffer.constant for buffer in call.buffers()) else self.calls).append(call)

    def _fitted(self, kind: Any, value: Any) -> Any:
        if kind is list:
            return [self._fitted(ArrayKind(2), matrix) for matrix in value]
        if type(value) is not View:
            return value
        assert value.buffer.dtype is kind.dtype
        return self.contiguous(value) if kind.adjacent and value.strides[-1] != 1 and value.shape[-1] != 1 else value

    def side_by_side(self, count: int) -> Iterator[int]:
        """Count off lanes. The calls that are added meanwhile run on that lane's thread, beside the other lanes'."""
        threads, self.threads, self._stage = self.threads, 1, self._stage + 1
        for self._lane in range(count):
            yield self._lane
        self.threads, self._lane = threads, None

    def empty(
        self,
        *shape: Extent,
        dtype: torch.dtype = torch.float32,
        constant: bool = False,
        may_overwrite: View | None = None,
    ) -> View:
        return new_view(shape, dtype, constant, may_overwrite)

    def empty_like(self, x: View, width: int) -> View:
        """For a sequence `x` (B, T, ...), one that is `width` wide and whose first two axes lie the same way round."""
        (batch, steps, _), time_first = x.shape, x.strides[0] < x.strides[1]
        return self.empty(steps, batch, width).transpose(0, 1) if time_first else self.empty(batch, steps, width)

    def zeros(self, *shape: int) -> View:
        return self.sum([], shape)

    def sum(self, terms: Sequence[View], shape: Sequence[Extent]) -> View:
        """The sum of views that each have this shape, or a further first axis to be summed over."""
        out = self.empty(*shape, constant=bool(terms) and all(term.buffer.constant for term in terms))
        if out.numel():
            matrices = [self.reshape(term, (term.numel() // out.numel(), out.size)) for term in terms]
            work = _COPY_WORK * (out.numel() + sum(term.numel() for term in terms))
            self.call(sum_rows, self.threads_for(work), out.reshaped((out.size,)), matrices)
        return out

    def partial_sums(self, threads: int, terms: int, *shape: int) -> View:
        """Zeros (parts, *shape) for `threads` to add `terms` to, with enough parts that none loses precision."""
        return self.zeros(threads * math.ceil(terms / (threads * _TERMS_PER_SUM)), *shape)

    def total(self, parts: View) -> View:
        """The sum along the first axis."""
        return parts[0] if parts.shape[0] == 1 else self.sum([parts], parts.shape[1:])

    def copy(self, out: View, source: View) -> None:
        if not out.numel():
            return
        axes = _copied_axes(out, source)
        out, source = (
            x.strided([axis[0] for axis in axes], [axis[n] for axis in axes]) for n, x in ((1, out), (2, source))
        )
        for index in product(*map(range, out.shape[:-4])):
            self.call(copy_array, self.threads_for(_COPY_WORK * out[index].numel()), out[index], source[index])

    def contiguous(self, x: View) -> View:
        """A contiguous copy."""
        out = self.empty(*x.shape, constant=x.buffer.constant)
        self.copy(out, x)
        return out

    def reshape(self, x: View, shape: Sequence[Extent]) -> View:
        """As `torch.reshape`: a view if the strides allow one, and otherwise a copy."""
        return x.reshaped(shape) or self.reshape(self.contiguous(x), shape)

    def rows(self, x: View) -> View:
        """`x` as a matrix, keeping its last axis."""
        return self.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))

    def stack(self, parts: Sequence[View], axis: int = 0) -> View:
        shape, constant = parts[0].shape, all(part.buffer.constant for part in parts)
        out = self.empty(*shape[:axis], len(parts), *shape[axis:], constant=constant)
        for index, part in enumerate(parts):
            self.copy(out[(*[slice(None)] * axis, index)], part)
        return out


def _copied_axes(out: View, source: View) -> list[tuple[int, int, int]]:
    """As few axes as will do, each a size and the two strides. `out` runs along the last, `source` along one of two."""
    axes: list[tuple[int, int, int]] = []
    for size, to, of in sorted(zip(out.shape, out.strides, source.strides, strict=True), key=lambda axis: -axis[1]):
        if size != 1 and axes and axes[-1][1:] == (size * to, size * of):
            axes[-1] = axes[-1][0] * size, to, of
        elif size != 1:
            axes.append((size, to, of))
    last = axes.pop() if axes and axes[-1][1] == 1 else (1, 1, 1)
    return [*sorted(axes, key=lambda axis: axis[2] == 1), last]
