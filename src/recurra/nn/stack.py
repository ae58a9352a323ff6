"""What every layer shares: torch.nn's input layouts, stacking, directions and dropout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from recurra.kernels.arguments import Axes, StackOptions, stack_arguments
from recurra.ops.checks import Lengths, check_lengths, check_resets, check_shape, check_sizes, describe
from recurra.ops.stack import RunScan, scans, stack

TIME_FIRST = "_recurra_time_first"  # Set on such outputs, so that `pool` does not take their time for the batch.
# Takes a layer, a padded input, a state, and checked lengths and resets. Returns the outputs and the state's fields.
type Run = Callable[[Any, Tensor, Any, Tensor | None, Tensor | None], Sequence[Tensor]]


def call_layer(
    layer: Any, run: Run, input: Tensor | PackedSequence, state: Any, lengths: Lengths, resets: Tensor | None
) -> Sequence[Any]:
    """`run`, for any input that a layer takes."""
    if isinstance(input, PackedSequence):
        if lengths is not None:
            raise ValueError("a PackedSequence has its own lengths; pass lengths=None")
        return _call_on_packed(layer, run, input, state, resets)
    if not isinstance(input, Tensor):
        raise TypeError(f"the input must be a tensor or a PackedSequence, got {describe(input)}")
    if lengths is not None or resets is not None:
        axes = Axes.of(layer.batch_first, input.ndim)
        check_shape("the input", input, (*axes.names, layer.input_size))
        lengths, resets = (
            check_lengths(lengths, axes.sequence(input)),
            check_resets(resets, input.shape[:-1], input.device),
        )
    results = run(layer, input, state, lengths, resets)
    if not layer.batch_first and not torch.compiler.is_compiling():
        setattr(results[0], TIME_FIRST, True)
    return results


def _call_on_packed(layer: Any, run: Run, packed: PackedSequence, state: Any, resets: Tensor | None) -> Sequence[Any]:
    data, batch_sizes, order, inverse = packed
    check_shape("the packed data", data, ("steps", layer.input_size))
    resets, batch_first = check_resets(resets, data.shape[:1], data.device), layer.batch_first
    if data.shape[0] == batch_sizes.shape[0]:  # One sequence has no padding and no order.
        axis = 0 if batch_first else 1
        y, *final = run(layer, data.unsqueeze(axis), state, None, resets if resets is None else resets.unsqueeze(axis))
        return PackedSequence(y.squeeze(axis), batch_sizes, order, inverse), *final
    x, lengths = pad_packed_sequence(packed, batch_first)
    if resets is not None:
        resets = pad_packed_sequence(packed._replace(data=resets), batch_first)[0]
    y, *final = run(layer, x, state, lengths.to(x.device), resets)
    if order is not None:
        y, lengths = y.index_select(0 if batch_first else 1, order), lengths[order.cpu()]
    return packed._replace(data=pack_padded_sequence(y, lengths, batch_first).data), *final


def layer_by_layer(
    layer: Any, run_one: Callable[[int, Tensor, Sequence[Any]], Sequence[Tensor]], x: Tensor, state: Sequence[Any]
) -> Sequence[Tensor]:
    """Call `run_one` with each layer's number, input and part of the state, with dropout between the layers."""
    directions, finals = 2 if layer.bidirectional else 1, []
    for number in range(layer.num_layers):
        if number and layer.dropout and layer.training:
            x = nn.functional.dropout(x, layer.dropout)
        part = [field if field is None else field[number * directions : (number + 1) * directions] for field in state]
        x, *final = run_one(number, x, part)
        finals.append(final)
    return x, *(finals[0] if len(finals) == 1 else [torch.cat(fields) for fields in zip(*finals, strict=True)])


def scan_layers(
    layer: Any,
    options: tuple,
    x: Tensor,
    state: Sequence[Tensor | None],
    weights: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    run_scan: RunScan | None = None,
) -> Sequence[Tensor]:
    """Run all the layers of a cell: as one operation, unless dropout comes between them or each scan is `run_scan`."""
    if run_scan is None and not (layer.dropout and layer.training and layer.num_layers > 1):
        return stack(options, x, lengths, resets, *state, *weights)
    whole, count = StackOptions(*options), len(weights) // layer.num_layers
    stack.check(*stack.arguments(options, (x, lengths, resets, *state, *weights)))

    def run_one(number: int, x: Tensor, part: Sequence[Any]) -> Sequence[Tensor]:
        single = (*whole._replace(input_size=x.shape[-1], num_layers=1),)
        tensors = (x, lengths, resets, *part, *weights[number * count : (number + 1) * count])
        return stack(single, *tensors) if run_scan is None else scans(*stack_arguments(single, tensors), run_scan)

    return layer_by_layer(layer, run_one, x, state)


class Stack(nn.Module):
    """Base of the layers that torch.nn lacks, with the options and the call of its own."""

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
        for name, flag in (("bias", bias), ("batch_first", batch_first), ("bidirectional", bidirectional)):
            if flag not in (False, True):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self.output_size = output_size(self)

    def _options(self) -> list[str]:
        """The constructor's arguments that are kept as attributes."""
        return [*LAYER_OPTIONS, "proj_size"]

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build this layer again."""
        return {name: getattr(self, name) for name in self._options()}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config.items() if value or name == "bias")

    def _run(self, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None) -> Sequence[Tensor]:
        """The outputs and the final state's fields."""
        raise NotImplementedError

    def forward(
        self,
        input: Tensor | PackedSequence,
        state: Any = None,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Return the last layer's outputs and the state to resume from.

        Args:
            input: (T, B, I), or (B, T, I) if `batch_first`; (T, I) without a batch; or a `PackedSequence`.
            state: What an earlier call returned, or None to start afresh. Each field is (layers·directions, B, ...).
            lengths: How many steps of each row are real. The rest is padding: it is skipped, and gives 0.
            resets: Booleans shaped like `input` without its last axis, true where a row starts afresh.
        """
        y, *final = call_layer(self, type(self)._run, input, state, lengths, resets)
        return (cast(y, result_dtype(y)) if isinstance(y, Tensor) else y.to(result_dtype(y.data))), self.State(*final)


LAYER_OPTIONS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")


def output_size(layer: Any) -> int:
    return (layer.proj_size or layer.hidden_size) * (2 if layer.bidirectional else 1)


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
