"""What every layer shares: torch.nn's input layouts, stacking, directions and dropout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from recurra.ops.checks import Lengths, check_lengths, check_resets, check_shape, check_sizes, check_state, describe


class Stack(nn.Module):
    """Base of the layers. A subclass runs one direction of one layer; this class does the rest."""

    State: Any

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_sizes(0, proj_size=proj_size)
        if proj_size >= hidden_size:
            raise ValueError(f"proj_size must be smaller than hidden_size, got {proj_size} and {hidden_size}")
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability, got {dropout!r}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self.directions = 2 if bidirectional else 1
        self.output_size = (proj_size or hidden_size) * self.directions

    def _options(self) -> list[str]:
        """The constructor's arguments that are kept as attributes."""
        return "input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size".split()  # noqa: SIM905

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build this layer again."""
        return {name: getattr(self, name) for name in self._options()}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config.items() if value or name == "bias")

    def _input_sizes(self) -> list[int]:
        """The input width of each direction of each layer."""
        return [self.input_size] * self.directions + [self.output_size] * (self.num_layers - 1) * self.directions

    def _state_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each state field, for one row of one direction of one layer."""
        raise NotImplementedError

    def _run(
        self, index: int, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, resets: Tensor | None
    ) -> Sequence[Tensor]:
        """The outputs and final state fields of direction `index % directions` of layer `index // directions`."""
        raise NotImplementedError

    def forward(
        self, input: Any, state: Any = None, *, lengths: Lengths = None, resets: Tensor | None = None
    ) -> tuple[Any, Any]:
        """Return the last layer's outputs and the state to resume from.

        Args:
            input: (T, B, I), or (B, T, I) if `batch_first`; (T, I) without a batch; or a `PackedSequence`.
            state: What an earlier call returned, or None to start afresh. Each field is (layers·directions, B, ...).
            lengths: How many steps of each row are real. The rest is padding: it is skipped, and gives 0.
            resets: Booleans shaped like `input` without its last axis, true where a row starts afresh.
        """
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("a PackedSequence has its own lengths; pass lengths=None")
            return self._forward_packed(input, state, resets)
        if not isinstance(input, Tensor):
            raise TypeError(f"the input must be a tensor or a PackedSequence, got {describe(input)}")
        batched = input.ndim != 2
        axes = ("T",) if not batched else ("B", "T") if self.batch_first else ("T", "B")
        check_shape("the input", input, (*axes, self.input_size))
        resets = check_resets(resets, input.shape[:-1], input.device)
        if not batched:
            x, resets = input[None], None if resets is None else resets[None]
            y, fields = self._forward(x, [f[:, None] for f in self._fields(state, ())], lengths, resets)
            return y[0], self.State(*(field[:, 0] for field in fields))
        if not self.batch_first:
            input, resets = input.transpose(0, 1), None if resets is None else resets.T
        y, fields = self._forward(input, self._fields(state, input.shape[:1]), lengths, resets)
        return (y if self.batch_first else y.transpose(0, 1)).contiguous(), self.State(*fields)

    def _forward_packed(self, packed: PackedSequence, state: Any, resets: Tensor | None) -> tuple[PackedSequence, Any]:
        check_shape("the packed data", packed.data, ("steps", self.input_size))
        x, lengths = pad_packed_sequence(packed, batch_first=True)
        resets = check_resets(resets, packed.data.shape[:1], x.device)
        if resets is not None:
            resets = pad_packed_sequence(packed._replace(data=resets), batch_first=True)[0]
        y, fields = self._forward(x, self._fields(state, x.shape[:1]), lengths, resets)
        if packed.sorted_indices is not None:
            y, lengths = y[packed.sorted_indices], lengths[packed.sorted_indices.cpu()]
        return packed._replace(data=pack_padded_sequence(y, lengths, batch_first=True).data), self.State(*fields)

    def _fields(self, state: Any, batch: Sequence[int]) -> Sequence[Tensor]:
        if state is None:
            return ()
        shapes = [(self.num_layers * self.directions, *batch, *shape) for shape in self._state_shapes()]
        return check_state(state, self.State._fields, shapes)

    def _forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Lengths, resets: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        lengths = check_lengths(lengths, x)
        finals = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                x = nn.functional.dropout(x, self.dropout)
            outputs = []
            for index in range(layer * self.directions, (layer + 1) * self.directions):
                y, *final = self._run(index, x, [field[index] for field in state], lengths, resets)
                outputs.append(y)
                finals.append(final)
            x = torch.cat(outputs, 2) if self.bidirectional else outputs[0]
        # Stacking copies, so the state is no view and `state.detach_()` works on it as on torch.nn's.
        return x, [torch.stack(fields) for fields in zip(*finals, strict=True)]


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a linear map would give `x`."""
    device = "cpu" if x.is_cpu or x.is_meta else x.device.type
    autocast = x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # A third of the cost of a `to` that does nothing.


def one_state(state: Any, hx: Any) -> Any:
    """torch.nn calls the state `hx`; either name will do."""
    if state is not None and hx is not None:
        raise TypeError("pass the state as state or as hx, not as both")
    return hx if state is None else state
