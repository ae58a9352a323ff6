"""Layers that scan any cell over time, and sLSTM."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from recurra.equations import Cell, cells
from recurra.kernels.arguments import StackOptions
from recurra.kernels.reference.sequences import state_dtype
from recurra.kernels.traced import TracedCell, Variant, trace_cell
from recurra.nn.masks import Noise
from recurra.nn.parts import forget_bias
from recurra.nn.stack import Stack, scan_layers
from recurra.ops.checks import check_choice, check_clip, check_heads, state_fields
from recurra.ops.stack import RunScan


class Recurrent(Stack):
    """A layer of any `recurra.Cell`, with the arguments and parameter names of `torch.nn.LSTM`.

    The rows of each weight and bias run over heads, then terms, then units. A cell's unit parameter `p` is stored as
    `p_l0`, `p_l0_reverse` and so on.

    Args:
        cell: The subclass of `recurra.Cell`.
        proj_size: If not 0, the output is projected to this width before it is returned and fed back.
        num_heads: The recurrent weights are block-diagonal, in this many blocks.
        gradient_clip: A bound on each element of the gradient that flows back through the recurrent weights.
        recurrent_dropout: In training, the rate at which units of the previous output are hidden from the recurrent
            weights. Each sequence keeps its mask until a reset.
        zoneout: In training, the rate at which a unit keeps its whole state for a step.
    """

    def __init__(
        self,
        cell: type[Cell],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        num_heads: int = 1,
        gradient_clip: float | None = None,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size)
        check_heads("hidden_size", hidden_size, num_heads)
        self._traced, self.cell, self.State = trace_cell(cell, Variant(hidden_size // num_heads)), cell, cell.State
        self.recurrent_dropout, self.zoneout = Noise.checked(recurrent_dropout, zoneout)
        if recurrent_dropout and not cell.recurrent_terms:
            raise ValueError(f"recurrent_dropout needs recurrent weights, and {cell.__name__} has no recurrent terms")
        self._traces = {self._traced.variant: self._traced}
        self._trace_for(training=True)  # Now, since a compiler cannot wait for it.
        self.num_heads, self.gradient_clip = num_heads, check_clip(gradient_clip)
        if proj_size and (num_heads > 1 or self._traced.reads_output):
            raise ValueError("proj_size needs one head, and a cell whose update does not read its own output")
        options, self._weight_names = StackOptions(*self._stack_options()), []
        for index in range(num_layers * options.directions):
            layer, reverse = divmod(index, options.directions)
            shapes = {f"{name}_l{layer}{'_reverse' * reverse}": n for name, n in options.weight_shapes(index).items()}
            self._weight_names.append(list(shapes))
            for name, shape in shapes.items():
                self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def _trace_for(self, training: bool) -> TracedCell:
        variant = self._traced.variant
        if training:
            zoned = Noise(zoneout=self.zoneout).zoned_fields(len(self._traced.initial), self.proj_size)
            variant = Variant(variant.width, self._traced.takes_context, zoned)
        traced = self._traces.get(variant) or trace_cell(self.cell, variant)
        if not torch.compiler.is_compiling():
            traced = self._traces[variant] = traced.current()
        return traced

    def _stack_options(self, training: bool = False) -> tuple:
        sizes = self.input_size, self.hidden_size, self.num_layers
        layout = self.bias, self.batch_first, self.bidirectional, self.proj_size
        return self._trace_for(training), self.num_heads, self.gradient_clip, *sizes, *layout

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each direction of each layer."""
        return [[getattr(self, name) for name in names] for names in self._weight_names]

    def reset_parameters(self) -> None:
        bound, units = 1 / math.sqrt(self.hidden_size), self.cell.unit_params
        for weights in self.all_weights:
            shared = len(weights) - len(units)
            for weight in weights[:shared]:
                nn.init.uniform_(weight, -bound, bound)
            for weight, value in zip(weights[shared:], units.values(), strict=True):
                nn.init.constant_(weight, value)

    def initial_state(self, batch_size: int) -> Any:
        """The state that a call without one starts from."""
        weight, widths = next(self.parameters()), StackOptions(*self._stack_options()).state_widths()
        shapes = [(len(self._weight_names), batch_size, width) for width in widths]
        pairs = zip(shapes, self._traced.initial, strict=True)
        return self.State(*(weight.new_full(shape, value, dtype=state_dtype(weight)) for shape, value in pairs))

    def flatten_parameters(self) -> None:
        """Does nothing: programs written for torch.nn call it."""

    def _options(self) -> list[str]:
        return [
            *super()._options(),
            "num_heads",
            "gradient_clip",
            *(name for name in Noise._fields if getattr(self, name)),
        ]

    def _run(
        self, x: Tensor, state: Any, lengths: Tensor | None, resets: Tensor | None, run_scan: RunScan | None = None
    ) -> Sequence[Tensor]:
        names, weights = self.State._fields, [getattr(self, name) for names in self._weight_names for name in names]
        fields, options = state_fields(state, names) or (None,) * len(names), self._stack_options(self.training)
        if self.training and (self.recurrent_dropout or options[0].masks):
            run_scan = Noise(self.recurrent_dropout, self.zoneout).before(run_scan)
        return scan_layers(self, options, x, fields, weights, lengths, resets, run_scan)


class sLSTM(Recurrent):
    """The xLSTM paper's scalar-memory layer, with the arguments of `recurra.Recurrent`. Its gates run i, f, z, o.

    Args:
        forget_gate: "sigmoid" or "exp".
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        num_heads: int = 1,
        gradient_clip: float | None = None,
        forget_gate: str = "sigmoid",
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        self.forget_gate = check_choice("forget_gate", forget_gate, cells.SLSTM)
        super().__init__(
            cells.SLSTM[forget_gate],
            *(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype),
            num_heads=num_heads,
            gradient_clip=gradient_clip,
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
        )

    def _options(self) -> list[str]:
        return [*super()._options(), "forget_gate"]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        for _, _, bias, *_ in self.all_weights if self.bias else ():
            forget = bias.view(self.num_heads, 4, -1)[:, 1]
            forget.copy_(forget_bias(forget.shape[1], self.forget_gate))
