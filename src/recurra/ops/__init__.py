"""Checked functions on tensors. They own no parameters, and run on whichever backend suits their input."""

from recurra.ops.backends import use_backend
from recurra.ops.layers import linear
from recurra.ops.recurrences import mlstm, mLSTMState, slstm, sLSTMState

__all__ = ["linear", "mLSTMState", "mlstm", "sLSTMState", "slstm", "use_backend"]
