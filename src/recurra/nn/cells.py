"""Modules that take one step: what they all share, and the sLSTM cell."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.types import Device

from recurra.equations import cells
from recurra.equations.cells import XLSTMState
from recurra.kernels.reference.sequences import state_dtype
from recurra.kernels.traced import TracedCell, trace_cell
from recurra.nn.stack import one_state
from recurra.ops.checks import as_tensor, check_shape, check_sizes, state_fields
from recurra.ops.stack import stack

_EXP_SLSTM = trace_cell(cells.ExpSLSTM)


def step(
    module: Any, cell: TracedCell, x: Tensor, state: Sequence[Tensor | None], weights: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """The fields of the state after `x`. A step is a stack of one layer, on an input with no time axis."""
    options = cell, 1, None, module.input_size, module.hidden_size, 1, True, None, False, 0
    return stack(options, x, None, None, *state, *weights)


def cell_config(cell: Any) -> dict[str, Any]:
    """The arguments that build this cell again."""
    return {"input_size": cell.input_size, "hidden_size": cell.hidden_size, "bias": cell.bias}


def row_names(gates: str, *prefixes: str) -> dict[str, list[str]]:
    parameters = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    return {key: [prefix + gate for gate in gates] for key, prefix in zip(parameters, prefixes, strict=False)}


class RowWeights:
    """What all four cells have: their weights as textbooks write them, a matrix for each gate."""

    # For each parameter, the names of its gates' blocks.
    _ROW_NAMES: ClassVar[dict[str, list[str]]]

    @classmethod
    def from_row_weights(cls, **weights: Any) -> Self:
        """Build a cell from tensors or arrays laid out for `x @ W`.

        Matrices are [in, hidden], and biases [hidden] or [1, hidden]. Give every bias or none. The cell is float64 if
        the weights are float64 tensors or arrays, and of the default dtype if they are lists or integers.
        """
        options = {"nonlinearity": weights.pop("nonlinearity")} if "nonlinearity" in weights else {}
        bias = any(name.startswith("b") for name in weights)
        blocks = {key: names for key, names in cls._ROW_NAMES.items() if bias or key.startswith("weight")}
        expected = [name for names in blocks.values() for name in names]
        if set(weights) != set(expected):
            missing, unknown = sorted({*expected} - {*weights}), sorted({*weights} - {*expected})
            raise ValueError(f"{cls.__name__} takes {' '.join(expected)}; missing {missing}, unknown {unknown}")
        tensors = {name: as_tensor(value) for name, value in weights.items()}
        first = tensors[expected[0]] * 1.0
        check_shape(expected[0], first, ("in", "hidden"))
        cell = cls(*first.shape, bias=bias, device=first.device, dtype=first.dtype, **options)  # type: ignore[call-arg]
        with torch.no_grad():
            for name, block in cell._row_views().items():
                value = tensors[name].to(block)
                value = value[0] if block.ndim == 1 and value.ndim == 2 and len(value) == 1 else value
                check_shape(name, value, tuple(block.shape))
                block.copy_(value)
        return cell

    def row_weights(self) -> dict[str, Tensor]:
        """Copies of the weights, as `from_row_weights` takes them."""
        return {name: view.clone(memory_format=torch.contiguous_format) for name, view in self._row_views().items()}

    def _row_views(self) -> dict[str, Tensor]:
        views: dict[str, Tensor] = {}
        for key, names in self._ROW_NAMES.items():
            if (weight := getattr(self, key)) is not None:
                views |= {name: block.t() for name, block in zip(names, weight.detach().chunk(len(names)), strict=True)}
        return views


class XLSTMCell(RowWeights, nn.Module):
    """The sLSTM cell with dense recurrent weights and the exponential forget gate; it returns an `XLSTMState`.

    Its row weights are W{z,i,f,o}, R{z,i,f,o} and b{z,i,f,o}.
    """

    _ROW_NAMES = row_names("ifzo", "W", "R", "b")
    config = property(cell_config)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

        def parameter(*columns: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(4 * hidden_size, *columns, device=device, dtype=dtype))

        self.weight_ih, self.weight_hh = parameter(input_size), parameter(hidden_size)
        self.register_parameter("bias_ih", parameter() if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for weight in self.parameters():
            nn.init.uniform_(weight, -bound, bound)

    def initial_state(self, batch_size: int) -> XLSTMState:
        """The state that a call without one starts from."""
        weight = next(self.parameters())
        return XLSTMState(
            *(weight.new_zeros(batch_size, self.hidden_size, dtype=state_dtype(weight)) for _ in range(4))
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config.items())

    def forward(
        self, input: Tensor, state: Sequence[Tensor] | None = None, hx: Sequence[Tensor] | None = None
    ) -> XLSTMState:
        """Return the state after `input`, which is (B, I) or (I,). The state's first field is the output."""
        fields = state_fields(one_state(state, hx), XLSTMState._fields) or (None,) * 4
        weights: Any = self.weight_ih, self.weight_hh, self.bias_ih
        return XLSTMState(*step(self, _EXP_SLSTM, input, fields, weights))
