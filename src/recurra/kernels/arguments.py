"""What the recurrences take, declared once for every backend.

The structures are generic. They hold tensors, the CPU planner's views of tensors, gradients, or flags that say which
gradients are needed. Autograd wants its tensors in one flat sequence, and `from_flat` and `flat` convert.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from recurra.kernels.traced import TracedCell


class ScanOptions(NamedTuple):
    """How one direction of one layer runs.

    Attributes:
        clip: If not 0, the bound on each element of the gradient that flows back through the recurrent weight.
        every_field: Whether each head's output is all its fields side by side, and not only the first.
    """

    cell: TracedCell
    heads: int = 1
    reverse: bool = False
    clip: float = 0.0
    every_field: bool = False


class ScanInputs[T](NamedTuple):
    """The tensors of one direction of one layer. P is the head's width D, unless there is a projection.

    Attributes:
        x: (B, T, I), or the input terms (B, T, H·terms·D) if there is no `input_weight`.
        masks: (B, T, H·count·D), the cell's own.
        feedback_mask: (B, T, H·P), which multiplies the previous output on its way to the recurrent weight.
        input_weight: (terms·D, I); one head only.
        input_bias: (H·terms·D,).
        recurrent_weight: (H, terms·D, P).
        recurrent_bias: (H·terms·D,).
        projection: (P, D), applied to the output; one head only.
        unit_params: (count, H·D).
        lengths: (B,), int64.
        resets: (B, T), bool.
        state: (B, H·P) for the output and (B, H·D) for the other fields, or nothing for the cell's initial values.
    """

    x: T
    masks: T | None = None
    feedback_mask: T | None = None
    input_weight: T | None = None
    input_bias: T | None = None
    recurrent_weight: T | None = None
    recurrent_bias: T | None = None
    projection: T | None = None
    unit_params: T | None = None
    lengths: T | None = None
    resets: T | None = None
    state: Sequence[T] = ()

    @staticmethod
    def from_flat(values: Sequence[Any]) -> "ScanInputs":
        return ScanInputs._make((*values[:_SCAN_STATE], tuple(values[_SCAN_STATE:])))

    def flat(self) -> tuple[Any, ...]:
        return (*self[:_SCAN_STATE], *self.state)


_SCAN_STATE = ScanInputs._fields.index("state")


def scan_arguments(options: tuple, tensors: Sequence[Any]) -> tuple[ScanOptions, ScanInputs]:
    return ScanOptions(*options), ScanInputs.from_flat(tensors)


def head_width(options: ScanOptions, inputs: ScanInputs) -> int:
    terms = inputs.x.shape[2] if inputs.input_weight is None else inputs.input_weight.shape[0]
    return terms // (options.heads * options.cell.input_terms)


def state_widths(options: ScanOptions, inputs: ScanInputs) -> list[int]:
    """The width of each field of the state, over all heads. The first is the output's."""
    width = options.heads * head_width(options, inputs)
    output = width if inputs.projection is None else inputs.projection.shape[0]
    return [output] + [width] * (len(options.cell.initial) - 1)


def output_width(options: ScanOptions, inputs: ScanInputs) -> int:
    widths = state_widths(options, inputs)
    return sum(widths) if options.every_field else widths[0]


