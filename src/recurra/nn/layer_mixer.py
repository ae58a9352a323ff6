"""Any layer, recurra's or a user's, as the mixer of a block."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from recurra.nn.architecture import Architecture
from recurra.nn.parts import NormalLinear
from recurra.nn.state import MixerState, batch_axes, map_rows, map_state, starting_state
from recurra.ops.checks import describe


def check_layer(role: str, layer: object) -> None:
    missing = [name for name in ("input_size", "output_size", "batch_first") if not hasattr(layer, name)]
    if missing:
        raise TypeError(f"{role} lacks {', '.join(missing)}; convert torch.nn layers with recurra.from_torch")


def call_batch_first(
    layer: nn.Module, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, Any]:
    """Call a layer of either layout on `x` (B, T, I) and `resets` (B, T). Its outputs come back batch first."""
    if layer.batch_first:
        return layer(x, state, lengths=lengths, resets=resets)
    y, state = layer(x.transpose(0, 1), state, lengths=lengths, resets=resets if resets is None else resets.T)
    return y.transpose(0, 1), state


class LayerMixer(nn.Module):
    """A `layer`, followed by a linear map `down` if its outputs are not as wide as the residual stream."""

    def __init__(self, design: Architecture, layer: Any) -> None:
        super().__init__()
        check_layer("the mixer", layer)
        if layer.input_size != design.dim:
            raise ValueError(f"the mixer's input_size must be the block's width, {design.dim}, got {layer.input_size}")
        self.layer, self.down = layer, None
        if layer.output_size != design.dim:
            self.down = NormalLinear(layer.output_size, design.dim, design.bias, design.deep_deviation)
        # A user's layer may keep its rows on any axis. Outside it they lie where `select_rows` looks for them.
        state, self._outer_axes = starting_state(layer, 2), list[int]()
        self._inner_axes = batch_axes(state, starting_state(layer, 3))
        map_rows(lambda _, axis: self._outer_axes.append(axis), MixerState(state))

    def initial_state(self, batch_size: int) -> MixerState:
        return self._wrapped(starting_state(self.layer, batch_size))

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Any]:
        if state is not None:
            if not (isinstance(state, tuple | list) and len(state) == 1):
                raise TypeError(f"this block's state must hold (layer,), got {describe(state)}")
            state = _move_rows(state[0], self._outer_axes, self._inner_axes)
        y, state = call_batch_first(self.layer, x, state, lengths, resets)
        return y if self.down is None else self.down(y, lengths), self._wrapped(state)

    def _wrapped(self, state: Any) -> MixerState:
        return MixerState(_move_rows(state, self._inner_axes, self._outer_axes))


def _move_rows(state: Any, sources: Sequence[int], destinations: Sequence[int]) -> Any:
    """Move the batch axis of each of the state's tensors."""
    if sources == destinations:
        return state
    moves = zip(sources, destinations, strict=True)
    return map_state(lambda tensor: tensor.movedim(*next(moves)), state)
