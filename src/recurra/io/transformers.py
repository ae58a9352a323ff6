"""Export a language model of the large variant in the format of transformers' `xLSTMForCausalLM`."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from recurra import storage
from recurra.errors import InputError
from recurra.io.large_format import language_model_mapping
from recurra.io.saving import unwrap
from recurra.language.tokenizer import DEFINITION, SubwordTokenizer, Tokenizer, files_to_save
from recurra.nn import LanguageModel, xLSTM
from recurra.nn.description import describe_module

# transformers always caps its float32 logits. Under this cap, a power of two, they come through unchanged.
_NO_CAP = float(2**30)

# With no merges and no whole characters in its vocabulary, a BPE falls back on bytes for everything.
_BYTES: dict[str, Any] = {
    "version": "1.0",
    "added_tokens": [],
    "model": {"type": "BPE", "byte_fallback": True, "merges": [], "vocab": {f"<0x{b:02X}>": b for b in range(256)}},
    "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
}


def to_transformers(model: LanguageModel, folder: storage.PathLike) -> None:
    """Write a new or empty `folder` that `AutoModelForCausalLM` and `AutoTokenizer` open. Neither is needed here."""
    model, folder = unwrap(model), Path(folder).expanduser()
    config = _exportable_config(model)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; export to a new one")
    files = {storage.CONFIG: json.dumps(_config(model, config), indent=2), **_tokenizer_files(model.tokenizer)}
    with storage.replacing(folder / storage.CONFIG) as scratch:  # It arrives last, and makes the folder a model.
        storage.write_tensors(scratch.with_name(storage.WEIGHTS), _tensors(model, config["backbone"]["config"]))
        for name, text in files.items():
            scratch.with_name(name).write_text(text, encoding="utf-8")


def _exportable_config(model: LanguageModel) -> dict[str, Any]:
    """The model's own config, if transformers can express it."""
    if not isinstance(model, LanguageModel) or not isinstance(model.backbone, xLSTM):
        raise InputError('transformers takes only a LanguageModel on an xLSTM with variant="large"')
    if model.tokenizer is not None:
        files_to_save(model.tokenizer)  # It refuses one whose code would be needed to make it again.
    config = describe_module(model)[1]
    network = config["backbone"]["config"]
    if "mixers" in network:
        raise InputError("transformers' xLSTM has only mLSTM blocks, but this model has other mixers")
    if "input_gate" in network:  # Its steps, and all its own kernels, have the exponential gate.
        raise InputError(f"transformers' xLSTM needs input_gate='exp', but this model has {network['input_gate']!r}")
    needed = {"variant": "large", "slstm_at": [], "forget_gate": "sigmoid", "activation": "silu", "final_norm": True}
    for name, value in (needed | {"ffn_bias": network["bias"]}).items():
        if network[name] != value:
            raise InputError(f"transformers' xLSTM needs {name}={value!r}, but this model has {network[name]!r}")
    for name in ("ffn_dim", "gate_cap"):
        if not network[name]:
            raise InputError(f"transformers' xLSTM needs a positive {name}, but this model has {network[name]!r}")
    if network["bias"] and model.get_parameter("backbone.norm.bias").any():
        raise InputError("transformers' xLSTM has no bias in its last norm, but this model's is not zero")
    return config


def _tensors(model: LanguageModel, network: dict[str, Any]) -> dict[str, Tensor]:
    ours, theirs = model.state_dict(), {}
    ours["head.weight"] = ours["head.weight"].clone()  # It may be tied, and theirs never is.
    for rule in language_model_mapping(network, model.vocab_size, fused=False, transformers=True).rules:
        if rule.theirs:
            (name,) = rule.ours
            parts = ours[name].split([shape[0] for shape in rule.theirs.values()])
            for their_name, part in zip(rule.theirs, parts, strict=True):
                theirs[their_name] = part.to("cpu", copy=len(parts) > 1).contiguous()
    return theirs


def _config(model: LanguageModel, config: dict[str, Any]) -> dict[str, Any]:
    network = config["backbone"]["config"]
    dim = network["dim"]

    def factor(width: int) -> float:
        """They round `dim * factor` down."""
        return width / dim if int(dim * (width / dim)) == width else (width + 0.5) / dim

    return {
        "model_type": "xlstm",
        "architectures": ["xLSTMForCausalLM"],
        "dtype": str(model.head.weight.dtype).removeprefix("torch."),
        "vocab_size": model.vocab_size,
        **dict.fromkeys(("hidden_size", "embedding_dim"), dim),
        **dict.fromkeys(("num_hidden_layers", "num_blocks"), network["num_blocks"]),
        "num_heads": network["num_heads"],
        "use_bias": network["bias"],
        "qk_dim_factor": factor(network["key_dim"]),
        "v_dim_factor": factor(network["inner_dim"]),
        "ffn_proj_factor": factor(network["ffn_dim"]),
        "ffn_round_up_to_multiple_of": 1,
        "norm_eps": float(network["norm_eps"]),
        "gate_soft_cap": float(network["gate_cap"]),
        "output_logit_soft_cap": float(config["logit_cap"] or _NO_CAP),
        # Their cache rounds these widths up to 64 while their weights do not, so it fails on any other width.
        "use_cache": network["key_dim"] % 64 == network["inner_dim"] % 64 == 0,
        "bos_token_id": getattr(model.tokenizer, "bos_id", None),
        "eos_token_id": getattr(model.tokenizer, "eos_id", None),
        "pad_token_id": None,
    }


def _tokenizer_files(tokenizer: Tokenizer | None) -> dict[str, str]:
    if tokenizer is None:
        return {}
    definition = json.loads(tokenizer.definition) if isinstance(tokenizer, SubwordTokenizer) else _BYTES
    added = {token["id"]: token["content"] for token in definition.get("added_tokens", [])}
    special = {"bos_token": tokenizer.start_id, "eos_token": tokenizer.eos_id}
    settings = {name: added[token] for name, token in special.items() if token in added}
    # recurra puts the start token before a text, and neither adds, pads nor cuts anything else.
    start = _prefixing(tokenizer.start_id, added.get(tokenizer.start_id, "<start>"))
    return {
        DEFINITION: json.dumps(definition | {"post_processor": start, "truncation": None, "padding": None}),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **settings}, indent=2),
    }


def _prefixing(token: int, name: str) -> dict[str, Any]:
    """The post-processor of a tokenizer.json that puts one token before the text."""
    start = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
    }
