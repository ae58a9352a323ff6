"""The RNN, GRU and LSTM layers."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from recurra.equations import cells
from recurra.kernels.reference.sequences import is_exporting, keeps_loop
from recurra.kernels.traced import Variant, trace_cell
from recurra.nn.classic import on_gpu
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
from recurra.nn.masks import Noise
from recurra.nn.stack import LAYER_OPTIONS, call_layer, one_state, output_size, scan_layers
from recurra.ops.checks import Lengths, state_fields
from recurra.ops.stack import RunScan, check_weights, stack
from recurra.torch_internals import may_autocast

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


def run_layers(
    layer: Any, x: Tensor, hx: Any, lengths: Tensor | None, resets: Tensor | None, run_scan: RunScan | None = None
) -> Sequence[Tensor]:
    options, weights = _options(layer), _weights(layer)
    names = options[0].cell.state
    state = (None,) * len(names) if hx is None else state_fields(hx, names)
    if layer._recurra_noise and layer.training:
        noise, cell = layer._recurra_noise
        options, run_scan = (cell, *options[1:]), noise.before(run_scan)
    if run_scan is None and resets is None and on_gpu.is_ordinary(x) and on_gpu.operator_takes(layer, x, lengths):
        return on_gpu.run_operator(layer, options, weights, x, state, lengths)
    results = scan_layers(layer, options, x, state, weights, lengths, resets, run_scan)
    if x.dtype is torch.float32 and not may_autocast():
        return results
    return with_torch_dtypes(layer, x, state, weights[0], results)


def _exports_any_length(layer: Any, input: Any) -> bool:
    """Whether `torch.export` is asked for a dynamic length, which torch.nn's operators fix. ONNX has its own."""
    if not (is_exporting() and isinstance(input, Tensor)) or torch.onnx.is_in_onnx_export():
        return False
    return keeps_loop(input.shape[int(layer.batch_first and input.ndim == 3)])


def _forward(layer: Any, input: Any, hx: Any, lengths: Lengths, resets: Tensor | None) -> Any:
    plain = lengths is None and resets is None and not (layer._recurra_noise and layer.training)
    if (
        plain
        and torch_is_better(input)
        and not (_exports_any_length(layer, input) or on_gpu.needs_more_than_torch(layer, input))
    ):
        return layer._original.forward(layer, input, hx)
    try:
        results = call_layer(layer, run_layers, input, hx, lengths, resets)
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


def _set_noise(layer: Any, recurrent_dropout: float, zoneout: float) -> None:
    noise, cell = Noise.checked(recurrent_dropout, zoneout), CELLS[layer.mode].cell
    if any(noise):
        variant = Variant(zoned_fields=noise.zoned_fields(len(cell.state), layer.proj_size))
        layer._recurra_noise = noise, trace_cell(cell, variant)
    else:
        vars(layer).pop("_recurra_noise", None)


def _noise(layer: Any) -> Noise:
    return layer._recurra_noise[0] if layer._recurra_noise else Noise()


class _Layer(DropIn):
    """What the three layers add to torch.nn's. A subclass may use any of these names for something else."""

    output_size = Overridable(output_size)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Noise._fields and type(self).__module__ == __name__:
            _set_noise(self, *_noise(self)._replace(**{name: value}))
        else:
            super().__setattr__(name, value)

    @Overridable
    def recurrent_dropout(self) -> float:
        """The rate at which units of the fed-back output are dropped in training."""
        return _noise(self).recurrent_dropout

    @Overridable
    def zoneout(self) -> float:
        """The rate at which units keep their previous state."""
        return _noise(self).zoneout

    @Overridable
    def config(self: Any) -> dict[str, Any]:
        """The arguments that build this layer again."""
        names = [*LAYER_OPTIONS, *["nonlinearity"] * isinstance(self, nn.RNN), *["proj_size"] * bool(self.proj_size)]
        rates = {name: rate for name, rate in _noise(self)._asdict().items() if rate}
        return {name: getattr(self, name) for name in names} | rates

    @overridable_method
    def initial_state(self: Any, batch_size: int) -> Any:
        """The state that a call without one starts from."""
        return zero_state(self, len(self._all_weights), batch_size)


class RNN(_Layer, nn.RNN):
    """`torch.nn.RNN` on recurra's kernels. `recurra.Recurrent` describes its further arguments."""

    _original = nn.RNN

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
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        proj_size: None = None,
    ) -> None:
        layout = num_layers, nonlinearity, bias, batch_first, dropout, bidirectional
        super().__init__(*_sizes(input_size, hidden_size), *layout, device=device, dtype=dtype, **_refused(proj_size))
        _set_noise(self, recurrent_dropout, zoneout)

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


class GRU(_Layer, nn.GRU):
    """`torch.nn.GRU` on recurra's kernels. `recurra.Recurrent` describes its further arguments."""

    _original = nn.GRU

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
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        proj_size: None = None,
    ) -> None:
        layout = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*_sizes(input_size, hidden_size), *layout, device=device, dtype=dtype, **_refused(proj_size))
        _set_noise(self, recurrent_dropout, zoneout)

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


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM` on recurra's kernels. `recurra.Recurrent` describes its further arguments."""

    _original = nn.LSTM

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
        *,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        layout = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__(*_sizes(input_size, hidden_size), *layout, device=device, dtype=dtype)
        _set_noise(self, recurrent_dropout, zoneout)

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


def _sizes(input_size: int, hidden_size: int) -> tuple[int, int]:
    """NumPy's integers will do, though torch.nn's layers refuse them."""
    inputs, hidden = (int(size) if isinstance(size, np.integer) else size for size in (input_size, hidden_size))
    return inputs, hidden


def _refused(proj_size: None) -> dict[str, Any]:
    """Only an LSTM has a projection. Handing the argument on gets torch.nn's own error for it."""
    return {} if proj_size is None else {"proj_size": proj_size}
