"""The RNN, GRU and LSTM layers."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from recurra.equations import cells
from recurra.kernels.reference.sequences import is_exporting, keeps_loop
from recurra.kernels.traced import trace_cell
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
from recurra.nn.stack import LAYER_OPTIONS, call_layer, one_state, output_size, scan_layers
from recurra.ops.checks import Lengths, state_fields
from recurra.ops.stack import check_weights, stack

CELLS = {
    "RNN_TANH": trace_cell(cells.TanhRNN),
    "RNN_RELU": trace_cell(cells.ReLURNN),
    "GRU": trace_cell(cells.GRU),
    "LSTM": trace_cell(cells.LSTM),
}


def _weights(layer: Any) -> Sequence[Tensor]:
    """The weights that torch.nn's `forward` would use. It finds them by attribute, which takes longer than a step."""
    if torch.compiler.is_compiling():
        return [getattr(layer, name) for name in layer._flat_weights_names]
    if not all(map(is_, layer._flat_weights, map(layer._parameters.get, layer._flat_weights_names))):
        layer._update_flat_weights()
    return layer._flat_weights


def _options(layer: Any) -> tuple:
    """The fields of `StackOptions`."""
    return (
        CELLS[layer.mode],
        1,
        None,
        layer.input_size,
        layer.hidden_size,
        layer.num_layers,
        layer.bias,
        layer.batch_first,
        layer.bidirectional,
        layer.proj_size,
    )


def _run(layer: Any, x: Tensor, hx: Any, lengths: Tensor | None, resets: Tensor | None) -> Sequence[Tensor]:
    options, weights = _options(layer), _weights(layer)
    names = options[0].cell.state
    state = (None,) * len(names) if hx is None else state_fields(hx, names)
    results = scan_layers(layer, options, x, state, weights, lengths, resets)
    if x.dtype is torch.float32 and not torch._C._is_any_autocast_enabled():
        return results
    return with_torch_dtypes(layer, x, state, weights[0], results)


def _exports_any_length(layer: Any, input: Any) -> bool:
    """Whether `torch.export` is asked for a dynamic length, which torch.nn's operators fix. ONNX has its own."""
    if not (is_exporting() and isinstance(input, Tensor)) or torch.onnx.is_in_onnx_export():
        return False
    return keeps_loop(input.shape[int(layer.batch_first and input.ndim == 3)])


def _forward(layer: Any, input: Any, hx: Any, lengths: Lengths, resets: Tensor | None) -> Any:
    plain = lengths is None and resets is None
    if plain and torch_is_better(CELLS[layer.mode], layer.hidden_size, input) and not _exports_any_length(layer, input):
        return layer._original.forward(layer, input, hx)
    try:
        results = call_layer(layer, _run, input, hx, lengths, resets)
    except (TypeError, ValueError) as refusal:
        if isinstance(input, Proxy):
            return as_fx_leaf(layer, input, hx, lengths=lengths, resets=resets)
        _raise_as_torch(layer, input, hx, refusal)
        raise
    return results[0], results[1] if len(results) == 2 else (results[1], results[2])


def _raise_as_torch(layer: Any, input: Any, hx: Any, refusal: Exception) -> None:
    options = _options(layer)
    named, inputs = stack.arguments(options, [None] * (3 + len(options[0].initial)) + [*_weights(layer)])
    check_weights(named, inputs.weights)  # PyTorch's own kernels would read past the end of a wrong one.
    ask_torch(lambda *arguments: layer._original.forward(layer, *arguments), input, hx, refusal)


def _config(*more: str) -> Callable[[Any], dict[str, Any]]:
    def config(layer: Any) -> dict[str, Any]:
        """The arguments that build this layer again."""
        return {
            name: getattr(layer, name) for name in (*LAYER_OPTIONS, *more) if name != "proj_size" or layer.proj_size
        }

    return config


def _initial_state(self: Any, batch_size: int) -> Any:
    """The state that a call without one starts from."""
    return zero_state(self, len(self._all_weights), batch_size)


class RNN(DropIn, nn.RNN):
    """`torch.nn.RNN` on recurra's kernels. It also takes `lengths` and `resets`."""

    _original = nn.RNN
    output_size, config = Overridable(output_size), Overridable(_config("nonlinearity"))
    initial_state = overridable_method(_initial_state)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        proj_size: None = None,
    ) -> None:
        layout = num_layers, nonlinearity, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *layout, device=device, dtype=dtype, **_refused(proj_size))

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
        state: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Return the outputs and h. The state may be passed as `hx` or as `state`; see `recurra.Recurrent`."""
        return _forward(self, input, hx if state is None else one_state(state, hx), lengths, resets)


class GRU(DropIn, nn.GRU):
    """`torch.nn.GRU` on recurra's kernels. It also takes `lengths` and `resets`."""

    _original = nn.GRU
    output_size, config = Overridable(output_size), Overridable(_config())
    initial_state = overridable_method(_initial_state)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        proj_size: None = None,
    ) -> None:
        layout = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *layout, device=device, dtype=dtype, **_refused(proj_size))

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
        state: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Return the outputs and h. The state may be passed as `hx` or as `state`; see `recurra.Recurrent`."""
        return _forward(self, input, hx if state is None else one_state(state, hx), lengths, resets)


class LSTM(DropIn, nn.LSTM):
    """`torch.nn.LSTM` on recurra's kernels. It also takes `lengths` and `resets`."""

    _original = nn.LSTM
    output_size, config = Overridable(output_size), Overridable(_config("proj_size"))
    initial_state = overridable_method(_initial_state)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layout = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__(input_size, hidden_size, *layout, device=device, dtype=dtype)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
        state: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Return the outputs and (h, c). The state may be passed as `hx` or as `state`; see `recurra.Recurrent`."""
        return _forward(self, input, hx if state is None else one_state(state, hx), lengths, resets)


def _refused(proj_size: None) -> dict[str, Any]:
    """Only an LSTM has a projection. Handing the argument on gets torch.nn's own error for it."""
    return {} if proj_size is None else {"proj_size": proj_size}
