"""Stand-ins for the operators that PyTorch's exporter unrolls or ties to one length: above all LSTM, GRU and RNN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from recurra.errors import require
from recurra.kernels.arguments import StackOptions
from recurra.nn.classic.layers import CELLS
from recurra.ops.stack import stack


class _Operator(NamedTuple):
    name: str
    gates: tuple[int, ...]  # PyTorch's gates in ONNX's order.
    activation: str | None = None


_OPERATORS: dict[Any, _Operator] = {
    torch.lstm: _Operator("LSTM", (0, 3, 1, 2)),
    torch.gru: _Operator("GRU", (1, 0, 2)),
    torch.rnn_tanh: _Operator("RNN", (0,), "Tanh"),
    torch.rnn_relu: _Operator("RNN", (0,), "Relu"),
}


class OnnxOperators(TorchFunctionMode):
    """Catches those operators. A classic layer calls its own once it has checked and laid out its arguments."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _OPERATORS and isinstance(args[3], bool):  # Packed input has other arguments.
            return _layers(_OPERATORS[function], *args)
        if getattr(function, "__name__", None) == "max_pool1d":
            return _max_pool1d(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """PyTorch's own fixes the length of its input, and its two-dimensional form does not."""

    def pair(first: int, size: Any) -> tuple[int, int]:
        return first, size if isinstance(size, int) else size[0]

    sizes = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return functional.max_pool2d(input.unsqueeze(-2), *sizes, ceil_mode=ceil_mode).squeeze(-2)


def _layers(
    operator: _Operator,
    x: Tensor,
    hx: Any,
    weights: Sequence[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`torch.lstm` and its like, in evaluation mode."""
    state = [hx] if isinstance(hx, Tensor) else hx
    output_width, width = state[0].shape[2], state[-1].shape[2]
    if output_width != width:  # ONNX's LSTM has no projection.
        layout = layers, bias, batch_first, bidirectional, output_width
        options = StackOptions(CELLS["LSTM"], 1, None, x.shape[2], width, *layout)
        return tuple(stack((*options,), x, None, None, *state, *weights))
    x, finals = x.transpose(0, 1) if batch_first else x, []
    directions, count = 1 + bidirectional, len(weights) // layers
    for layer in range(layers):
        initial = [field[layer * directions : (layer + 1) * directions] for field in state]
        x, *final = _layer(operator, x, initial, weights[layer * count : (layer + 1) * count])
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _layer(operator: _Operator, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """One layer on `x` (T, B, I). Each direction's weights are W_ih and W_hh, then b_ih and b_hh if it has them."""
    directions, batch, width = state[0].shape
    count = len(weights) // directions

    def reordered(weight: Tensor) -> Tensor:
        return torch.cat([weight[gate * width : (gate + 1) * width] for gate in operator.gates])

    input_weight, recurrent_weight, *biases = (torch.stack([*map(reordered, weights[n::count])]) for n in range(count))
    attributes: dict[str, Any] = {"hidden_size": width, "direction": "forward" if directions == 1 else "bidirectional"}
    if operator.name == "GRU":
        attributes["linear_before_reset"] = 1
    if operator.activation:
        attributes["activations"] = [operator.activation] * directions
    y, *final = torch.onnx.ops.symbolic_multi_out(
        operator.name,
        [x, input_weight, recurrent_weight, torch.cat(biases, 1) if biases else None, None, *state],
        attributes,
        dtypes=[x.dtype] * (1 + len(state)),
        shapes=[(x.shape[0], directions, batch, width), *[field.shape for field in state]],
    )
    return y.squeeze(1) if directions == 1 else y.transpose(1, 2).flatten(2), *final


def store_weights(model: Any) -> None:
    """Store the operators' weights as they read them, whatever their size. Runtimes pack and quantise only those."""
    names, rearranging = {operator.name for operator in _OPERATORS.values()}, set()
    pending = [value for node in model.graph.all_nodes() if node.op_type in names for value in node.inputs[1:4]]
    while pending:
        value = pending.pop()
        if value is not None and (node := value.producer()) is not None and node not in rearranging:
            rearranging.add(node)
            pending += node.inputs
    if rearranging:
        optimizer = require("onnxscript.optimizer", "onnx")
        optimizer.fold_constants(model, should_fold=rearranging.__contains__)
        optimizer.remove_unused_nodes(model)
