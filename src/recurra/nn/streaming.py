"""How to call any module one step at a time.

recurra's own modules say where their time axis is, and take and return their state. A user's module may do neither,
so its calling convention is found by trial: one is accepted only if stepping then equals the whole sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from recurra.nn.blocks import Block
from recurra.nn.cells import RowWeights
from recurra.nn.classic.drop_in import DropIn
from recurra.nn.language_model import LanguageModel
from recurra.nn.parts import is_intercepted
from recurra.nn.stack import Stack
from recurra.nn.state import batch_axes, has_initial_state, map_state, state_tensors
from recurra.nn.xlstm import xLSTM
from recurra.ops.checks import Lengths
from recurra.signatures import signature_of

_RECURRENT = (DropIn, RowWeights, Stack, Block, xLSTM, LanguageModel)
_TRIAL_ROWS, _TRIAL_STEPS = 2, 3

# Takes a recurrent part, its `forward` with all but the state filled in, its input, and the state that it was given.
type Tap = Callable[[nn.Module, Callable[..., Any], Tensor, Any], Any]


def recurrent_parts(module: nn.Module) -> list[nn.Module]:
    """The outermost of recurra's cells, layers and networks in `module`."""
    if isinstance(module, _RECURRENT):
        return [module]
    return list(dict.fromkeys(part for child in module.children() for part in recurrent_parts(child)))


def declares_its_call(module: nn.Module) -> bool:
    """Whether it is a cell, or has the call and the attributes of a layer."""
    if isinstance(module, RowWeights | LanguageModel):
        return True
    parameters = signature_of(module.forward).parameters.values()
    takes_lengths = any(item.name == "lengths" or item.kind is item.VAR_KEYWORD for item in parameters)
    return takes_lengths and hasattr(module, "input_size") and hasattr(module, "batch_first")


