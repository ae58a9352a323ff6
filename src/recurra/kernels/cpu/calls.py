"""A planned call: a plan, with the guard that says which tensors it serves and the outputs that it allocates."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime import memory
from recurra.kernels.cpu.runtime.launch import Launcher
from recurra.kernels.cpu.runtime.plan import FIRST_TENSOR, Place, make_plan
from recurra.kernels.cpu.runtime.views import Buffer, Dynamic, Extent, Sizes, View, at, at_most, new_view, sizes_of
from recurra.torch_internals import empty_strided, tensor_guard

_FLOAT = torch.float32
type Shape = tuple[Extent, ...]


def _kernel_dtype(tensor: Tensor, narrow: bool) -> torch.dtype:
    if tensor.dtype == torch.bool or (narrow and tensor.dtype == torch.bfloat16):
        return tensor.dtype
    return torch.float32 if tensor.is_floating_point() else torch.int64


def own_buffers(planner: Planner, outputs: Sequence[View | None], taken: Collection[Buffer]) -> list[View | None]:
    """The outputs, each filling a buffer of its own, so that no two tensors that are returned share memory."""
    used, results = set(taken), []
    for view in outputs:
        if view and (view.buffer in used or view.buffer.constant or not view.fills_buffer()):
            source, view = view, planner.empty(*view.shape)
            planner.copy(view, source)
        used |= {view.buffer} if view else set()
        results.append(view)
    return results


def _is_dynamic(shape: Shape) -> bool:
    return Dynamic in map(type, shape)


class _Sized(NamedTuple):
    """What a plan comes to at one batch size and length."""

    sizes: Sizes
    dynamic_inputs: list[tuple[int, tuple[int, ...]]]  # The position and the shape of each.
    allocations: list[tuple[Callable[..., Tensor], tuple[int, ...], tuple[int, ...]]]


def _sized(inputs: Sequence[View], results: Sequence[View], pooled: bool, first_shape: Sequence[int]) -> _Sized | None:
    """For a first input of this shape, or None if that is too large for the plan."""
    batch = steps = 1
    for extent, size in zip(inputs[0].shape, first_shape, strict=True):
        if size > at_most(extent):
            return None
        if type(extent) is Dynamic:
            batch, steps = (size, steps) if extent.factors[1] else (batch, size)
    sizes = sizes_of(batch, steps)

    def fixed(extents: Shape) -> tuple[int, ...]:
        return tuple([extent if type(extent) is int else at(extent, sizes) for extent in extents])

    def allocator(view: View) -> Callable[..., Tensor]:
        return memory.pooled if pooled and at(view.size, sizes) >= memory.SMALLEST_POOLED else empty_strided

    dynamic = [(position, fixed(view.shape)) for position, view in enumerate(inputs) if _is_dynamic(view.shape)]
    return _Sized(sizes, dynamic, [(allocator(view), fixed(view.shape), fixed(view.strides)) for view in results])


class PlannedCall:
    """What `write_plan` does with views of these tensors, ready to be run on any others that pass the `guard`.

    Args:
        write_plan: Takes a planner and a view or None for each tensor, and returns a view or None for each result.
        tensors: Some may be None. The guard and `run` take only the others.
        narrow: The positions at which the kernels take bfloat16. Other floats are converted to float32 at each call.
        pooled: Whether large results come from the pool. Those cannot be resized, nor can any that autograd tracks.
        shapes: By position, shapes to plan for in place of the tensors' own. If some are dynamic, the first tensor
            gives B and T, and those tensors are made contiguous at each call.
    """

    def __init__(
        self,
        write_plan: Callable[[Planner, Sequence[Any]], Sequence[View | None]],
        tensors: Sequence[Tensor | None],
        threads: int,
        narrow: Collection[int] = (),
        pooled: bool = False,
        shapes: Mapping[int, Shape] | None = None,
    ) -> None:
        self._conversions: list[tuple[int, torch.dtype]] = []
        present: list[Tensor] = []
        views: list[View | None] = [None] * len(tensors)
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                shape, dtype = (shapes or {}).get(index, tuple(tensor.shape)), _kernel_dtype(tensor, index in narrow)
                view = new_view(shape, dtype)
                if dtype != tensor.dtype or tensor.is_neg():
                    self._conversions.append((len(present), dtype))
                elif not _is_dynamic(shape):
                    view = view.strided(shape, tensor.stride())
                present.append(tensor)
                views[index] = view
        planner, inputs = Planner(threads), [view for view in views if view]
        results = own_buffers(planner, write_plan(planner, views), [view.buffer for view in inputs])
        outputs, numbers = [view for view in results if view], count()
        places = {view.buffer: Place(FIRST_TENSOR + index) for index, view in enumerate(inputs + outputs)}
        self.plan = make_plan(planner.calls, places, len(places), threads)
        self._launch = Launcher(self.plan).launch
        self._positions = None if all(results) else [next(numbers) if view else None for view in results]

        sizes = [[None if type(size) is Dynamic else size for size in view.shape] for view in inputs]
        strides = [[None] * x.ndim if None in size else x.stride() for x, size in zip(present, sizes, strict=True)]
        self.guard = tensor_guard(present, sizes, [list(stride) for stride in strides])
        self._sized = lru_cache(64)(partial(_sized, inputs, outputs, pooled))
        self._static = None if _is_dynamic(inputs[0].shape) else self._sized(inputs[0].shape)
        if self._static is None:
            self.guard = partial(_dynamic_guard, self.guard, self._sized)

    def run(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The results, in float32."""
        sizes, dynamic_inputs, allocations = self._static or self._sized(tensors[0].shape)  # type: ignore[misc]
        bound = [*tensors]
        for position, dtype in self._conversions:
            bound[position] = bound[position].to(dtype, copy=True, memory_format=torch.contiguous_format)
        for position, _ in dynamic_inputs:
            bound[position] = bound[position].contiguous()
        for allocate, shape, strides in allocations:
            bound.append(allocate(shape, strides, _FLOAT))
        self._launch(bound, sizes)
        results = bound[len(tensors) :]
        if self._positions is None:
            return results
        return [None if position is None else results[position] for position in self._positions]


def _dynamic_guard(guard: Callable[..., bool], sized: Callable[..., _Sized | None], *tensors: Tensor) -> bool:
    """`guard` admits any size on a dynamic axis, so this checks that the tensors agree on them."""
    if not guard(*tensors) or (found := sized(tensors[0].shape)) is None:
        return False
    for position, shape in found.dynamic_inputs:  # noqa: SIM110
        if tensors[position].shape != shape:
            return False
    return True
