"""Modules with parameters: cells, layers, blocks and networks."""

from recurra.equations.cells import LSTMState, XLSTMState
from recurra.nn.blocks import Block
from recurra.nn.cells import XLSTMCell
from recurra.nn.classic import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell, from_torch, to_torch
from recurra.nn.language_model import LanguageModel
from recurra.nn.layers import Recurrent, sLSTM
from recurra.nn.mlstm import mLSTM
from recurra.nn.padding import group_by_length, pad, pool
from recurra.nn.parts import Dropout, Linear, Norm
from recurra.nn.search import beam_search
from recurra.nn.state import detach_state, join_rows, move_state, select_rows
from recurra.nn.stepper import Stepper
from recurra.nn.trajectory import states_over_time
from recurra.nn.xlstm import xLSTM

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Block",
    "Dropout",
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
    "beam_search",
    "detach_state",
    "from_torch",
    "group_by_length",
    "join_rows",
    "mLSTM",
    "move_state",
    "pad",
    "pool",
    "sLSTM",
    "select_rows",
    "states_over_time",
    "to_torch",
    "xLSTM",
]
