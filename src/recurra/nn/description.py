"""Modules as JSON and back. A name from a file only ever selects among the classes listed here."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from recurra.equations import Cell, cells
from recurra.errors import InputError
from recurra.kernels.traced import Traced
from recurra.nn.architecture import MakeMixer
from recurra.nn.blocks import Block
from recurra.nn.cells import XLSTMCell
from recurra.nn.classic import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from recurra.nn.language_model import LanguageModel
from recurra.nn.layer_mixer import LayerMixer
from recurra.nn.layers import Recurrent, sLSTM
from recurra.nn.mlstm import mLSTM
from recurra.nn.xlstm import xLSTM
from recurra.ops.checks import check_choice

_CLASSES = (
    *(RNNCell, GRUCell, LSTMCell, XLSTMCell),
    *(RNN, GRU, LSTM, sLSTM, mLSTM, Recurrent),
    *(Block, xLSTM, LanguageModel),
)
KINDS: dict[str, Any] = {kind.__name__: kind for kind in _CLASSES}
_BUILT_IN_CELLS = {cell.__name__: cell for cell in (*cells.RNN.values(), cells.GRU, cells.LSTM, *cells.SLSTM.values())}

LARGEST_SIZE = 2**20  # Unless the weights themselves have a longer axis.
_DEPTHS = ("num_blocks", "num_layers", "networks")
_REAL_NUMBERS = ("dropout", "gradient_clip", "gate_cap", "logit_cap", "norm_eps")
_NOT_NUMBERS = {"backbone": dict, "cell": dict, "mixers": dict, "slstm_at": list} | dict.fromkeys(
    ("activation", "forget_gate", "input_gate", "nonlinearity", "variant"), str
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks", "_state_dict_hooks")

type Shapes = Mapping[str, Sequence[int]]
type Cells = type[Cell] | Iterable[type[Cell]] | None  # The user's own cells that a saved model runs.


def describe_module(module: nn.Module) -> tuple[str, dict[str, Any]]:
    """The kind and config from which `rebuild` makes this module again; an error now if it could not."""
    kind, config = _describe(module)
    own_cells = _OwnCells(
        {part.cell for part in module.modules() if type(part) is Recurrent} - {*_BUILT_IN_CELLS.values()}
    )
    problem = f"this {kind} was altered after it was built, so it would load as another model"
    advice = "; undo that, or save its state_dict instead"
    tensors = module.state_dict()
    try:
        empty = _construct(kind, config, tensors, own_cells)
        check_weights(tensors, empty, "its weights are not those of its arguments")
    except InputError as error:
        raise InputError(f"{problem}: {error}{advice}") from error
    if edit := next(_edits(module, empty), None):
        raise InputError(f"{problem}: {edit}{advice}")
    return kind, config


def rebuild(kind: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor], cell: Cells = None) -> Any:
    """Build a module in evaluation mode around `tensors`, which become its parameters without being copied."""
    module = _construct(kind, config, tensors, _OwnCells(cell))
    check_weights(tensors, module, "the weights do not match the config")
    parameters = {id(tensor): nn.Parameter(tensor) for tensor in tensors.values()}
    module.load_state_dict({name: parameters[id(tensor)] for name, tensor in tensors.items()}, assign=True)
    # Weights gathered from several processes, or kept as the best so far, arrive as equal copies.
    if config.get("tie_weights") and torch.equal(module.embedding.weight, module.head.weight):
        module.embedding.weight = module.head.weight
    return module.eval()


def check_arguments(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Refuse values of the wrong type, and sizes that `tensors` cannot have, before any time goes into building."""
    largest = max([LARGEST_SIZE, *(size for tensor in tensors.values() if tensor.numel() for size in tensor.shape)])
    for name, value in config.items():
        if name in _NOT_NUMBERS:
            if not isinstance(value, _NOT_NUMBERS[name]):
                raise InputError(f"the config's {name} must be a {_NOT_NUMBERS[name].__name__}, got {value!r:.60}")
            if name == "nonlinearity":  # torch.nn's cell looks at it only when it is called.
                check_choice(name, value, cells.RNN)
        elif value is None:
            continue
        elif isinstance(value, str | list | dict) or value != value or (name == "logit_cap" and abs(value) == math.inf):
            raise InputError(f"the config's {name} cannot be {value!r:.60}")
        elif name in _DEPTHS and value > len(tensors):
            raise InputError(f"the config has {name} = {value}, but the weights are only {len(tensors)} tensors")
        elif isinstance(value, int) and abs(value) >= 2**63:
            raise InputError(f"the config's {name} does not fit in 64 bits")
        elif name not in _REAL_NUMBERS and value > largest:
            raise InputError(f"the config has {name} = {value}, but no weight has an axis longer than {largest:,}")


