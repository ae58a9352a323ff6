"""What training, scoring and generation all ask of a language model."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from recurra import storage
from recurra.errors import InputError
from recurra.language.tokenizer import Tokenizer, files_to_save, tokenizer_from_files
from recurra.nn import LanguageModel
from recurra.nn.description import Cells, describe_module, rebuild

TRAINING = "training.json"  # Checksums of the text that a model trained on, and the record of the run that saved it.


def tokenizer_of(model: LanguageModel) -> Tokenizer:
    """The tokenizer that turns text into this model's ids."""
    if not isinstance(model, LanguageModel):
        raise InputError(f"this needs a LanguageModel, got a {type(model).__name__}")
    vocab_size = model.vocab_size
    tokenizer = model.tokenizer or tokenizer_from_files({}, vocab_size)
    if tokenizer is None:
        raise InputError(f"the model has {vocab_size:,} token ids, not 256 bytes, and came without a tokenizer.json")
    if tokenizer.vocab_size > vocab_size:
        raise InputError(f"the tokenizer has {tokenizer.vocab_size:,} token ids, but the model only {vocab_size:,}")
    return tokenizer


def save_model(
    model: LanguageModel,
    folder: storage.PathLike,
    weights: Mapping[str, Tensor] | None = None,
    *,
    run: Mapping[str, object] | None = None,
) -> None:
    """Save a model with its tokenizer. Training gives other `weights` than its own, and the record of its `run`."""
    files = files_to_save(model.tokenizer) if model.tokenizer else {}
    if record := {name: part for name, part in {"texts": trained_texts(model), "run": run}.items() if part}:
        files[TRAINING] = json.dumps(record, indent=2).encode()
    storage.write(folder, *describe_module(model), weights or model.state_dict(), files)


def model_from_saved(saved: storage.Saved, cell: Cells = None) -> LanguageModel:
    """The inverse of `save_model`, given what `storage.read` found."""
    model = rebuild(saved.kind, saved.config, saved.tensors, cell)
    restore_extras(model, saved)
    return model


def restore_extras(model: LanguageModel, saved: storage.Saved) -> None:
    """Give a model what was saved beside its weights."""
    model.tokenizer = tokenizer_from_files(saved.files, model.vocab_size)
    note_trained(model, training_record(saved).get("texts", {}))


def training_record(saved: storage.Saved) -> dict[str, Any]:
    try:
        return dict(json.loads(saved.files.get(TRAINING, b"{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"the model's {TRAINING} is truncated or damaged: {error}") from error


def trained_texts(model: LanguageModel) -> dict[str, int]:
    """How many characters the model trained on from the start of each file, by the fingerprint of the file's text."""
    return getattr(model, "_trained_texts", {})


def note_trained(model: LanguageModel, texts: Mapping[str, int]) -> None:
    before = trained_texts(model)
    vars(model)["_trained_texts"] = before | {key: max(count, before.get(key, 0)) for key, count in texts.items()}


def weights_checksum(model: nn.Module) -> int:
    """The same on any device, and after widening to float32."""
    checksum = 0
    for name, tensor in model.state_dict().items():
        checksum = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.to("cpu", torch.float32, copy=True).contiguous().numpy().data, checksum)
    return checksum


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradients off, and afterwards put each module back in the mode it was in."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
