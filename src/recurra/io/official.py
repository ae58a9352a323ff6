"""Import checkpoints of the `xlstm` package and of transformers."""

from typing import Any

import torch

from recurra.errors import InputError
from recurra.io import large_format, paper_format
from recurra.io.checkpoint import Checkpoint, Source, open_checkpoint
from recurra.language.tokenizer import DEFINITION, load_tokenizer, tokenizer_from_files
from recurra.nn.description import rebuild


def from_xlstm(source: Source, *, config: Any = None, dtype: torch.dtype | None = None) -> Any:
    """Return a new `LanguageModel`, or an `xLSTM` for a bare stack, that computes what the official model does.

    The result is on the CPU, in evaluation mode. Its sizes are read from the tensors.

    Args:
        source: A model of the `xlstm` package or of transformers; its state dict; a file of weights; a folder, sharded
            or not; or a Hugging Face id. A `tokenizer.json` beside the weights becomes `model.tokenizer`.
        config: The official config, or a dict of some of its entries, for what tensors cannot show: the paper's
            feed-forward activation, and the large variant's caps and epsilon. It overrides the config that comes with
            `source`, and entries found in neither have their official defaults.
        dtype: The dtype of the result; the checkpoint's by default.
    """
    checkpoint = open_checkpoint(source, config)
    network, language_model, layout = _format_of(checkpoint).plan(checkpoint)
    if language_model is None:
        return rebuild("xLSTM", network, layout.read(checkpoint, dtype))
    tokenizer = _tokenizer(checkpoint, language_model["vocab_size"])
    tensors = layout.read(checkpoint, dtype)
    tensors.setdefault("head.weight", tensors["embedding.weight"])
    model = rebuild("LanguageModel", language_model | {"backbone": {"kind": "xLSTM", "config": network}}, tensors)
    model.tokenizer = tokenizer
    return model


def _format_of(checkpoint: Checkpoint) -> Any:
    for marker, layout_format in {".xlstm.": paper_format, ".mlstm_layer.": large_format}.items():
        if any(marker in name and "blocks." in name for name in checkpoint.entries):
            return layout_format
    found = ", ".join(list(checkpoint.entries)[:5]) or "none"
    raise InputError(
        "this is no checkpoint of the xlstm package or of transformers' xLSTM, and no config.json of recurra's "
        f"comes with it; its first tensors: {found}"
    )


def _tokenizer(checkpoint: Checkpoint, vocab_size: int) -> Any:
    if checkpoint.folder is None or not (path := checkpoint.folder / DEFINITION).exists():
        return tokenizer_from_files({}, vocab_size)
    begin, end = (checkpoint.config.get(key) for key in ("bos_token_id", "eos_token_id"))
    return load_tokenizer(path, bos_id=begin, eos_id=end[0] if isinstance(end, list) else end)
