"""Streaming inference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recurra.nn.language_model import LanguageModel
from recurra.nn.snapshots import (
    Snapshot,
    check_steppable,
    copy_for_inference,
    declared_example,
    plain_inference,
    shared_snapshot,
)
from recurra.nn.state import map_state, row_index, state_tensors
from recurra.nn.streaming import declares_its_call
from recurra.ops.checks import Lengths, check_ids, check_sizes, describe
from recurra.ops.replay import in_place


class Stepper:
    """Runs a module one step at a time, as in evaluation mode and without gradients.

    The module is a cell, layer, network or language model, or one of your own that holds some. On a CPU the whole step
    becomes one plan, which leaves out nearly all of Python's overhead. A module that cannot be planned, for instance
    because it has hooks or branches on its input, is simply called. One stepper serves one thread at a time;
    `copy.copy` gives another that continues from the same state.

    Args:
        module: What to run. The stepper keeps a snapshot of it; `refresh` takes a new one.
        batch_size: How many rows each step has.
        share_weights: Read the module's own weights at each step, and spare the snapshot's memory.
    """

    def __init__(self, module: nn.Module, batch_size: int = 1, *, share_weights: bool = False) -> None:
        check_sizes(batch_size=batch_size)
        self._declared = declares_its_call(module)
        self.module, self.batch_size, self._share_weights = module, batch_size, share_weights
        self._snapshot: Any = None  # For a user's own module, made when the first input shows its shape.
        self._assigned: Any = None
        self.refresh()

    def refresh(self) -> None:
        """Read the module again. The state stays."""
        if self._declared and self._share_weights:
            self._use(shared_snapshot(self.module, self.batch_size))
            return
        check_steppable(self.module)
        self._copy = copy_for_inference(self.module, self._share_weights)
        if self._declared:
            self._prepare(declared_example(self.module, self.batch_size))
        elif self._snapshot:
            weight, example = next(self._copy.parameters()), self._snapshot.example
            self._prepare(example.to(weight) if example.is_floating_point() else example.to(weight.device))

    def _prepare(self, example: Tensor) -> None:
        example = example if example.is_floating_point() else example.long()
        self._use(Snapshot(self._copy, example.detach(), self._share_weights))

    def _use(self, snapshot: Snapshot) -> None:
        """Carry on from the same state, with new buffers."""
        state, recorded = self._structured() if self._snapshot else self._assigned, snapshot.recorded

        def buffer(like: Tensor) -> Tensor:
            return like.new_empty(like.shape, dtype=torch.float32 if recorded and like.is_floating_point() else None)

        with torch.inference_mode(False):
            self._input, self._fields = buffer(snapshot.example), [*map(buffer, state_tensors(snapshot.initial))]
        self._snapshot, self._copy, self._recorded, self._assigned = snapshot, snapshot.stream.module, recorded, None
        self._batch_axes: Sequence[int] | None = None
        self._call = in_place(snapshot.advance, self._input, self._fields, snapshot.repeats)
        self.state = state

    def __getstate__(self) -> dict[str, Any]:
        # The state goes as a copy, since sending a tensor to another process makes the two share it.
        kept = {name: vars(self)[name] for name in ("module", "batch_size", "_share_weights", "_declared", "_copy")}
        return kept | {"_assigned": self.state, "example": self._snapshot and self._snapshot.example}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        example = attributes.pop("example")
        vars(self).update(attributes, _snapshot=None, _copy=copy_for_inference(attributes["_copy"], True))
        if example is not None:
            self._prepare(example)

    def __call__(self, x: Tensor) -> Tensor:
        """Map one step's input, (B, I) or token ids (B,), to its output (B, width)."""
        if self._snapshot is None:
            self._prepare(self._checked_rows(x, 0, "a step"))
        recorded = self._recorded
        if not (self._snapshot if recorded is None else recorded).is_current():
            self._renew()
            return self(x)
        if recorded is not None and recorded.takes(x):
            return recorded.step(x, self._fields)
        buffer = self._input
        if not isinstance(x, Tensor) or x.shape != buffer.shape or x.is_floating_point() != buffer.is_floating_point():
            kind = "a floating-point" if buffer.is_floating_point() else "an integer"
            raise ValueError(f"a step takes {kind} tensor of shape {tuple(buffer.shape)}, got {describe(x)}")
        if buffer.is_cuda and isinstance(self._copy, LanguageModel):  # A graph cannot check them.
            check_ids(x, self._copy.vocab_size)
        buffer.copy_(x.detach())
        return self._call() if recorded is None else recorded.step(buffer, self._fields)

    def _renew(self) -> None:
        self.refresh() if self._share_weights else self._prepare(self._snapshot.example)

    def _checked_rows(self, x: Tensor, axis: int, user: str) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim <= axis or x.shape[axis] != self.batch_size:
            raise ValueError(f"{user} takes a tensor of {self.batch_size} rows, got {describe(x)}")
        return x

    @torch.no_grad()
    def prefill(self, x: Tensor, lengths: Lengths = None) -> Tensor:
        """Take many steps and return their outputs. `x` is laid out as the module takes it; (B, T, I) for a cell."""
        if self._snapshot is None:
            if not isinstance(x, Tensor) or x.ndim < 2:
                raise ValueError(f"prefill takes a tensor with a batch axis and a time axis, got {describe(x)}")
            self._prepare(x.new_zeros(self.batch_size, *x.shape[2:]))
        if not self._snapshot.is_current():
            self._renew()
        stream, example = self._snapshot.stream, self._snapshot.example
        time_first = stream.time_axis == 0
        if not isinstance(x, Tensor) or x.ndim != example.ndim + 1 or x.shape[time_first] != self.batch_size:
            axes = f"T, {self.batch_size}" if time_first else f"{self.batch_size}, T"
            raise ValueError(f"prefill takes a tensor of shape ({axes}{', I' * (example.ndim - 1)}), got {describe(x)}")
        if lengths is not None and (stream.time_axis is None or not self._declared):
            raise ValueError("only a layer, a network or a language model takes lengths")
        if stream.time_axis is None:
            return torch.stack([self(step) for step in x.unbind(1)], 1)
        quick = self._recorded and lengths is None and 0 < x.shape[stream.time_axis] <= self._recorded.steps_per_call
        if quick and stream.output_time_axis is not None:
            return torch.stack([self(step) for step in x.unbind(stream.time_axis)], stream.output_time_axis)
        x = x.to(example) if example.is_floating_point() else x.to(example.device)
        y, self.state = stream.call(x, self._snapshot.state_from(self._fields), lengths)
        return y

    def _structured(self) -> Any:
        fields = iter(self._fields)
        return map_state(lambda _: next(fields), self._snapshot.initial)

    @property
    def state(self) -> Any:
        """A copy of the current state, as the module would return it. Assign a state, or None, to continue from it."""
        return map_state(torch.clone, self._structured() if self._snapshot else self._assigned)

    @state.setter
    def state(self, state: Any) -> None:
        if self._snapshot is None:
            self._assigned = map_state(lambda field: field.detach().clone(), state)
            return
        given = state_tensors(self._snapshot.initial if state is None else state)
        expected, found = ([tuple(tensor.shape) for tensor in tensors] for tensors in (self._fields, given))
        if found != expected:
            raise ValueError(f"the state's tensors must have the shapes {expected}, got {found}")
        with torch.no_grad():
            for buffer, tensor in zip(self._fields, given, strict=True):
                buffer.copy_(tensor)

    def reset(self, rows: int | Sequence[int] | Tensor | None = None) -> None:
        """Start the given rows afresh, or all of them. A boolean mask also serves."""
        if rows is None:
            self.state = None
            return
        index = row_index(rows, self.batch_size)
        numbers = [] if index.dtype == torch.bool else index.tolist()
        if len(numbers) == self.batch_size > len(set(numbers)) and set(numbers) <= {0, 1}:
            raise ValueError(f"{numbers} looks like a mask of rows; pass it as booleans")
        if self._snapshot is None:
            if self._assigned is not None:
                raise ValueError("take a step first: the stepper does not know this state's batch axis yet")
            return
        if self._batch_axes is None:
            with plain_inference(self._input):
                self._batch_axes = self._snapshot.stream.batch_axes(self._snapshot.example)
        index = index.to(self._input.device)
        for field, initial, axis in zip(
            self._fields, state_tensors(self._snapshot.initial), self._batch_axes, strict=True
        ):
            field.movedim(axis, 0)[index] = initial.movedim(axis, 0)[index].to(field.dtype)
