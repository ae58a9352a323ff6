"""Modules with parameters: cells, layers, blocks and networks."""

from recurra.equations.cells import LSTMState, XLSTMState
from recurra.nn.cells import GRUCell, LSTMCell, RNNCell, XLSTMCell
from recurra.nn.conversion import from_torch
from recurra.nn.language_model import LanguageModel
from recurra.nn.layers import GRU, LSTM, RNN, Recurrent, sLSTM
from recurra.nn.mlstm import mLSTM
from recurra.nn.parts import Linear, Norm
from recurra.nn.state import detach_state, move_state, select_rows
from recurra.nn.stepper import Stepper
from recurra.nn.xlstm import xLSTM

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "LSTMState",
    "LanguageModel",
    "Linear",
    "Norm",
    "RNNCell",
    "Recurrent",
    "Stepper",
    "XLSTMCell",
    "XLSTMState",
    "detach_state",
    "from_torch",
    "mLSTM",
    "move_state",
    "sLSTM",
    "select_rows",
    "xLSTM",
]
