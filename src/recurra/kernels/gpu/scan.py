"""Launches the scan of any cell; `recurra.kernels.arguments` defines the arguments.

The products that span all of time, with the input weights and for the weights' gradients, are PyTorch's.
"""

from collections.abc import Sequence
from math import inf
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurra.kernels.arguments import ScanInputs, ScanOptions, head_width
from recurra.kernels.gpu import scan_kernels
from recurra.kernels.gpu.launching import card_of, dense, launcher, padding, tiles_in
from recurra.kernels.gpu.programs import device_function
from recurra.kernels.gpu.scan_tiling import ROWS, choose_precision, choose_tiling, operand_dtype, sums_over_units
from recurra.kernels.program import Program
from recurra.kernels.reference.sequences import fill_padding, reverse_resets, without_autocast
from recurra.kernels.traced import REGISTRY, TracedCell
from recurra.torch_internals import constant_to_dynamo


class _ScanCall:
    """One call's arguments, and the layouts and launch plan that its two passes share."""

    def __init__(self, options: ScanOptions, inputs: ScanInputs[Tensor]) -> None:
        (self.cell, self.heads, self.reverse, self.clip, every_field), self.inputs, self.x = options, inputs, inputs.x
        self.width, self.dtype = head_width(options, inputs), operand_dtype(options.cell, inputs.x.dtype)
        self.shown = len(self.cell.initial) if every_field else 1
        self.card = card_of(self.x.device)
        self.precision = choose_precision(self.card, self.cell)
        self.tiling = choose_tiling(self.card, self.cell, self.width, self.dtype, self.precision)

    def per_step(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.x.new_empty(*self.x.shape[:2], self.heads, count, self.width, dtype=dtype)

    def tape(self) -> tuple[Tensor, Tensor]:
        terms = self.cell.input_terms + (0 if self.cell.summed else self.cell.recurrent_terms)
        return self.per_step(terms), self.per_step(len(self.cell.initial))

    def carrying(self, fields: Sequence[Tensor | float]) -> Tensor:
        """The kernels' `carried` array, with `fields` in its first half."""
        carried = self.x.new_empty(2, self.x.shape[0], self.heads, len(fields), self.width, dtype=torch.float32)
        for place, field in zip(carried[0].unbind(2), fields, strict=True):
            place.copy_(field.reshape(place.shape)) if isinstance(field, Tensor) else place.fill_(field)
        return carried

    def launch(self, kernel: Any, program: Program, turns: int, carried: Tensor, **arguments: Any) -> list[Tensor]:
        """Run `kernel` for `turns` steps, and return the fields that it leaves in `carried`."""
        cell, x, width, (batch, steps) = self.cell, self.x, self.width, self.x.shape[:2]
        tiling = self.tiling
        groups, shares = tiles_in(batch, ROWS) * self.heads, tiles_in(width, tiling.tile)
        # Programs may wait for each other only if all are running, which a cooperative launch ensures. Its groups go in
        # waves that fit the card. If not even one fits, the end of a launch is the barrier.
        cooperative = not tiling.whole and steps > 1 and 1 < shares <= self.card.multiprocessors
        wave = self.card.multiprocessors // shares if cooperative else groups
        stride = turns if tiling.whole or cooperative or shares == 1 else 1
        counters = (groups, scan_kernels.COUNTER_STRIDE.value)
        lengths, resets = padding(x, self.inputs.lengths, self.inputs.resets)
        if self.reverse and self.inputs.resets is not None:
            resets = dense(reverse_resets(self.inputs.resets, self.inputs.lengths), torch.bool)
        units = (
            None
            if self.inputs.unit_params is None
            else self.inputs.unit_params.unflatten(1, (self.heads, width)).transpose(0, 1)
        )
        arguments |= {
            "weights": dense(self.inputs.recurrent_weight, self.dtype),
            "unit_params": dense(units),
            "lengths": lengths,
            "resets": resets,
            "masks": dense(self.inputs.masks),
            "feedback_mask": dense(self.inputs.feedback_mask),
            "arrivals": None if tiling.whole else x.new_zeros(counters, dtype=torch.int64),
            "batch": batch,
            "steps": steps,
            "heads": self.heads,
            "reverse": int(self.reverse),
            "PROGRAM": device_function(program),
            "INITIAL": cell.initial,
            "INPUTS": cell.input_terms,
            "RECURRENT": cell.recurrent_terms,
            "SUMMED": cell.summed,
            "UNIT_PARAMS": cell.unit_params,
            "MASKS": cell.masks,
            "SHOWN": self.shown,
            "WIDTH": width,
            "PRECISION": self.precision,
            "TILE": tiling.tile,
            "WHOLE": tiling.whole,
            "HELD": tiling.held,
            "SLICES": tiling.slices,
            "DEPTH": tiling.depth,
            "STAGES": tiling.stages,
        }
        options = {"launch_cooperative_grid": True} if cooperative else {}
        for first_group in range(0, groups, wave):
            run = launcher(kernel, min(wave, groups - first_group), shares, warps=tiling.warps, **options)
            for first in range(0, turns, stride):
                run(carried, **arguments, first=first, last=first + stride, first_group=first_group)
        return [field.flatten(1).clone(memory_format=torch.contiguous_format) for field in carried[turns % 2].unbind(2)]


def accepts(options: ScanOptions, inputs: ScanInputs[Tensor]) -> bool:
    """A sum over a head's units needs them all in one tile."""
    cell, x = options.cell, inputs.x
    if inputs.projection is not None:
        return False
    return not sums_over_units(cell) or _is_one_tile(cell.key, index(head_width(options, inputs)), x.dtype, x.device)


@constant_to_dynamo
def _is_one_tile(cell_key: str, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    card, cell = card_of(device), REGISTRY[cell_key]
    assert isinstance(cell, TracedCell)
    return width <= choose_tiling(card, cell, width, operand_dtype(cell, dtype), choose_precision(card, cell)).tile


def empty_tape(options: ScanOptions, inputs: ScanInputs[Tensor]) -> tuple[Tensor, Tensor]:
    return _ScanCall(options, inputs).tape()


def forward(
    training: bool, options: ScanOptions, inputs: ScanInputs[Tensor]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    call = _ScanCall(options, inputs)
    cell, x, dtype = call.cell, call.x, call.dtype
    with without_autocast(x):
        terms = x if inputs.input_weight is None else functional.linear(x.to(dtype), inputs.input_weight.to(dtype))
    outputs = x.new_empty(*x.shape[:2], call.heads * call.shown * call.width)
    tape = call.tape() if training else ()
    final = call.launch(
        scan_kernels.forward,
        cell.forward,
        x.shape[1],
        call.carrying(inputs.state or cell.initial),
        inputs=dense(terms, dtype),
        input_bias=dense(inputs.input_bias),
        recurrent_bias=dense(inputs.recurrent_bias),
        outputs=outputs,
        terms_tape=tape[0] if tape else None,
        state_tape=tape[1] if tape else None,
    )
    return (outputs, *final), tape


def backward(
    gradients: Sequence[Any],
    tape: Sequence[Tensor],
    needed: Sequence[bool],
    options: ScanOptions,
    inputs: ScanInputs[Tensor],
) -> Sequence[Tensor | None]:
    call = _ScanCall(options, inputs)
    cell, x, dtype, (d_outputs, *d_final) = call.cell, call.x, call.dtype, gradients
    d_inputs = call.per_step(cell.input_terms, dtype)
    d_recurrent = d_inputs if cell.summed else call.per_step(cell.recurrent_terms, dtype)
    d_units = call.per_step(cell.unit_params)
    d_state = call.launch(
        scan_kernels.backward,
        cell.backward,
        x.shape[1] + 1,
        call.carrying([0.0 if gradient is None else gradient for gradient in d_final]),
        d_outputs=call.per_step(call.shown, x.dtype).zero_() if d_outputs is None else dense(d_outputs, x.dtype),
        terms_tape=dense(tape[0]),
        state_tape=dense(tape[1]),
        d_inputs=d_inputs,
        d_recurrent=d_recurrent if cell.recurrent_terms else None,
        d_units=d_units if cell.unit_params else None,
        clip=float(call.clip or inf),
    )
    d_inputs = d_inputs.flatten(2)
    wanted, found = ScanInputs.from_flat(needed), {}
    with without_autocast(x):
        if wanted.input_weight:
            found["input_weight"] = d_inputs.flatten(0, 1).T @ fill_padding(x, inputs.lengths).flatten(0, 1).to(dtype)
        if wanted.input_bias:
            found["input_bias"] = d_inputs.sum((0, 1), dtype=torch.float32)
        if wanted.recurrent_weight:
            fed_back = tape[1][:, :, :, 0]
            if inputs.feedback_mask is not None:
                fed_back = fed_back * fill_padding(inputs.feedback_mask, inputs.lengths).reshape(fed_back.shape)
            found["recurrent_weight"] = torch.einsum("bthg,bthd->hgd", d_recurrent.flatten(3), fed_back.to(dtype))
        if wanted.recurrent_bias:
            found["recurrent_bias"] = d_recurrent.flatten(2).sum((0, 1), dtype=torch.float32)
        if wanted.unit_params:
            found["unit_params"] = d_units.sum((0, 1)).transpose(0, 1).flatten(1)
        dx = d_inputs @ inputs.input_weight.to(dtype) if wanted.x and inputs.input_weight is not None else d_inputs
    return ScanInputs(dx, **found, state=d_state[: len(inputs.state)]).flat()
