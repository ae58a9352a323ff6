"""Another library's checkpoint, in whatever container, as shapes that are known at once and tensors read on demand."""

import dataclasses
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recurra import storage
from recurra.errors import InputError, require
from recurra.io.hub import check_model_type, locate
from recurra.nn.description import check_unquantised

type Source = Mapping[str, Any] | nn.Module | storage.PathLike

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_FIRST_NORM = re.compile(r"(.*?)(?:xlstm_block_stack\.|backbone\.)?blocks\.\d+\.(?:xlstm_norm|norm_mlstm)\.weight")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    borrowed: bool = True  # Whether what is read belongs to the caller or to a mapped file, and so has to be copied.


@dataclasses.dataclass
class Checkpoint:
    entries: dict[str, Entry]
    config: dict[str, Any]
    folder: Path | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.entries)

    def read(self, name: str) -> Tensor:
        tensor = self.entries[name].read()
        check_unquantised(name, tensor)
        return tensor

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        """The shape of a tensor that must exist and have this many axes."""
        if name not in self.entries:
            raise InputError(f"the checkpoint is missing the tensor {name}")
        shape = self.entries[name].shape
        if len(shape) != axes or 0 in shape:
            raise InputError(f"{name} should have {axes} non-empty axes, but has the shape {shape}")
        return shape


@contextmanager
def open_checkpoint(source: Source, config: Any = None, revision: str | None = None) -> Iterator[Checkpoint]:
    """Open a module, state dict, file, folder or hub id. `config` overrides entries of the config found there."""
    folder, found = None, {}
    with ExitStack() as files:
        if isinstance(source, nn.Module):
            # A wrapper, such as a training framework's, has the official model somewhere inside.
            configs = (part.config for part in source.modules() if _is_official(part))
            entries, found = _in_memory(source.state_dict()), _as_dict(next(configs, None))
        elif isinstance(source, Mapping):
            entries = _in_memory(source)
        else:
            path = locate(source, revision)
            folder = path if path.is_dir() else path.parent
            found = _read_config(folder)
            check_model_type(found, source)
            entries = _in_files(_weight_files(path) if path.is_dir() else [path], files)
        yield Checkpoint(_without_wrapper_prefix(entries), found | _as_dict(config), folder)


def _is_official(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "num_blocks")


def _as_dict(config: Any) -> dict[str, Any]:
    if hasattr(config, "to_dict"):
        return config.to_dict()
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        return dataclasses.asdict(config)
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config must be an official config or a dict, got a {type(config).__name__}")
    return dict(config or {})


def _read_config(folder: Path) -> dict[str, Any]:
    if (folder / "config.json").exists():
        return storage.read_json(folder / "config.json")
    path = folder / "config.yaml"
    if not path.exists():
        return {}
    yaml = require("yaml", "hub")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold a mapping of settings")
    return config["model"] if isinstance(config.get("model"), dict) else config  # As the paper's experiments nest it.


def _weight_files(folder: Path) -> list[Path]:
    for name in (storage.WEIGHTS, "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = storage.read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise InputError(f"{index} is damaged: it has no weight_map")
            return [folder / shard for shard in sorted(set(map(str, shards.values())))]
    if numbered := list(takewhile(Path.exists, (folder / f"model_{shard}.safetensors" for shard in count()))):
        return numbered
    others = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", *_PICKLE_SUFFIXES))
    if not others:
        raise InputError(f"{folder} holds no saved model: it has no {storage.WEIGHTS} or other file of weights")
    if len(others) > 1:
        raise InputError(f"{folder} holds several files of weights; name one of {', '.join(p.name for p in others)}")
    return others


def _in_files(paths: list[Path], files: ExitStack) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in paths:
        if path.suffix == ".safetensors":
            found = _in_safetensors(files.enter_context(storage.open_tensors(path)))
        else:
            found = files.enter_context(closing(_TorchFile(path))).entries()
        if repeated := entries.keys() & found.keys():
            raise InputError(f"{path} repeats the tensor {min(repeated)} of another shard")
        entries |= found
    return entries


def _in_safetensors(file: Any) -> dict[str, Entry]:
    return {
        name: Entry(tuple(file.get_slice(name).get_shape()), partial(file.get_tensor, name), borrowed=False)
        for name in file.offset_keys()
    }


def _in_memory(saved: Any) -> dict[str, Entry]:
    return {name: Entry(tuple(tensor.shape), tensor.detach().cpu) for name, tensor in _state_dict(saved).items()}


class _TorchFile:
    """A file from `torch.save`. Pages of a mapped file stay resident, so the mapping is renewed as reading goes on."""

    _RENEW_AFTER_BYTES = 2**26

    def __init__(self, path: Path) -> None:
        self.path = path
        self._map()

    def entries(self) -> dict[str, Entry]:
        return {name: Entry(tuple(tensor.shape), partial(self._read, name)) for name, tensor in self.tensors.items()}

    def close(self) -> None:
        self.tensors: Mapping[str, Tensor] = {}

    def _read(self, name: str) -> Tensor:
        tensor = self.tensors[name].detach()
        self.bytes_read += tensor.nbytes
        if self.bytes_read > self._RENEW_AFTER_BYTES:
            self._map()
        return tensor

    def _map(self) -> None:
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{self.path} holds Python objects besides tensors, which are never unpickled: "
                "save the model's state_dict alone"
            ) from error
        except OSError as error:
            raise InputError(f"{self.path} is missing, truncated or unreadable: {error.strerror}") from error
        except RuntimeError as error:
            raise InputError(f"{self.path} is truncated, damaged or not a PyTorch checkpoint") from error
        self.tensors, self.bytes_read = _state_dict(saved), 0


def _state_dict(saved: Any) -> Mapping[str, Tensor]:
    """Find the tensors, which training scripts often store beside an optimiser's state."""
    if not isinstance(saved, Mapping):
        raise InputError(f"expected a state dict, got a {type(saved).__name__}")
    for key in _WRAPPER_KEYS:
        if isinstance(saved.get(key), Mapping):
            return _state_dict(saved[key])
    if others := [str(name) for name, value in saved.items() if not isinstance(value, Tensor)]:
        raise InputError(f"expected a state dict, but these entries are not tensors: {', '.join(others[:8])}")
    return saved


def _without_wrapper_prefix(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Drop what DDP, torch.compile or a training framework put before the names, such as `module.`."""
    prefix = next((match[1] for name in entries if (match := _FIRST_NORM.fullmatch(name))), "")
    return {name.removeprefix(prefix): entry for name, entry in entries.items()}
