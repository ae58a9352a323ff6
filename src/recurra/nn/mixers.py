"""The parts of a block that mix information over time. Each maps (B, T, dim) and a state to the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recurra import ops
from recurra.equations import gating
from recurra.kernels.traced import trace_map
from recurra.nn.architecture import Architecture
from recurra.nn.parts import BlockLinear, CausalConv, GateMap, Norm, NormalLinear, for_gate, is_plain, zero_field
from recurra.ops.checks import describe
from recurra.ops.layers import pointwise, query_key_value
from recurra.ops.recurrences import mlstm_heads, mLSTMState, sLSTMState


class ConvolvedState(NamedTuple):
    """The state of a paper block: its cell's, and the convolution's last inputs (B, conv_width − 1, width)."""

    cell: Any
    history: Tensor


def _unpack(state: Any) -> Sequence[Any]:
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"this block's state must hold (cell, history), got {describe(state)}")
    return (None, None) if state is None else state


def _no_history(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[0], 0, x.shape[2], dtype=torch.promote_types(x.dtype, torch.float32))


def _empty_memory(mixer: nn.Module, batch_size: int, heads: int, key_dim: int, value_dim: int) -> mLSTMState:
    shape = (heads, key_dim // heads, value_dim // heads)
    return mLSTMState(*(zero_field(mixer, batch_size, *shape[:rank]) for rank in (3, 2, 1)))


class mLSTMMixer(nn.Module):
    """The paper's mLSTM block: project up, convolve, remember, gate, project down."""

    def __init__(self, design: Architecture) -> None:
        super().__init__()
        inner, size, small = design.inner_dim, design.qkv_block_size, design.small_deviation
        self.input_gate, self.forget_gate = design.input_gate, design.forget_gate
        self._memory_sizes = design.num_heads, inner, inner
        self._history_shape = max(design.conv_width - 1, 0), inner
        self.up, self.up_gate = (NormalLinear(design.dim, inner, design.bias, small) for _ in range(2))
        self.conv = CausalConv(inner, design.conv_width) if design.conv_width else None
        self.q, self.k, self.v = (BlockLinear(inner // size, size, size, design.bias, small) for _ in range(3))
        self.gates = GateMap(3 * inner, design.num_heads, design.forget_gate, input_bias=(0.0, 0.1))
        self.head_norm = Norm(inner, groups=design.num_heads, eps=design.norm_eps)
        self.skip = nn.Parameter(torch.ones(inner))
        self.down = NormalLinear(inner, design.dim, design.bias, design.deep_deviation)
        self._silu = trace_map(gating.activated, 1, constants=("silu",))
        self._gated = trace_map(gating.gated_with_skip, 3, unit_params=1)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.skip)

    def initial_state(self, batch_size: int) -> ConvolvedState:
        memory = _empty_memory(self, batch_size, *self._memory_sizes)
        return ConvolvedState(memory, zero_field(self, batch_size, *self._history_shape))

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Any]:
        memory, history = _unpack(state)
        u = self.up(x, lengths)
        if self.conv is None:
            convolved, history = pointwise(self._silu, u), _no_history(u)
        else:
            convolved, history = self.conv(u, history, lengths, resets)
        q, k, v, gates = self._project(convolved, u)
        h, memory = mlstm_heads(q, k, v, gates, memory, self.input_gate, self.forget_gate, lengths, resets)
        y = pointwise(self._gated, self.up_gate(x, lengths), self.head_norm(h), convolved, self.skip)
        return self.down(y, lengths), ConvolvedState(memory, history)

    def _project(self, convolved: Tensor, u: Tensor) -> Sequence[Tensor]:
        """Queries, keys, values, and the gates that read them. One kernel forms all four, if the maps are plain."""
        q, k, v, gates = parts = self.q, self.k, self.v, self.gates
        if all(map(is_plain, parts)) and q.bias is k.bias is v.bias is None and (query := q.weight).shape[1:] == (4, 4):
            return query_key_value(convolved, u, (query, k.weight, v.weight), gates.weight, gates.bias)
        qkv = q(convolved), k(convolved), v(u)
        return *qkv, gates(torch.cat(qkv, -1))


