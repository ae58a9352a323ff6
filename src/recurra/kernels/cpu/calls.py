"""A planned call: a plan, with the guard that says which tensors it serves and the outputs that it allocates."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.kernels import ABSENT
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime import memory
from recurra.kernels.cpu.runtime.launch import Launcher
from recurra.kernels.cpu.runtime.plan import FIRST_TENSOR, Place, make_plan
from recurra.kernels.cpu.runtime.views import Buffer, Dynamic, View, at_length, contiguous_strides, new_view
from recurra.kernels.torch_internals import empty_strided, tensor_guard


class DynamicLength(NamedTuple):
    """The time axis of some inputs, by position, the first included. They are contiguous, of any length to `limit`."""

    axes: Mapping[int, int]
    limit: int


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


class PlannedCall:
    """What `write_plan` does with views of these tensors, ready to be run on any others that pass the `guard`.

    Args:
        write_plan: Takes a planner and a view or None for each tensor, and returns a view or None for each result.
        tensors: With `ABSENT` for None.
        narrow: The positions at which the kernels take bfloat16. Other floats are converted to float32 at each call.
        pooled: Whether large results come from the pool. Those cannot be resized, nor can any that autograd tracks.
    """

    def __init__(
        self,
        write_plan: Callable[[Planner, Sequence[Any]], Sequence[View | None]],
        tensors: Sequence[Tensor],
        threads: int,
        narrow: Collection[int] = (),
        pooled: bool = False,
        length: DynamicLength | None = None,
    ) -> None:
        self._conversions: list[tuple[int, torch.dtype]] = []
        self._time_axis = length.axes[0] if length else None
        sizes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
        strides: list[list[int | None]] = [list(tensor.stride()) for tensor in tensors]
        views: list[View | None] = []
        for index, tensor in enumerate(tensors):
            shape, dtype = list(tensor.shape), _kernel_dtype(tensor, index in narrow)
            converted = tensor is not ABSENT and (dtype != tensor.dtype or tensor.is_neg())
            dynamic = length and tensor is not ABSENT and index in length.axes
            if converted:
                self._conversions.append((index, dtype))
            if length and dynamic:
                shape[length.axes[index]] = Dynamic(1, length.limit)  # type: ignore[call-overload]
                sizes[index][length.axes[index]], strides[index] = None, [None] * tensor.ndim
            layout = contiguous_strides(shape) if converted or dynamic else tensor.stride()
            views.append(None if tensor is ABSENT else new_view(shape, dtype).strided(shape, layout))
        self.guard = tensor_guard(tensors, sizes, strides)

        planner = Planner(threads)
        results = own_buffers(planner, write_plan(planner, views), [view.buffer for view in views if view])
        self._results = [view for view in results if view]
        bound = [*views, *self._results]
        places = {view.buffer: Place(FIRST_TENSOR + index) for index, view in enumerate(bound) if view}
        self.plan = make_plan(planner.calls, places, len(bound), threads)
        self._launch = Launcher(self.plan)
        self._positions = None if all(results) else [view and self._results.index(view) for view in results]
        self._allocators = [
            memory.pooled if pooled and view.numel() >= memory.SMALLEST_POOLED else empty_strided
            for view in self._results
        ]
        self._latest = self._allocations(0)

    def _allocations(self, steps: int) -> tuple[int, list[tuple[Callable[..., Tensor], tuple, tuple]]]:
        def fixed(extents: tuple) -> tuple[int, ...]:
            return tuple([at_length(extent, steps) for extent in extents])

        pairs = zip(self._allocators, self._results, strict=True)
        return steps, [(allocate, fixed(view.shape), fixed(view.strides)) for allocate, view in pairs]

    def run(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The results, in float32."""
        steps, allocations = self._latest
        if self._time_axis is not None and (given := tensors[0].shape[self._time_axis]) != steps:
            steps, allocations = self._latest = self._allocations(given)
        if self._conversions:
            tensors = list(tensors)
            for index, dtype in self._conversions:
                tensors[index] = tensors[index].to(dtype, copy=True, memory_format=torch.contiguous_format)
        results = [allocate(shape, strides, torch.float32) for allocate, shape, strides in allocations]
        self._launch([*tensors, *results], steps)
        if self._positions is None:
            return results
        return [None if position is None else results[position] for position in self._positions]
