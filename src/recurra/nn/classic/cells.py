"""The RNN, GRU and LSTM cells."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from recurra.kernels.traced import TracedCell
from recurra.nn.cells import RowWeights, cell_config, row_names, step
from recurra.nn.classic.drop_in import (
    DropIn,
    Overridable,
    as_fx_leaf,
    ask_torch,
    overridable_method,
    torch_is_better,
    with_torch_dtypes,
    zero_state,
)
from recurra.nn.classic.layers import CELLS
from recurra.nn.stack import one_state
from recurra.ops.checks import state_fields
from recurra.torch_internals import may_autocast


def _forward(module: Any, cell: TracedCell | None, input: Tensor, hx: Any) -> Any:
    if cell is None or not module.hidden_size or torch_is_better(input):
        return module._original.forward(module, input, hx)
    if type(input) is not Tensor and isinstance(input, Proxy):
        return as_fx_leaf(module, input, hx)
    stored = module._parameters
    if len(stored) == 4 and not torch.compiler.is_compiling() and stored.keys() == _NAMES:
        weights = stored["weight_ih"], stored["weight_hh"], stored["bias_ih"], stored["bias_hh"]
    else:  # Looking up by attribute is slow, but finds weights that are pruned or parametrised.
        weights = module.weight_ih, module.weight_hh, module.bias_ih, module.bias_hh
    try:
        state = (None,) * len(cell.initial) if hx is None else state_fields(hx, cell.cell.state)
        results = step(module, cell, input, state, weights)
    except (TypeError, ValueError) as refusal:
        return ask_torch(lambda *arguments: module._original.forward(module, *arguments), input, hx, refusal)
    if input.dtype is not torch.float32 or may_autocast():
        results = with_torch_dtypes(module, input, state, weights[0], results)
    return results[0] if len(results) == 1 else (results[0], results[1])


_NAMES = {"weight_ih", "weight_hh", "bias_ih", "bias_hh"}
_BY_NONLINEARITY = {"tanh": CELLS["RNN_TANH"], "relu": CELLS["RNN_RELU"]}


def _rnn_config(cell: Any) -> dict[str, Any]:
    """The arguments that build this cell again."""
    return cell_config(cell) | {"nonlinearity": cell.nonlinearity}


def _initial_state(self: Any, batch_size: int) -> Any:
    """The state that a call without one starts from."""
    return zero_state(self, batch_size)


class RNNCell(DropIn, RowWeights, nn.RNNCell):
    """`torch.nn.RNNCell` on recurra's kernels. Its row weights are W_ih, W_hh, b_ih and b_hh."""

    _original, _ROW_NAMES = nn.RNNCell, row_names("h", "W_i", "W_h", "b_i", "b_h")
    config, initial_state = Overridable(_rnn_config), overridable_method(_initial_state)

    def forward(self, input: Tensor, hx: Tensor | None = None, state: Tensor | None = None) -> Tensor:
        """Return h after `input`, which is (B, I) or (I,). The state may be passed as `hx` or as `state`."""
        hx = hx if state is None else one_state(state, hx)
        return _forward(self, _BY_NONLINEARITY.get(self.nonlinearity), input, hx)


class GRUCell(DropIn, RowWeights, nn.GRUCell):
    """`torch.nn.GRUCell` on recurra's kernels. Its row weights are W_i, W_h, b_i and b_h, each with {r,z,n} added."""

    _original, _ROW_NAMES = nn.GRUCell, row_names("rzn", "W_i", "W_h", "b_i", "b_h")
    config, initial_state = Overridable(cell_config), overridable_method(_initial_state)

    def forward(self, input: Tensor, hx: Tensor | None = None, state: Tensor | None = None) -> Tensor:
        """Return h after `input`, which is (B, I) or (I,). The state may be passed as `hx` or as `state`."""
        return _forward(self, CELLS["GRU"], input, hx if state is None else one_state(state, hx))


class LSTMCell(DropIn, RowWeights, nn.LSTMCell):
    """`torch.nn.LSTMCell` on recurra's kernels. Its row weights are W_i, W_h, b_i and b_h, with {i,f,g,o} added."""

    _original, _ROW_NAMES = nn.LSTMCell, row_names("ifgo", "W_i", "W_h", "b_i", "b_h")
    config, initial_state = Overridable(cell_config), overridable_method(_initial_state)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return (h, c) after `input`, which is (B, I) or (I,). The state may be passed as `hx` or as `state`."""
        return _forward(self, CELLS["LSTM"], input, hx if state is None else one_state(state, hx))
