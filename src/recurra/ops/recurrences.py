"""Checked calls of the two recurrences: the scan of any cell, and mLSTM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from recurra.equations import cells
from recurra.kernels.arguments import ScanInputs, ScanOptions, output_width, scan_arguments, split_heads, state_widths
from recurra.kernels.reference.sequences import fill_padding, state_dtype
from recurra.kernels.traced import trace_cell
from recurra.ops.checks import (
    Lengths,
    check_choice,
    check_clip,
    check_lengths,
    check_padding,
    check_resets,
    check_shape,
    check_state,
    state_fields,
)
from recurra.ops.modes import Tensors
from recurra.ops.operation import Composite, Operation

FORGET_GATES = tuple(cells.SLSTM)
INPUT_GATES = ("exp", "sigmoid")  # Of mLSTM.
_QUERY_AXES = ("B", "T", "H", "Dk")
SLSTM_CELLS = {name: trace_cell(cell) for name, cell in cells.SLSTM.items()}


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


def _scan_shapes(options: ScanOptions, inputs: ScanInputs[Tensor]) -> list[tuple[int, ...]]:
    (batch, steps, _), widths = inputs.x.shape, state_widths(options, inputs)
    return [(batch, steps, output_width(options, inputs)), *[(batch, width) for width in widths]]


_scan = Operation("scan", lambda options, inputs: None, _scan_shapes, arguments=scan_arguments)


def scan(options: ScanOptions, inputs: ScanInputs[Tensor]) -> Sequence[Tensor]:
    """The outputs and the final state's fields. The caller has checked the shapes."""
    return _scan((*options,), *inputs.flat())


def _mlstm_shapes(exp_forget: bool, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[tuple[int, ...]]:
    memory = (q.shape[0], q.shape[2], q.shape[3], v.shape[3])
    return [tuple(v.shape), memory, memory[:3], memory[:2]]


def _check_mlstm(
    exp_forget: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    lengths: Tensor | None,
    resets: Tensor | None,
    *state: Tensor,
) -> None:
    check_shape("q", q, _QUERY_AXES)
    gates = tuple(q.shape[:3])
    check_shape("k", k, tuple(q.shape))
    check_shape("v", v, (*gates, "Dv"))
    check_shape("i", i, gates)
    check_shape("f", f, gates)
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.shape[3]:
        raise ValueError(f"q and k must be at least 1 wide, got the shape {tuple(q.shape)}")
    check_state(state or None, mLSTMState._fields, _mlstm_shapes(exp_forget, q, k, v)[1:])


_mlstm = Operation("mlstm", _check_mlstm, _mlstm_shapes, constant_outputs=[3])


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
    lengths, resets = check_lengths(lengths, x), check_resets(resets, (batch, steps), x.device)
    options = ScanOptions(cell, heads, clip=float(check_clip(gradient_clip) or 0))
    inputs = ScanInputs(x.flatten(2), recurrent_weight=r.flatten(2).mT, lengths=lengths, resets=resets, state=fields)
    h, *final = scan(options, inputs)
    return h.view(batch, steps, heads, width), sLSTMState(*[field.view(batch, heads, width) for field in final])


def _log_sigmoid_gate(i: Tensor, lengths: Tensor | None) -> Tensor:
    """What makes the exponential input gate a sigmoid: exp(log σ(i)) = σ(i). NaN in the padding gets no gradient."""
    return functional.logsigmoid(fill_padding(i, lengths).to(state_dtype(i)))


def mlstm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    state: Sequence[Tensor] | None = None,
    *,
    forget_gate: str = "sigmoid",
    input_gate: str = "exp",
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
        input_gate: "exp" or "sigmoid". The normaliser is the same for both.
        lengths: How many steps of each row are real; the rest is padding.
        resets: (B, T), true where a row's state is cleared before the step.
    """
    exp_forget = check_choice("forget_gate", forget_gate, FORGET_GATES) == "exp"
    if lengths is not None or resets is not None:
        check_shape("q", q, _QUERY_AXES)
        lengths, resets = check_lengths(lengths, q), check_resets(resets, q.shape[:2], q.device)
    if check_choice("input_gate", input_gate, INPUT_GATES) == "sigmoid":
        check_shape("q", q, _QUERY_AXES)
        check_shape("i", i, tuple(q.shape[:3]))
        i = _log_sigmoid_gate(i, lengths)
    h, c, n, m = _mlstm((exp_forget,), q, k, v, i, f, lengths, resets, *state_fields(state, mLSTMState._fields))
    return h, mLSTMState(c, n, m)


def _check_mlstm_heads(exp_forget: bool, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, *rest: Any) -> None:
    for name, x in (("q", q), ("k", k), ("v", v), ("the gates", gates)):
        check_shape(name, x, ("B", "T", "width"))
    heads, odd = divmod(gates.shape[2], 2)
    if odd or not heads or q.shape[2] % heads or k.shape[2] % heads or v.shape[2] % heads:
        sizes = f"{q.shape[2]}, {k.shape[2]}, {v.shape[2]} and {gates.shape[2]}"
        raise ValueError(f"the sizes of q, k, v and the gates do not divide into heads: {sizes}")
    check_padding(q.shape[:2], *rest[:2])
    _check_mlstm(exp_forget, *split_heads(torch, q, k, v, gates), *rest)


class _MLSTMHeads(Composite):
    def reference(self, options: tuple, tensors: Tensors) -> Sequence[Tensor]:
        h, *final = _mlstm(options, *split_heads(torch, *tensors[:4]), *tensors[4:])
        return h.flatten(2), *final


_mlstm_heads = _MLSTMHeads("mlstm_heads", _check_mlstm_heads, constant_outputs=[3])


def mlstm_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    state: Sequence[Tensor] | None,
    input_gate: str,
    forget_gate: str,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> tuple[Tensor, mLSTMState]:
    """`mlstm` as layers call it, with the heads side by side. `gates` holds the input, then the forget gates."""
    if check_choice("input_gate", input_gate, INPUT_GATES) == "sigmoid":
        i, f = gates.chunk(2, -1)
        gates = torch.cat([_log_sigmoid_gate(i, lengths), f.to(state_dtype(f))], -1)
    options, fields = (
        (check_choice("forget_gate", forget_gate, FORGET_GATES) == "exp",),
        state_fields(state, mLSTMState._fields),
    )
    h, c, n, m = _mlstm_heads(options, q, k, v, gates, lengths, resets, *fields)
    return h, mLSTMState(c, n, m)
