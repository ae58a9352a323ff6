"""Checked calls of the two recurrences: the scan of any cell, and mLSTM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.equations import cells
from recurra.kernels.traced import TracedCell, trace_cell
from recurra.ops.checks import (
    Lengths,
    check_choice,
    check_clip,
    check_devices,
    check_lengths,
    check_resets,
    check_shape,
    check_state,
)
from recurra.ops.operation import Operation

FORGET_GATES = tuple(cells.SLSTM)
SLSTM_CELLS = {name: trace_cell(cell) for name, cell in cells.SLSTM.items()}  # type: ignore[arg-type]


class sLSTMState(NamedTuple):
    """Output, memory, normaliser and stabiliser of `ops.slstm`, each (B, H, D)."""

    h: Tensor
    c: Tensor
    n: Tensor
    m: Tensor


class mLSTMState(NamedTuple):
    """Memory (B, H, Dk, Dv), normaliser (B, H, Dk) and stabiliser (B, H). The true memory is c·exp(m)."""

    c: Tensor
    n: Tensor
    m: Tensor


class ScanWeights(NamedTuple):
    """What `recurra.kernels.reference.scan` takes between its input and its lengths."""

    input_weight: Tensor | None = None
    input_bias: Tensor | None = None
    recurrent_weight: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None
    unit_params: Tensor | None = None


def _scan_shapes(cell: TracedCell, heads: int, reverse: bool, clip: float, x: Tensor, *rest: Any) -> list[tuple]:
    weights = ScanWeights(*rest[:6])
    width = (x.shape[2] if weights.input_weight is None else weights.input_weight.shape[0]) // cell.input_terms
    output = width if weights.projection is None else weights.projection.shape[0]
    return [(*x.shape[:2], output), (x.shape[0], output)] + [(x.shape[0], width)] * (len(cell.initial) - 1)


def _mlstm_shapes(exp_forget: bool, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[tuple]:
    memory = (q.shape[0], q.shape[2], q.shape[3], v.shape[3])
    return [tuple(v.shape), memory, memory[:3], memory[:2]]


_scan = Operation("scan", _scan_shapes)
_mlstm = Operation("mlstm", _mlstm_shapes, constant_outputs=[3])


def scan(
    cell: TracedCell,
    x: Tensor,
    weights: ScanWeights,
    state: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    heads: int = 1,
    reverse: bool = False,
    clip: float | None = None,
) -> Sequence[Tensor]:
    """The outputs and the final state's fields. The caller has checked the shapes."""
    options = (cell, heads, reverse, float(clip or 0))
    if cell.fusable:
        return _scan(options, x, *weights, lengths, resets, *state)
    check_devices(x, *weights, *state)
    return _scan.reference(*options, x, *weights, lengths, resets, *state)


def slstm(
    x: Tensor,
    r: Tensor,
    state: Sequence[Tensor] | None = None,
    *,
    forget_gate: str = "sigmoid",
    lengths: Lengths = None,
    resets: Tensor | None = None,
    gradient_clip: float | None = None,
) -> tuple[Tensor, sLSTMState]:
    """Run the sLSTM recurrence, and return h (B, T, H, D) and the final state.

    Args:
        x: (B, T, H, 4, D), the input terms of the gates i, f, z and o, bias included.
        r: (H, D, 4, D), each head's recurrent weights: from unit, gate, to unit.
        state: h, c, n and m, each (B, H, D); None is all zeros.
        forget_gate: "sigmoid" or "exp".
        lengths: How many steps of each row are real; the rest is padding.
        resets: (B, T), true where a row's state is cleared before the step.
        gradient_clip: A bound on each element of the gradient that flows back through `r`.
    """
    cell = SLSTM_CELLS[check_choice("forget_gate", forget_gate, FORGET_GATES)]
    check_shape("x", x, ("B", "T", "H", 4, "D"))
    batch, steps, heads, _, width = x.shape
    check_shape("r", r, (heads, width, 4, width))
    fields = [field.flatten(1) for field in check_state(state, sLSTMState._fields, [(batch, heads, width)] * 4)]
    padding = check_lengths(lengths, x), check_resets(resets, (batch, steps), x.device)
    weights = ScanWeights(recurrent_weight=r.flatten(2).mT)
    outputs = scan(cell, x.flatten(2), weights, fields, *padding, heads, clip=check_clip(gradient_clip))
    h, *final = (torch.unflatten(output, -1, (heads, width)) for output in outputs)
    return h, sLSTMState(*final)


def mlstm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    state: Sequence[Tensor] | None = None,
    *,
    forget_gate: str = "sigmoid",
    lengths: Lengths = None,
    resets: Tensor | None = None,
) -> tuple[Tensor, mLSTMState]:
    """Run the mLSTM recurrence, and return h (B, T, H, Dv) and the final state.

    Args:
        q: (B, T, H, Dk) queries, not yet divided by √Dk.
        k: (B, T, H, Dk) keys.
        v: (B, T, H, Dv) values.
        i: (B, T, H) pre-activations of the input gate.
        f: (B, T, H) pre-activations of the forget gate.
        state: c (B, H, Dk, Dv), n (B, H, Dk) and m (B, H); None is all zeros.
        forget_gate: "sigmoid" or "exp".
        lengths: How many steps of each row are real; the rest is padding.
        resets: (B, T), true where a row's state is cleared before the step.
    """
    exp_forget = check_choice("forget_gate", forget_gate, FORGET_GATES) == "exp"
    check_shape("q", q, ("B", "T", "H", "Dk"))
    gates = tuple(q.shape[:3])
    check_shape("k", k, tuple(q.shape))
    check_shape("v", v, (*gates, "Dv"))
    check_shape("i", i, gates)
    check_shape("f", f, gates)
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    fields = check_state(state, mLSTMState._fields, _mlstm_shapes(exp_forget, q, k, v)[1:])
    padding = check_lengths(lengths, q), check_resets(resets, gates[:2], q.device)
    h, *final = _mlstm((exp_forget,), q, k, v, i, f, *padding, *fields)
    return h, mLSTMState(*final)
