"""Modules as JSON and back. A name from a file only ever selects among the classes listed here."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recurra.equations import Cell, cells
from recurra.errors import InputError
from recurra.nn.cells import GRUCell, LSTMCell, RNNCell, XLSTMCell
from recurra.nn.language_model import LanguageModel
from recurra.nn.layers import GRU, LSTM, RNN, Recurrent, sLSTM
from recurra.nn.mlstm import mLSTM
from recurra.nn.xlstm import xLSTM

_CLASSES = (RNNCell, GRUCell, LSTMCell, XLSTMCell, RNN, GRU, LSTM, sLSTM, mLSTM, Recurrent, xLSTM, LanguageModel)
KINDS: dict[str, Any] = {kind.__name__: kind for kind in _CLASSES}
_BUILT_IN_CELLS = {cell.__name__: cell for cell in (*cells.RNN.values(), cells.GRU, cells.LSTM, *cells.SLSTM.values())}

Shapes = Mapping[str, Sequence[int]]


def describe(module: nn.Module) -> tuple[str, dict[str, Any]]:
    """The kind and config from which `rebuild` makes this module again; an error now if it could not."""
    kind, config = _describe(module)
    cell = next((part.cell for part in module.modules() if type(part) is Recurrent), None)
    empty = _construct(kind, config, cell)
    problem = f"this {kind} was altered after it was built, so it could not be loaded; save its state_dict instead"
    check_shapes(_shapes(module.state_dict()), _shapes(empty.state_dict()), problem)
    parts = dict(module.named_modules(remove_duplicate=False))
    for name, part in empty.named_modules():
        if type(parts.get(name)) is not type(part):
            raise InputError(f"{problem}: {name} is no longer a {type(part).__name__}")
    return kind, config


def rebuild(kind: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor], cell: type[Cell] | None = None) -> Any:
    """Build a module in evaluation mode around `tensors`, which become its parameters without being copied."""
    try:
        module = _construct(kind, config, cell)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the config does not describe a {kind} that this release can build: {error}") from error
    check_shapes(_shapes(tensors), _shapes(module.state_dict()), "the weights do not match the config")
    parameters = {id(tensor): nn.Parameter(tensor) for tensor in tensors.values()}
    module.load_state_dict({name: parameters[id(tensor)] for name, tensor in tensors.items()}, assign=True)
    # Weights gathered from several processes, or kept as the best so far, arrive as equal copies.
    if config.get("tie_weights") and torch.equal(module.embedding.weight, module.head.weight):
        module.embedding.weight = module.head.weight
    return module.eval()


def check_shapes(found: Shapes, expected: Shapes, problem: str) -> None:
    """Raise an error that names the tensors that are missing, unknown or of the wrong shape."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unknown": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} is {tuple(found[name])}, not {tuple(shape)}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != tuple(shape)
        ],
    }
    listed = [
        f"{fault}: {', '.join(names[:10])}" + (f" and {len(names) - 10} more" if len(names) > 10 else "")
        for fault, names in faults.items()
        if names
    ]
    if listed:
        raise InputError(f"{problem} ({'; '.join(listed)})")


def _shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _describe(module: Any) -> tuple[str, dict[str, Any]]:
    if type(module) not in _CLASSES:  # A subclass may compute something else.
        raise InputError(
            f"cannot save a {type(module).__module__}.{type(module).__name__}: recurra saves its own cells, layers, "
            "networks, language models and forecasters. For any other module, save its state_dict"
        )
    config = dict(module.config)
    if type(module) is LanguageModel:
        config["backbone"] = dict(zip(("kind", "config"), _describe(module.backbone), strict=True))
    if type(module) is Recurrent:
        built_in = module.cell in _BUILT_IN_CELLS.values()
        config["cell"] = {"name": module.cell.__name__, "built_in": built_in, "declares": _declaration(module.cell)}
    return type(module).__name__, config


def _declaration(cell: type[Cell]) -> dict[str, Any]:
    terms = {"input_terms": cell.input_terms, "recurrent_terms": cell.recurrent_terms}
    return terms | {"state": list(cell.state), "unit_params": list(cell.unit_params)}


def _construct(kind: str, config: Mapping[str, Any], cell: type[Cell] | None) -> Any:
    """The module on the meta device, where it takes no memory and draws no random numbers."""
    if kind not in KINDS:
        raise InputError(f"this release does not know models of the kind {kind!r}: upgrade recurra")
    arguments = dict(config)
    if kind == "LanguageModel":
        arguments["backbone"] = _construct(config["backbone"]["kind"], config["backbone"]["config"], cell)
    if kind == "Recurrent":
        arguments["cell"] = _choose_cell(config["cell"], cell)
    with _WithoutWeights():
        return KINDS[kind](**arguments)


class _WithoutWeights(TorchFunctionMode):
    """`torch.device("meta")` less the initialisers, whose meta kernels take a second or two to import."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if function in (torch.empty, torch.zeros, torch.ones):
            return torch.empty(*args, **kwargs | {"device": "meta"})
        if function is torch.randn:
            return torch.zeros(*args, **kwargs)
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


def _choose_cell(saved: Mapping[str, Any], cell: type[Cell] | None) -> type[Cell]:
    name = saved["name"]
    if cell is None and not saved["built_in"]:
        raise InputError(f"this model runs its own cell, whose code is not saved: use recurra.load(..., cell={name})")
    cell = cell or _BUILT_IN_CELLS[name]
    if _declaration(cell) != saved["declares"]:
        raise InputError(f"the saved {name} declared {saved['declares']}, but {cell.__name__} has {_declaration(cell)}")
    return cell
