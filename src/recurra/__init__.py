"""Fast, exact recurrent sequence models for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recurra import forks as forks  # Its hook must be in place before a fork, and the kernels may load after one.

__version__ = "0.1.0"

# Names load on first use, so that `recurra --help` does not wait for PyTorch.
_EXPORTS = {
    "equations": ["Cell"],
    "ops": ["use_backend"],
    "nn": [
        *["RNNCell", "GRUCell", "LSTMCell", "XLSTMCell", "LSTMState", "XLSTMState"],
        *["RNN", "GRU", "LSTM", "sLSTM", "mLSTM", "Recurrent", "Block", "xLSTM", "LanguageModel", "Stepper"],
        *["detach_state", "move_state", "select_rows", "join_rows", "from_torch", "to_torch"],
        *["pad", "pool", "group_by_length", "states_over_time", "beam_search"],
    ],
    "tables": ["read_table"],
    "forecast": ["Forecaster"],
    "classify": ["SequenceClassifier", "SequenceRegressor"],
    "io": ["save", "load", "from_xlstm", "to_transformers", "export_onnx"],
}
_HOMES = {name: package for package, names in _EXPORTS.items() for name in names}
_PACKAGES = [*_EXPORTS, "language", "training"]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"recurra.{name}")
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"recurra.{_HOMES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'recurra' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_PACKAGES])


if TYPE_CHECKING:
    from recurra.classify import *  # noqa: F403
    from recurra.equations import Cell as Cell
    from recurra.forecast import Forecaster as Forecaster
    from recurra.io import *  # noqa: F403
    from recurra.nn import *  # noqa: F403
    from recurra.ops import use_backend as use_backend
    from recurra.tables import read_table as read_table
