"""The mLSTM layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from recurra.equations import gating
from recurra.kernels.arguments import Axes
from recurra.kernels.reference.sequences import reverse, reverse_resets
from recurra.kernels.traced import trace_map
from recurra.nn.parts import GateMap, Linear, zero_field
from recurra.nn.stack import Stack, layer_by_layer
from recurra.ops.checks import check_choice, check_dtype, check_heads, check_shape, check_sizes, check_state
from recurra.ops.layers import pointwise
from recurra.ops.recurrences import FORGET_GATES, INPUT_GATES, mlstm_heads
from recurra.ops.stack import run_directions


class mLSTMLayerState(NamedTuple):
    """`ops.mLSTMState` for every direction of every layer, stacked on a first axis."""

    c: Tensor
    n: Tensor
    m: Tensor


class _Direction(nn.Module):
    def __init__(self, input_size: int, layer: "mLSTM", **factory: Any) -> None:
        super().__init__()
        self.input_gate, self.forget_gate = layer.input_gate, layer.forget_gate
        self.q, self.k = (Linear(input_size, layer.key_size, layer.bias, **factory) for _ in range(2))
        self.v, self.output_gate = (Linear(input_size, layer.hidden_size, layer.bias, **factory) for _ in range(2))
        self.gates = GateMap(input_size, layer.num_heads, layer.forget_gate, layer.bias, **factory)
        self.projection = Linear(layer.hidden_size, layer.proj_size, False, **factory) if layer.proj_size else None
        self._gated = trace_map(gating.gated, 2, constants=("sigmoid",))

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, resets: Tensor | None
    ) -> Sequence[Tensor]:
        check_dtype(x, self.q.weight)
        q, k, v, gates = (linear(x, lengths) for linear in (self.q, self.k, self.v, self.gates))
        h, final = mlstm_heads(q, k, v, gates, state or None, self.input_gate, self.forget_gate, lengths, resets)
        y = pointwise(self._gated, self.output_gate(x, lengths), h)
        # A copy, since the linear map's memory is the pool's and could not be resized.
        return y if self.projection is None else self.projection(y, lengths).clone(), *final


class mLSTM(Stack):
    """The xLSTM paper's matrix-memory layer, with the arguments of `torch.nn.LSTM`.

    Queries, keys, values and gates are linear maps of the input, and the result passes through a sigmoid output gate.

    Args:
        num_heads: How many independent memories share `hidden_size`.
        forget_gate: "sigmoid" or "exp".
        input_gate: "exp" or "sigmoid".
        key_size: The width of the keys over all heads; `hidden_size` by default.
    """

    State = mLSTMLayerState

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
        num_heads: int = 1,
        forget_gate: str = "sigmoid",
        input_gate: str = "exp",
        key_size: int | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size)
        self.num_heads, self.key_size = num_heads, hidden_size if key_size is None else key_size
        self.forget_gate = check_choice("forget_gate", forget_gate, FORGET_GATES)
        self.input_gate = check_choice("input_gate", input_gate, INPUT_GATES)
        check_sizes(key_size=self.key_size)
        check_heads("hidden_size", hidden_size, num_heads)
        check_heads("key_size", self.key_size, num_heads)
        sizes = [
            size for size in [input_size] + [self.output_size] * (num_layers - 1) for _ in range(1 + bidirectional)
        ]
        self.layers = nn.ModuleList(_Direction(size, self, device=device, dtype=dtype) for size in sizes)

    def _options(self) -> list[str]:
        return [*super()._options(), "num_heads", "forget_gate", "input_gate", "key_size"]

    def _field_shapes(self) -> list[tuple[int, ...]]:
        """Those of c, n and m, for one row of one direction."""
        memory = (self.num_heads, self.key_size // self.num_heads, self.hidden_size // self.num_heads)
        return [memory, memory[:2], memory[:1]]

    def initial_state(self, batch_size: int) -> mLSTMLayerState:
        """The state that a call without one starts from."""
        fields = [zero_field(self, batch_size, *shape) for shape in self._field_shapes()]
        return mLSTMLayerState(*(torch.stack([field] * len(self.layers)) for field in fields))

    def _run(self, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None) -> Sequence[Tensor]:
        axes, directions = Axes.of(self.batch_first, x.ndim), 2 if self.bidirectional else 1
        check_shape("the input", x, (*axes.names, self.input_size))
        shapes = [axes.state_shape(len(self.layers), x.shape, shape) for shape in self._field_shapes()]
        resets = axes.sequence(resets)

        def direction(index: int, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
            if index % directions == 0:
                return self.layers[index](x.contiguous(), state, lengths, resets)
            y, *final = self.layers[index](reverse(x, lengths), state, lengths, reverse_resets(resets, lengths))
            return reverse(y, lengths), *final

        def run_one(number: int, x: Tensor, part: Sequence[Tensor]) -> Sequence[Tensor]:
            numbers = range(number * directions, (number + 1) * directions)
            return run_directions(direction, axes, numbers, directions, x, part)

        return layer_by_layer(self, run_one, x, check_state(state, self.State._fields, shapes))