class StackOptions(NamedTuple):
    """All the layers and directions of a cell, in torch.nn's terms. `batch_first` is None for a single step."""

    cell: TracedCell
    heads: int
    clip: float | None
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool | None
    bidirectional: bool
    proj_size: int

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def scan_options(self, index: int) -> ScanOptions:
        """Those of direction `index % directions` of layer `index // directions`."""
        return ScanOptions(self.cell, self.heads, index % self.directions == 1, float(self.clip or 0))

    def state_widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size] + [self.hidden_size] * (len(self.cell.initial) - 1)

    def weight_shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        """The weights of one direction of one layer, under torch.nn's names and in its order."""
        cell, hidden = self.cell.cell, self.hidden_size
        inputs, recurrent = cell.input_terms * hidden, cell.recurrent_terms * hidden
        input_size = self.input_size if index < self.directions else self.directions * self.state_widths()[0]
        shapes = {
            "weight_ih": (inputs, input_size),
            "weight_hh": (recurrent, self.proj_size or hidden // self.heads),
            "bias_ih": (inputs if self.bias else 0,),
            "bias_hh": (recurrent if self.bias and cell.recurrent_bias else 0,),
            "weight_hr": (self.proj_size, hidden),
            **dict.fromkeys(cell.unit_params, (hidden,)),
        }
        return {name: shape for name, shape in shapes.items() if shape[0]}


class StackInputs[T](NamedTuple):
    """The tensors of a stack, laid out as torch.nn's modules take them.

    Attributes:
        x: (T, B, I), (B, T, I) or (T, I); for a single step, (B, I) or (I,).
        lengths: (B,), int64.
        resets: Shaped like `x` without its last axis.
        state: Each field is (layers·directions, B, width), less the axes that `x` lacks; or each is None.
        weights: For each direction of each layer, those of `StackOptions.weight_shapes`.
    """

    x: T
    lengths: T | None
    resets: T | None
    state: Sequence[T | None]
    weights: Sequence[dict[str, T]]

    @staticmethod
    def from_flat(options: StackOptions, values: Sequence[Any]) -> "StackInputs":
        x, lengths, resets, *rest = values
        fields, names = len(options.cell.initial), list(options.weight_shapes(0))
        starts = range(fields, len(rest), len(names))
        weights = [{name: rest[start + index] for index, name in enumerate(names)} for start in starts]
        return StackInputs(x, lengths, resets, rest[:fields], weights)

    def flat(self) -> list[T | None]:
        weights = [weight for direction in self.weights for weight in direction.values()]
        return [self.x, self.lengths, self.resets, *self.state, *weights]


def stack_arguments(options: tuple, tensors: Sequence[Any]) -> tuple[StackOptions, StackInputs]:
    named = StackOptions(*options)
    return named, StackInputs.from_flat(named, tensors)


def scan_weights(library: Any, options: StackOptions, weights: dict[str, Any]) -> dict[str, Any]:
    """One direction's weights as fields of `ScanInputs`. `library` offers `reshape` and `stack`, as `torch` does."""
    recurrent, units = weights.get("weight_hh"), [weights[name] for name in options.cell.cell.unit_params]
    if recurrent is not None:
        recurrent = library.reshape(recurrent, (options.heads, recurrent.shape[0] // options.heads, recurrent.shape[1]))
    return {
        "input_weight": weights["weight_ih"],
        "input_bias": weights.get("bias_ih"),
        "recurrent_weight": recurrent,
        "recurrent_bias": weights.get("bias_hh"),
        "projection": weights.get("weight_hr"),
        "unit_params": library.stack(units) if units else None,
    }


class Axes(NamedTuple):
    """Where a layer's input has its batch and time axes, if it has them. Kernels see (B, T, ...) whatever they are."""

    batch: int | None
    time: int | None

    @staticmethod
    def of(batch_first: bool | None, ndim: int) -> "Axes":
        if batch_first is None:
            return Axes(0 if ndim != 1 else None, None)
        return Axes(None, 0) if ndim == 2 else Axes(0, 1) if batch_first else Axes(1, 0)

    @property
    def names(self) -> tuple[str, ...]:
        present = [name for name, axis in (("B", self.batch), ("T", self.time)) if axis is not None]
        return tuple(present[::-1] if self.batch == 1 else present)

    def state_shape(self, count: int, x_shape: Sequence[int], field_shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a field of the state of `count` layers and directions."""
        rows = () if self.batch is None else (x_shape[self.batch],)
        return (*(() if self.time is None else (count,)), *rows, *field_shape)

    def sequence(self, x: Any) -> Any:
        """An input, an output or resets as (B, T, ...). None stays None."""
        if x is not None and self.batch is None:
            x = x[None]
        if x is not None and self.time is None:
            x = x[:, None]
        return x.transpose(0, 1) if x is not None and self.batch == 1 else x

    def state(self, field: Any) -> Any:
        """A field of a state as (layers·directions, B, ...). None stays None."""
        if field is not None and self.time is None:
            field = field[None]
        return field[:, None] if field is not None and self.batch is None else field


def split_heads(library: Any, q: Any, k: Any, v: Any, gates: Any) -> list[Any]:
    """mLSTM's q, k, v, i and f, from (B, T, width) with the heads side by side. `library` offers `reshape`."""
    heads = gates.shape[2] // 2
    vectors = [library.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)) for x in (q, k, v)]
    return [*vectors, gates[:, :, :heads], gates[:, :, heads:]]
