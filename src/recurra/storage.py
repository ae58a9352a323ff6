"""Model folders on disk: `config.json`, `model.safetensors` and side files, replaced all at once or not at all.

A save is written to a staging folder, and one rename of that folder commits it. Its files then move into place.
Until they all have, readers prefer the committed copies, so at no moment is there half of a model.
Saves take turns under a lock. A load takes it only if it meets a save, so loads run side by side and write nothing.
"""

import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from recurra.errors import InputError

FORMAT = "recurra"
FORMAT_VERSION = 2  # It differs from 1 in the forecaster alone.
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_STAGING = ".recurra-staging"
_COMMITTED = ".recurra-committed"
_LOCK = ".recurra-lock"
_CHECKSUMS = "recurra_crc32"  # In the weights' own metadata, so that weights from another program need none.
_POSIX = os.name == "posix"  # Elsewhere a folder cannot be opened, and an open file cannot be replaced or deleted.

type PathLike = str | os.PathLike[str]


class Saved(NamedTuple):
    """The contents of a model folder."""

    kind: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # Names that were tied hold the same object.
    files: dict[str, bytes]
    version: int


def write(
    folder: PathLike,
    kind: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    files: Mapping[str, bytes] | None = None,
) -> None:
    """Save into `folder`, replacing the model saved there before and leaving every other file alone."""
    folder, files = Path(folder).expanduser(), files or {}
    if unusable := [name for name in files if not _is_side_file(name)]:
        raise InputError(f"{unusable[0]!r} cannot be the name of a file in a model folder")
    unique, tied = _untie(tensors)
    checksums = {"tensors": {name: _checksum(tensor) for name, tensor in unique.items()}, "files": _checksums(files)}
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "kind": kind, "config": dict(config)}
    text = json.dumps({**header, "tied": tied, "files": sorted(files)}, indent=2, default=_plain) + "\n"
    staging = folder / _STAGING
    with _explaining_failed_save(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _move_into_place(folder)
            _refuse_foreign_files(folder, [CONFIG, WEIGHTS, *files])
            _clear_staging(staging, files)
            staging.mkdir()
            try:
                for name, content in {CONFIG: text.encode(), **files}.items():
                    (staging / name).write_bytes(content)
                write_tensors(staging / WEIGHTS, unique, {_CHECKSUMS: json.dumps(checksums)})
                _flush(*staging.iterdir(), staging)
                staging.rename(folder / _COMMITTED)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            _flush(folder)
            _move_into_place(folder)


def read(folder: PathLike, kind: str | None = None, *, dtype: torch.dtype | None = None) -> Saved:
    """Read a saved model, which must be of `kind` if that is given. `dtype` converts its floating-point tensors."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a model folder: {'it is a file' if folder.exists() else 'no such folder'}")
    identity = _identify_save(folder)
    if _POSIX and not os.path.lexists(folder / _LOCK):
        try:
            saved = _read(folder, kind, dtype)
            if _identify_save(folder) == identity:
                return saved
            del saved
        except InputError:
            if _identify_save(folder) == identity:
                raise
    with _locked(folder):
        return _read(folder, kind, dtype)


def holds_model(folder: PathLike) -> bool:
    """Whether `folder` holds a model saved by any release of recurra."""
    try:
        return read_json(_locate(Path(folder).expanduser(), CONFIG)).get("format") == FORMAT
    except InputError:
        return False


def side_files(folder: Path) -> list[str]:
    """The names of the files that the model in `folder` has besides its config and weights."""
    return _read_header(folder / CONFIG)["files"]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block succeeds, as do files written beside it.

    The scratch path may be made a file or, where `path` is absent, a folder. Close what you open within the block.
    """
    path = Path(path).expanduser().resolve()
    with _explaining_failed_save(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=path.parent) as scratch:
            yield Path(scratch, path.name)
            _flush(*Path(scratch).rglob("*"))
            for written in sorted(Path(scratch).iterdir(), key=lambda entry: entry.name == path.name):
                written.replace(path.parent / written.name)


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def open_tensors(path: Path) -> Any:
    """Open a safetensors file. Tensors are read, not mapped, so they outlive the file and cost memory only once."""
    try:
        return safe_open(path, framework="pt", backend="pread")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with the permissions of any other new file; the library makes it private."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata=metadata or {"format": "pt"})
    path.chmod(mode)


def _read(folder: Path, kind: str | None, dtype: torch.dtype | None) -> Saved:
    try:
        header = _read_header(_locate(folder, CONFIG))
        if kind not in (None, header["kind"]):
            raise InputError(f"{folder} holds a saved {header['kind']}, not a {kind}")
        files, tensors = {name: _locate(folder, name).read_bytes() for name in header["files"]}, {}
        path = _locate(folder, WEIGHTS)
        with open_tensors(path) as weights:
            of_tensors, of_files = _read_checksums(weights.metadata() or {}, path)
            for name, checksum in _checksums(files).items():
                if of_files.get(name, checksum) != checksum:
                    raise InputError(f"{folder / name} is damaged: it does not match its checksum")
            # Largest first, so that a conversion's second copy is small by the time that memory is full.
            for name in sorted(weights.keys(), key=lambda name: -math.prod(weights.get_slice(name).get_shape())):
                tensors[name] = weights.get_tensor(name)
                if of_tensors and of_tensors.get(name) != _checksum(tensors[name]):
                    raise InputError(f"{path} is damaged: the tensor {name} does not match its checksum")
                tensors[name] = _cast(tensors[name], dtype)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the model in {folder}: {error}") from error
    tensors |= {alias: tensors[name] for alias, name in header["tied"].items() if name in tensors}
    return Saved(header["kind"], header["config"], tensors, files, header["format_version"])


def _identify_save(folder: Path) -> tuple[int, int] | None:
    """A value that changes whenever a save is committed."""
    try:
        status = _locate(folder, CONFIG).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _checksum(tensor: Tensor) -> int:
    """The CRC-32 of a contiguous tensor, whose bytes are read where they lie."""
    content = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return zlib.crc32(np.from_dlpack(content).data)  # `numpy()` would forbid the caller ever to resize its storage.


def _checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    """JSON gets none: parsing shows its damage, and editors and Git may change its line endings."""
    return {name: zlib.crc32(content) for name, content in files.items() if not name.endswith(".json")}


def _read_checksums(metadata: Mapping[str, str], path: Path) -> tuple[dict[str, int], dict[str, int]]:
    """Those of the tensors and those of the side files, if the weights came with any."""
    if _CHECKSUMS not in metadata:
        return {}, {}
    try:
        checksums = json.loads(metadata[_CHECKSUMS])
        return dict(checksums["tensors"]), dict(checksums["files"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: its checksums cannot be read") from error


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Convert a floating-point tensor, and leave any other alone."""
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def _plain(value: Any) -> Any:
    """A NumPy number as JSON takes it."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a saved config holds only numbers, text and lists of them, not {value!r}")
    return value.tolist()


def _untie(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Split `tensors` into those to store, none sharing memory, and the names that are aliases of one of them."""
    unique: dict[str, Tensor] = {}
    tied: dict[str, str] = {}
    first_names: dict[tuple[Any, ...], str] = {}
    storages = set()
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device, so it has no values to save")
        first = first_names.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), name)
        if first != name and tensor.numel():
            tied[name] = first
            continue
        storage = tensor.untyped_storage().data_ptr()
        unique[name] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    return unique, tied


def _read_header(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise InputError(f"{path.parent} holds no saved model: it has no {CONFIG}")
    header = read_json(path)
    if header.get("format") != FORMAT:
        raise InputError(f"{path} was not written by recurra")
    version = header.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path.parent} is in format version {version}, newer than this release reads ({FORMAT_VERSION}): "
            "upgrade recurra"
        )
    for key, expected in {"format_version": int, "kind": str, "config": dict, "tied": dict, "files": list}.items():
        if not isinstance(header.get(key), expected):
            raise InputError(f"{path} is damaged: {key!r} is missing or of the wrong type")
    if not all(map(_is_side_file, header["files"])):
        raise InputError(f"{path} is damaged: 'files' must list names of files in its own folder")
    if not all(isinstance(name, str) for name in header["tied"].values()):
        raise InputError(f"{path} is damaged: 'tied' must map names of tensors to names of tensors")
    return header


def _is_side_file(name: object) -> bool:
    reserved = ("", "..", CONFIG, WEIGHTS, _STAGING, _COMMITTED, _LOCK)
    return isinstance(name, str) and name.isprintable() and Path(name).name == name and name not in reserved


def _locate(folder: Path, name: str) -> Path:
    committed = folder / _COMMITTED / name
    return committed if committed.exists() else folder / name


def _refuse_foreign_files(folder: Path, names: list[str]) -> None:
    ours = [CONFIG, WEIGHTS, *side_files(folder)] if holds_model(folder) else []
    for name in names:
        if name not in ours and os.path.lexists(folder / name):
            raise InputError(f"saving would overwrite {folder / name}, which is no part of a saved recurra model")


def _clear_staging(staging: Path, files: Collection[str]) -> None:
    """Remove what a save that crashed left behind, if that is all that is there."""
    if not staging.exists():
        return
    ours = [CONFIG, WEIGHTS, *files, *(side_files(staging) if holds_model(staging) else [])]
    for path in staging.iterdir():
        if path.name not in ours and not path.name.startswith(".tmp"):  # safetensors writes under such a name first.
            raise InputError(f"saving would delete {path}, which is no part of a saved recurra model")
    shutil.rmtree(staging)


def _move_into_place(folder: Path) -> None:
    """Finish a committed save, which may be one that a crash cut short."""
    committed = folder / _COMMITTED
    if not committed.exists():
        return
    if (committed / CONFIG).exists():
        # The old config says which files are ours to remove, so it goes last.
        old = side_files(folder) if (folder / CONFIG).exists() else []
        for name in set(old) - set(side_files(committed)):
            (folder / name).unlink(missing_ok=True)
        for path in sorted(committed.iterdir(), key=lambda entry: entry.name == CONFIG):
            path.replace(folder / path.name)
        _flush(folder)
    committed.rmdir()


def _flush(*paths: Path) -> None:
    """Force files and folders to disk, so that a rename cannot outrun its contents in a power cut."""
    for path in paths:
        if not path.is_dir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        elif _POSIX:
            descriptor = os.open(path, os.O_RDONLY)
            with suppress(OSError):  # Not every file system can.
                os.fsync(descriptor)
            os.close(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Take turns with other saves and loads, unless the folder is read-only or its file system has no locks."""
    path = folder / _LOCK
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            if os.access(path if path.exists() else folder, os.W_OK):
                stack.enter_context(FileLock(path))
                stack.callback(delete_held_lock, path)
        yield


def delete_held_lock(path: Path) -> None:
    """Delete a lock's file while holding it. Whoever waits on that file sees that it is gone, and makes another."""
    with suppress(OSError):
        if _POSIX and not path.stat().st_size:  # Elsewhere filelock deletes the file, once it has closed it.
            path.unlink()


@contextmanager
def _explaining_failed_save(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot save to {path}: {getattr(error, 'strerror', None) or error}") from error