class LargeMixer(nn.Module):
    """The mLSTM of xLSTM 7B: dense maps, soft-capped gates, a sigmoid output gate and no convolution."""

    def __init__(self, design: Architecture) -> None:
        super().__init__()
        dim, inner, bias, small = design.dim, design.inner_dim, design.bias, design.small_deviation
        self.input_gate, self.forget_gate = design.input_gate, design.forget_gate
        self._memory_sizes = design.num_heads, design.key_dim or inner, inner
        self.q, self.k = (NormalLinear(dim, design.key_dim or inner, bias, small) for _ in range(2))
        self.v, self.output_gate = (NormalLinear(dim, inner, bias, small) for _ in range(2))
        self.gates = GateMap(dim, design.num_heads, design.forget_gate, input_bias=(-10.0, 0.0))
        self.head_norm = Norm(inner, groups=design.num_heads, bias=bias, eps=design.norm_eps)
        self.down = NormalLinear(inner, dim, bias, design.deep_deviation)
        self._capped = trace_map(gating.soft_cap, 1, constants=(design.gate_cap,)) if design.gate_cap else None
        self._gated = trace_map(gating.gated, 2, constants=("sigmoid",))

    def initial_state(self, batch_size: int) -> mLSTMState:
        return _empty_memory(self, batch_size, *self._memory_sizes)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Any]:
        q, k, v, gates = (linear(x, lengths) for linear in (self.q, self.k, self.v, self.gates))
        gates = gates if self._capped is None else pointwise(self._capped, gates)
        h, state = mlstm_heads(q, k, v, gates, state, self.input_gate, self.forget_gate, lengths, resets)
        return self.down(pointwise(self._gated, self.output_gate(x, lengths), self.head_norm(h)), lengths), state


class sLSTMMixer(nn.Module):
    """The paper's sLSTM block. The gates i and f see the convolved input, and z and o the input itself."""

    def __init__(self, design: Architecture, index: int) -> None:
        super().__init__()
        heads, width = design.slstm_heads, design.dim // design.slstm_heads
        self.forget_gate, self.gradient_clip = design.forget_gate, design.gradient_clip
        self._history_shape = max(design.slstm_conv_width - 1, 0), design.dim
        self.conv = CausalConv(design.dim, design.slstm_conv_width) if design.slstm_conv_width else None
        # Each head spans long and short memories; deeper blocks have more of the long ones.
        power = 0.3 + 1.3 * index / max(design.num_blocks - 1, 1)
        forget = for_gate(5 - 12 * torch.linspace(0, 1, width, device="cpu") ** power, design.forget_gate).tolist()
        self.if_gates = BlockLinear(heads, width, 2 * width, True, design.small_deviation, [0.0] * width + forget)
        self.zo_gates = BlockLinear(heads, width, 2 * width, True, design.small_deviation)
        self.recurrent = nn.Parameter(torch.zeros(heads, width, 4, width))
        self.head_norm = Norm(design.dim, groups=heads, eps=design.norm_eps)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.recurrent)

    def initial_state(self, batch_size: int) -> ConvolvedState:
        memory = sLSTMState(*(zero_field(self, batch_size, *self.recurrent.shape[:2]) for _ in sLSTMState._fields))
        return ConvolvedState(memory, zero_field(self, batch_size, *self._history_shape))

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Any]:
        memory, history = _unpack(state)
        convolved, history = (x, _no_history(x)) if self.conv is None else self.conv(x, history, lengths, resets)
        recurrent = self.recurrent
        pairs = (*x.shape[:2], recurrent.shape[0], 2, recurrent.shape[1])
        terms = torch.cat([self.if_gates(convolved).view(pairs), self.zo_gates(x).view(pairs)], -2)
        h, memory = ops.slstm(
            terms,
            recurrent,
            memory,
            forget_gate=self.forget_gate,
            lengths=lengths,
            resets=resets,
            gradient_clip=self.gradient_clip,
        )
        return self.head_norm(h.flatten(2)), ConvolvedState(memory, history)
