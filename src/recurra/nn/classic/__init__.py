"""RNN, GRU and LSTM, layers and cells: subclasses of torch.nn's that differ only in how `forward` computes."""

from recurra.nn.classic.cells import GRUCell, LSTMCell, RNNCell
from recurra.nn.classic.conversion import from_torch, to_torch
from recurra.nn.classic.layers import GRU, LSTM, RNN
from recurra.nn.classic.torch_tools import admit_drop_ins

admit_drop_ins()

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "from_torch", "to_torch"]
