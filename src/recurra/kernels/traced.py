"""Cells and pointwise functions together with their programs, which are traced when a module is built."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from recurra.equations import cells
from recurra.equations.cell import Cell, apply_cell, takes_context
from recurra.kernels.lowering import Unfusable
from recurra.kernels.outside import OutsideValues, refusing_random_numbers
from recurra.kernels.program import Program
from recurra.kernels.tracing import trace
from recurra.torch_internals import LACKED_BY_KERNELS

# A compiled graph can hold a string but not an object, so it refers to these by key.
REGISTRY: dict[str, "Traced"] = {}
_MOST_CHANGES = 4  # Each new program takes a second to compile, so a cell that keeps changing is better off as a loop.
_warned_of: WeakSet[type] = WeakSet()


class Traced:
    """A function with its `forward` and `backward` programs, of whose inputs `unit_params` have no row axis."""

    forward: Program
    backward: Program
    unit_params: int
    fusable = not LACKED_BY_KERNELS

    def _register(self, *details: Any) -> None:
        self.key = hashlib.sha256(repr((self.forward, self.backward, self.unit_params, details)).encode()).hexdigest()
        REGISTRY[self.key] = self


class Variant(NamedTuple):
    """How a layer uses a cell.

    Attributes:
        width: That of a head, or None for a built-in cell, which works alike at any.
        training: What an update that takes a context is told.
        zoned_fields: The fields of the state that keep their old value wherever a last mask is not 0.
    """

    width: int | None = None
    training: bool = False
    zoned_fields: tuple[int, ...] = ()


class TracedCell(Traced):
    """The programs take input terms, recurrent terms, state, unit parameters and `masks` masks, in that order.

    If `summed`, the cell only ever adds each recurrent term to its input term. The programs then take the sums and
    no recurrent terms, which halves what a scan stores.

    Python values that the update reads from elsewhere are constants in the programs, so `current` watches them.
    """

    def __init__(self, cell: type[Cell], variant: Variant, earlier_keys: frozenset[str] = frozenset()) -> None:
        if not (isinstance(cell, type) and issubclass(cell, Cell)):
            raise TypeError(f"expected a subclass of recurra.Cell, got {cell!r}")
        if getattr(cell, "input_terms", 0) < 1 or cell.recurrent_terms < 0 or not cell.state:
            raise ValueError(f"{cell.__name__} needs input_terms >= 1, recurrent_terms >= 0 and a state field")
        self.cell, self.variant, self.takes_context = cell, variant, takes_context(cell)
        if cell.masks and not self.takes_context:
            raise ValueError(f"{cell.__name__} declares masks, so its update needs a fifth parameter to receive them")
        self.input_terms, self.recurrent_terms = cell.input_terms, cell.recurrent_terms
        self.unit_params = len(cell.unit_params)
        self.masks = len(cell.masks) * variant.training + bool(variant.zoned_fields)
        self.initial = tuple(map(float, cell.state.values()))
        self.summed = self.reads_output = False
        self.built_in = _is_built_in(cell)
        self._earlier_keys = earlier_keys
        self.outside = OutsideValues(cell, "update") if self.fusable and not self.built_in else None
        if not self.fusable:
            return
        try:
            with refusing_random_numbers():
                self._trace()
            if self.outside and (self.outside.unpredictable or self.outside.changed()):
                raise Unfusable("random numbers, the clock or a value that it changes")
            if len(earlier_keys | {self.key}) > _MOST_CHANGES:
                raise Unfusable("a Python value that keeps changing")
        except (Unfusable, RuntimeError) as error:  # PyTorch's own, if the update is written for one batch or device.
            self.fusable, self.outside = False, None
            cause = f"uses {error}" if isinstance(error, Unfusable) else f"fails on a small sample ({error})"
            if cell not in _warned_of:
                _warned_of.add(cell)
                message = f"{cell.__name__}.update cannot be fused, as it {cause}; it runs as a PyTorch loop"
                warnings.warn(message, stacklevel=4)

    def current(self) -> "TracedCell":
        """This, or a new trace if a value that the update reads has changed."""
        if self.outside is None or not self.outside.changed():
            return self
        return TracedCell(self.cell, self.variant, self._earlier_keys | {self.key})

    def apply(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        """The next state by the cell's own code, from one head's terms, state, unit parameters and masks."""
        zoned, training = self.variant.zoned_fields, self.variant.training if self.takes_context else None
        arguments = values[:-1] if zoned else values
        # A user's update may work in place, and must not reach the caller's state or the earlier outputs.
        new = apply_cell(self.cell, arguments if self.built_in else [value.clone() for value in arguments], training)
        old = values[self.input_terms + self.recurrent_terms :]
        return [torch.where(values[-1] > 0, old[n], field) if n in zoned else field for n, field in enumerate(new)]

    def _trace(self) -> None:
        gates, terms = self.input_terms, self.input_terms + self.recurrent_terms

        def traced(function: Callable[..., Sequence[Tensor]], terms: int) -> tuple[Program, Program]:
            return trace(function, terms + len(self.initial), self.unit_params, self.masks, self.variant.width)

        self.forward, self.backward = traced(self.apply, terms)
        self.reads_output = bool(self.forward.users(terms))
        self.summed = gates == self.recurrent_terms and all(map(self._only_adds, range(gates)))
        if self.summed:
            self.forward, self.backward = traced(self._on_sums, gates)
        self._register(self.input_terms, self.recurrent_terms, self.initial, self.masks)

    def _only_adds(self, gate: int) -> bool:
        other = gate + self.input_terms
        users = {user for program in (self.forward, self.backward) for n in (gate, other) for user in program.users(n)}
        same_gradient = self.backward.outputs[gate] == self.backward.outputs[other]  # Not if one is detached.
        return same_gradient and users <= {("add", gate, other), ("add", other, gate)}

    def _on_sums(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        sums = values[: self.input_terms]
        return self.apply([*sums, *map(torch.zeros_like, sums), *values[self.input_terms :]])

    def __reduce__(self) -> tuple[Any, ...]:
        return trace_cell, (self.cell, self.variant)


class TracedMap(Traced):
    """`function(*tensors, *constants)`, on `inputs` tensors of one shape and then `unit_params` vectors."""

    def __init__(self, function: Callable[..., Tensor], inputs: int, unit_params: int, constants: tuple) -> None:
        self.function, self.inputs, self.unit_params, self.constants = function, inputs, unit_params, constants
        if self.fusable:
            self.forward, self.backward = trace(lambda values: [function(*values, *constants)], inputs + unit_params)
            self._register()

    def __reduce__(self) -> tuple[Any, ...]:
        return trace_map, (self.function, self.inputs, self.unit_params, self.constants)


def _is_built_in(cell: Any) -> bool:
    return getattr(cell, "__module__", None) == cells.__name__


_trace_built_in: Callable[[Any, Variant], TracedCell] = cache(TracedCell)


def trace_cell(cell: type[Cell], variant: Variant = Variant()) -> TracedCell:  # noqa: B008
    """A user's cell is traced afresh, since the values that it reads may have changed."""
    if _is_built_in(cell):
        return _trace_built_in(cell, Variant(zoned_fields=variant.zoned_fields))
    return TracedCell(cell, variant)


@cache
def trace_map(function: Callable[..., Tensor], inputs: int, unit_params: int = 0, constants: tuple = ()) -> TracedMap:
    return TracedMap(function, inputs, unit_params, constants)