@contextmanager
def _tapped(module: nn.Module, tap: Tap) -> Iterator[None]:
    """Within the block, each call of a recurrent part goes through `tap`."""

    def forward(part: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = signature_of(original).bind(*args, **kwargs).arguments
        x = arguments.pop(next(iter(arguments)))
        given = [state for name in ("hx", "state") if (state := arguments.pop(name, None)) is not None]
        return tap(part, partial(original, x, **arguments), x, given[0] if given else None)

    own_forwards = {part: vars(part).get("forward") for part in recurrent_parts(module)}
    for part in own_forwards:
        vars(part)["forward"] = partial(forward, part, part.forward)
    try:
        yield
    finally:
        for part, own in own_forwards.items():
            vars(part).pop("forward") if own is None else vars(part).update(forward=own)


def _without_a_step(part: Any, call: Callable[..., Any], x: Tensor, state: Any) -> Any:
    """What a part returns if it reads nothing, so that its state is the one that it starts from."""
    if isinstance(part, RowWeights):
        return map_state(torch.zeros_like, call(None)) if state is None else state
    unbatched = x.ndim == 2 and not isinstance(part, LanguageModel)
    return call(state, lengths=[0] * (1 if unbatched else x.shape[0 if part.batch_first else 1]))


@dataclass(frozen=True)
class Stream:
    """A module and its calling convention.

    Attributes:
        time_axis: That of its input, or None if it takes one step.
        output_time_axis: That of its output, or None if it returns only the last step's.
        passes_state: Whether it is called as `y, state = module(x, state)`. Otherwise it is `y = module(x)`, and the
            stream's state is a tuple of its recurrent parts' states, in the order of their calls.
    """

    module: nn.Module
    time_axis: int | None
    output_time_axis: int | None
    passes_state: bool = True

    @staticmethod
    def declared(module: nn.Module) -> "Stream":
        axis = None if isinstance(module, RowWeights) else int(bool(module.batch_first))
        return Stream(module, axis, axis)

    @staticmethod
    def by_trial(module: nn.Module, example: Tensor) -> "Stream":
        """Find the convention of a user's module, one step of whose input is like `example` (B, ...)."""
        x, failures = _trial_input(module, example), []
        takes_two = len(signature_of(module.forward).parameters) > 1
        for passes_state, axis in product((True, False) if takes_two else (False,), (1, 0, None)):
            try:
                if found := Stream(module, axis, None, passes_state)._verified(x):
                    return found
            except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                failures.append(error)
        raise ValueError(
            f"{type(module).__name__} cannot be run a step at a time on inputs of shape {tuple(example.shape)}. Its "
            "forward must be y = module(x) or y, state = module(x, state), with one tensor y, and only recurra's "
            "layers may carry anything from step to step"
        ) from next(iter(failures), None)

    def _verified(self, x: Tensor) -> "Stream | None":
        """This convention with its output's time axis filled in, if it is right for `x` (B, T, ...)."""
        outputs, state = [], self.initial_state(x[:, 0])
        for step in x.unbind(1):
            y, state = self.step(step, state)
            outputs.append(y)
        if self.time_axis is None:  # If the module took the batch for time, the last row would depend on the first.
            return self if _alike(self.step(x[[1, 1], 0], self._given_start(len(x)))[0][1], outputs[0][1]) else None
        whole = self.call(x.movedim(1, self.time_axis), self._given_start(len(x)))[0]
        if whole.shape == y.shape:
            return self if _alike(whole, y) and len(y) == len(x) else None
        (axis,) = [axis for axis, sizes in enumerate(zip(whole.shape, y.shape, strict=True)) if len(set(sizes)) > 1]
        return replace(self, output_time_axis=axis) if _alike(whole, torch.cat(outputs, axis)) else None

    def call(self, x: Tensor, state: Any, lengths: Lengths = None) -> tuple[Tensor, Any]:
        """The outputs and the next state, for `x` as the module takes it."""
        if isinstance(self.module, RowWeights):
            state = self.module(x, state)
            return state_tensors(state)[0].to(x.dtype), state
        if not self.passes_state:
            return self._call_with_hidden_state(x, state, lambda part, call, x, state: call(state))
        result = self.module(x, state) if lengths is None else self.module(x, state, lengths=lengths)
        if not isinstance(result, tuple | list):
            raise TypeError("the module must return its outputs and its state")
        return result[0], result[1] if len(result) == 2 else tuple(result[1:])

    def _call_with_hidden_state(self, x: Tensor, state: Any, tap: Tap) -> tuple[Tensor, Any]:
        carried, final = iter(state or ()), []

        def carry(part: nn.Module, call: Callable[..., Any], x: Tensor, given: Any) -> Any:
            result = tap(part, call, x, given if state is None else next(carried))
            final.append(result if isinstance(part, RowWeights) else result[1])
            return result

        with _tapped(self.module, carry):
            return self.module(x), tuple(final)

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The same for one step, `x` (B, ...)."""
        y, state = self.call(x if self.time_axis is None else x.unsqueeze(self.time_axis), state)
        return y if self.output_time_axis is None else y.squeeze(self.output_time_axis), state

    def _given_start(self, batch_size: int) -> Any:
        """The module's own `initial_state`, or None if it has none or a hook of a declared module may replace it."""
        hooked = is_intercepted(self.module) and declares_its_call(self.module)
        trusted = self.passes_state and has_initial_state(self.module) and not hooked
        return self.module.initial_state(batch_size) if trusted else None  # type: ignore[operator]

    def initial_state(self, x: Tensor) -> Any:
        """The state that the module starts from, for a first step like `x` (B, ...)."""
        if (given := self._given_start(len(x))) is not None:
            return given
        x = x if self.time_axis is None else x.unsqueeze(self.time_axis)
        if declares_its_call(self.module):
            result = _without_a_step(self.module, partial(self.module, x), x, None)
            return result if isinstance(self.module, RowWeights) else result[1]
        if not self.passes_state:
            return self._call_with_hidden_state(x, None, _without_a_step)[1]
        with _tapped(self.module, _without_a_step):
            return self.call(x, None)[1]

    def batch_axes(self, x: Tensor) -> list[int]:
        """For each of the state's tensors, the axis that runs over rows. `x` is one step's input."""
        return batch_axes(*(self.initial_state(x[:1].expand(rows, *x.shape[1:])) for rows in (2, 3)))


def _trial_input(module: nn.Module, example: Tensor) -> Tensor:
    """(B, T, ...) of values that differ, and are in range if they are ids."""
    shape, generator = (_TRIAL_ROWS, _TRIAL_STEPS, *example.shape[1:]), torch.Generator().manual_seed(0)
    if example.is_floating_point():
        return torch.rand(shape, generator=generator, device="cpu").add(0.1).to(example)
    count = min([part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)], default=2)
    return (torch.arange(torch.Size(shape).numel(), device="cpu").view(shape) % count).to(example)


def _alike(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 if expected.element_size() >= 4 else 3e-2
    found, expected = found.float(), expected.float()
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
