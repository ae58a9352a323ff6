"""The options of an xLSTM network, with every width worked out."""

import math
from dataclasses import dataclass
from typing import Any

from recurra.equations.gating import ACTIVATIONS
from recurra.ops.checks import check_choice, check_clip, check_heads, check_sizes
from recurra.ops.recurrences import FORGET_GATES


@dataclass(kw_only=True)
class Architecture:
    """What `recurra.xLSTM` takes. An option left as None gets the variant's published value.

    Attributes:
        dim: The width of the residual stream.
        num_blocks: How many blocks there are.
        slstm_at: The indices of the sLSTM blocks; the others are mLSTM blocks.
        num_heads: The heads of each block.
        variant: "paper" for the blocks of the xLSTM paper, or "large" for the mLSTM block of xLSTM 7B.
        conv_width: The steps that the causal convolutions see, or 0 for none. The large block has none.
        dropout: The rate at which each residual branch's output is dropped.
        bidirectional: Whether each block also has a mixer that reads backwards. Their outputs are added.
        forget_gate: "sigmoid" or "exp".
        gradient_clip: A bound on each element of the gradient through the sLSTM's R; the paper trains with 10.
        inner_dim: The width of the mLSTM values: about 2·dim, or dim in the large variant.
        key_dim: The width of the large variant's queries and keys: dim / 2.
        qkv_block_size: The size of the diagonal blocks of the paper's query, key and value maps.
        ffn_dim: The width of the feed-forward layers, or 0 for none: about 1.3·dim, or 2.67·dim in the large variant.
        activation: Theirs: "gelu", or "silu" in the large variant; or "relu", "relu^2", "sigmoid" or "selu".
        slstm_heads: The heads of the sLSTM blocks: `num_heads`.
        slstm_conv_width: The convolution of the sLSTM blocks: `conv_width`.
        bias: Whether the mLSTM blocks' maps, and the large variant's norms, have biases. Gates always do.
        ffn_bias: The same for the feed-forward layers: `bias`.
        final_norm: Whether a norm follows the last block.
        gate_cap: The soft cap on the large variant's gates, or None for no cap.
        norm_eps: The norms' epsilon: 1e-5, or 1e-6 in the large variant.
    """

    dim: int
    num_blocks: int
    slstm_at: Any = ()
    num_heads: int = 4
    variant: str = "paper"
    conv_width: int = 4
    dropout: float = 0.0
    bidirectional: bool = False
    forget_gate: str = "sigmoid"
    gradient_clip: float | None = None
    inner_dim: Any = None
    key_dim: Any = None
    qkv_block_size: int = 4
    ffn_dim: Any = None
    activation: Any = None
    slstm_heads: Any = None
    slstm_conv_width: Any = None
    bias: bool = False
    ffn_bias: Any = None
    final_norm: bool = True
    gate_cap: float | None = 15.0
    norm_eps: Any = None

    def __post_init__(self) -> None:
        check_sizes(dim=self.dim, num_blocks=self.num_blocks, num_heads=self.num_heads)
        check_choice("variant", self.variant, ("paper", "large"))
        self.slstm_at = sorted(set(self.slstm_at))
        for name, default in self._defaults().items():
            if getattr(self, name) is None:
                setattr(self, name, default)
        self._check()

    @property
    def large(self) -> bool:
        return self.variant == "large"

    @property
    def small_deviation(self) -> float:
        """The paper's initialisation of maps out of the residual stream."""
        return math.sqrt(2 / (5 * self.dim))

    @property
    def deep_deviation(self) -> float:
        """The paper's initialisation of maps back into it."""
        return 2 / (self.num_blocks * math.sqrt(self.dim))

    def _defaults(self) -> dict[str, Any]:
        def round_up(width: float, multiple: int) -> int:
            return multiple * math.ceil(width / multiple)

        shared = {"slstm_heads": self.num_heads, "slstm_conv_width": self.conv_width, "ffn_bias": self.bias}
        if self.large:
            ffn_dim = 64 * int((self.dim * 2.6667 + 63) // 64)  # Not quite a ceiling: 768 gives 2048.
            widths = {"inner_dim": self.dim, "key_dim": round_up(self.dim / 2, self.num_heads), "ffn_dim": ffn_dim}
            return shared | widths | {"activation": "silu", "norm_eps": 1e-6}
        widths = {
            "inner_dim": round_up(2 * self.dim, math.lcm(64, self.num_heads)),
            "ffn_dim": round_up(1.3 * self.dim, 64),
        }
        return shared | widths | {"activation": "gelu", "norm_eps": 1e-5}

    def _check(self) -> None:
        check_sizes(inner_dim=self.inner_dim, qkv_block_size=self.qkv_block_size)
        check_sizes(0, conv_width=self.conv_width, slstm_conv_width=self.slstm_conv_width, ffn_dim=self.ffn_dim)
        check_choice("forget_gate", self.forget_gate, FORGET_GATES)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_clip(self.gradient_clip)
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout must be a probability, got {self.dropout!r}")
        if any(index not in range(self.num_blocks) for index in self.slstm_at):
            raise ValueError(f"slstm_at must hold indices from 0 to {self.num_blocks - 1}, got {self.slstm_at}")
        if self.slstm_at:
            check_heads("dim", self.dim, self.slstm_heads)
        if len(self.slstm_at) < self.num_blocks:
            check_heads("the mLSTM's inner_dim", self.inner_dim, self.num_heads)
        if self.large:
            check_heads("key_dim", self.key_dim, self.num_heads)
        elif self.key_dim is not None:
            raise ValueError('key_dim belongs to variant="large"; the paper\'s keys are as wide as its values')
        elif self.inner_dim % self.qkv_block_size:
            raise ValueError(f"inner_dim must be a multiple of {self.qkv_block_size}, got {self.inner_dim}")
