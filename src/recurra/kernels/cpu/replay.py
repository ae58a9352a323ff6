"""Record the work of one step, and repeat it with next to no Python.

A buffer is live if what it holds depends on the step's input or state. Work that reads no live buffer concerns the
weights alone: it is done once, while recording, and its result is kept. Views cost nothing on replay. Kernel calls
that follow each other become one plan, and so that little comes between them, sums and copies become kernel calls too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from recurra.kernels.cpu.programs import program_kernel
from recurra.kernels.cpu.runtime.launch import prepare
from recurra.kernels.program import Program
from recurra.kernels.recording import LightDispatchMode, recording

aten = torch.ops.aten
_COPY = program_kernel(Program(1, (), (0,)), (("in", 1), ("out", 1)))
_ADD = program_kernel(Program(2, (("add", 0, 1),), (2,)), (("in", 1), ("in", 1), ("out", 1)))


def _buffers(values: Any) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tree_leaves(values) if isinstance(x, Tensor) and x.numel()}


def _as_matrices(tensors: Sequence[Any]) -> list[Tensor] | None:
    """Float32 tensors of one shape, viewed alike as matrices whose rows have adjacent elements."""
    shape = tensors[-1].shape
    if not all(isinstance(x, Tensor) and x.dtype == torch.float32 and x.shape == shape for x in tensors):
        return None
    for axis in range(len(shape) + 1):
        try:
            views = [x.view(prod(shape[:axis]), prod(shape[axis:])) for x in tensors]
        except RuntimeError:
            continue
        if all(view.stride(1) == 1 for view in views):
            return views
    return None


def _kernel_calls(func: Any, args: Any, result: Tensor) -> list[tuple[Any, ...]]:
    """An operator as calls of (kernel, inputs, output), if it is a sum or a copy."""
    if func is aten.add.Tensor:
        return [(_ADD, *args, result)]
    if func in (aten.copy_.default, aten.clone.default):
        return [(_COPY, args[1] if func is aten.copy_.default else args[0], result)]
    if func in (aten.cat.default, aten.stack.default):
        parts, axis = args[0], args[1] if len(args) > 1 else 0
        joined = func is aten.cat.default
        places = result.split([part.shape[axis] for part in parts], axis) if joined else result.unbind(axis)
        return [(_COPY, *pair) for pair in zip(parts, places, strict=True)]
    return []


def _call_into(result: Any, func: Any, args: Any, kwargs: Any) -> None:
    values = func(*args, **kwargs)
    for buffer, value in [(result, values)] if isinstance(result, Tensor) else zip(result, values, strict=True):
        buffer.copy_(value)


class _Recorder(LightDispatchMode):
    def __init__(self, x: Tensor, state: Sequence[Tensor]) -> None:
        super().__init__()
        self.state, self.live, self.unwritten = _buffers(state), _buffers([x, *state]), set[int]()
        self.alive: list[Any] = []  # Everything that the plans point to, and that no later buffer may replace.
        self.actions: list[Callable[[], Any]] = []
        self.calls, self.threads = b"", 1

    def owns(self, tensor: Tensor) -> bool:
        return tensor.dtype == torch.float32 and tensor.is_contiguous() and bool(_buffers(tensor) & self.state)

    def note_buffer(self, tensor: Tensor) -> None:
        self.alive.append(tensor)
        self.unwritten |= _buffers(tensor)

    def note_call(self, call: bytes, threads: int, arguments: list[Any]) -> None:
        self.alive.append(arguments)
        touched = _buffers(arguments)
        if touched & self.live:
            self.live |= touched & self.unwritten
            self.calls, self.threads = self.calls + call, max(self.threads, threads)
        self.unwritten -= touched

    def end_plan(self) -> None:
        if self.calls:
            self.actions.append(prepare(self.calls, self.threads))
        self.calls, self.threads = b"", 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, read = func(*args, **kwargs), _buffers((args, kwargs))
        self.alive.append(result)
        written, in_place = _buffers(result), func._schema.is_mutable
        if not read & self.live or (written <= read and not in_place):
            return result
        self.live |= written
        calls = [] if "alpha" in kwargs else _kernel_calls(func, args, result)
        views = [_as_matrices(tensors) for _, *tensors in calls]
        if calls and all(views):
            for (kernel, *_), matrices in zip(calls, views, strict=True):
                kernel(1, matrices[0].shape[1], *matrices)  # type: ignore[index, misc]
        else:
            self.end_plan()
            self.actions.append(
                partial(func, *args, **kwargs) if in_place else partial(_call_into, result, func, args, kwargs)
            )
        return result


def replayed(step: Callable[[], Tensor], x: Tensor, state: Sequence[Tensor]) -> Callable[[], Tensor]:
    """Run `step` once, and return a function that repeats it and returns a copy of its output.

    `step` must do the same work whatever the buffers `x` and `state` hold, and change none but `state`.
    """
    recorder = recording.current = _Recorder(x, state)
    try:
        with recorder:
            y = step()
    finally:
        recording.current = None
    recorder.end_plan()

    def replay() -> Tensor:
        for action in recorder.actions:
            action()
        return y.clone()

    return replay