def check_weights(tensors: Mapping[str, Tensor], module: nn.Module, problem: str) -> None:
    """Refuse `tensors` unless they can be the whole state dict of `module`."""
    check_shapes(_shapes(tensors), _shapes(module.state_dict()), problem)
    for name, tensor in tensors.items():
        check_unquantised(name, tensor)


def check_unquantised(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        raise InputError(f"{name} is {tensor.dtype}: quantised weights are not supported")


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


def _edits(module: nn.Module, fresh: nn.Module, prefix: str = "") -> Iterator[str]:
    """How `module` differs from one just built, other than in its weights, its mode and its caches."""
    label = prefix.removesuffix(".") or "it"
    if type(module) is not type(fresh):
        yield f"{label} is no longer a {type(fresh).__name__}"
        return
    if any(getattr(module, hooks) for hooks in _HOOKS):
        yield f"{label} has a hook"
    for name in sorted((vars(module).keys() | vars(fresh).keys()) - {"training", "tokenizer"}):
        found, built = getattr(module, name, None), getattr(fresh, name, None)
        if name in vars(fresh) and (isinstance(found, Traced) or isinstance(built, Traced)):
            if _equation(found) != _equation(built):
                yield f"{label} computes another function than its arguments describe"
        elif name not in vars(fresh) and callable(built):
            if not _is_own_method(module, name):
                yield f"{prefix}{name} was replaced"
        # An attribute that a fresh module lacks is the user's own note, which nothing here reads.
        elif not name.startswith("_") and hasattr(fresh, name) and (isinstance(found, Tensor) or found != built):
            yield f"{prefix}{name} is {found!r:.60}, not {built!r:.60}"
    for name in sorted((module._modules.keys() ^ fresh._modules.keys()) | (module._buffers.keys() ^ fresh._buffers)):
        yield f"{prefix}{name} was added or removed"
    for name, part in fresh.named_children():
        yield from _edits(getattr(module, name), part, f"{prefix}{name}.")


def _equation(traced: object) -> list[object]:
    return [getattr(traced, name, None) for name in ("cell", "function", "constants")]


def _is_own_method(module: nn.Module, name: str) -> bool:
    """Whether an attribute is the class's method still, at most wrapped to recompute its activations in training."""
    method = getattr(module, name)
    if isinstance(method, partial) and method.func is checkpoint and len(method.args) == 1:
        method = method.args[0]
    return getattr(method, "__self__", None) is module and method.__func__ is getattr(type(module), name)


def _describe(module: Any) -> tuple[str, dict[str, Any]]:
    if KINDS.get(type(module).__name__) is not type(module):  # A subclass may compute something else.
        raise InputError(
            f"cannot save a {type(module).__module__}.{type(module).__name__}: recurra saves its own cells, layers, "
            "networks, language models and forecasters. For any other module, save its state_dict"
        )
    config = dict(module.config)
    if config.get("input_gate") == "exp":  # Left out, so that such a model has the description that it always had.
        del config["input_gate"]
    if type(module) is LanguageModel:
        config["backbone"] = _describe_part(module.backbone)
    if type(module) in (Block, xLSTM) and (mixers := _describe_mixers(getattr(module, "blocks", [module]))):
        config["mixers"] = mixers
    if type(module) is Recurrent:
        built_in = module.cell in _BUILT_IN_CELLS.values()
        config["cell"] = {"name": module.cell.__name__, "built_in": built_in, "declares": _declaration(module.cell)}
    return type(module).__name__, config


def _describe_part(module: nn.Module) -> dict[str, Any]:
    return dict(zip(("kind", "config"), _describe(module), strict=True))


def _describe_mixers(blocks: Iterable[nn.Module]) -> dict[str, list[dict[str, Any]]]:
    """By the index of each block that was given its mixer, the layer of each direction."""
    layers = [[part.layer for part in block.children() if type(part) is LayerMixer] for block in blocks]
    return {str(index): list(map(_describe_part, pair)) for index, pair in enumerate(layers) if pair}


def _declaration(cell: type[Cell]) -> dict[str, Any]:
    terms = {"input_terms": cell.input_terms, "recurrent_terms": cell.recurrent_terms}
    return terms | {"state": list(cell.state), "unit_params": list(cell.unit_params)}


def _construct(kind: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor], own_cells: "_OwnCells") -> Any:
    """The module that `tensors` are for, on the meta device, where it takes no memory and draws no random numbers."""
    if kind not in KINDS:
        raise InputError(f"this release does not know models of the kind {kind!r}: upgrade recurra")

    def part(saved: Mapping[str, Any]) -> Any:
        return _construct(saved["kind"], saved["config"], tensors, own_cells)

    try:
        arguments = dict(config)
        check_arguments(arguments, tensors)
        if kind == "LanguageModel":
            arguments["backbone"] = part(config["backbone"])
        if kind == "Recurrent":
            arguments["cell"] = own_cells.choose(config["cell"])
        if kind == "Block":
            arguments |= zip(("mixer", "reverse_mixer"), map(part, arguments.pop("mixers")["0"]), strict=False)
        if kind == "xLSTM" and (mixers := arguments.pop("mixers", None)):
            arguments["mixer"] = {int(index): _handing_out([*map(part, pair)]) for index, pair in mixers.items()}
        with WithoutWeights():
            return KINDS[kind](**arguments)
    except InputError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"the config does not describe a {kind} that this release can build: {reason}") from error


