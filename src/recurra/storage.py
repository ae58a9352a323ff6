"""Model folders on disk: `config.json`, `model.safetensors` and side files, replaced all at once or not at all.

A save is written to a staging folder, and one rename of that folder commits it. Its files then move into place.
Until they all have, readers prefer the committed copies, so at no moment is there half of a model.
"""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from recurra.errors import InputError

FORMAT = "recurra"
FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_STAGING = ".recurra-staging"
_COMMITTED = ".recurra-committed"

PathLike = str | os.PathLike[str]


class Saved(NamedTuple):
    """The contents of a model folder."""

    kind: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # Names that were tied hold the same object.
    files: dict[str, bytes]


def write(
    folder: PathLike,
    kind: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    files: Mapping[str, bytes] | None = None,
) -> None:
    """Save into `folder`, replacing the model saved there before and leaving every other file alone."""
    folder, files = Path(folder).expanduser(), files or {}
    unique, tied = _untie(tensors)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "kind": kind, "config": dict(config)}
    text = json.dumps({**header, "tied": tied, "files": sorted(files)}, indent=2, default=_plain) + "\n"
    staging = folder / _STAGING
    with _explaining_failed_save(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, exclusive=True):
            _move_into_place(folder)
            _refuse_foreign_files(folder, [CONFIG, WEIGHTS, *files])
            shutil.rmtree(staging, ignore_errors=True)
            try:
                staging.mkdir()
                write_tensors(staging / WEIGHTS, unique)
                for name, content in {**files, CONFIG: text.encode()}.items():
                    (staging / name).write_bytes(content)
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
    try:
        with _locked(folder, exclusive=False):
            header = _read_header(_locate(folder, CONFIG))
            if kind not in (None, header["kind"]):
                raise InputError(f"{folder} holds a saved {header['kind']}, not a {kind}")
            with open_tensors(_locate(folder, WEIGHTS)) as weights:
                # Largest first, so that a conversion's second copy is small by the time that memory is full.
                names = sorted(weights.keys(), key=lambda name: -math.prod(weights.get_slice(name).get_shape()))
                tensors = {name: _cast(weights.get_tensor(name), dtype) for name in names}
            files = {name: _locate(folder, name).read_bytes() for name in header["files"]}
    except OSError as error:
        raise InputError(f"cannot read the model in {folder}: {error}") from error
    tensors |= {alias: tensors[name] for alias, name in header["tied"].items() if name in tensors}
    return Saved(header["kind"], header["config"], tensors, files)


def holds_model(folder: PathLike) -> bool:
    """Whether `folder` holds a model saved by any release of recurra."""
    try:
        return read_json(_locate(Path(folder).expanduser(), CONFIG)).get("format") == FORMAT
    except InputError:
        return False


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block succeeds, as do files written beside it.

    The scratch path may be made a file or, where `path` is absent or an empty folder, a folder.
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
    except ValueError as error:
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


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write a safetensors file with the permissions of any other new file; the library makes it private."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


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
    if not all(isinstance(name, str) and Path(name).name == name for name in header["files"]):
        raise InputError(f"{path} is damaged: 'files' must list names of files in its own folder")
    return header


def _locate(folder: Path, name: str) -> Path:
    committed = folder / _COMMITTED / name
    return committed if committed.exists() else folder / name


def _refuse_foreign_files(folder: Path, names: list[str]) -> None:
    ours = [CONFIG, WEIGHTS, *_read_header(folder / CONFIG)["files"]] if holds_model(folder) else []
    for name in names:
        if name not in ours and os.path.lexists(folder / name):
            raise InputError(f"saving would overwrite {folder / name}, which is no part of a saved recurra model")


def _move_into_place(folder: Path) -> None:
    """Finish a committed save, which may be one that a crash cut short."""
    committed = folder / _COMMITTED
    if not committed.exists():
        return
    if (committed / CONFIG).exists():
        # The old config says which files are ours to remove, so it goes last.
        old = _read_header(folder / CONFIG)["files"] if (folder / CONFIG).exists() else []
        for name in set(old) - set(_read_header(committed / CONFIG)["files"]):
            (folder / name).unlink(missing_ok=True)
        for path in sorted(committed.iterdir(), key=lambda entry: entry.name == CONFIG):
            path.replace(folder / path.name)
        _flush(folder)
    committed.rmdir()


def _flush(*paths: Path) -> None:
    """Force files and folders to disk, so that a rename cannot outrun its contents in a power cut."""
    for path in paths:
        if path.is_dir():
            with _folder_descriptor(path) as descriptor, suppress(OSError):  # Not every file system can.
                if descriptor is not None:
                    os.fsync(descriptor)
        else:
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def _locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Make a save take turns with other saves and loads of the folder, where its file system has locks."""
    with _folder_descriptor(folder) as descriptor:
        if descriptor is not None:
            import fcntl

            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


@contextmanager
def _folder_descriptor(folder: Path) -> Iterator[int | None]:
    """Open a folder; Windows cannot, and gets None."""
    descriptor = os.open(folder, os.O_RDONLY) if os.name == "posix" else None
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def _explaining_failed_save(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot save to {path}: {getattr(error, 'strerror', None) or error}") from error
