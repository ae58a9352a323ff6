"""mLSTM on inputs whose heads lie side by side. Taking them apart costs a plan nothing."""

from collections.abc import Sequence

from recurra.kernels.arguments import split_heads
from recurra.kernels.cpu import mlstm
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime.views import View


def forward(
    planner: Planner, training: bool, exp_forget: bool, q: View, k: View, v: View, gates: View, *rest: View
) -> tuple[Sequence[View], Sequence[View]]:
    (h, *final), tape = mlstm.forward(planner, training, exp_forget, *split_heads(planner, q, k, v, gates), *rest)
    return (planner.reshape(h, v.shape), *final), tape


def backward(
    planner: Planner,
    gradients: Sequence[View | None],
    tape: Sequence[View],
    needed: Sequence[bool],
    exp_forget: bool,
    q: View,
    k: View,
    v: View,
    gates: View,
    *rest: View,
) -> Sequence[View | None]:
    by_head, (dh, *d_final) = split_heads(planner, q, k, v, gates), gradients
    incoming = [dh and planner.reshape(dh, by_head[2].shape), *d_final]
    dq, dk, dv, di, df, *d_rest = mlstm.backward(planner, incoming, tape, needed, exp_forget, *by_head, *rest)
    assert dq and dk and dv and di and df
    d_gates = planner.reshape(planner.stack([di, df], 2), gates.shape)
    return planner.reshape(dq, q.shape), planner.reshape(dk, k.shape), planner.reshape(dv, v.shape), d_gates, *d_rest