def _handing_out(layers: list[nn.Module]) -> MakeMixer:
    """Gives a block its layers, which are built already, one direction at a time."""
    return lambda dim: layers.pop(0)


class WithoutWeights(TorchFunctionMode):
    """`torch.device("meta")` less the initialisers, whose meta kernels take a second or two to import."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if function in (torch.empty, torch.zeros, torch.ones):
            return torch.empty(*args, **kwargs | {"device": "meta"})
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


class _OwnCells:
    """Matches the user's cells to those of a description, by name. A model's only cell may have been renamed."""

    def __init__(self, given: Cells) -> None:
        listed = list(dict.fromkeys(given if isinstance(given, Iterable) else [given] if given else []))
        for cell in listed:
            if not (isinstance(cell, type) and issubclass(cell, Cell)):
                raise TypeError(f"cell must be a subclass of recurra.Cell or a list of them, got {cell!r:.60}")
        self._by_name = {cell.__name__: cell for cell in listed}
        self._saved_names: set[str] = set()
        if twins := [cell.__name__ for cell in listed if self._by_name[cell.__name__] is not cell]:
            raise InputError(f"two different cells are called {twins[0]}, and a saved model knows its cells by name")

    def choose(self, saved: Mapping[str, Any]) -> type[Cell]:
        cell = _BUILT_IN_CELLS[saved["name"]] if saved["built_in"] else self._find(saved["name"])
        if (declared := _declaration(cell)) != saved["declares"]:
            raise InputError(
                f"the saved {saved['name']} declared {saved['declares']}, but {cell.__name__} has {declared}"
            )
        return cell

    def _find(self, name: str) -> type[Cell]:
        self._saved_names.add(name)
        if len(self._saved_names) == len(self._by_name) == 1:
            return next(iter(self._by_name.values()))
        if not self._saved_names <= self._by_name.keys():
            names = ", ".join(sorted(self._saved_names))
            wanted = f"[{names}]" if len(self._saved_names) > 1 else names
            raise InputError(
                f"this model runs its own cell, whose code is not saved: use recurra.load(..., cell={wanted})"
            )
        return self._by_name[name]
