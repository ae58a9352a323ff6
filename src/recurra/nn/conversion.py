"""Replace torch.nn's recurrent modules by recurra's."""

import copy
import warnings
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from recurra.nn.cells import GRUCell, LSTMCell, RNNCell
from recurra.nn.layers import GRU, LSTM, RNN

_CELL = ("input_size", "hidden_size", "bias")
_LAYER = (*_CELL, "num_layers", "batch_first", "dropout", "bidirectional")
_CONTENTS = ("training", "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_REPLACEMENTS: dict[type, tuple[Any, tuple[str, ...]]] = {
    nn.RNNCell: (RNNCell, (*_CELL, "nonlinearity")),
    nn.GRUCell: (GRUCell, _CELL),
    nn.LSTMCell: (LSTMCell, _CELL),
    nn.RNN: (RNN, (*_LAYER, "nonlinearity")),
    nn.GRU: (GRU, _LAYER),
    nn.LSTM: (LSTM, (*_LAYER, "proj_size")),
}


def from_torch(module: nn.Module) -> nn.Module:
    """Return a copy of `module` in which every RNN, GRU and LSTM, layer or cell, is recurra's.

    Weights, ties between them, `requires_grad`, training mode and state_dict keys carry over. A subclass, or a module
    with hooks or parametrised weights, may compute something else; it is copied as it is, with a warning.
    """
    copies: dict[int, Any] = {}
    contents = []
    for name, part in module.named_modules():
        if not isinstance(part, nn.RNNBase | nn.RNNCellBase):
            continue
        hooked = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        if type(part) not in _REPLACEMENTS or hooked or parametrize.is_parametrized(part):
            warnings.warn(
                f"{name or 'the module'} is subclassed, hooked or parametrised, so it stays torch.nn's", stacklevel=2
            )
            continue
        replacement, options = _REPLACEMENTS[type(part)]
        arguments = {"device": "meta"} | {option: getattr(part, option) for option in options}
        copies[id(part)], standard = replacement(**arguments), vars(type(part)(**arguments))  # type: ignore[arg-type]
        own = {key: value for key, value in vars(part).items() if key in _CONTENTS or key not in standard}
        contents.append((copies[id(part)], own))
    for converted, own in contents:  # Only now, since one such module may hold another.
        vars(converted).update(copy.deepcopy(own, copies))
    return copy.deepcopy(module, copies)
