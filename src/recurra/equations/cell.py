"""The protocol that built-in and user-defined cells share."""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from recurra.signatures import signature_of
from recurra.torch_internals import register_named_tuple


@cache
def _named_tuple(name: str, *fields: str) -> type:
    """A named tuple that pickle finds in this module, under a name that lists its fields."""
    kind = namedtuple(name, fields, module=__name__)  # type: ignore[misc]
    kind.__qualname__ = ":".join([name, *fields])
    return kind


def __getattr__(name: str) -> type:
    if name.partition(":")[0] not in ("State", "UnitParams", "Context"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _named_tuple(*name.split(":"))


def register_states(*kinds: type) -> None:
    """Let a default `torch.load` open these named tuples, and `torch.export.save` write programs that return them."""
    torch.serialization.add_safe_globals(list(kinds))
    for kind in kinds:
        register_named_tuple(kind)


class Cell:
    """A recurrence, declared by its update. `recurra.Recurrent` makes a layer of it.

    The layer owns the weights. For each step it computes `input_terms` maps of the input, `x W + b`, and
    `recurrent_terms` maps of the previous output, `h R + b`, and hands them to `update`. Each is (B, D), where D is
    the width of one head.

    If `update` has a fifth parameter, that gets a named tuple of `training` and the `masks`.

    Attributes:
        input_terms: How many maps of the input the update takes.
        recurrent_terms: How many maps of the previous output it takes; may be 0.
        state: The state's fields and their initial values. The first field is the output, h.
        unit_params: Learned vectors with one entry a unit, and their initial values.
        masks: Dropout masks that the layer draws afresh for each step, and the rate at which each drops. In training
            a mask holds 0 and 1 / (1 − rate); in evaluation it holds 1.
        recurrent_bias: Whether the recurrent terms have a bias of their own.
        State: The named tuple of the state's fields, made from `state`.
    """

    input_terms: ClassVar[int]
    recurrent_terms: ClassVar[int] = 0
    state: ClassVar[Mapping[str, float]] = {"h": 0.0}
    unit_params: ClassVar[Mapping[str, float]] = {}
    masks: ClassVar[Mapping[str, float]] = {}
    recurrent_bias: ClassVar[bool] = True
    State: ClassVar[Any]
    UnitParams: ClassVar[Any]
    Context: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        for name, fields in (("State", "state"), ("UnitParams", "unit_params")):
            values = getattr(cls, fields)
            if not isinstance(values, Mapping):
                raise TypeError(f"{cls.__name__}.{fields} must map names to initial values, got {values!r}")
            if getattr(getattr(cls, name, None), "_fields", None) != tuple(values):
                setattr(cls, name, _named_tuple(name, *values))
        if not isinstance(cls.masks, Mapping) or not all(0 <= rate <= 1 for rate in cls.masks.values()):
            raise TypeError(f"{cls.__name__}.masks must map names to rates from 0 to 1, got {cls.masks!r}")
        cls.Context = _named_tuple("Context", "training", *cls.masks)
        register_states(cls.State)

    @staticmethod
    def update(
        input_terms: Sequence[Tensor], recurrent_terms: Sequence[Tensor], state: Any, unit_params: Any
    ) -> Sequence[Tensor]:
        """Return the new state's fields. It must depend on its arguments alone; the last axis runs over units."""
        raise TypeError("a Cell must define update(input_terms, recurrent_terms, state, unit_params)")


def takes_context(cell: type[Cell]) -> bool:
    parameters = list(signature_of(cell.update).parameters.values())[4:]
    return any(item.default is item.empty and item.kind is item.POSITIONAL_OR_KEYWORD for item in parameters[:1])


def apply_cell(cell: type[Cell], values: Sequence[Tensor], training: bool | None = None) -> tuple[Tensor, ...]:
    """Run the update on its arguments laid end to end: input terms, recurrent terms, state, unit parameters, masks.

    `training` is None for an update that takes no context. There are masks only in training.
    """
    terms = cell.input_terms + cell.recurrent_terms
    units = terms + len(cell.state)
    masks = units + len(cell.unit_params)
    arguments = [
        tuple(values[: cell.input_terms]),
        tuple(values[cell.input_terms : terms]),
        cell.State(*values[terms:units]),
        cell.UnitParams(*values[units:masks]),
    ]
    if training is not None:
        drawn = values[masks:] if training else [torch.ones_like(values[0]) for _ in cell.masks]
        arguments.append(cell.Context(training, *drawn))
    state = cell.update(*arguments)
    fields = tuple(state) if isinstance(state, tuple | list) else (state,)
    if len(fields) != len(cell.state) or not all(isinstance(field, Tensor) for field in fields):
        kinds = ", ".join(type(field).__name__ for field in fields)
        raise ValueError(f"{cell.__name__}.update must return the tensors ({', '.join(cell.state)}), got ({kinds})")
    return fields
