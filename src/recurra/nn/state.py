"""Helpers that work on the state of any cell, layer or network."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.equations.cells import LSTMState, XLSTMState
from recurra.nn.mixers import ConvolvedState
from recurra.nn.mlstm import mLSTMLayerState
from recurra.ops import mLSTMState, sLSTMState
from recurra.ops.checks import as_tensor

_BATCH_AXES = {ConvolvedState: 0, mLSTMState: 0, sLSTMState: 0, mLSTMLayerState: 1}
torch.serialization.add_safe_globals([*_BATCH_AXES, LSTMState, XLSTMState])  # For a default `torch.load`.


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
    axis = _BATCH_AXES.get(type(state), axis)
    if axis is None and (getattr(state, "ndim", 0) > 3 or _could_be_a_blocks(state)):
        raise ValueError(
            "the batch axis of this state cannot be told, since it is in plain tuples or lists: keep the types that "
            "the model returns, as recurra.detach_state does, or give batch_axis"
        )
    if isinstance(state, Tensor):
        return function(state, int(state.ndim == 3) if axis is None else axis)
    return _map_parts(lambda part: map_rows(function, part, axis), state)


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
    sizes: set[int] = set()
    map_rows(lambda tensor, axis: sizes.add(tensor.shape[axis]), state, batch_axis)
    if len(sizes) > 1:
        raise ValueError(f"the state's tensors seem to have {sorted(sizes)} rows; give batch_axis, or select each part")
    index = row_index(rows, *sizes)
    return map_rows(lambda tensor, axis: tensor[(slice(None),) * axis + (index.to(tensor.device),)], state, batch_axis)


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
