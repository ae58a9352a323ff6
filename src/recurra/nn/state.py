"""Helpers that work on the state of any cell, layer or network."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recurra.equations.cell import register_states
from recurra.equations.cells import LSTMState, XLSTMState
from recurra.nn.mixers import ConvolvedState
from recurra.nn.mlstm import mLSTMLayerState
from recurra.nn.parts import is_intercepted
from recurra.ops import mLSTMState, sLSTMState, use_backend
from recurra.ops.checks import as_tensor, describe
from recurra.signatures import signature_of


class MixerState(NamedTuple):
    """The state of a block whose mixer is a layer: that layer's.

    A tensor that is in no named state has its rows on axis 1 if it has three axes, as in torch.nn, and else on axis 0.
    """

    layer: Any


_BATCH_AXES = {ConvolvedState: 0, mLSTMState: 0, sLSTMState: 0, mLSTMLayerState: 1}
register_states(*_BATCH_AXES, MixerState, LSTMState, XLSTMState)


def _map_parts(function: Callable[[Any], Any], state: Any) -> Any:
    if isinstance(state, dict):
        return {name: function(part) for name, part in state.items()}
    if isinstance(state, (tuple, list)):
        parts = [function(part) for part in state]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    return state


def map_state(function: Callable[[Tensor], Any], state: Any) -> Any:
    """Replace each tensor of `state` by `function(tensor)`, keeping the structure."""
    return function(state) if isinstance(state, Tensor) else _map_parts(lambda part: map_state(function, part), state)


def state_tensors(state: Any) -> list[Tensor]:
    """The tensors of `state`, in order."""
    tensors: list[Tensor] = []
    map_state(tensors.append, state)
    return tensors


def _could_be_a_blocks(parts: Any) -> bool:
    """Whether this is what the state of a block, which is batch first, looks like once it has lost its names."""
    if not isinstance(parts, tuple | list) or hasattr(parts, "_fields"):
        return False
    ranks = [getattr(part, "ndim", None) for part in parts]
    return ranks == [3] * 4 or (ranks == [None, 3] and _BATCH_AXES.get(type(parts[0])) == 0)


def map_rows(function: Callable[[Tensor, int], Any], state: Any, axis: int | None = None) -> Any:
    """Replace each tensor of `state` by `function(tensor, its batch axis)`, keeping the structure.

    A named state knows its axis. Any other tensor has `axis`, or else is a cell's (B, D) or a layer's (layers, B, D).
    """
    if isinstance(state, MixerState):
        return MixerState(_map_layer_rows(function, state.layer))
    axis = _BATCH_AXES.get(type(state), axis)
    if axis is None and (getattr(state, "ndim", 0) > 3 or _could_be_a_blocks(state)):
        raise ValueError(
            "the batch axis of this state cannot be told, since it is in plain tuples or lists: keep the types that "
            "the model returns, as recurra.detach_state does, or give batch_axis"
        )
    if isinstance(state, Tensor):
        return function(state, int(state.ndim == 3) if axis is None else axis)
    return _map_parts(lambda part: map_rows(function, part, axis), state)


def _map_layer_rows(function: Callable[[Tensor, int], Any], state: Any) -> Any:
    """`map_rows` within a `MixerState`, whose layout is never in doubt."""
    if isinstance(state, Tensor):
        return function(state, int(state.ndim == 3))
    if type(state) in _BATCH_AXES:
        return map_rows(function, state)
    return _map_parts(lambda part: _map_layer_rows(function, part), state)


def batch_axes(two_rows: Any, three_rows: Any) -> list[int]:
    """For each tensor of a module's state, the axis that runs over rows, found from its states for two batch sizes."""
    pairs = zip(state_tensors(two_rows), state_tensors(three_rows), strict=True)
    sizes = [list(zip(small.shape, large.shape, strict=True)) for small, large in pairs]
    if any(axes.count((2, 3)) != 1 for axes in sizes):
        raise ValueError("a tensor of this module's state has no axis that runs over the rows of the batch")
    return [axes.index((2, 3)) for axes in sizes]


def has_initial_state(module: nn.Module) -> bool:
    """Whether `module.initial_state(batch_size)` tells what the module starts from.

    A subclass that overrides `forward` alone may start from a state of its own, which the inherited method misses.
    """
    owner = next(kind for kind in type(module).__mro__ if vars(kind).keys() & {"forward", "initial_state"})
    in_step = "initial_state" in vars(owner) or owner.__module__.startswith("recurra.")
    method: Any = getattr(module, "initial_state", None)
    if not (in_step and inspect.isroutine(method)):
        return False
    try:
        signature_of(method).bind(1)
    except TypeError:
        return False
    return True


