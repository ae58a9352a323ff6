"""Calls that between them take every branch of every kernel, each with its largest tiles."""

from functools import partial

import torch
from torch.nn import functional

import recurra
from recurra import ops
from recurra.equations import cells


class EveryPrimitive(recurra.Cell):
    """Unit parameters, unequal numbers of terms, a state that starts away from 0, and each step that a program has."""

    input_terms, recurrent_terms = 2, 1
    state = {"h": 0.25, "c": -1.0}  # noqa: RUF012
    unit_params = {"gain": 0.5, "shift": 2.0}  # noqa: RUF012

    @staticmethod
    def update(x, r, state, unit):
        a = torch.expm1(-x[0].abs()) * unit.gain + torch.log1p(torch.sigmoid(r[0])) - functional.logsigmoid(x[1])
        b = torch.erf(state.c) / torch.sqrt(unit.shift + state.h * state.h) + torch.log(unit.shift)
        c = torch.where(x[0] < x[1], torch.maximum(a, b), torch.minimum(a, b)) + (x[0] <= 0) * torch.exp(-a * a)
        return torch.tanh(c), c


class Unmixed(recurra.Cell):
    """No recurrent terms."""

    input_terms = 2

    @staticmethod
    def update(x, r, state, unit):
        return (state.h + torch.sigmoid(x[1]) * (x[0] - state.h),)


class Normalised(recurra.Cell):
    """Sums over the width, and a mask."""

    input_terms = recurrent_terms = 1
    masks = {"kept": 0.5}  # noqa: RUF012

    @staticmethod
    def update(x, r, state, unit, context):
        return (torch.softmax(x[0] + r[0], -1) * context.kept,)


def mlstm(keys, values, dtype, batch, steps, device, training=True, forget_gate="sigmoid"):
    shapes = [(batch, steps if training else 1, 1, *width) for width in [(keys,), (keys,), (values,), (), ()]]
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=training) for shape in shapes]
    return ops.mlstm(*inputs, forget_gate=forget_gate)


def layer(cell, width, dtype, batch, steps, device, training=True, **options):
    module = recurra.Recurrent(cell, 8, width, device=device, dtype=dtype, **options).requires_grad_(training)
    return module(torch.randn(steps, batch, 8, dtype=dtype, device=device))


def block(width, dtype, batch, steps, device):
    network = recurra.xLSTM(width, 1, num_heads=2).to(device, dtype)
    x, resets = (
        torch.randn(batch, steps, width, dtype=dtype, device=device),
        torch.zeros(batch, steps, dtype=torch.bool),
    )
    return network(x, network.initial_state(batch), lengths=[steps] * batch, resets=resets)


SLSTM, GRU, RNN = cells.SigmoidSLSTM, cells.GRU, cells.TanhRNN
CASES = {
    "mlstm-1024-bfloat16": partial(mlstm, 1024, 1024, torch.bfloat16),
    "mlstm-1024-float32": partial(mlstm, 1024, 1024, torch.float32),
    "mlstm-ragged-float16": partial(mlstm, 70, 5, torch.float16, forget_gate="exp"),
    "mlstm-step": partial(mlstm, 1024, 1024, torch.bfloat16, training=False),
    "slstm-64-bfloat16": partial(layer, SLSTM, 64, torch.bfloat16),
    "slstm-64-float32": partial(layer, SLSTM, 64, torch.float32),
    "slstm-384-bfloat16": partial(layer, SLSTM, 384, torch.bfloat16),
    "slstm-1024-bfloat16": partial(layer, SLSTM, 1024, torch.bfloat16),
    "gru-ragged-float32": partial(layer, GRU, 1000, torch.float32),
    "rnn-128-float16": partial(layer, RNN, 128, torch.float16, training=False),
    "every-primitive": partial(layer, EveryPrimitive, 5, torch.float32),
    "sums-and-masks": partial(layer, Normalised, 100, torch.float32, recurrent_dropout=0.1, zoneout=0.1),
    "block-bfloat16": partial(block, 64, torch.bfloat16),
    "unmixed": partial(layer, Unmixed, 1024, torch.bfloat16),
}
