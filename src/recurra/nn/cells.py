"""Modules that take one step."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from recurra.equations import Cell, cells
from recurra.kernels.traced import trace_cell
from recurra.nn.stack import cast, one_state, result_dtype
from recurra.ops.checks import (
    as_tensor,
    check_choice,
    check_dtype,
    check_shape,
    check_sizes,
    check_state,
    check_weight,
    describe,
)
from recurra.ops.step import direct_step, step

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class StepModule(nn.Module):
    """Base of the cell modules, with the parameters of torch.nn's."""

    # For each parameter, the names of its gates' blocks as row-vector weights.
    _ROW_NAMES: ClassVar[dict[str, list[str]]]
    _STATE_IN_INPUT_DTYPE = True

    def __init__(
        self, cell: type[Cell], input_size: int, hidden_size: int, bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self.cell, self._traced = cell, trace_cell(cell)  # type: ignore[arg-type]
        rows = cell.input_terms * hidden_size
        shapes = dict(zip(_PARAMETERS, [(rows, input_size), (rows, hidden_size), (rows,), (rows,)], strict=True))
        self._shapes = {name: shapes[name] for name in self._ROW_NAMES if bias or name.startswith("weight")}
        for name, shape in shapes.items():
            weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if name in self._shapes else None
            self.register_parameter(name, weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for weight in self.parameters():
            nn.init.uniform_(weight, -bound, bound)

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build this cell again."""
        return {"input_size": self.input_size, "hidden_size": self.hidden_size, "bias": self.bias}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config.items())

    def forward(self, input: Tensor, state: Any = None, *, hx: Any = None) -> Any:
        """Return the state after `input`, which is (B, I) or (I,). The state's first field is the output."""
        state, fields = state if hx is None else one_state(state, hx), None
        if tuple(self._parameters) == _PARAMETERS:  # None of them is parametrised.
            given = () if state is None else state if isinstance(state, tuple) else (state,)
            tensors = (input, *self._parameters.values(), *given)
            fields = direct_step(self._traced, self.input_size, self.hidden_size, tensors)
        fields = fields or self._checked_step(input, state)
        return fields[0] if len(fields) == 1 else self.cell.State(*fields)

    def _checked_step(self, input: Tensor, state: Any) -> Sequence[Tensor]:
        if not isinstance(input, Tensor):
            raise TypeError(f"the input must be a tensor, got {describe(input)}")
        batched = input.ndim != 1
        check_shape("the input", input, ("B", self.input_size) if batched else (self.input_size,))
        shape = (input.shape[0], self.hidden_size) if batched else (self.hidden_size,)
        fields: Any = check_state(state, self.cell.State._fields, [shape] * len(self._traced.initial))
        weights = [check_weight(self, name, shape) for name, shape in self._shapes.items()]
        check_dtype(input, weights[0])
        if not batched:
            input, fields = input[None], [field[None] for field in fields]
        fields = step(self._traced, input, *weights, *[None] * (4 - len(weights)), *fields)
        if not batched:
            fields = [field[0] for field in fields]
        if self._STATE_IN_INPUT_DTYPE:
            dtype = result_dtype(input)
            fields = [cast(field, dtype) for field in fields]
        return fields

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
        cell = cls(*first.shape, bias=bias, device=first.device, dtype=first.dtype, **options)  # type: ignore[misc]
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
        for key in self._shapes:
            blocks = getattr(self, key).detach().split(self.hidden_size)
            views |= {name: block.t() for name, block in zip(self._ROW_NAMES[key], blocks, strict=True)}
        return views


def _row_names(gates: str, *prefixes: str) -> dict[str, list[str]]:
    return {key: [prefix + gate for gate in gates] for key, prefix in zip(_PARAMETERS, prefixes, strict=False)}


class RNNCell(StepModule):
    """A replacement for `torch.nn.RNNCell`. Its row weights are W_ih, W_hh, b_ih and b_hh."""

    _ROW_NAMES = _row_names("h", "W_i", "W_h", "b_i", "b_h")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        cell = cells.RNN[check_choice("nonlinearity", nonlinearity, cells.RNN)]
        super().__init__(cell, input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity

    @property
    def config(self) -> dict[str, Any]:
        return super().config | {"nonlinearity": self.nonlinearity}


class GRUCell(StepModule):
    """A replacement for `torch.nn.GRUCell`. Its row weights are W_i{r,z,n}, W_h{r,z,n}, b_i{r,z,n} and b_h{r,z,n}."""

    _ROW_NAMES = _row_names("rzn", "W_i", "W_h", "b_i", "b_h")

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None):
        super().__init__(cells.GRU, input_size, hidden_size, bias, device, dtype)


class LSTMCell(StepModule):
    """A replacement for `torch.nn.LSTMCell`. Its row weights are W_i, W_h, b_i and b_h, each with {i,f,g,o} added."""

    _ROW_NAMES = _row_names("ifgo", "W_i", "W_h", "b_i", "b_h")

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None):
        super().__init__(cells.LSTM, input_size, hidden_size, bias, device, dtype)


class XLSTMCell(StepModule):
    """The sLSTM cell with dense recurrent weights and the exponential forget gate; it returns an `XLSTMState`.

    Its row weights are W{z,i,f,o}, R{z,i,f,o} and b{z,i,f,o}.
    """

    _ROW_NAMES = _row_names("ifzo", "W", "R", "b")
    _STATE_IN_INPUT_DTYPE = False

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None):
        super().__init__(cells.ExpSLSTM, input_size, hidden_size, bias, device, dtype)
