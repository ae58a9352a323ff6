"""Streaming inference."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recurra.kernels.reference.sequences import without_autocast
from recurra.nn.cells import StepModule
from recurra.nn.language_model import LanguageModel, refuse_bidirectional
from recurra.nn.layers import Recurrent
from recurra.nn.parts import Linear
from recurra.nn.stack import Stack, cast
from recurra.nn.state import map_rows, map_state, row_index, state_tensors
from recurra.ops.checks import Lengths, check_sizes, describe
from recurra.ops.replay import replayed

_PLAIN_PARTS = (nn.Embedding, nn.Identity, nn.ModuleList)


def _widen(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


class Stepper:
    """Runs a cell, layer, network or language model one step at a time, as in evaluation mode and without gradients.

    It records the kernel calls of one step and replays them, which leaves out nearly all of Python's overhead. A module
    with hooks, with parts from outside recurra or with a cell that is not fused is simply called. One stepper serves
    one thread at a time; `copy.copy` gives another that continues from the same state.

    Args:
        module: What to run. The stepper keeps a snapshot of its weights; `refresh` takes a new one.
        batch_size: How many rows each step has.
        share_weights: Use the module's own weights and spare the snapshot's memory. Call `refresh` if they change.
    """

    def __init__(self, module: nn.Module, batch_size: int = 1, *, share_weights: bool = False) -> None:
        check_sizes(batch_size=batch_size)
        refuse_bidirectional(module, "a Stepper")
        if not hasattr(module, "input_size") and not isinstance(module, LanguageModel):
            raise TypeError(f"a Stepper needs a cell, layer, network or language model, got {describe(module)}")
        if isinstance(module, nn.RNNBase | nn.RNNCellBase):
            raise TypeError(f"convert torch.nn's {type(module).__name__} with recurra.from_torch first")
        self.module, self.batch_size, self._share_weights = module, batch_size, share_weights
        self._state: Any = None
        self.refresh()

    def refresh(self) -> None:
        """Read the module's weights again. The state stays."""
        with torch.inference_mode(False), torch.no_grad():
            self._snapshot = self._take_snapshot().requires_grad_(False)
        self._dtype, self._tokens = next(self.module.parameters()).dtype, isinstance(self.module, LanguageModel)
        self._record()

    def _record(self) -> None:
        """Make new buffers that hold the same state, and the step that works on them."""
        weight = next(self._snapshot.parameters())
        with torch.inference_mode(False), torch.no_grad(), without_autocast(weight):
            if self._tokens:
                self._input = weight.new_zeros(self.batch_size, dtype=torch.int64)
            else:
                self._input = weight.new_zeros(self.batch_size, self.module.input_size, dtype=self._compute_dtype)
            self._shape, self._initial = self._input.shape, self._initial_state()
            previous, self._state = self._state, map_state(torch.clone, self._initial)
            self._step = replayed(self._advance, self._input, state_tensors(self._state), self._is_recordable())
            self.state = previous

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_step"}  # It points at these buffers.

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._record()

    def _is_recordable(self) -> bool:
        return all(
            (type(part).__module__.startswith("recurra.nn.") or type(part) in _PLAIN_PARTS)
            and not (part._forward_hooks or part._forward_pre_hooks)
            and not (isinstance(part, Recurrent) and not part._traced.fusable)  # It may branch, or draw random numbers.
            for part in self.module.modules()
        )

    def _take_snapshot(self) -> Any:
        weights = list(self.module.parameters())
        shared: dict[int, Any] = {id(weight): nn.Parameter(weight.data) for weight in weights if self._share_weights}
        if tokenizer := getattr(self.module, "tokenizer", None):
            shared[id(tokenizer)] = tokenizer
        snapshot = copy.deepcopy(self.module, shared).eval()
        self._compute_dtype = weights[0].dtype
        if weights[0].is_cpu and weights[0].dtype == torch.bfloat16 and self._is_recordable():
            # A step is bound by reading the big matrices, so they stay narrow; all else is faster in float32.
            self._compute_dtype = torch.float32
            for layer in snapshot.modules():
                if isinstance(layer, Stack):
                    layer.float()
            for part in snapshot.modules():
                if isinstance(part, nn.Embedding):
                    part.register_forward_hook(_widen)
                for name, weight in list(part.named_parameters(recurse=False)):
                    if not (isinstance(part, nn.Embedding | Linear) and name == "weight"):
                        setattr(part, name, nn.Parameter(weight.float()))
        return snapshot

    def _initial_state(self) -> Any:
        if isinstance(self._snapshot, StepModule):
            return map_state(torch.zeros_like, self._snapshot(self._input))
        return self._run(self._input[:, None], None, lengths=[0] * self.batch_size)[1]

    def _run(self, x: Tensor, state: Any, **padding: Any) -> tuple[Tensor, Any]:
        """The snapshot's call on batch-first `x`."""
        if self._snapshot.batch_first:
            return self._snapshot(x, state, **padding)
        y, state = self._snapshot(x.transpose(0, 1), state, **padding)
        return y.transpose(0, 1), state

    def _advance(self) -> tuple[Tensor, list[Tensor]]:
        if isinstance(self._snapshot, StepModule):
            fields = state_tensors(self._snapshot(self._input, self._state))
            return cast(fields[0], self._dtype), fields
        y, state = self._run(self._input[:, None], self._state)
        return cast(y[:, 0], self._dtype), state_tensors(state)

    def __call__(self, x: Tensor) -> Tensor:
        """Map one step's input, (B, I) or token ids (B,), to its output (B, width)."""
        if not isinstance(x, Tensor) or x.shape != self._shape or x.is_floating_point() == self._tokens:
            kind = "an integer" if self._tokens else "a floating-point"
            raise ValueError(f"a step takes {kind} tensor of shape {tuple(self._shape)}, got {describe(x)}")
        self._input.copy_(x.detach() if x.requires_grad else x)
        try:
            return self._step()
        except IndexError:  # From the embedding, before the state has changed.
            raise ValueError(f"ids must be between 0 and {self._snapshot.vocab_size - 1}, got {x.tolist()}") from None

    @torch.no_grad()
    def prefill(self, x: Tensor, lengths: Lengths = None) -> Tensor:
        """Take many steps and return their outputs. `x` is laid out as the module takes it; (B, T, I) for a cell."""
        batch_first = getattr(self._snapshot, "batch_first", True)
        if not isinstance(x, Tensor) or x.ndim != len(self._shape) + 1 or x.shape[not batch_first] != self.batch_size:
            axes = f"{self.batch_size}, T" if batch_first else f"T, {self.batch_size}"
            raise ValueError(
                f"prefill takes a tensor of shape ({axes}{'' if self._tokens else ', I'}), got {describe(x)}"
            )
        if isinstance(self._snapshot, StepModule):
            if lengths is not None:
                raise ValueError("a cell takes no lengths; use the layer of the same name")
            return torch.stack([self(step) for step in x.unbind(1)], 1)
        x = x.to(self._input.device, None if self._tokens else self._input.dtype)
        y, self.state = self._snapshot(x, self._state, lengths=lengths)
        return cast(y, self._dtype)

    @property
    def state(self) -> Any:
        """A copy of the current state, as the module would return it. Assign a state, or None, to continue from it."""
        return map_state(torch.clone, self._state)

    @state.setter
    def state(self, state: Any) -> None:
        held, given = state_tensors(self._state), state_tensors(self._initial if state is None else state)
        expected, found = ([tuple(tensor.shape) for tensor in tensors] for tensors in (held, given))
        if found != expected:
            raise ValueError(f"the state's tensors must have the shapes {expected}, got {found}")
        for buffer, tensor in zip(held, given, strict=True):
            buffer.copy_(tensor.detach())

    def reset(self, rows: int | Sequence[int] | Tensor | None = None) -> None:
        """Start the given rows afresh, or all of them. A boolean mask also serves."""
        index = slice(None) if rows is None else row_index(rows).to(self._input.device)
        initial = iter(state_tensors(self._initial))

        def clear(tensor: Tensor, axis: int) -> None:
            tensor.movedim(axis, 0)[index] = next(initial).movedim(axis, 0)[index]

        map_rows(clear, self._state)
