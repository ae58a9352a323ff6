"""The models that are compared, each sized to the parameter count of xLSTM[1:0]."""

import math
from bisect import bisect_left
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import recurra
from recurra.language.recipe import count_weights

MODELS = ("xLSTM[0:1]", "xLSTM[1:0]", "xLSTM[1:1]", "LSTM", "Llama")
LANGUAGE_MODELS = (*MODELS, "Mamba", "RWKV")


class NormedLSTM(nn.Module):
    """Two LSTM layers between norms, as the other models have at both ends, with forget gates that start open."""

    def __init__(self, dim: int, hidden_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.lstm = recurra.LSTM(dim, hidden_size, 2, batch_first=True)
        self.output = nn.Sequential(nn.Linear(hidden_size, dim, bias=False), nn.LayerNorm(dim))
        for bias in (self.lstm.bias_ih_l0, self.lstm.bias_ih_l1):
            nn.init.ones_(bias[hidden_size : 2 * hidden_size])

    def forward(self, x: Tensor, state: Any = None, **masks: Any) -> tuple[Tensor, Any]:
        y, state = self.lstm(self.norm(x), state, **masks)
        return self.output(y), state


class Peer(nn.Module):
    """A causal model from `transformers`, called like one of ours. Its state is the input so far."""

    def __init__(self, family: str, **config: Any) -> None:
        super().__init__()
        no_tokens = {"vocab_size": 1, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        self.model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(family, **config, **no_tokens)
        )
        self.model.set_input_embeddings(None)

    def forward(
        self, x: Tensor, state: Tensor | None = None, *, lengths: Any = None, resets: None = None
    ) -> tuple[Tensor, Tensor]:
        """`lengths` needs no handling, as no step sees the padding after it."""
        if resets is not None:
            raise ValueError("the models from transformers take no resets")
        seen = x if state is None else torch.cat([state, x], 1)
        return self.model(inputs_embeds=seen, use_cache=False).last_hidden_state[:, -x.shape[1] :], seen


def backbone(name: str, dim: int, blocks: int = 2, heads: int = 4, **xlstm_options: Any) -> nn.Module:
    """The model `name`, from (B, T, dim) to the same, with as many weights as `blocks` mLSTM blocks have."""
    model = _build(name, dim, blocks, heads, _matching_width(name, dim, blocks, heads), **xlstm_options)
    model.input_size, model.output_size, model.batch_first = dim, dim, True
    return model


def token_model(vocab_size: int, backbone: nn.Module, *, tie_weights: bool = False) -> recurra.LanguageModel:
    """An embedding and a head around `backbone`, initialised alike for every model."""
    model = recurra.LanguageModel(vocab_size, backbone, tie_weights=tie_weights)
    nn.init.normal_(model.embedding.weight, std=_small_deviation(backbone.input_size))
    return model


def _small_deviation(dim: int) -> float:
    return math.sqrt(2 / (5 * dim))


def _build(name: str, dim: int, blocks: int, heads: int, width: int, **xlstm_options: Any) -> nn.Module:
    """`width` is the one inner width that is free to bring a model to size."""
    if name.startswith("xLSTM"):
        widths = {"inner_dim": 2 * dim, "ffn_dim": width}
        return recurra.xLSTM.from_ratio(dim, blocks, name[6:-1], num_heads=heads, **widths, **xlstm_options)
    if name == "LSTM":
        return NormedLSTM(dim, width)
    # A Llama or RWKV layer is two residual blocks, so the paper gives them half as many.
    shape = {"hidden_size": dim, "intermediate_size": width, "num_hidden_layers": max(blocks // 2, 2)}
    if name == "Llama":
        return Peer("llama", **shape, num_attention_heads=heads, initializer_range=_small_deviation(dim))
    if name == "RWKV":
        return Peer("rwkv", **shape, rescale_every=0)
    return Peer("mamba", hidden_size=dim, num_hidden_layers=blocks)  # Its own widths match.


@cache
def _matching_width(name: str, dim: int, blocks: int, heads: int) -> int:
    def weights(name: str, width: int) -> int:
        with torch.device("meta"):
            return count_weights(_build(name, dim, blocks, heads, width))

    target, widths = weights("xLSTM[1:0]", 0), range(2, 6 * dim, 2)
    above = bisect_left(widths, target, key=lambda width: weights(name, width))
    return min(widths[max(above - 1, 0) : above + 1], key=lambda width: abs(weights(name, width) - target))
