"""All the layers and directions of a cell in one plan.

The tape holds each direction's records, and each layer's input but the first.
"""

from collections.abc import Iterable, Sequence

from recurra.kernels.arguments import Axes, ScanInputs, ScanOptions, StackInputs, StackOptions, scan_weights
from recurra.kernels.cpu import linear, scan
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime import launch
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.scan.layout import work


def _direction(planner: Planner, options: StackOptions, inputs: StackInputs, index: int, x: View) -> ScanInputs:
    """The arguments of one direction of one layer, whose input is `x`."""
    axes = Axes.of(options.batch_first, x.ndim)
    return ScanInputs(
        axes.sequence(x),
        **scan_weights(planner, options, inputs.weights[index]),
        lengths=inputs.lengths,
        resets=axes.sequence(inputs.resets),
        state=[axes.state(field)[index] for field in inputs.state if field],
    )


def _turns(planner: Planner, options: StackOptions, directions: Sequence[ScanInputs]) -> Iterable[int]:
    """The numbers of a layer's directions. They run side by side if that keeps busy all the threads that could be."""
    first = directions[0]
    pays = launch.openmp and planner.threads_for(2 * work(options.scan_options(0), first)) > 1
    if options.bidirectional and pays and (planner.threads == 2 or first.x.shape[0] * options.heads == 1):
        return planner.side_by_side(2)
    return range(len(directions))


def _columns(axes: Axes, y: View | None, direction: int, width: int) -> View | None:
    return y and axes.sequence(y)[:, :, direction * width : (direction + 1) * width]


def _from_terms(inputs: ScanInputs, terms: View) -> ScanInputs:
    """A scan takes the input map of one head only, so that of several is applied beforehand."""
    return inputs._replace(x=terms, input_weight=None, input_bias=None)


def forward(
    planner: Planner, training: bool, options: StackOptions, inputs: StackInputs[View]
) -> tuple[Sequence[View], Sequence[View]]:
    x, axes, widths = inputs.x, Axes.of(options.batch_first, inputs.x.ndim), options.state_widths()
    final = [planner.empty(*axes.state_shape(len(inputs.weights), x.shape, [width])) for width in widths]
    records: list[View] = []
    between: list[View] = []
    for first in range(0, len(inputs.weights), options.directions):
        y = None if axes.time is None else planner.empty(*x.shape[:-1], options.directions * widths[0])
        directions = [_direction(planner, options, inputs, first + n, x) for n in range(options.directions)]
        for turn in _turns(planner, options, directions):
            one, index = directions[turn], first + turn
            if options.heads > 1:
                assert one.input_weight
                (terms,), _ = linear.forward(planner, training, one.x, one.input_weight, one.input_bias, one.lengths)
                one = _from_terms(one, terms)
            outputs = _columns(axes, y, turn, widths[0]), [axes.state(field)[index] for field in final]
            records += scan.plan_forward(planner, training, options.scan_options(index), one, *outputs)
        if y:
            between.append(x := y)
    return [*between[-1:], *final], [*records, *between[:-1]] if training else []


def _direction_backward(
    planner: Planner,
    options: ScanOptions,
    inputs: ScanInputs,
    needed: ScanInputs,
    tape: View,
    gradients: Sequence[View | None],
    dx: View | None,
    d_start: Sequence[View],
) -> ScanInputs:
    if options.heads == 1:
        return scan.plan_backward(planner, options, inputs, needed, tape, gradients, dx, d_start)
    assert inputs.input_weight
    # The records hold the terms, so the scan needs only their shape.
    d_terms = planner.empty(*inputs.x.shape[:2], inputs.input_weight.shape[0])
    found = scan.plan_backward(
        planner, options, _from_terms(inputs, d_terms), needed, tape, gradients, d_terms, d_start
    )
    wanted = (dx is not None, bool(needed.input_weight), bool(needed.input_bias), False)
    arguments = inputs.x, inputs.input_weight, inputs.input_bias, inputs.lengths
    d_input, d_weight, d_bias, _ = linear.backward(planner, [d_terms], (), wanted, *arguments)
    if dx and d_input:
        planner.copy(dx, d_input)
    return found._replace(input_weight=d_weight, input_bias=d_bias)


def _by_name(planner: Planner, options: StackOptions, index: int, found: ScanInputs) -> dict[str, View | None]:
    """The inverse of `scan_weights`."""
    shapes, units = options.weight_shapes(index), options.cell.cell.unit_params
    gradients = {
        "weight_ih": found.input_weight,
        "weight_hh": found.recurrent_weight and planner.reshape(found.recurrent_weight, shapes["weight_hh"]),
        "bias_ih": found.input_bias,
        "bias_hh": found.recurrent_bias,
        "weight_hr": found.projection,
        **{name: found.unit_params and found.unit_params[row] for row, name in enumerate(units)},
    }
    return {name: gradients[name] for name in shapes}


def backward(
    planner: Planner,
    gradients: Sequence[View | None],
    tape: Sequence[View],
    needed: Sequence[bool],
    options: StackOptions,
    inputs: StackInputs[View],
) -> Sequence[View | None]:
    axes, count, width = Axes.of(options.batch_first, inputs.x.ndim), len(inputs.weights), options.state_widths()[0]
    wanted, layer_inputs = StackInputs.from_flat(options, needed), [inputs.x, *tape[count:]]
    dy, *d_final = [None, *gradients] if axes.time is None else gradients
    d_start = [field and planner.empty(*field.shape) for field in inputs.state]
    d_weights: dict[int, dict] = {}
    for layer, x in reversed(list(enumerate(layer_inputs))):
        first = layer * options.directions
        directions = [_direction(planner, options, inputs, first + n, x) for n in range(options.directions)]
        parts = [planner.empty(*x.shape) for _ in directions] if layer or wanted.x else []
        for turn in _turns(planner, options, directions):
            index, flags = first + turn, wanted.weights[first + turn]
            found = _direction_backward(
                planner,
                options.scan_options(index),
                directions[turn],
                ScanInputs(
                    bool(parts),
                    input_weight=flags["weight_ih"],
                    input_bias=flags.get("bias_ih"),
                    recurrent_weight=flags.get("weight_hh"),
                    projection=flags.get("weight_hr"),
                ),
                tape[index],
                [_columns(axes, dy, turn, width), *(field and axes.state(field)[index] for field in d_final)],
                axes.sequence(parts[turn]) if parts else None,
                [axes.state(field)[index] for field in d_start if field],
            )
            d_weights[index] = _by_name(planner, options, index, found)
        dy = planner.sum(parts, x.shape) if len(parts) > 1 else next(iter(parts), None)
    return StackInputs(dy, None, None, d_start, [d_weights[index] for index in range(count)]).flat()
