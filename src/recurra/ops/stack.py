"""All the layers and directions of a cell as one operation.

The CPU runs it as one plan. Everywhere else it comes apart into a scan for each direction of each layer.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.equations import cells
from recurra.kernels.arguments import (
    Axes,
    ScanInputs,
    ScanOptions,
    StackInputs,
    StackOptions,
    scan_weights,
    stack_arguments,
)
from recurra.ops.checks import check_dtype, check_shape
from recurra.ops.layers import linear
from recurra.ops.modes import Tensors
from recurra.ops.operation import Composite
from recurra.ops.recurrences import scan

# Takes a direction's number, its input (B, T, I) and its state's fields. Returns its outputs and final fields.
type Direction = Callable[[int, Tensor, Sequence[Tensor]], Sequence[Tensor]]
type RunScan = Callable[[ScanOptions, ScanInputs[Tensor]], Sequence[Tensor]]

TORCH_OPERATORS: dict[type, Any] = {
    cells.LSTM: torch.lstm,
    cells.GRU: torch.gru,
    cells.TanhRNN: torch.rnn_tanh,
    cells.ReLURNN: torch.rnn_relu,
}
_MOST_DYNAMIC_ELEMENTS = 1 << 17
_HEADS, _BATCH_FIRST = map(StackOptions._fields.index, ("heads", "batch_first"))


def run_directions(
    direction: Direction, axes: Axes, numbers: range, directions: int, x: Tensor, state: Sequence[Tensor]
) -> list[Tensor]:
    """Run these directions, `directions` to a layer. The input, the state and the results are laid out by `axes`."""
    x, state, finals = axes.sequence(x), [axes.state(field) for field in state], []
    for first in range(0, len(numbers), directions):
        results = [direction(numbers[n], x, [field[n] for field in state]) for n in range(first, first + directions)]
        x = torch.cat([result[0] for result in results], 2) if directions > 1 else results[0][0]
        finals += [result[1:] for result in results]
    if axes.time is None:
        return [field[0] if axes.batch is None else field for field in finals[0]]
    if axes.batch is None:
        x, finals = x[0], [[field[0] for field in final] for final in finals]
    # Stacking copies, so the state is no view and `state.detach_()` works on it as on torch.nn's.
    y = x.transpose(0, 1) if axes.batch == 1 else x
    return [y.contiguous(), *[torch.stack(fields) for fields in zip(*finals, strict=True)]]


def check_weights(options: StackOptions, weights: Sequence[dict[str, Tensor]]) -> None:
    for index, direction in enumerate(weights):
        for name, shape in options.weight_shapes(index).items():
            if direction[name] is not None or not name.startswith("bias"):
                check_shape(name, direction[name], shape)


def _check(options: StackOptions, inputs: StackInputs[Tensor]) -> None:
    x, count = inputs.x, options.num_layers * options.directions
    axes = Axes.of(options.batch_first, getattr(x, "ndim", 3))
    check_shape("the input", x, (*axes.names, options.input_size))
    if len(inputs.weights) != count:
        raise ValueError(f"{count} layers and directions need as many sets of weights, got {len(inputs.weights)}")
    check_weights(options, inputs.weights)
    check_dtype(x, inputs.weights[0]["weight_ih"])
    if any(field is not None for field in inputs.state):
        for name, field, width in zip(options.cell.cell.state, inputs.state, options.state_widths(), strict=True):
            check_shape("the state's " + name, field, axes.state_shape(count, x.shape, [width]))


def scans(stack: StackOptions, inputs: StackInputs[Tensor], run_scan: RunScan = scan) -> list[Tensor]:
    """What the stack gives, from a call of `run_scan` for each direction of each layer."""
    axes = Axes.of(stack.batch_first, inputs.x.ndim)
    lengths, resets = inputs.lengths, axes.sequence(inputs.resets)

    def direction(index: int, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        weights, dtype = scan_weights(torch, stack, inputs.weights[index]), x.dtype
        if stack.heads > 1:  # A scan takes the input map of one head only.
            x = linear(x, weights.pop("input_weight"), weights.pop("input_bias"), lengths=lengths)
        arguments = ScanInputs(x, **weights, lengths=lengths, resets=resets, state=state)
        y, *final = run_scan(stack.scan_options(index), arguments)
        return y.to(dtype), *final

    state = [field for field in inputs.state if field is not None]
    return run_directions(direction, axes, range(len(inputs.weights)), stack.directions, inputs.x, state)


class _Stack(Composite):
    def reference(self, options: tuple, tensors: Tensors) -> Sequence[Tensor]:
        return scans(*stack_arguments(options, tensors))

    def twice_differentiable(self, options: tuple, tensors: Tensors) -> Sequence[Tensor]:
        """PyTorch's own operator, for the calls that it can take. On a GPU it has no second derivatives."""
        stack, inputs = stack_arguments(options, tensors)
        x, operator, axes = inputs.x, TORCH_OPERATORS.get(stack.cell.cell), Axes.of(stack.batch_first, inputs.x.ndim)
        weights = [weight for direction in inputs.weights for weight in direction.values()]
        dense = inputs.lengths is None and inputs.resets is None and None not in axes
        plain = stack.heads == 1 and not stack.clip and all(w is not None and w.dtype == torch.float32 for w in weights)
        if not (operator and dense and plain and x.dtype == torch.float32 and x.is_cpu):
            return super().twice_differentiable(options, tensors)
        state = [
            x.new_zeros(axes.state_shape(len(inputs.weights), x.shape, [width])) if field is None else field.float()
            for field, width in zip(inputs.state, stack.state_widths(), strict=True)
        ]
        settings = stack.bias, stack.num_layers, 0.0, True, stack.bidirectional, stack.batch_first
        with torch.autocast("cpu", enabled=False):
            return operator(x, state if len(state) > 1 else state[0], weights, *settings)

    def sequences(self, options: tuple) -> int:
        return int(options[_BATCH_FIRST] is not None)

    def shape_class(self, options: tuple, x: Any) -> Hashable:
        """Sentences and batches differ, so one plan serves all the sizes that have the same number of bits."""
        return (*map(int.bit_length, x.shape),) if _is_small(options, x) else getattr(x, "shape", None)

    def dynamic_shapes(self, options: tuple, tensors: Tensors) -> dict[int, tuple]:
        from recurra.kernels.cpu.runtime.views import dynamic_sizes

        stack, inputs = stack_arguments(options, tensors)
        if not _is_small(options, inputs.x):
            return {}
        axes = Axes.of(stack.batch_first, inputs.x.ndim)
        sizes = dict(zip("BT", dynamic_sizes(*axes.sequence(inputs.x).shape[:2]), strict=True))
        leading = tuple(sizes[name] for name in axes.names)
        state = [axes.state_shape(len(inputs.weights), leading, [width]) for width in stack.state_widths()]
        shapes: StackInputs[Any] = StackInputs((*leading, stack.input_size), (sizes["B"],), leading, state, ())
        return dict(enumerate(shapes.flat()))  # type: ignore[arg-type]


def _is_small(options: tuple, x: Any) -> bool:
    """Whether planning would be a large part of a call. The linear map of several heads is planned for exact sizes."""
    return isinstance(x, Tensor) and options[_HEADS] == 1 and x.numel() <= _MOST_DYNAMIC_ELEMENTS


# Takes the fields of `StackOptions` as a tuple, then `StackInputs.flat`, whose lengths and resets have been checked.
# Returns the outputs, if there is a time axis, and the state's fields.
stack = _Stack("stack", _check, arguments=stack_arguments)
