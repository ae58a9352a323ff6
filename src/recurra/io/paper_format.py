"""Checkpoints of the `xlstm` package's `xLSTMBlockStack` and `xLSTMLMModel`: the architecture of the paper."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from recurra.errors import InputError
from recurra.io.checkpoint import Checkpoint
from recurra.io.mapping import Blueprint, TensorMapping, check_config, count_blocks, setting

_STACK = "xlstm_block_stack."
_EMBEDDING, _HEAD = "token_embedding.weight", "lm_head.weight"
_KERNEL = "xlstm.slstm_cell._recurrent_kernel_"
_ACTIVATIONS = ("gelu", "relu", "relu^2", "selu", "sigmoid", "swish", "silu")
_DEFAULT_ACTIVATION = "gelu"
_CONFIG_KEYS = {"embedding_dim", "num_blocks", "mlstm_block", "slstm_block"}


def blueprint(checkpoint: Checkpoint) -> Blueprint:
    language = any(name.startswith(_STACK) for name in checkpoint.entries)
    prefix = _STACK if language else ""
    network = _measure(checkpoint, prefix)
    unknown = "activation" in network and not checkpoint.config.keys() & _CONFIG_KEYS
    assumed = {"slstm_block": {"feedforward": {"act_fn": _DEFAULT_ACTIVATION}}} if unknown else {}
    mapping = TensorMapping()
    _add_stack(mapping.within(prefix, "backbone." if language else ""), network, checkpoint)
    if not language:
        mapping.check(checkpoint)
        return Blueprint(network, None, mapping, assumed)

    stored = [name for name in (_EMBEDDING, _HEAD) if name in checkpoint]
    if not (stored and checkpoint.config.get("tie_weights")):  # safetensors keeps one name of a tied pair.
        stored = [_EMBEDDING, _HEAD]
    vocab_size = checkpoint.shape(stored[0], 2)[0]
    check_config(checkpoint.config, {"vocab_size": vocab_size})
    for theirs, ours in zip(stored, ("embedding.weight", "head.weight"), strict=False):
        mapping.rename(theirs, ours, (vocab_size, network["dim"]))
    mapping.check(checkpoint)
    tied = len(stored) == 1 or torch.equal(*map(checkpoint.read, stored))
    if tied and len(stored) == 2:
        mapping.rules.pop()
    return Blueprint(network, {"vocab_size": vocab_size, "tie_weights": tied}, mapping, assumed)


def _measure(checkpoint: Checkpoint, prefix: str) -> dict[str, Any]:
    """The arguments of `xLSTM`. Only the feed-forward activation does not show in the tensors."""
    blocks = [f"{prefix}blocks.{index}." for index in range(count_blocks(checkpoint, prefix))]
    scalar = [block for block in blocks if checkpoint.has_any(block + "xlstm.slstm_cell.")]
    matrix = [block for block in blocks if block not in scalar]
    network: dict[str, Any] = {
        "dim": checkpoint.shape(blocks[0] + "xlstm_norm.weight", 1)[0],
        "num_blocks": len(blocks),
        "slstm_at": [blocks.index(block) for block in scalar],
        "final_norm": prefix + "post_blocks_norm.weight" in checkpoint,
    }
    if matrix:
        layer = matrix[0] + "xlstm."
        network["inner_dim"], _, network["conv_width"] = checkpoint.shape(layer + "conv1d.conv.weight", 3)
        network["num_heads"] = checkpoint.shape(layer + "mlstm_cell.igate.weight", 2)[0]
        network["qkv_block_size"] = checkpoint.shape(layer + "q_proj.weight", 3)[2]
        network["bias"] = layer + "proj_up.bias" in checkpoint
    if scalar:
        conv, ffn = scalar[0] + "xlstm.conv1d.", scalar[0] + "ffn."
        network["slstm_heads"] = checkpoint.shape(scalar[0] + _KERNEL, 3)[0]
        network["slstm_conv_width"] = checkpoint.shape(conv + "conv.weight", 3)[2] if checkpoint.has_any(conv) else 0
        network["ffn_dim"] = checkpoint.shape(ffn + "proj_down.weight", 2)[1] if checkpoint.has_any(ffn) else 0
        network["ffn_bias"] = ffn + "proj_up.bias" in checkpoint
        if network["ffn_dim"]:
            network["activation"] = _activation(checkpoint.config)
        if (function := setting(checkpoint.config, "slstm_block.slstm.function", "slstm")) != "slstm":
            raise InputError(f"the config gives the sLSTM blocks the function {function!r}; only 'slstm' is supported")
    paths = {
        "embedding_dim": "dim",
        "num_blocks": "num_blocks",
        "add_post_blocks_norm": "final_norm",
        "bias": "bias",
        "mlstm_block.mlstm.num_heads": "num_heads",
        "mlstm_block.mlstm.conv1d_kernel_size": "conv_width",
        "mlstm_block.mlstm.qkv_proj_blocksize": "qkv_block_size",
        "slstm_block.slstm.num_heads": "slstm_heads",
        "slstm_block.slstm.conv1d_kernel_size": "slstm_conv_width",
    }
    check_config(checkpoint.config, {path: network[name] for path, name in paths.items() if name in network})
    return network


def _activation(config: Mapping[str, Any]) -> str:
    activation = setting(config, "slstm_block.feedforward.act_fn", _DEFAULT_ACTIVATION)
    if activation not in _ACTIVATIONS:
        raise InputError(f"the config's act_fn must be one of {', '.join(_ACTIVATIONS)}, got {activation!r}")
    return "silu" if activation == "swish" else activation


def _add_stack(stack: TensorMapping, network: dict[str, Any], checkpoint: Checkpoint) -> None:
    dim = network["dim"]
    gains = any(name.endswith("group_norm.weight") for name in checkpoint.entries) or setting(
        checkpoint.config, "slstm_block.slstm.group_norm_weight", False
    )
    for index in range(network["num_blocks"]):
        block = stack.within(f"blocks.{index}.", f"blocks.{index}.")
        _add_norm(block, "xlstm_norm", "norm", dim)
        mixer = block.within("xlstm.", "mixer.")
        if index not in network["slstm_at"]:
            _add_mlstm(mixer, network)
            continue
        _, rows, columns = checkpoint.shape(block.their_prefix + _KERNEL, 3)
        _add_slstm(mixer, network, cuda=rows < columns, gain=gains)
        if width := network["ffn_dim"]:
            _add_norm(block, "ffn_norm", "ffn_norm", dim)
            ffn = block.within("ffn.", "ffn.")
            ffn.linear({"proj_up": 2 * width}, {"up_gate": width, "up": width}, dim, network["ffn_bias"])
            ffn.linear({"proj_down": dim}, {"down": dim}, width, network["ffn_bias"])
    if network["final_norm"]:
        _add_norm(stack, "post_blocks_norm", "norm", dim)


def _add_norm(mapping: TensorMapping, theirs: str, ours: str, width: int) -> None:
    """Their norms store the gain less one."""
    mapping.rename(f"{theirs}.weight", f"{ours}.weight", (width,), lambda weight: 1 + weight.double())


def _add_conv(mixer: TensorMapping, channels: int, steps: int) -> None:
    mixer.rename("conv1d.conv.weight", "conv.weight", (channels, 1, steps), lambda weight: weight.squeeze(1))
    mixer.rename("conv1d.conv.bias", "conv.bias", (channels,))


def _add_mlstm(mixer: TensorMapping, network: dict[str, Any]) -> None:
    dim, inner, heads, size, bias = (
        network[key] for key in ("dim", "inner_dim", "num_heads", "qkv_block_size", "bias")
    )
    mixer.linear({"proj_up": 2 * inner}, {"up": inner, "up_gate": inner}, dim, bias)
    _add_conv(mixer, inner, network["conv_width"])
    for name in "qkv":
        mixer.rename(f"{name}_proj.weight", f"{name}.weight", (inner // size, size, size))
        if bias:
            mixer.rename(f"{name}_proj.bias", f"{name}.bias", (inner,))
    mixer.linear({"mlstm_cell.igate": heads, "mlstm_cell.fgate": heads}, {"gates": 2 * heads}, 3 * inner, bias=True)
    _add_norm(mixer, "mlstm_cell.outnorm", "head_norm", inner)
    mixer.rename("learnable_skip", "skip", (inner,))
    mixer.linear({"proj_down": dim}, {"down": dim}, inner, bias)


def _add_slstm(mixer: TensorMapping, network: dict[str, Any], *, cuda: bool, gain: bool) -> None:
    """The cuda and vanilla backends keep the recurrent kernel and the bias under one name, in different orders."""
    dim, heads = network["dim"], network["slstm_heads"]
    width = dim // heads

    def kernel(theirs: Tensor) -> Tensor:
        return (theirs if cuda else theirs.mT).reshape(heads, width, 4, width)

    def biases(theirs: Tensor) -> Tensor:
        by_head = theirs.reshape(heads, 4, width) if cuda else theirs.reshape(4, heads, width).transpose(0, 1)
        return torch.cat([pair.flatten() for pair in by_head.chunk(2, 1)])

    if network["slstm_conv_width"]:
        _add_conv(mixer, dim, network["slstm_conv_width"])
    # Their tensor called "fgate" drives the input gate, and "igate" the forget gate.
    for theirs, ours in [(("fgate", "igate"), "if_gates"), (("zgate", "ogate"), "zo_gates")]:
        shapes = {f"{name}.weight": (heads, width, width) for name in theirs}
        mixer.add(shapes, {f"{ours}.weight": heads}, lambda *pair: torch.cat(pair, 1))
    shape = (heads, width, 4 * width) if cuda else (heads, 4 * width, width)
    mixer.rename("slstm_cell._recurrent_kernel_", "recurrent", shape, kernel)
    mixer.add({"slstm_cell._bias_": (4 * dim,)}, {"if_gates.bias": 2 * dim, "zo_gates.bias": 2 * dim}, biases)
    if gain:
        _add_norm(mixer, "group_norm", "head_norm", dim)
    else:
        mixer.add({}, {"head_norm.weight": dim}, lambda: torch.ones(dim))
