"""The residual block, which takes any mixer."""

from typing import Any

from torch import Tensor, nn

from recurra.equations import gating
from recurra.kernels.reference.sequences import reverse, reverse_resets
from recurra.kernels.traced import trace_map
from recurra.nn.architecture import Architecture
from recurra.nn.mixers import LargeMixer, mLSTMMixer, sLSTMMixer
from recurra.nn.parts import Dropout, Norm, NormalLinear
from recurra.ops.layers import pointwise


def stream_norm(design: Architecture) -> Norm:
    """The norm of the residual stream: layer norm in the paper, RMS norm in the large variant."""
    return Norm(design.dim, centre=not design.large, bias=design.large and design.bias, eps=design.norm_eps)


class FeedForward(nn.Module):
    """down(activation(up_gate x) ⊙ up x)."""

    def __init__(self, design: Architecture) -> None:
        super().__init__()
        dim, width, bias = design.dim, design.ffn_dim, design.ffn_bias
        self.up_gate, self.up = (NormalLinear(dim, width, bias, design.small_deviation) for _ in range(2))
        self.down = NormalLinear(width, dim, bias, design.deep_deviation)
        self._gated = trace_map(gating.gated, 2, constants=(design.activation,))

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        return self.down(pointwise(self._gated, self.up_gate(x, lengths), self.up(x, lengths)), lengths)


class Block(nn.Module):
    """Block `index` of a network: a mixer and, except in the paper's mLSTM block, a feed-forward layer.

    Its state is its mixer's; if bidirectional, the pair of its two mixers'.
    """

    def __init__(self, design: Architecture, index: int) -> None:
        super().__init__()
        scalar = index in design.slstm_at

        def mixer() -> nn.Module:
            return sLSTMMixer(design, index) if scalar else LargeMixer(design) if design.large else mLSTMMixer(design)

        self.norm, self.mixer = stream_norm(design), mixer()
        self.reverse_mixer = mixer() if design.bidirectional else None
        self.ffn = None
        if design.ffn_dim and (scalar or design.large):
            self.ffn_norm, self.ffn = stream_norm(design), FeedForward(design)
        self.dropout = Dropout(design.dropout)

    def forward(
        self, x: Tensor, state: Any = None, lengths: Tensor | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        normed = self.norm(x)
        if self.reverse_mixer is None:
            y, state = self.mixer(normed, state, lengths, resets)
        else:
            ahead, behind = (None, None) if state is None else state
            y, ahead = self.mixer(normed, ahead, lengths, resets)
            back, behind = self.reverse_mixer(
                reverse(normed, lengths), behind, lengths, reverse_resets(resets, lengths)
            )
            y, state = y + reverse(back, lengths), (ahead, behind)
        x = x + self.dropout(y)
        if self.ffn is not None:
            x = x + self.dropout(self.ffn(self.ffn_norm(x), lengths))
        return x, state
