"""Turn what a user typed, a path or a Hugging Face id, into a path on this machine."""

import re
from pathlib import Path

from recurra import storage
from recurra.errors import InputError, require

_HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?")
_CONFIGS = ["config.json", "config.yaml"]
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
# Repositories often hold the same weights in several forms, so only the first that is there is fetched.
_WEIGHTS = [
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
    ["*.safetensors"],
    ["*.pt", "*.pth", "*.bin", "*.ckpt"],
]


def locate(source: storage.PathLike, revision: str | None = None) -> Path:
    """Return `source` if it exists, or else the downloaded copy of the hub repository that it names."""
    path = Path(source).expanduser()
    if path.exists():
        if revision is not None:
            raise InputError(f"{source} is on this machine, and only a model on the hub has revisions")
        return path
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    # With a folder called "runs" at hand, "runs/typo" is a mistyped path and no business of the hub's.
    if match is None or Path(match["owner"]).exists():
        raise InputError(f"{source}: no such file or folder")
    if revision and match["revision"]:
        raise InputError(f"{source} names a revision already, so it cannot also be {revision!r}")
    repository = match["repository"]
    folder = _download(repository, revision or match["revision"], _CONFIGS)
    commit = folder.name  # A branch could move between two downloads.
    if storage.holds_model(folder):
        return _download(repository, commit, [storage.WEIGHTS, *storage.side_files(folder)])
    if (folder / "config.json").exists():
        check_model_type(storage.read_json(folder / "config.json"), source)  # Before fetching gigabytes.
    for patterns in _WEIGHTS:
        _download(repository, commit, _CONFIGS + _TOKENIZER + patterns)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return folder
    raise InputError(f"{source} holds no saved model: it has no safetensors or PyTorch file at its top level")


def check_model_type(config: dict[str, object], source: storage.PathLike) -> None:
    """Refuse the transformers config of another architecture."""
    if config.get("model_type", "xlstm") != "xlstm":
        raise InputError(f"{source} holds a {config['model_type']!r} model, not an xLSTM")


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Fetch the files at the top level that match, into a folder that is named for the commit."""
    hub = require("huggingface_hub", "hub")
    try:
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
        )
    except Exception as error:  # The library passes on the errors of its transports, which share no other base.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{repository} is not a folder here, and fetching it from the hub failed: {reason}") from error
