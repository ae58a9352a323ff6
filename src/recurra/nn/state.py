"""Helpers that work on the state of any cell, layer or network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.nn.mixers import ConvolvedState
from recurra.ops import mLSTMState, sLSTMState
from recurra.ops.checks import as_tensor

_BATCH_FIRST = (ConvolvedState, mLSTMState, sLSTMState)


def map_rows(function: Callable[[Tensor, int], Any], state: Any, batch_first: bool = False) -> Any:
    """Replace each tensor of `state` by `function(tensor, its batch axis)`, keeping the structure."""
    if isinstance(state, Tensor):
        # Layers put (layers·directions) before the batch, as torch.nn does; cells and blocks do not.
        return function(state, 0 if batch_first or state.ndim <= 2 else 1)
    if isinstance(state, dict):
        return {name: map_rows(function, part, batch_first) for name, part in state.items()}
    if isinstance(state, tuple | list):
        parts = [map_rows(function, part, batch_first or isinstance(state, _BATCH_FIRST)) for part in state]
        return type(state)(*parts) if hasattr(state, "_fields") else type(state)(parts)
    return state


def map_state(function: Callable[[Tensor], Any], state: Any) -> Any:
    """Replace each tensor of `state` by `function(tensor)`, keeping the structure."""
    return map_rows(lambda tensor, _: function(tensor), state)


def state_tensors(state: Any) -> list[Tensor]:
    """The tensors of `state`, in order."""
    tensors: list[Tensor] = []
    map_state(tensors.append, state)
    return tensors


def detach_state(state: Any) -> Any:
    """The same state cut off from its gradient history, for truncated backpropagation through time."""
    return map_state(Tensor.detach, state)


def move_state(state: Any, device: torch.device | str) -> Any:
    """The same state on another device."""
    return map_state(lambda tensor: tensor.to(device), state)


def select_rows(state: Any, rows: Sequence[int] | Tensor) -> Any:
    """The state of the given rows of a batch, in that order. Rows may repeat; a boolean mask also serves."""
    index = row_index(rows)
    return map_rows(lambda tensor, axis: tensor[(slice(None),) * axis + (index.to(tensor.device),)], state)


def row_index(rows: int | Sequence[int] | Tensor) -> Tensor:
    index = torch.atleast_1d(as_tensor(rows))
    if index.ndim != 1 or (index.numel() and index.is_floating_point()):
        raise ValueError(f"rows must be a list of row numbers or of booleans, got {rows!r}")
    return index if index.dtype == torch.bool else index.long()