def starting_state(layer: Any, batch_size: int) -> Any:
    """The layer's `initial_state`. If it has none, or a hook may replace it, a call shows what it starts from."""
    if has_initial_state(layer) and not is_intercepted(layer):
        return layer.initial_state(batch_size)
    return state_after_no_steps(layer, batch_size)


def state_after_no_steps(layer: Any, batch_size: int) -> Any:
    weight = next(chain(layer.parameters(), [torch.empty(0)]))
    x = weight.new_zeros(*((batch_size, 1) if layer.batch_first else (1, batch_size)), layer.input_size)
    modes = {part: part.training for part in layer.modules()}
    try:  # In evaluation mode the call draws no random numbers and updates no statistics.
        with use_backend("reference"):
            return layer.eval()(x, None, lengths=x.new_zeros(batch_size, dtype=torch.int64), resets=None)[1]
    finally:
        for part, training in modes.items():
            part.training = training


def detach_state(state: Any) -> Any:
    """The same state cut off from its gradient history, for truncated backpropagation through time."""
    return map_state(Tensor.detach, state)


def move_state(state: Any, device: torch.device | str) -> Any:
    """The same state on another device."""
    return map_state(lambda tensor: tensor.to(device), state)


def select_rows(state: Any, rows: Sequence[int] | Tensor, batch_axis: int | None = None) -> Any:
    """The state of the given rows of a batch, in that order. Rows may repeat; a boolean mask also serves.

    Args:
        batch_axis: That of tensors which are not in one of recurra's named states. Without it they must be laid out
            as torch.nn's are: (B, D) or (layers, B, D).
    """
    index = row_index(rows, _count_rows(state, batch_axis))
    return map_rows(lambda tensor, axis: tensor[(slice(None),) * axis + (index.to(tensor.device),)], state, batch_axis)


def join_rows(states: Iterable[Any], batch_axis: int | None = None) -> Any:
    """The state of one batch that has the rows of all these states, in order. `batch_axis` is as in `select_rows`."""
    if isinstance(states, Tensor) or hasattr(states, "_fields"):
        raise TypeError(f"join_rows takes a list of states, got {describe(states)}")
    states = list(states)
    if not states:
        raise ValueError("join_rows needs at least one state")
    if len({state is None for state in states}) > 1:
        raise ValueError("None has no rows to join; use the module's initial_state(batch_size) for rows that are new")
    layouts = [map_rows(_row_layout, state, batch_axis) for state in states]
    for index, (state, layout) in enumerate(zip(states, layouts, strict=True)):
        _count_rows(state, batch_axis)
        if layout != layouts[0]:
            raise ValueError(f"states must differ only in their rows, but state {index} is {layout}, not {layouts[0]}")
    fields = zip(*(state_tensors(_in_order_of(states[0], state)) for state in states), strict=True)
    return map_rows(lambda _, axis: torch.cat(next(fields), axis), states[0], batch_axis)


def _row_layout(tensor: Tensor, axis: int) -> str:
    sizes = ", ".join("B" if index == axis else str(size) for index, size in enumerate(tensor.shape))
    return f"{tensor.dtype} ({sizes}) on {tensor.device}"


def _in_order_of(first: Any, state: Any) -> Any:
    """`state`, with the entries of its dictionaries in the order that they have in `first`."""
    if isinstance(first, dict):
        return [_in_order_of(part, state[name]) for name, part in first.items()]
    return list(map(_in_order_of, first, state)) if isinstance(first, tuple | list) else state


def _count_rows(state: Any, batch_axis: int | None) -> int | None:
    """How many rows the state's tensors have, or None if there are no tensors."""
    sizes: set[int] = set()
    map_rows(lambda tensor, axis: sizes.add(tensor.shape[axis]), state, batch_axis)
    if len(sizes) > 1:
        raise ValueError(f"the state's tensors seem to have {sorted(sizes)} rows; give batch_axis, or take each part")
    return next(iter(sizes), None)


def row_index(rows: int | Sequence[int] | Tensor, count: int | None = None) -> Tensor:
    """Row numbers as int64, or a mask of `count` rows as bool."""
    index = torch.atleast_1d(as_tensor(rows, "cpu"))
    if index.ndim != 1 or (index.numel() and (index.is_floating_point() or index.is_complex())):
        raise ValueError(f"rows must be a list of row numbers or of booleans, got {rows!r}")
    if index.dtype in (torch.uint8, torch.int8):  # Masks are often kept in bytes, and PyTorch indexes by them as masks.
        raise ValueError(f"rows of {index.dtype} may be a mask or row numbers; say which with .bool() or .long()")
    if index.dtype == torch.bool and count not in (None, len(index)):
        raise ValueError(f"a mask of rows must have {count} entries, got {len(index)}")
    return index if index.dtype == torch.bool else index.long()
