"""The residual block, which takes any mixer."""

from typing import Any

from torch import Tensor, nn

from recurra.equations import gating
from recurra.kernels.reference.sequences import fill_padding, reverse, reverse_resets
from recurra.kernels.traced import trace_map
from recurra.nn.architecture import Architecture
from recurra.nn.layer_mixer import LayerMixer, check_layer
from recurra.nn.mixers import LargeMixer, mLSTMMixer, sLSTMMixer
from recurra.nn.parts import Dropout, Norm, NormalLinear
from recurra.ops.checks import Lengths, check_dtype, check_lengths, check_resets, check_shape, describe
from recurra.ops.layers import pointwise


def stream_norm(design: Architecture) -> Norm:
    """The norm of the residual stream: layer norm in the paper, RMS norm in the large variant."""
    return Norm(design.dim, centre=not design.large, bias=design.large and design.bias, eps=design.norm_eps)


def check_call(module: Any, x: Tensor, lengths: Lengths, resets: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Check the input of a block or network, and return its lengths and resets as the mixers take them."""
    check_shape("the input", x, ("B", "T", module.input_size))
    if not any(weight.dtype == x.dtype for weight in module.parameters()):  # Norms may be kept wider than the rest.
        check_dtype(x, next(module.parameters()))
    return check_lengths(lengths, x), check_resets(resets, x.shape[:2], x.device)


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
    """A residual block around any layer: x + mixer(norm(x)), and then x + feed_forward(norm(x)).

    It is batch first and is called like a layer. Its state holds its mixer's, as `state.layer`; with a `reverse_mixer`
    it is a pair of such states. `recurra.nn.architecture.Architecture` describes the options.

    Args:
        mixer: A layer, or any module with a layer's call, `input_size`, `output_size` and `batch_first`. The block is
            as wide as its input; an output of another width passes through a linear map.
        reverse_mixer: A second one, which reads each sequence backwards. Their outputs are added.
    """

    batch_first = True

    def __init__(
        self,
        mixer: nn.Module,
        reverse_mixer: nn.Module | None = None,
        *,
        variant: str = "paper",
        ffn_dim: int | None = None,
        activation: str | None = None,
        dropout: float = 0.0,
        bias: bool = False,
        norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        check_layer("the mixer", mixer)
        design = Architecture(
            dim=mixer.input_size,  # type: ignore[arg-type]
            num_blocks=1,
            mixer=lambda _: mixer,
            variant=variant,
            ffn_dim=ffn_dim,
            activation=activation,
            dropout=dropout,
            bias=bias,
            norm_eps=norm_eps,
        )
        options = ("variant", "ffn_dim", "activation", "dropout", "bias", "norm_eps")
        self.config = {name: getattr(design, name) for name in options}
        behind = None if reverse_mixer is None else LayerMixer(design, reverse_mixer)
        self._assemble(design, LayerMixer(design, mixer), behind)

    def _assemble(self, design: Architecture, mixer: Any, reverse_mixer: Any) -> None:
        self.input_size = self.output_size = design.dim
        self.bidirectional = reverse_mixer is not None
        self.norm, self.mixer, self.reverse_mixer = stream_norm(design), mixer, reverse_mixer
        self.ffn = None
        if design.ffn_dim and not isinstance(mixer, mLSTMMixer):  # That one projects up and down by itself.
            self.ffn_norm, self.ffn = stream_norm(design), FeedForward(design)
        self.dropout = Dropout(design.dropout)

    def initial_state(self, batch_size: int) -> Any:
        """The state that a call without one starts from."""
        ahead = self.mixer.initial_state(batch_size)
        return ahead if self.reverse_mixer is None else (ahead, self.reverse_mixer.initial_state(batch_size))

    def forward(
        self, x: Tensor, state: Any = None, lengths: Lengths = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Map `x` (B, T, width) to outputs of that shape and the state. See `recurra.Recurrent`."""
        lengths, resets = check_call(self, x, lengths, resets)
        y, state = self._run(fill_padding(x, lengths), state, lengths, resets)
        return fill_padding(y, lengths), state

    def _run(
        self, x: Tensor, state: Any = None, lengths: Tensor | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        normed = self.norm(x)
        if self.reverse_mixer is None:
            y, state = self.mixer(normed, state, lengths, resets)
        else:
            if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
                raise TypeError(f"this block's state must hold one for each direction, got {describe(state)}")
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


class NetworkBlock(Block):
    """Block `index` of a network, which checks the call and clears the padding once for all its blocks."""

    def __init__(self, design: Architecture, index: int) -> None:
        nn.Module.__init__(self)

        def mixer() -> nn.Module:
            if index in design.mixers:
                return LayerMixer(design, design.mixers[index](design.dim))
            if index in design.slstm_at:
                return sLSTMMixer(design, index)
            return LargeMixer(design) if design.large else mLSTMMixer(design)

        self._assemble(design, mixer(), mixer() if design.bidirectional else None)

    forward = Block._run  # type: ignore[assignment]
