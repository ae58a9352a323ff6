"""Find, by running it, what input a user's module takes and which of its axes may change in size."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recurra.errors import InputError
from recurra.nn import LanguageModel
from recurra.nn.cells import RowWeights
from recurra.nn.state import state_tensors
from recurra.nn.streaming import recurrent_parts

ROWS = 2  # The tracer would take a size of 1 for a constant.
_LENGTHS = (12, 240, 4800)  # Strided convolutions and pooling need the longer ones.
REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Call(NamedTuple):
    """What a recurrent part did in a trial run."""

    part: nn.Module
    x: Any
    state: Any


class Input(NamedTuple):
    """An input that a module takes.

    Attributes:
        batch_axis: None if the module fixes its batch size.
        time_axes: The other axes that may have any size. A module that takes one step has none.
        needs_loop: Whether the module takes one step, or loops over time in Python, which a tracer would unroll.
    """

    x: Tensor
    batch_axis: int | None
    time_axes: list[int]
    needs_loop: bool


def calls_during(module: nn.Module, run: Callable[[], Any]) -> tuple[Any, list[Call]]:
    """The result of `run()`, and the calls that it made of the recurrent parts of `module`."""
    calls = []

    def note(part: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        calls.append(Call(part, [*args, *kwargs.values()][0], result if isinstance(part, RowWeights) else result[1]))

    with ExitStack() as hooks:
        for part in {inner for outer in module.modules() for inner in recurrent_parts(outer)}:
            hooks.enter_context(part.register_forward_hook(note, with_kwargs=True))
        return run(), calls


def doubled(x: Tensor, axis: int) -> Tensor:
    return torch.cat([x, x], axis)


def varied(x: Tensor) -> Tensor:
    """Other values than those of `x`, which are in range if they are ids."""
    if x.is_floating_point():
        return torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
    return (x == 0).to(x.dtype)


def same(first: Any, second: Any) -> bool:
    """Whether two results or states hold the same tensors."""
    pairs = zip(state_tensors(first), state_tensors(second), strict=True)
    return all(a.shape == b.shape and a.allclose(b, rtol=1e-4, atol=1e-5, equal_nan=True) for a, b in pairs)


def find_input(module: nn.Module, example: Tensor | None, more: tuple) -> Input:
    """`example`, or else a guess from the module's layers. `more` are the arguments that follow the input."""

    def trial(x: Tensor) -> tuple[Any, list[Call]]:
        with torch.random.fork_rng(devices=[]):
            return calls_during(module, lambda: module(x.clone(), *more))

    failures = []
    for x in _guesses(module) if example is None else [example]:
        try:
            y, calls = trial(x)
            break
        except REFUSALS as failure:
            failures.append(failure)
    else:
        problem = "its input cannot be inferred: give one as example=" if example is None else "fails on the example"
        reason = f" ({failures[0]})" if failures else ""
        raise InputError(f"{type(module).__name__}: {problem}{reason}") from next(iter(failures), None)

    if not same(y, trial(x)[0]):
        raise InputError(
            f"{type(module).__name__} keeps a state from call to call, which a graph cannot: "
            "let its forward be y, state = module(x, state)"
        )
    free = {}
    for axis in range(x.ndim):
        with suppress(*REFUSALS):
            free[axis] = trial(doubled(x, axis))[1]
    loops = [axis for axis, seen in free.items() if len(seen) != len(calls)]
    rows = [axis for axis, seen in free.items() if axis not in loops and _state_size(seen) > _state_size(calls)]
    batch_axis = rows[0] if rows else None
    for axis in free:
        x = doubled(x, axis) if x.shape[axis] == 1 else x
    time_axes = [axis for axis in free if axis != batch_axis]
    return Input(x, batch_axis, time_axes, bool(loops) if time_axes else _is_one_step(calls))


def _is_one_step(calls: list[Call]) -> bool:
    layers = [(part, x) for part, x, _ in calls if isinstance(x, Tensor) and not isinstance(part, RowWeights)]
    once_each = len({call.part for call in calls}) == len(calls)
    return once_each and all(x.shape[1 if part.batch_first else 0] == 1 for part, x in layers)


def _state_size(calls: list[Call]) -> int:
    return sum(field.numel() for call in calls for field in state_tensors(call.state))


class _Path(TorchFunctionMode):
    """Notes the operations of a module, apart from those within its recurrent parts."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []
        self.depth = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not self.depth and isinstance(result, Tensor):
            self.operations.append(function)
        return result

    def enter_part(self, *_: Any) -> None:
        self.depth += 1

    def leave_part(self, *_: Any) -> None:
        self.depth -= 1


def branches_on_length(module: nn.Module, found: Input, more: tuple) -> bool:
    """Whether short inputs, or those of nearby lengths, take another path through the module than the example."""

    def operations(x: Tensor) -> list[Any]:
        with ExitStack() as hooks, _Path() as path:
            for part in recurrent_parts(module):
                hooks.enter_context(part.register_forward_pre_hook(path.enter_part))
                hooks.enter_context(part.register_forward_hook(path.leave_part))
            module(x, *more)
            return path.operations

    expected = operations(found.x.clone())
    for axis in found.time_axes:
        length = found.x.shape[axis]
        for other in (2, 3, length + 1, length + 2, length + 3):
            with suppress(*REFUSALS):
                if operations(found.x.index_select(axis, torch.arange(other) % length)) != expected:
                    return True
    return False


def _guesses(module: nn.Module) -> Iterator[Tensor]:
    """Inputs that would suit one of the module's layers, were it the first."""
    widths = []
    for part in module.modules():
        names = ("in_features", "in_channels", "input_size")
        widths += [width for name in names if isinstance(width := getattr(part, name, None), int)]
    reads_ids = any(isinstance(part, nn.Embedding | LanguageModel) for part in module.modules())
    for length in _LENGTHS:
        while length in widths:  # Time could not be told from the features.
            length *= 2
        if reads_ids:
            yield torch.zeros(ROWS, length, dtype=torch.int64)
        for width in dict.fromkeys(widths):
            shapes = [(ROWS, length, width), (ROWS, width, length), (ROWS, length) if width == 1 else (ROWS, width)]
            yield from map(torch.zeros, shapes)
