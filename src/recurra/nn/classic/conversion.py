"""Swap torch.nn's recurrent modules for recurra's, and back, by changing their class."""

import re
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from recurra.nn.cells import XLSTMCell
from recurra.nn.classic.cells import GRUCell, LSTMCell, RNNCell
from recurra.nn.classic.drop_in import DropIn
from recurra.nn.classic.layers import GRU, LSTM, RNN
from recurra.nn.copying import deep_copy
from recurra.nn.stack import Stack
from recurra.nn.xlstm import xLSTM

_OURS: tuple[Any, ...] = (RNN, GRU, LSTM, RNNCell, GRUCell, LSTMCell)
_COMPUTATION = ("forward", "permute_hidden")
_RECURRENT_NAME = re.compile(r"(RNN|GRU|LSTM)(Cell)?")
_RECURRENT_OPERATOR = re.compile(r"aten::(lstm|gru|rnn_tanh|rnn_relu)")


class _LeftAlone(Exception):
    """A recurrent module keeps its class; the message says why."""


def from_torch[Module: nn.Module](module: Module, inplace: bool = False) -> Module:
    """Return a copy of `module` in which every RNN, GRU and LSTM, layer or cell, runs on recurra's kernels.

    Everything else about those stays: weights and their ties, hooks, parametrisations, and a subclass's own methods.
    One that overrides the computation, or is scripted or quantised, is left as it is, with a warning.

    Args:
        inplace: Convert `module` itself. It keeps its parameter objects, so an optimiser stays valid.
    """
    return _convert(module if inplace else deep_copy(module), _our_class)


def to_torch[Module: nn.Module](module: Module, inplace: bool = False) -> Module:
    """The way back from `from_torch`. Layers that torch.nn lacks are left as they are, with a warning."""
    return _convert(module if inplace else deep_copy(module), _torch_class)


def _convert[Module: nn.Module](module: Module, new_class: Callable[[Any, type], type]) -> Module:
    for name, part in module.named_modules():
        base = parametrize.type_before_parametrizations(part)
        try:
            converted = new_class(part, base)
        except _LeftAlone as reason:
            warnings.warn(f"{name or 'the module'} {reason}, so it is left as it is", stacklevel=3)
            continue
        if converted is not base and type(part) is base:
            part.__class__ = converted
        elif converted is not base:  # A parametrised module has a class of its own, directly below its real one.
            part.__class__ = type(converted)(type(part).__name__, (converted,), dict(vars(type(part))))
    return module


def _our_class(part: Any, base: type) -> type:
    ours = next((kind for kind in _OURS if isinstance(part, kind._original)), None)
    if isinstance(part, DropIn):
        return base
    if ours is None:
        if isinstance(part, torch.jit.ScriptModule) and _is_recurrent_script(part):
            raise _LeftAlone("is TorchScript")
        if isinstance(part, nn.RNNBase | nn.RNNCellBase):
            raise _LeftAlone("is a recurrent module of its own kind")
        if base.__module__.startswith("torch.ao.") and _RECURRENT_NAME.fullmatch(base.__name__):
            raise _LeftAlone("is quantised")
        return base
    for name in _COMPUTATION:
        if name in vars(part) or getattr(base, name, None) is not getattr(ours._original, name, None):
            raise _LeftAlone(f"has a {name} of its own")
    return ours if base is ours._original else _mixed(base, ours)


def _is_recurrent_script(part: Any) -> bool:
    if _RECURRENT_NAME.fullmatch(part.original_name):
        return True
    graph = getattr(getattr(part, "forward", None), "graph", "")  # Freezing inlines the layers and drops their names.
    return bool(_RECURRENT_OPERATOR.search(str(graph)))


def _torch_class(part: Any, base: type) -> type:
    if isinstance(part, Stack | XLSTMCell | xLSTM) or getattr(part, "_recurra_noise", None):
        raise _LeftAlone("has no counterpart in torch.nn")
    if not isinstance(part, DropIn):
        return base
    if "_original" in vars(base) or "_users_class" in vars(base):
        return vars(base).get("_users_class", part._original)
    raise _LeftAlone("is a subclass of recurra's")


@cache
def _mixed(users_class: type, ours: type) -> type:
    """A user's subclass of torch.nn's module, with ours slipped in between the two."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_mixed, (users_class, ours), self.__getstate__()  # Pickle cannot find this class by name.

    members = {"_users_class": users_class, "__reduce_ex__": reduce, "__module__": users_class.__module__}
    try:
        return type(ours)(users_class.__name__, (users_class, ours), members)
    except TypeError as error:
        raise _LeftAlone(f"has a class that cannot be extended ({error})") from None


def _new_mixed(users_class: type, ours: type) -> Any:
    return object.__new__(_mixed(users_class, ours))
