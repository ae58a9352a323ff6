"""A module made ready for stepping: a copy of it, the state that it starts from, and its recorded step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from recurra.kernels.reference.sequences import without_autocast
from recurra.nn.classic.drop_in import DropIn
from recurra.nn.copying import deep_copy
from recurra.nn.language_model import LanguageModel, refuse_bidirectional
from recurra.nn.layers import Recurrent
from recurra.nn.parts import is_intercepted
from recurra.nn.state import map_state, state_tensors
from recurra.nn.streaming import Stream, declares_its_call, recurrent_parts
from recurra.ops.backends import requested_backend
from recurra.ops.checks import describe
from recurra.ops.replay import record

# The latest snapshot that shares a module's weights, with the settings and the contents that it is for.
_LATEST: WeakKeyDictionary[nn.Module, tuple[tuple, "_Contents", "Snapshot"]] = WeakKeyDictionary()


@contextmanager
def plain_inference(like: Tensor) -> Iterator[None]:
    """No gradients, and none of the caller's modes, which must not stick to what is made here."""
    with torch.inference_mode(False), torch.no_grad(), without_autocast(like):
        yield


def _weights(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def check_steppable(module: nn.Module) -> None:
    refuse_bidirectional(module, "a Stepper")
    for part in module.modules():
        if isinstance(part, nn.RNNBase | nn.RNNCellBase) and not isinstance(part, DropIn):
            raise TypeError(f"convert torch.nn's {type(part).__name__} with recurra.from_torch first")
    if not (declares_its_call(module) or recurrent_parts(module)):
        raise TypeError(f"a Stepper needs a cell, layer, network or language model, got {describe(module)}")


def copy_for_inference(module: nn.Module, share_weights: bool) -> nn.Module:
    shared = [*(_weights(module) if share_weights else ()), getattr(module, "tokenizer", None)]
    with torch.inference_mode(False), torch.no_grad():
        return deep_copy(module, shared).eval()


class _Contents:
    """All that the parts of a module hold, down to the items of their lists, sets and dictionaries."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = list(module.modules())[1:]  # Not the module itself, which this must not keep alive.
        attributes = [vars(part).values() for part in (module, *self._parts)]
        inner = [value for value in chain(*attributes) if isinstance(value, dict | list | set)]
        self._containers = attributes + [value.values() if isinstance(value, dict) else value for value in inner]
        self._held = self._read(module)

    def _read(self, module: nn.Module) -> list[Any]:
        return [*[type(part).forward for part in (module, *self._parts)], *chain.from_iterable(self._containers)]

    def are_still_in(self, module: nn.Module) -> bool:
        held = self._read(module)
        return len(held) == len(self._held) and all(map(is_, held, self._held))


class Snapshot:
    """Steps like `example` (B, ...) of a `module` that is this snapshot's own copy.

    Attributes:
        initial: The state that the module starts from.
        recorded: The step as one plan, or None if the module must be called.
        repeats: Whether the module has only recurra's and torch.nn's parts, and so does the same work at every step.
    """

    def __init__(self, module: nn.Module, example: Tensor, share_weights: bool) -> None:
        parts = list(module.modules())
        untouched = not any(map(is_intercepted, parts))
        fused = all(part._trace_for(training=False).fusable for part in parts if isinstance(part, Recurrent))
        ours = all(map(_is_known, parts))
        self.repeats, self.recorded = untouched and fused and ours, None
        self._first_weight = next(module.parameters(), example)
        self._format = self._first_weight.dtype, self._first_weight.device
        with plain_inference(example):
            self.example = torch.zeros_like(example, memory_format=torch.contiguous_format)
            self.stream = Stream.declared(module) if declares_its_call(module) else Stream.by_trial(module, example)
            self.initial = map_state(_compact, self.stream.initial_state(self.example))
            if untouched and fused:
                contents = _Contents(module)
                state = [field.clone(memory_format=torch.contiguous_format) for field in state_tensors(self.initial)]
                recorded = record(self.advance, self.example, state, _weights(module) if share_weights else ())
                # A module that counts its calls, or keeps a tensor from one to the next, must really be called.
                self.recorded = recorded if contents.are_still_in(module) else None

    def is_current(self) -> bool:
        """False once shared weights have been converted or moved, or a recorded cell has changed."""
        if self.recorded is not None:
            return self.recorded.is_current()
        return (self._first_weight.dtype, self._first_weight.device) == self._format

    def advance(self, x: Tensor, fields: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        y, state = self.stream.step(x, self.state_from(fields))
        return y, state_tensors(state)

    def state_from(self, fields: Sequence[Tensor]) -> Any:
        """The state that holds these tensors, in the dtypes that the module takes."""
        given = iter(fields)
        return map_state(lambda like: next(given).to(like.dtype), self.initial)


def _is_known(part: nn.Module) -> bool:
    return type(part).forward.__module__.startswith(("recurra.", "torch.nn."))


def _compact(field: Tensor) -> Tensor:
    """A large model's state is large, but what it starts from is nearly always one number."""
    first = field.flatten()[:1].clone()
    return first[0].expand(field.shape) if field.numel() and bool((field == first[0]).all()) else field.clone()


def declared_example(module: Any, batch_size: int) -> Tensor:
    weight = next(chain(module.parameters(), [torch.empty(0)]))
    if isinstance(module, LanguageModel):
        return weight.new_zeros(batch_size, dtype=torch.int64)
    return weight.new_zeros(batch_size, module.input_size)


def shared_snapshot(module: nn.Module, batch_size: int) -> Snapshot:
    """A snapshot on the module's own weights. It is made again only if the module has changed in some other way."""
    settings = batch_size, torch.get_num_threads(), requested_backend()
    if module in _LATEST and not is_intercepted(module):
        made_for, contents, snapshot = _LATEST[module]
        if made_for == settings and contents.are_still_in(module) and snapshot.is_current():
            return snapshot
    check_steppable(module)
    snapshot = Snapshot(copy_for_inference(module, True), declared_example(module, batch_size), True)
    if snapshot.repeats and snapshot.recorded:  # What a user's own code reads cannot be known.
        _LATEST[module] = settings, _Contents(module), snapshot
    return snapshot
