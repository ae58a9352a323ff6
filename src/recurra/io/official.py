"""Import checkpoints of the `xlstm` package and of transformers."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from recurra import storage
from recurra.errors import InputError
from recurra.io import large_format, paper_format
from recurra.io.checkpoint import Checkpoint, Source, open_checkpoint
from recurra.language.tokenizer import DEFINITION, END_MARKS, Tokenizer, load_tokenizer, tokenizer_from_files
from recurra.nn.description import rebuild

_BEGIN_MARKS = ("<|begin_of_text|>", "<s>", "<bos>")
# transformers writes these ids into every config that was not given others, whatever its tokenizer.
_TRANSFORMERS_DEFAULT_IDS = {"bos_token": 0, "eos_token": 2}


def from_xlstm(
    source: Source, *, config: Any = None, dtype: torch.dtype | None = None, revision: str | None = None
) -> Any:
    """Return a new `LanguageModel`, or an `xLSTM` for a bare stack, that computes what the official model does.

    The result is on the CPU, in evaluation mode. Its sizes are read from the tensors.

    Args:
        source: A model of the `xlstm` package or of transformers; its state dict; a file of weights; a folder, sharded
            or not; or a Hugging Face id. A `tokenizer.json` beside the weights becomes `model.tokenizer`.
        config: The official config, or a dict of some of its entries, for what tensors cannot show: the paper's
            feed-forward activation, and the large variant's caps and epsilon. It overrides the config that comes with
            `source`. Entries that it leaves out have their official defaults, with a warning if there is no config.
        dtype: The dtype of the result; the checkpoint's by default.
        revision: The branch, tag or commit of a Hugging Face id.
    """
    with open_checkpoint(source, config, revision) as checkpoint:
        network, language_model, mapping, assumed = _format_of(checkpoint).blueprint(checkpoint)
        if assumed:
            warnings.warn(
                "no config of the model came with its tensors, so what they cannot show is assumed to be the official "
                f"default: {json.dumps(assumed)}. With other values the outputs are wrong. To settle it, give that "
                "dict or the model's own config to from_xlstm as config=, or save it beside the weights as config.json",
                stacklevel=2,
            )
        if language_model is None:
            return rebuild("xLSTM", network, mapping.read(checkpoint, dtype))
        tokenizer = _tokenizer(checkpoint, language_model["vocab_size"])
        tensors = mapping.read(checkpoint, dtype)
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


def _tokenizer(checkpoint: Checkpoint, vocab_size: int) -> Tokenizer | None:
    if checkpoint.folder is None or not (path := checkpoint.folder / DEFINITION).exists():
        return tokenizer_from_files({}, vocab_size)
    settings_path = checkpoint.folder / "tokenizer_config.json"
    settings = storage.read_json(settings_path) if settings_path.exists() else {}
    try:
        added = {token["content"]: token["id"] for token in storage.read_json(path).get("added_tokens", [])}
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: each of its added_tokens needs an id and a content") from error

    def find(role: str, usual_marks: Sequence[str]) -> int | None:
        """The added token that has this role, by the best evidence that there is. Ordinary text never has one."""
        stated, named = checkpoint.config.get(f"{role}_id"), settings.get(role)
        stated = stated if isinstance(stated, list) else [stated]
        named = named.get("content") if isinstance(named, dict) else named
        chosen = [token for token in stated if token != _TRANSFORMERS_DEFAULT_IDS[role]]
        by_name = [added.get(mark) for mark in (str(named), *usual_marks)]
        candidates = (token for token in (*chosen, *by_name, *stated) if type(token) is int)
        return next((token for token in candidates if token in added.values()), None)

    # A tokenizer may have a mark for the beginning that the model never read; only its settings say that it did.
    begins = checkpoint.config.get("bos_token_id") is not None or settings.get("add_bos_token")
    begin = find("bos_token", _BEGIN_MARKS) if begins else None
    return load_tokenizer(path, bos_id=begin, eos_id=find("eos_token", END_MARKS))
