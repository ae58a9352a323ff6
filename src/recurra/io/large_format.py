"""Checkpoints of `xlstm_large` and of transformers' xLSTM: the architecture of xLSTM 7B."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from recurra.equations.mlstm import EPSILON
from recurra.errors import InputError
from recurra.io.checkpoint import Checkpoint
from recurra.io.mapping import Blueprint, TensorMapping, check_config, count_blocks

_STACK = "backbone."
_TRANSFORMERS_EMBEDDING = "backbone.embeddings.weight"
_TRANSFORMERS_DEFAULT_LAYERS = 32
_DEFAULTS = {"gate_soft_cap": 15.0, "output_logit_soft_cap": 30.0, "norm_eps": 1e-6}
# Each divides by the usual normaliser unless `normalize_siging` is off.
_SIGMOID_KERNELS = (
    "chunkwise--triton_xl_chunk_siging",
    "parallel--native_siging_autograd",
    "parallel--native_siging_custbw",
)
_CONFIG_KEYS = {*_DEFAULTS, "embedding_dim", "hidden_size", "num_blocks", "model_type"}


def blueprint(checkpoint: Checkpoint) -> Blueprint:
    config, language = checkpoint.config, checkpoint.has_any(_STACK)
    transformers = _TRANSFORMERS_EMBEDDING in checkpoint or (
        "model_type" in config and "embedding.weight" not in checkpoint
    )
    prefix = _STACK if language else ""
    fused = checkpoint.has_any(prefix + "blocks.0.mlstm_layer.qkv_opreact.")
    network = _measure(checkpoint, prefix, fused) | _read_constants(config)
    # transformers applies the last norm whatever its config says.
    network["final_norm"] = transformers or checkpoint.has_any(prefix + "out_norm.")
    _check_sizes(config if not transformers else {**config, "add_out_norm": True}, network)
    assumed = {} if config.keys() & _CONFIG_KEYS else dict(_DEFAULTS)
    if not language:
        assumed.pop("output_logit_soft_cap", None)
        mapping = TensorMapping()
        _add_stack(mapping, network, fused=fused, transformers=False)
        mapping.check(checkpoint)
        return Blueprint(network, None, mapping, assumed)
    vocab_size = checkpoint.shape("lm_head.weight", 2)[0]
    check_config(config, {"vocab_size": vocab_size})
    mapping = language_model_mapping(network, vocab_size, fused=fused, transformers=transformers)
    mapping.check(checkpoint)
    language_model = {"vocab_size": vocab_size, "logit_cap": _number(config, "output_logit_soft_cap")}
    return Blueprint(network, language_model, mapping, assumed)


def language_model_mapping(
    network: dict[str, Any], vocab_size: int, *, fused: bool, transformers: bool
) -> TensorMapping:
    mapping, shape = TensorMapping(), (vocab_size, network["dim"])
    mapping.rename(_TRANSFORMERS_EMBEDDING if transformers else "embedding.weight", "embedding.weight", shape)
    _add_stack(mapping.within(_STACK, "backbone."), network, fused=fused, transformers=transformers)
    mapping.rename("lm_head.weight", "head.weight", shape)
    return mapping


def _measure(checkpoint: Checkpoint, prefix: str, fused: bool) -> dict[str, Any]:
    """The arguments of `xLSTM` that show in the tensors."""
    num_blocks, layer = count_blocks(checkpoint, prefix), prefix + "blocks.0.mlstm_layer."
    dim, inner = checkpoint.shape(layer + "out_proj.weight", 2)
    if fused:
        keys = checkpoint.shape(layer + "qkv_opreact.weight", 2)[0] // 2 - inner
        heads = checkpoint.shape(layer + "ifgate_preact.weight", 2)[0] // 2
    else:
        keys, heads = (checkpoint.shape(f"{layer}{name}.weight", 2)[0] for name in ("q", "igate_preact"))
    return {
        "variant": "large",
        "dim": dim,
        "num_blocks": num_blocks,
        "num_heads": heads,
        "inner_dim": inner,
        "key_dim": keys,
        "ffn_dim": checkpoint.shape(prefix + "blocks.0.ffn.proj_down.weight", 2)[1],
        "bias": layer + "out_proj.bias" in checkpoint,
    }


def _read_constants(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that only the config holds. What a config of this model leaves out has its official default."""
    if "eps" in config and _number(config, "eps") != EPSILON:
        raise InputError(f"the config has eps = {config['eps']}, but recurra's mLSTM always uses {EPSILON}")
    numbers = {"gate_cap": _number(config, "gate_soft_cap"), "norm_eps": _number(config, "norm_eps")}
    return numbers | {"input_gate": _input_gate(config)}


