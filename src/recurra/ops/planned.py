"""Operations on the CPU, each planned once for a signature, and the cache that keeps them."""

import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recurra.kernels import ABSENT
from recurra.ops.backends import kernels
from recurra.ops.modes import Tensors

if TYPE_CHECKING:
    from recurra.ops.operation import Operation

MOST_PLANS = 2048  # About 20 kB each.
MOST_ALIKE = 32  # Of plans that only their guards tell apart.
CACHE: dict[Hashable, tuple["OnCpu", ...]] = {}
_lock = threading.Lock()


def remember(key: Hashable, call: "OnCpu") -> None:
    """Add a call to the cache. If that is full, the older half goes."""
    with _lock:
        CACHE[key] = (call, *CACHE.pop(key, ())[: MOST_ALIKE - 1])
        if len(CACHE) * MOST_ALIKE > MOST_PLANS and sum(map(len, CACHE.values())) > MOST_PLANS:
            for old in list(CACHE)[: len(CACHE) // 2]:
                del CACHE[old]


def _guarded(*tensors: Tensor | None) -> list[Tensor]:
    return [ABSENT if tensor is None else tensor for tensor in tensors]


class OnCpu:
    """An operation's planned forward pass and, once they are needed, its backward passes. The tensors were checked."""

    def __init__(self, operation: "Operation", options: tuple, tensors: Tensors, training: bool, threads: int) -> None:
        from recurra.kernels.cpu.calls import DynamicLength, PlannedCall  # Numba may be missing.

        self.operation, self.options, self.training, self.threads = operation, options, training, threads
        self._module, x = kernels("cpu", operation.name), tensors[0]
        self._narrow = getattr(self._module, "NARROW_INPUTS", ())
        self._dtype, self._converted = x.dtype, 0 if x.dtype == torch.float32 else operation.sequences(options)
        self._backward: tuple[tuple[Sequence[bool], PlannedCall], ...] = ()

        def write_plan(planner: Any, views: Sequence[Any]) -> list:
            outputs, tape = self._module.forward(planner, training, *operation.arguments(options, views))
            self._outputs, self._saved_shapes = len(outputs), [view and view.shape for view in (*views, *tape)]
            return [*outputs, *tape]

        axes = operation.time_axes(options, x)
        length = DynamicLength(axes, (1 << x.shape[axes[0]].bit_length()) - 1) if axes else None
        self._forward = PlannedCall(write_plan, _guarded(*tensors), threads, self._narrow, training, length)
        self.plan, self.guard = self._forward.plan, self._forward.guard
        self.run = self._run_and_convert if self._converted else self._forward.run

    def _run_and_convert(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = self._forward.run(tensors)
        results[: self._converted] = [y.to(self._dtype) for y in results[: self._converted]]
        return results

    def forward(self, tensors: Tensors) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        results = self.run(_guarded(*tensors))
        return results[: self._outputs], results[self._outputs :]

    def backward(self, tensors: Tensors, tape: Tensors, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
        guarded = _guarded(*tensors, *tape, *gradients)
        for planned_for, call in self._backward:
            if planned_for == needed and call.guard(*guarded):
                return call.run(guarded)
        call = self._plan_backward(guarded, len(tensors), needed)
        self._backward = ((needed, call), *self._backward[: MOST_ALIKE // 4])
        return call.run(guarded)

    def _plan_backward(self, guarded: Sequence[Tensor], inputs: int, needed: Sequence[bool]) -> Any:
        from recurra.kernels.cpu.calls import PlannedCall

        # A module can be converted, moved or given other data between the two passes, and autograd does not notice.
        for tensor, shape in zip(guarded, self._saved_shapes, strict=False):
            if shape is not None and (tensor.shape != shape or not tensor.is_cpu or tensor.is_complex()):
                found = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}"
                raise RuntimeError(f"a CPU tensor of shape {shape} was saved for the backward pass, but is now {found}")

        def write_plan(planner: Any, views: Sequence[Any]) -> list:
            saved = len(self._saved_shapes)
            arguments = self.operation.arguments(self.options, views[:inputs])
            found = self._module.backward(planner, views[saved:], views[inputs:saved], needed, *arguments)
            return [gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True)]

        return PlannedCall(write_plan, guarded, self.threads, self._narrow, pooled=True)


def find_or_plan(operation: "Operation", options: tuple, tensors: Tensors, training: bool, threads: int) -> OnCpu:
    """For a compiled graph, which fixes `training` itself and has already run the checks."""
    key, guarded = (operation, options, training, threads, len(tensors), tensors[0].shape), _guarded(*tensors)
    call = next((call for call in CACHE.get(key, ()) if call.guard(*guarded)), None)
    if call is None:
        remember(key, call := OnCpu(operation, options, tensors, training, threads))
    return call
