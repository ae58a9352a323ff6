"""The options of an xLSTM network, with every width worked out."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from recurra.equations.gating import ACTIVATIONS
from recurra.ops.checks import check_choice, check_clip, check_heads, check_sizes
from recurra.ops.recurrences import FORGET_GATES, INPUT_GATES

type MakeMixer = Callable[[int], nn.Module]  # Takes the width of the residual stream.
type Mixers = MakeMixer | Mapping[int, MakeMixer] | None


@dataclass(init=False)
class Architecture:
    """What `recurra.xLSTM` takes. An option left as None gets the variant's published value.

    Attributes:
        dim: The width of the residual stream.
        num_blocks: How many blocks there are.
        slstm_at: The indices of the sLSTM blocks; the others are mLSTM blocks.
        mixer: A function from `dim` to a new layer, which takes the mLSTM's place: see `recurra.Block`. Or a dict of
            such functions by the index of their block.
        num_heads: The heads of each block.
        variant: "paper" for the blocks of the xLSTM paper, or "large" for the mLSTM block of xLSTM 7B.
        conv_width: The steps that the causal convolutions see, or 0 for none. The large block has none.
        dropout: The rate at which each residual branch's output is dropped.
        bidirectional: Whether each block also has a mixer that reads backwards. Their outputs are added.
        forget_gate: "sigmoid" or "exp".
        input_gate: That of the mLSTM blocks: "exp" or "sigmoid".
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
    slstm_at: list[int]
    num_heads: int
    variant: str
    conv_width: int
    dropout: float
    bidirectional: bool
    forget_gate: str
    input_gate: str
    gradient_clip: float | None
    inner_dim: int
    key_dim: int | None
    qkv_block_size: int
    ffn_dim: int
    activation: str
    slstm_heads: int
    slstm_conv_width: int
    bias: bool
    ffn_bias: bool
    final_norm: bool
    gate_cap: float | None
    norm_eps: float

    def __init__(
        self,
        *,
        dim: int,
        num_blocks: int,
        slstm_at: Iterable[int] = (),
        mixer: Mixers = None,
        num_heads: int = 4,
        variant: str = "paper",
        conv_width: int = 4,
        dropout: float = 0.0,
        bidirectional: bool = False,
        forget_gate: str = "sigmoid",
        input_gate: str = "exp",
        gradient_clip: float | None = None,
        inner_dim: int | None = None,
        key_dim: int | None = None,
        qkv_block_size: int = 4,
        ffn_dim: int | None = None,
        activation: str | None = None,
        slstm_heads: int | None = None,
        slstm_conv_width: int | None = None,
        bias: bool = False,
        ffn_bias: bool | None = None,
        final_norm: bool = True,
        gate_cap: float | None = 15.0,
        norm_eps: float | None = None,
    ) -> None:
        check_sizes(dim=dim, num_blocks=num_blocks, num_heads=num_heads)
        self.dim, self.num_blocks, self.num_heads = dim, num_blocks, num_heads
        self.variant, self.slstm_at = check_choice("variant", variant, ("paper", "large")), sorted(set(slstm_at))
        self.mixers = self._by_block(mixer)  # It is no field, since a network's config holds no code.
        self.conv_width, self.qkv_block_size = conv_width, qkv_block_size
        self.dropout, self.gradient_clip = dropout, gradient_clip
        self.forget_gate, self.input_gate, self.gate_cap = forget_gate, input_gate, gate_cap
        self.bidirectional, self.bias, self.final_norm = bidirectional, bias, final_norm
        self.slstm_heads = num_heads if slstm_heads is None else slstm_heads
        self.slstm_conv_width = conv_width if slstm_conv_width is None else slstm_conv_width
        self.ffn_bias = bias if ffn_bias is None else ffn_bias
        if self.large:
            self.inner_dim = dim if inner_dim is None else inner_dim
            self.key_dim = _round_up(dim / 2, num_heads) if key_dim is None else key_dim
            # Not quite a ceiling: 768 gives 2048.
            self.ffn_dim = 64 * int((dim * 2.6667 + 63) // 64) if ffn_dim is None else ffn_dim
            self.activation = "silu" if activation is None else activation
            self.norm_eps = 1e-6 if norm_eps is None else norm_eps
        else:
            self.inner_dim = _round_up(2 * dim, math.lcm(64, num_heads)) if inner_dim is None else inner_dim
            self.key_dim = key_dim
            self.ffn_dim = _round_up(1.3 * dim, 64) if ffn_dim is None else ffn_dim
            self.activation = "gelu" if activation is None else activation
            self.norm_eps = 1e-5 if norm_eps is None else norm_eps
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

    def _by_block(self, mixer: Mixers) -> dict[int, MakeMixer]:
        if mixer is None:
            return {}
        free = [index for index in range(self.num_blocks) if index not in self.slstm_at]
        mixers = dict(mixer) if isinstance(mixer, Mapping) else dict.fromkeys(free, mixer)
        for index, make in mixers.items():
            if index not in free:
                raise ValueError(f"mixer's keys must be among the blocks {free}, which are not sLSTM's, got {index!r}")
            if isinstance(make, nn.Module) or not callable(make):
                raise TypeError(
                    "each block needs a mixer of its own, so mixer must be a function that makes one, such as "
                    f"lambda dim: recurra.GRU(dim, dim); got a {type(make).__name__}"
                )
        return mixers

    def _check(self) -> None:
        check_sizes(inner_dim=self.inner_dim, qkv_block_size=self.qkv_block_size)
        check_sizes(0, conv_width=self.conv_width, slstm_conv_width=self.slstm_conv_width, ffn_dim=self.ffn_dim)
        check_choice("forget_gate", self.forget_gate, FORGET_GATES)
        check_choice("input_gate", self.input_gate, INPUT_GATES)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_clip(self.gradient_clip)
        for name, value in {"norm_eps": self.norm_eps, "gate_cap": self.gate_cap or 0}.items():
            if isinstance(value, str) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number that is not negative, got {value!r}")
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout must be a probability, got {self.dropout!r}")
        if any(index not in range(self.num_blocks) for index in self.slstm_at):
            raise ValueError(f"slstm_at must hold indices from 0 to {self.num_blocks - 1}, got {self.slstm_at}")
        if self.slstm_at:
            check_heads("dim", self.dim, self.slstm_heads)
        if len(self.slstm_at) + len(self.mixers) < self.num_blocks:
            check_heads("the mLSTM's inner_dim", self.inner_dim, self.num_heads)
        if self.key_dim is not None:
            if not self.large:
                raise ValueError('key_dim belongs to variant="large"; the paper\'s keys are as wide as its values')
            check_sizes(key_dim=self.key_dim)
            check_heads("key_dim", self.key_dim, self.num_heads)
        elif self.inner_dim % self.qkv_block_size:
            raise ValueError(f"inner_dim must be a multiple of {self.qkv_block_size}, got {self.inner_dim}")


def _round_up(width: float, multiple: int) -> int:
    return multiple * math.ceil(width / multiple)
