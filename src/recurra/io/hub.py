"""Turn what a user typed, a path or a Hugging Face id, into a path on this machine."""

import re
from pathlib import Path

from recurra import storage
from recurra.errors import InputError, require

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MODEL_FILES = ["config.json", "config.yaml", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]


def locate(source: storage.PathLike) -> Path:
    """Return `source` if it exists, or else the downloaded copy of the hub repository that it names."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    # With a folder called "runs" at hand, "runs/typo" is a mistyped path and no business of the hub's.
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or path.parent.exists():
        raise InputError(f"{source}: no such file or folder")
    folder = _download(source, ["config.json", "config.yaml"])
    if storage.holds_model(folder):
        return _download(source, _MODEL_FILES + storage.read_json(folder / storage.CONFIG).get("files", []))
    if (folder / "config.json").exists():
        check_model_type(storage.read_json(folder / "config.json"), source)  # Before fetching gigabytes.
    return _download(source, _MODEL_FILES)


def check_model_type(config: dict, source: storage.PathLike) -> None:
    """Refuse the transformers config of another architecture."""
    if config.get("model_type", "xlstm") != "xlstm":
        raise InputError(f"{source} holds a {config['model_type']!r} model, not an xLSTM")


def _download(repository: str, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "hub")
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{repository} is not a folder here, and fetching it from the hub failed: {reason}") from error
