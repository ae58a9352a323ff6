"""The built-in cells. `x` holds the input terms and `r` the recurrent terms, in PyTorch's gate order."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from recurra.equations.cell import Cell

type Terms = Sequence[Tensor]


class LSTMState(NamedTuple):
    """An LSTM's output `h` and memory `c`."""

    h: Tensor
    c: Tensor


class XLSTMState(NamedTuple):
    """An sLSTM's output `h`, memory `c`, normaliser `n` and stabiliser `m`. All zeros is the empty state."""

    h: Tensor
    c: Tensor
    n: Tensor
    m: Tensor


class TanhRNN(Cell):
    input_terms = recurrent_terms = 1

    @staticmethod
    def update(x: Terms, r: Terms, state: Any, unit_params: Any) -> Terms:
        return (torch.tanh(x[0] + r[0]),)


class ReLURNN(Cell):
    input_terms = recurrent_terms = 1

    @staticmethod
    def update(x: Terms, r: Terms, state: Any, unit_params: Any) -> Terms:
        return (torch.relu(x[0] + r[0]),)


class GRU(Cell):
    input_terms = recurrent_terms = 3

    @staticmethod
    def update(x: Terms, r: Terms, state: Any, unit_params: Any) -> Terms:
        reset, keep = torch.sigmoid(x[0] + r[0]), torch.sigmoid(x[1] + r[1])
        candidate = torch.tanh(x[2] + reset * r[2])
        return ((1 - keep) * candidate + keep * state.h,)


class LSTM(Cell):
    input_terms = recurrent_terms = 4
    state = dict.fromkeys(LSTMState._fields, 0.0)
    State = LSTMState

    @staticmethod
    def update(x: Terms, r: Terms, state: LSTMState, unit_params: Any) -> Terms:
        i, f, g, o = (x[gate] + r[gate] for gate in range(4))
        c = torch.sigmoid(f) * state.c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


def _slstm(i: Tensor, log_f: Tensor, z: Tensor, o: Tensor, state: XLSTMState) -> Terms:
    # A unit with n = 0 is empty, whatever its m, so that all zeros is a valid start.
    carried = log_f + torch.where(state.n == 0, -inf, state.m)
    m = torch.maximum(carried, i)
    m = torch.where(m == -inf, 0.0, m)
    keep, write = torch.exp(carried - m), torch.exp(i - m)
    c = keep * state.c + write * torch.tanh(z)
    n = keep * state.n + write
    return torch.sigmoid(o) * (c / torch.where(n == 0, 1.0, n)), c, n, m


class ExpSLSTM(Cell):
    input_terms = recurrent_terms = 4
    state = dict.fromkeys(XLSTMState._fields, 0.0)
    State = XLSTMState
    recurrent_bias = False

    @staticmethod
    def update(x: Terms, r: Terms, state: XLSTMState, unit_params: Any) -> Terms:
        i, f, z, o = (x[gate] + r[gate] for gate in range(4))
        return _slstm(i, f, z, o, state)


class SigmoidSLSTM(ExpSLSTM):
    @staticmethod
    def update(x: Terms, r: Terms, state: XLSTMState, unit_params: Any) -> Terms:
        i, f, z, o = (x[gate] + r[gate] for gate in range(4))
        return _slstm(i, logsigmoid(f), z, o, state)


SLSTM: dict[str, type[Cell]] = {"sigmoid": SigmoidSLSTM, "exp": ExpSLSTM}
RNN: dict[str, type[Cell]] = {"tanh": TanhRNN, "relu": ReLURNN}
