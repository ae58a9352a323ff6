"""Layers that scan a cell over time: any cell, the three classic ones, and sLSTM."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recurra import ops
from recurra.equations import Cell, cells
from recurra.kernels.traced import trace_cell
from recurra.nn.parts import forget_bias
from recurra.nn.stack import Stack, cast, one_state, result_dtype
from recurra.ops.checks import Lengths, check_choice, check_clip, check_dtype, check_heads, check_weight
from recurra.ops.recurrences import ScanWeights, scan
from recurra.ops.step import direct_step

_SCAN_ORDER = ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")


class Recurrent(Stack):
    """A layer of any `recurra.Cell`, with the arguments and parameter names of `torch.nn.LSTM`.

    The rows of each weight and bias run over heads, then terms, then units. A cell's unit parameter `p` is stored as
    `p_l0`, `p_l0_reverse` and so on.

    Args:
        cell: The subclass of `recurra.Cell`.
        proj_size: If not 0, the output is projected to this width before it is returned and fed back.
        num_heads: The recurrent weights are block-diagonal, in this many blocks.
        gradient_clip: A bound on each element of the gradient that flows back through the recurrent weights.
    """

    def __init__(
        self,
        cell: type[Cell],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        num_heads: int = 1,
        gradient_clip: float | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size)
        check_heads("hidden_size", hidden_size, num_heads)
        self._traced, self.cell, self.State = trace_cell(cell), cell, cell.State  # type: ignore[arg-type]
        self.num_heads, self.gradient_clip = num_heads, check_clip(gradient_clip)
        if proj_size and (num_heads > 1 or self._traced.reads_output):
            raise ValueError("proj_size needs one head, and a cell whose update does not read its own output")
        self._suffixes = [
            f"_l{layer}{end}" for layer in range(num_layers) for end in ("", "_reverse")[: self.directions]
        ]
        self._shapes = [self._parameter_shapes(width) for width in self._input_sizes()]
        for suffix, shapes in zip(self._suffixes, self._shapes, strict=True):
            for name, shape in shapes.items():
                self.register_parameter(name + suffix, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def _parameter_shapes(self, input_size: int) -> dict[str, tuple[int, ...]]:
        cell, hidden = self.cell, self.hidden_size
        inputs, recurrent = cell.input_terms * hidden, cell.recurrent_terms * hidden
        shapes = {
            "weight_ih": (inputs, input_size),
            "weight_hh": (recurrent, self.proj_size or hidden // self.num_heads),
            "bias_ih": (inputs if self.bias else 0,),
            "bias_hh": (recurrent if self.bias and cell.recurrent_bias else 0,),
            "weight_hr": (self.proj_size, hidden),
            **dict.fromkeys(cell.unit_params, (hidden,)),
        }
        return {name: shape for name, shape in shapes.items() if shape[0]}

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each direction of each layer."""
        pairs = zip(self._suffixes, self._shapes, strict=True)
        return [[getattr(self, name + suffix) for name in shapes] for suffix, shapes in pairs]

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for shapes, weights in zip(self._shapes, self.all_weights, strict=True):
            for name, weight in zip(shapes, weights, strict=True):
                if name in self.cell.unit_params:
                    nn.init.constant_(weight, self.cell.unit_params[name])
                else:
                    nn.init.uniform_(weight, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing: programs written for torch.nn call it."""

    def _options(self) -> list[str]:
        return [*super()._options(), "num_heads", "gradient_clip"]

    def _state_shapes(self) -> list[tuple[int, ...]]:
        return [(self.proj_size or self.hidden_size,), *[(self.hidden_size,)] * (len(self._traced.initial) - 1)]

    def _run(
        self, index: int, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, resets: Tensor | None
    ) -> Sequence[Tensor]:
        suffix, heads = self._suffixes[index], self.num_heads
        found = {name: check_weight(self, name + suffix, shape) for name, shape in self._shapes[index].items()}
        check_dtype(x, found["weight_ih"])
        if "weight_hh" in found:
            found["weight_hh"] = found["weight_hh"].reshape(heads, -1, found["weight_hh"].shape[1])
        units = torch.stack([found[name] for name in self.cell.unit_params]) if self._traced.unit_params else None
        weights = ScanWeights(*[found.get(name) for name in _SCAN_ORDER], units)  # type: ignore[call-arg]
        dtype, reverse = result_dtype(x), index % self.directions == 1
        if heads > 1:
            x = ops.linear(x, found["weight_ih"], weights.input_bias, lengths=lengths)
            weights = weights._replace(input_weight=None, input_bias=None)
        y, *final = scan(self._traced, x, weights, state, lengths, resets, heads, reverse, self.gradient_clip)
        return cast(y, dtype), *final


class _Classic(Recurrent):
    """The conventions of torch.nn: the state may be called `hx`, has the output's dtype, and may be a bare tensor."""

    def _options(self) -> list[str]:
        return [name for name in Stack._options(self) if name != "proj_size" or self.proj_size]

    def _run(
        self, index: int, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, resets: Tensor | None
    ) -> Sequence[Tensor]:
        if x.shape[1] == 1 and lengths is None and resets is None and not self.proj_size:
            weights = [getattr(self, name + self._suffixes[index]) for name in self._shapes[index]]
            tensors = (x[:, 0], *weights, *[None] * (4 - len(weights)), *state)
            if fields := direct_step(self._traced, self._shapes[index]["weight_ih"][1], self.hidden_size, tensors):
                return fields[0][:, None], *fields
        return super()._run(index, x, state, lengths, resets)

    def forward(
        self, input: Any, state: Any = None, *, hx: Any = None, lengths: Lengths = None, resets: Tensor | None = None
    ) -> tuple[Any, Any]:
        y, final = super().forward(input, one_state(state, hx), lengths=lengths, resets=resets)
        dtype = (y if isinstance(y, Tensor) else y.data).dtype
        fields = [cast(field, dtype) for field in final]
        return y, fields[0] if len(fields) == 1 else self.State(*fields)


class RNN(_Classic):
    """A replacement for `torch.nn.RNN` that also takes `lengths` and `resets`."""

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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        cell = cells.RNN[check_choice("nonlinearity", nonlinearity, cells.RNN)]
        layout = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(cell, input_size, hidden_size, *layout, device=device, dtype=dtype)
        self.nonlinearity, self.mode = nonlinearity, f"RNN_{nonlinearity.upper()}"

    def _options(self) -> list[str]:
        return [*super()._options(), "nonlinearity"]


class GRU(_Classic):
    """A replacement for `torch.nn.GRU` that also takes `lengths` and `resets`."""

    mode = "GRU"

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(cells.GRU, input_size, hidden_size, *args, num_heads=1, gradient_clip=None, **kwargs)


class LSTM(_Classic):
    """A replacement for `torch.nn.LSTM` that also takes `lengths` and `resets`."""

    mode = "LSTM"

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(cells.LSTM, input_size, hidden_size, *args, num_heads=1, gradient_clip=None, **kwargs)


class sLSTM(Recurrent):
    """The xLSTM paper's scalar-memory layer, with the arguments of `recurra.Recurrent`. Its gates run i, f, z, o.

    Args:
        forget_gate: "sigmoid" or "exp".
    """

    def __init__(
        self, input_size: int, hidden_size: int, *args: Any, forget_gate: str = "sigmoid", **kwargs: Any
    ) -> None:
        self.forget_gate = check_choice("forget_gate", forget_gate, cells.SLSTM)
        super().__init__(cells.SLSTM[forget_gate], input_size, hidden_size, *args, **kwargs)

    def _options(self) -> list[str]:
        return [*super()._options(), "forget_gate"]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        for suffix in self._suffixes if self.bias else ():
            forget = getattr(self, "bias_ih" + suffix).view(self.num_heads, 4, -1)[:, 1]
            forget.copy_(forget_bias(forget.shape[1], self.forget_gate))
