"""Operations on the CPU, each planned once for a signature, and the cache that keeps them."""

import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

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


def _present(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


class OnCpu:
    """An operation's planned forward pass and, once they are needed, its backward passes. The tensors were checked."""

    def __init__(self, operation: "Operation", options: tuple, tensors: Tensors, training: bool, threads: int) -> None:
        from recurra.kernels.cpu.calls import PlannedCall  # Numba may be missing.

        self.operation, self.options, self.training, self.threads = operation, options, training, threads
        self._module, x = kernels("cpu", operation.name), tensors[0]
        self._narrow = getattr(self._module, "NARROW_INPUTS", ())
        self._dtype, self._converted = x.dtype, 0 if x.dtype == torch.float32 else operation.sequences(options)
        self._backward: tuple[tuple[tuple, PlannedCall], ...] = ()

        def write_plan(planner: Any, views: Sequence[Any]) -> list:
            outputs, tape = self._module.forward(planner, training, *operation.arguments(options, views))
            self._outputs = len(outputs)
            self._shapes = {
                n: view.shape for n, view in enumerate((*views, *tape, *outputs)) if view
            }  # As in backward.
            return [*outputs, *tape]

        shapes, pooled = operation.dynamic_shapes(options, tensors), training or operation.pooled
        self._forward = PlannedCall(write_plan, tensors, threads, self._narrow, pooled, shapes)
        self.plan, self.guard = self._forward.plan, self._forward.guard
        self.run = self._run_and_convert if self._converted else self._forward.run

    def _run_and_convert(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = self._forward.run(tensors)
        results[: self._converted] = [y.to(self._dtype) for y in results[: self._converted]]
        return results

    def forward(self, tensors: Tensors) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        results = self.run(_present(tensors))
        return results[: self._outputs], results[self._outputs :]

    def backward(self, tensors: Tensors, tape: Tensors, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
        given = (*tensors, *tape, *gradients)
        present, pattern = _present(given), (needed, *map(type, gradients))
        for planned_for, call in self._backward:
            if planned_for == pattern and call.guard(*present):
                return call.run(present)
        call = self._plan_backward(given, len(tensors), needed)
        self._backward = ((pattern, call), *self._backward[: MOST_ALIKE // 4])
        return call.run(present)

    def _plan_backward(self, given: Tensors, inputs: int, needed: Sequence[bool]) -> Any:
        from recurra.kernels.cpu.calls import PlannedCall

        def write_plan(planner: Any, views: Sequence[Any]) -> list:
            saved = len(views) - self._outputs
            arguments = self.operation.arguments(self.options, views[:inputs])
            found = self._module.backward(planner, views[saved:], views[inputs:saved], needed, *arguments)
            return [gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True)]

        # A module can be converted, moved or given other data between the two passes, and autograd does not notice.
        pairs = [(given[index], shape) for index, shape in self._shapes.items() if given[index] is not None]
        if all(x.is_cpu and x.ndim == len(shape) and not x.is_complex() for x, shape in pairs):
            call = PlannedCall(write_plan, given, self.threads, self._narrow, True, self._shapes)
            if call.guard(*_present(given)):
                return call
        raise RuntimeError("a weight or an input has changed its shape or its device since the forward pass")


def find_or_plan(operation: "Operation", options: tuple, tensors: Tensors, training: bool, threads: int) -> OnCpu:
    """For a compiled graph, which fixes `training` itself and has already run the checks."""
    key, present = (operation, options, training, threads, tensors[0].shape, *map(type, tensors)), _present(tensors)
    call = next((call for call in CACHE.get(key, ()) if call.guard(*present)), None)
    if call is None:
        remember(key, call := OnCpu(operation, options, tensors, training, threads))
    return call
