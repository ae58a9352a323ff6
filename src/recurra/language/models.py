"""What training, scoring and generation all ask of a language model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from recurra import storage
from recurra.equations import Cell
from recurra.errors import InputError
from recurra.language.tokenizer import Tokenizer, tokenizer_from_files
from recurra.nn import LanguageModel
from recurra.nn.description import describe, rebuild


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


def save_model(model: LanguageModel, folder: storage.PathLike, weights: Mapping[str, Tensor] | None = None) -> None:
    """Save a model with its tokenizer, and with other `weights` than its own if those are given."""
    files = model.tokenizer.files() if model.tokenizer else {}
    storage.write(folder, *describe(model), weights or model.state_dict(), files)


def model_from_saved(saved: storage.Saved, cell: type[Cell] | None = None) -> LanguageModel:
    """The inverse of `save_model`, given what `storage.read` found."""
    model = rebuild(saved.kind, saved.config, saved.tensors, cell)
    model.tokenizer = tokenizer_from_files(saved.files, model.vocab_size)
    return model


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
