"""Any model as a function of flat, named tensors, which is what an ONNX graph is."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from recurra.errors import InputError
from recurra.io.onnx import inputs
from recurra.io.onnx.inputs import REFUSALS, ROWS, Call, Input, calls_during, doubled, same, varied
from recurra.io.onnx.operators import OnnxOperators
from recurra.kernels.reference.sequences import over_time
from recurra.nn import LanguageModel
from recurra.nn.state import map_state, state_tensors
from recurra.nn.streaming import Stream, declares_its_call
from recurra.signatures import signature_of

_STEPS = 3


class Graph(nn.Module):
    """`y, state = call(x, state)`, with the state as a flat list of the fields that are not empty.

    Args:
        model: The module that `call` runs.
        x: An example of the input.
        axes: The names of its axes that may have any size.
        start: Gives the state that an input starts from.
        field_names: Those of the fields, if the state that `call` returns does not show them.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Callable[[Tensor, Any], tuple[Any, Any]],
        x: Tensor,
        axes: dict[int, str],
        start: Callable[[Tensor], Any],
        field_names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.model, self.call, self.x, self.axes, self.start, self.initial = model, call, x, axes, start, start(x)
        self.batch_axis = next((axis for axis, name in axes.items() if name == "batch"), None)
        (y, final), calls = calls_during(model, lambda: call(x.clone(), self.initial))
        if not state_tensors(y):
            raise InputError(f"{type(model).__name__} must return tensors, alone or in tuples, lists or dicts")
        field_names = field_names or [name for name, field in _named(final, "state", calls) if field.numel()]
        self.fields = dict(zip(field_names, _filled(self.initial), strict=True))
        first, result = ("ids", "logits") if isinstance(model, LanguageModel) else ("x", "y")
        self.input_names = [first, *self.fields]
        self.output_names = [*dict(_named(y, result, calls)), *(f"next_{name}" for name in self.fields)]
        wider = self.initial if self.batch_axis is None else start(doubled(x, self.batch_axis))
        # For each tensor of the state, the axes that grow with the batch, and how many entries a row has on each.
        self.row_sizes = [
            {n: size // self._rows(x) for n, size in enumerate(one.shape) if size != two.shape[n]}
            for one, two in zip(state_tensors(self.initial), state_tensors(wider), strict=True)
        ]

    def _rows(self, x: Tensor) -> int:
        return x.shape[self.batch_axis or 0]

    def _fields_with_row_sizes(self) -> Iterator[tuple[Tensor, dict[int, int]]]:
        return (pair for pair in zip(state_tensors(self.initial), self.row_sizes, strict=True) if pair[0].numel())

    def dynamic_shapes(self) -> list[dict[int, Any]]:
        """A module may fold another axis into the batch, and then its state has more rows than its input."""
        return [self.axes] + [
            {axis: "batch" if size == 1 else torch.export.Dim.DYNAMIC for axis, size in sizes.items()}
            for _, sizes in self._fields_with_row_sizes()
        ]

    def initial_values(self) -> dict[str, Any]:
        """For each field, the number that fills it at the start. One that was learned is given as a whole row."""
        rows = [_first_row(*pair) for pair in self._fields_with_row_sizes()]
        values = [row.flatten()[0].item() if row.unique().numel() == 1 else row.tolist() for row in rows]
        return dict(zip(self.fields, values, strict=True))

    def initial_fields(self, x: Tensor) -> list[Tensor]:
        """The fields at the start, with as many rows as `x` has."""
        return [
            _first_row(field, sizes).repeat([self._rows(x) if axis in sizes else 1 for axis in range(field.ndim)])
            for field, sizes in self._fields_with_row_sizes()
        ]

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        (x, *fields), row_sizes = tensors, iter(self.row_sizes)

        def field(like: Tensor) -> Tensor:
            sizes = next(row_sizes)
            if like.numel():
                return fields.pop(0)
            return torch.zeros([self._rows(x) * sizes[n] if n in sizes else size for n, size in enumerate(like.shape)])

        with OnnxOperators():
            y, state = self.call(x, map_state(field, self.initial))
        pairs = zip(state_tensors(state), state_tensors(self.initial), strict=True)
        # A cell's output is a field of its state too, and the two need a name each.
        return *(part.clone() for part in state_tensors(y)), *(field for field, like in pairs if like.numel())


def _first_row(field: Tensor, sizes: dict[int, int]) -> Tensor:
    return field[tuple(slice(sizes.get(axis)) for axis in range(field.ndim))]


def _filled(state: Any) -> list[Tensor]:
    """The fields that are not empty, as copies: the tracer takes a tensor that it meets twice for one input."""
    return [field.clone(memory_format=torch.contiguous_format) for field in state_tensors(state) if field.numel()]


def _named(value: Any, name: str, calls: Sequence[Call]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a state or an output, with its path. An LSTM's plain pair is known by where it came from."""
    if isinstance(value, Tensor):
        yield f"{name}.h" if name == "state" else name, value
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _named(part, f"{name}.{key}", calls)
    elif isinstance(value, tuple | list):
        pairs = [[*map(id, call.state)] for call in calls if isinstance(call.part, nn.LSTM | nn.LSTMCell)]
        keys = "hc" if [*map(id, value)] in pairs else getattr(value, "_fields", range(len(value)))
        yield from _named(dict(zip(keys, value, strict=True)), name, calls)


def graphs_of(model: Any, example: Tensor | None, sequence: bool) -> Iterator[Graph]:
    """The forms in which the model may be exported, best first."""
    bidirectional = any(getattr(part, "bidirectional", False) for part in model.modules())
    if bidirectional and not sequence:
        raise InputError("a bidirectional model cannot run one step at a time: give sequence=True, or --sequence")
    if not declares_its_call(model):
        yield _users_graph(model, example, sequence)
        return
    stream = Stream.declared(model)
    step = torch.zeros(ROWS).long() if isinstance(model, LanguageModel) else torch.zeros(ROWS, model.input_size)
    if sequence and stream.time_axis is not None:
        yield _batch_first_graph(stream, stream.time_axis, step)
    if not bidirectional:  # This also suits a subclass or a backbone that loops over time in Python.
        yield _looped(_step_graph(stream, step)) if sequence else _step_graph(stream, step)


def _users_graph(model: nn.Module, example: Tensor | None, sequence: bool) -> Graph:
    _, *others = signature_of(model.forward).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    more = (None,) if others and others[0].default is others[0].empty and others[0].kind not in variadic else ()
    found = inputs.find_input(model, example, more)
    if sequence and not found.needs_loop:
        return _whole_graph(model, found, more)
    return _stepped_graph(model, found, sequence)


def _step_graph(stream: Stream, step: Tensor) -> Graph:
    return Graph(stream.module, stream.step, step, {0: "batch"}, stream.initial_state)


def _batch_first_graph(stream: Stream, time_axis: int, step: Tensor) -> Graph:
    """A layer, network or language model on whole sequences, whatever its own layout."""

    def call(x: Tensor, state: Any) -> tuple[Tensor, Any]:
        y, state = stream.call(x.transpose(1, time_axis), state)
        return y.transpose(1, time_axis), state

    x = torch.stack([step] * _STEPS, 1)
    return Graph(stream.module, call, x, {0: "batch", 1: "time"}, lambda x: stream.initial_state(x[:, 0]))


def _stepped_graph(model: nn.Module, found: Input, sequence: bool) -> Graph:
    """A user's module, taken a step at a time."""
    step = found.x if found.batch_axis is None else found.x.transpose(0, found.batch_axis)
    if found.time_axes:
        step = step.select(found.time_axes[0] or found.batch_axis or 0, 0)
    try:
        stream = Stream.by_trial(model, step)
    except ValueError as error:
        remedy = "loop over time with a layer, not in Python" if sequence else "export it with sequence=True"
        raise InputError(f"{error}. Otherwise, {remedy}") from error
    step = torch.stack([step[0]] * ROWS)
    if not same(stream.initial_state(step), stream.initial_state(varied(step))):
        raise InputError(f"{type(model).__name__} makes its first state from its input, which a step's graph cannot do")
    graph = _step_graph(stream, step)
    return _looped(graph, None if stream.time_axis is None else stream) if sequence else graph


def _looped(step: Graph, like: Stream | None = None) -> Graph:
    """The graph of a step in a loop over time: batch first, or with the layout and the results of `like`."""
    time_axis = 1 if like is None or like.time_axis is None else like.time_axis
    hides_state = like is not None and not like.passes_state

    def call(x: Tensor, state: Any) -> tuple[Tensor, Any]:
        x = x.transpose(1, time_axis)
        first = step.initial_fields(x) if hides_state else _filled(state)
        weights = dict(step.named_parameters()) | dict(step.named_buffers())

        def body(fields: Sequence[Tensor], x: Tensor, *values: Tensor) -> Sequence[Tensor]:
            return torch.func.functional_call(step, dict(zip(weights, values, strict=True)), ([x, *fields],))

        y, *fields = over_time(body, first, [x], list(weights.values()), users_code=True)
        if like is not None:
            y = y[:, -1] if like.output_time_axis is None else y.movedim(1, like.output_time_axis)
        final = iter(fields)
        return y, () if hides_state else map_state(lambda field: next(final) if field.numel() else field, state)

    def start(x: Tensor) -> Any:
        return () if hides_state else step.start(x.select(time_axis, 0))

    x = torch.stack([step.x] * _STEPS, time_axis)
    axes = {1 - time_axis: "batch", time_axis: "time"}
    return Graph(step.model, call, x, axes, start, () if hides_state else list(step.fields))


def _whole_graph(model: nn.Module, found: Input, more: tuple) -> Graph:
    """A user's module on whole sequences, laid out as it takes them."""
    if inputs.branches_on_length(model, found, more):
        raise InputError(f"{type(model).__name__} branches or loops on its input's length, so no one graph suits all")
    axes = {axis: "time" if not n else f"time_{n + 1}" for n, axis in enumerate(found.time_axes)}
    axes |= {} if found.batch_axis is None else {found.batch_axis: "batch"}
    stream = Stream(model, None, None)
    if start := _start_of(stream, found.x):
        return Graph(model, stream.call, found.x, axes, start)
    return Graph(model, lambda x, _: (model(x, *more), ()), found.x, axes, lambda _: ())


def _start_of(stream: Stream, x: Tensor) -> Callable[[Tensor], Any] | None:
    """If the module is called as `y, state = module(x, state)`, what gives the state that None stands for."""

    def zeros(x: Tensor) -> Any:
        return map_state(torch.zeros_like, stream.call(x, None)[1])

    other = varied(x)  # A first state that depends on the input cannot be written down.
    for start in (stream.initial_state, zeros):
        with suppress(*REFUSALS):
            state = start(x)
            if state_tensors(state) and same(stream.call(other.clone(), state), stream.call(other.clone(), None)):
                return start
    return None