def _input_gate(config: Mapping[str, Any]) -> str:
    """The kernel that a model trains with decides its input gate. Those for single steps have only the exponential."""
    for key in ("chunkwise_kernel", "sequence_kernel", "step_kernel"):
        if "siging" in str(config.get(key)) and (key != "chunkwise_kernel" or config[key] not in _SIGMOID_KERNELS):
            raise InputError(f"the config's {key}, {config[key]!r:.60}, is no kernel that recurra knows")
    if config.get("chunkwise_kernel") not in _SIGMOID_KERNELS:
        return "exp"
    backend = config.get("mlstm_backend")
    if not all(part.get("normalize_siging", True) for part in (config, backend) if isinstance(part, Mapping)):
        raise InputError("the config turns normalize_siging off, but recurra's mLSTM always has its normaliser")
    return "sigmoid"


def _number(config: Mapping[str, Any], key: str) -> float | None:
    value = config.get(key, _DEFAULTS.get(key))
    if value is None:
        return None
    try:
        number = float(value)  # YAML reads 1e-6 as text.
    except (OverflowError, TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise InputError(f"the config's {key} must be a finite number that is not negative, got {value!r:.60}")
    return number


def _check_sizes(config: Mapping[str, Any], network: dict[str, Any]) -> None:
    dim, blocks = network["dim"], network["num_blocks"]
    measured = {"embedding_dim": dim, "hidden_size": dim, "num_blocks": blocks, "num_heads": network["num_heads"]}
    # Given num_blocks alone, transformers obeys it and still writes its default for the other name.
    if "num_blocks" not in config or config.get("num_hidden_layers") != _TRANSFORMERS_DEFAULT_LAYERS:
        measured["num_hidden_layers"] = blocks
    check_config(config, measured | {"use_bias": network["bias"], "add_out_norm": network["final_norm"]})
    ffn_multiple = _number(config, "ffn_round_up_to_multiple_of") or 64
    for key, name, multiple in [
        ("qk_dim_factor", "key_dim", 1),
        ("v_dim_factor", "inner_dim", 1),
        ("ffn_proj_factor", "ffn_dim", ffn_multiple),
    ]:
        if factor := _number(config, key):
            stated = (dim * factor + (multiple - 1)) // multiple * multiple
            if stated != network[name]:
                raise InputError(
                    f"the config disagrees with the tensors: {key} = {factor} gives a width of {stated:g}, "
                    f"and they have {network[name]}"
                )


def _add_stack(stack: TensorMapping, network: dict[str, Any], *, fused: bool, transformers: bool) -> None:
    dim, inner, keys, ffn, heads, bias = (
        network[name] for name in ("dim", "inner_dim", "key_dim", "ffn_dim", "num_heads", "bias")
    )
    for index in range(network["num_blocks"]):
        block = stack.within(f"blocks.{index}.", f"blocks.{index}.")
        mixer, feed_forward = block.within("mlstm_layer.", "mixer."), block.within("ffn.", "ffn.")
        if fused:
            ours = {"q": keys, "k": keys, "v": inner, "output_gate": inner}
            mixer.linear({"qkv_opreact": sum(ours.values())}, ours, dim, bias)
            feed_forward.linear({"proj_up_gate_z": 2 * ffn}, {"up_gate": ffn, "up": ffn}, dim, bias)
        else:
            for name, rows in {"q": keys, "k": keys, "v": inner}.items():
                mixer.linear({name: rows}, {name: rows}, dim, bias)
            mixer.linear({"ogate_preact": inner}, {"output_gate": inner}, dim, bias)
            for name in ("up_gate", "up"):
                feed_forward.linear({f"proj_{name}": ffn}, {name: ffn}, dim, bias)
        gates = {"ifgate_preact": 2 * heads} if fused else {"igate_preact": heads, "fgate_preact": heads}
        mixer.linear(gates, {"gates": 2 * heads}, dim, bias=True)
        mixer.linear({"out_proj": dim}, {"down": dim}, inner, bias)
        feed_forward.linear({"proj_down": dim}, {"down": dim}, ffn, bias)
        _add_norm(block, "norm_mlstm", "norm", dim, bias)
        _add_norm(mixer, "multihead_norm", "head_norm", inner, bias)
        _add_norm(block, "norm_ffn", "ffn_norm", dim, bias)
    if network["final_norm"]:
        _add_norm(stack, "out_norm", "norm", dim, bias and not transformers)
        if bias and transformers:
            stack.add({}, {"norm.bias": dim}, lambda: torch.zeros(dim))


def _add_norm(mapping: TensorMapping, theirs: str, ours: str, width: int, bias: bool) -> None:
    for kind in ["weight", "bias"][: 1 + bias]:
        mapping.rename(f"{theirs}.{kind}", f"{ours}.{kind}", (width,))
