"""One step of a small built-in cell, from bare addresses: to describe its tensors to the scan would take longer.

The tensors are those of `recurra.kernels.reference.step`, contiguous and in float32.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from recurra.kernels.cpu.products import multiply
from recurra.kernels.cpu.programs import run_program
from recurra.kernels.cpu.runtime.frames import matrix_from
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.team import Team
from recurra.kernels.cpu.scan.layout import Record, exchange, part_of, program_address, record_for
from recurra.kernels.cpu.simd.lanes import FLOAT, I64
from recurra.kernels.cpu.simd.vectors import Array, add, fill, inlined, spliced
from recurra.kernels.traced import TracedCell

_STACK_FLOATS = 1 << 13  # Without a tape, the records lie on the stack.
_MOST_WORK = 1 << 22  # Multiplications; past this the scan's threads and packed weights win.
_LEAST_ROWS = 4  # Reading the weights takes as long as multiplying this many rows by them.


class Four(NamedTuple):
    """The addresses of two weights and two biases, or of a state's fields. Those that are absent are 0."""

    first: int
    second: int
    third: int
    fourth: int


@intrinsic
def _stack_address(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, FLOAT, _STACK_FLOATS), I64)

    return types.int64(), build


@spliced
def _optional(address: int, rows: int, columns: int) -> Array:
    return matrix_from(address, rows, columns if address else 0)


@inlined
def _move_state(state: Array, at: Record, fields: Four, top: int, gather: bool) -> None:
    """Copy the fields' rows from `top` on to `state`, where they lie side by side, or back."""
    for field in range((at.end - at.state) // at.width):
        matrix = _optional(fields[field], top + len(state), at.width)
        for row in range(len(state)):
            exchange(state[row, part_of(field, at.width)], matrix[top + row], gather)


@kernel
def _forward(
    team: Team,
    program: int,
    at: Record,
    batch: int,
    size: int,
    x: int,
    weights: Four,
    start: Four,
    final: Four,
    tape: int,
) -> None:
    """Each record is followed by the state after it."""
    terms, columns = at.inputs_end, 2 * at.end - at.state
    space, block = (tape, batch) if tape else (_stack_address(), _STACK_FLOATS // columns)
    for top in range(0, batch, block):
        records = matrix_from(space, min(batch - top, block), columns)
        inputs, recurrent, h = (
            records[:, :terms],
            records[:, at.recurrent : at.state],
            records[:, at.output : at.output_end],
        )
        _move_state(records[:, at.state :], at, start, top, True)
        bias = _optional(weights[2], 1, terms)[0]
        multiply(inputs, matrix_from(x, batch, size)[top:], matrix_from(weights[0], terms, size).T, bias, 1)
        multiply(recurrent, h, matrix_from(weights[1], terms, at.width).T, inputs[:0] if at.recurrent else inputs, 1)
        for row in range(len(records)):
            add(recurrent[row], _optional(weights[3], 1, terms)[0])
        run_program(program, (at.width, records, records[:0], records[:, at.end :]))
        _move_state(records[:, at.end :], at, final, top, False)


@inlined
def _through_map(d_terms: Array, x: Array, d_weight: int, d_bias: int) -> None:
    if d_weight:
        multiply(matrix_from(d_weight, d_terms.shape[1], x.shape[1]), d_terms.T, x, None, 1)
    sums = _optional(d_bias, 1, d_terms.shape[1])[0]
    fill(sums, 0)
    for row in range(len(d_terms)):
        add(sums, d_terms[row])


@kernel
def _backward(
    team: Team,
    program: int,
    at: Record,
    batch: int,
    size: int,
    x: int,
    weights: Four,
    d_final: Four,
    dx: int,
    d_weights: Four,
    d_start: Four,
    tape: int,
    scratch: int,
) -> None:
    records, d_records = matrix_from(tape, batch, 2 * at.end - at.state), matrix_from(scratch, batch, at.end)
    d_inputs, d_recurrent = d_records[:, : at.inputs_end], d_records[:, at.recurrent : at.state]
    d_state, dh = d_records[:, at.state :], d_records[:, at.output : at.output_end]
    _move_state(d_state, at, d_final, 0, True)
    run_program(program, (at.width, records, records[:0], d_state, d_records, d_state, records[:0]))
    _through_map(d_inputs, matrix_from(x, batch, size), d_weights[0], d_weights[2])
    _through_map(d_recurrent, records[:, at.output : at.output_end], d_weights[1], d_weights[3])
    if dx:
        multiply(matrix_from(dx, batch, size), d_inputs, matrix_from(weights[0], at.inputs_end, size), None, 1)
    if d_start[0]:
        multiply(dh, d_recurrent, matrix_from(weights[1], at.inputs_end, at.width), dh, 1)
    _move_state(d_state, at, d_start, 0, False)


def _addresses(tensors: Sequence[Any], count: int) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors] + [0] * (count - len(tensors))


class Step:
    """The two passes for one cell and one shape of input, called as those of any backend's module are."""

    def __init__(self, cell: TracedCell, shape: torch.Size, width: int) -> None:
        self.cell, self.batch, self.at = cell, shape[:-1].numel(), record_for(cell, cell.input_terms * width, 0)
        terms, self.columns = self.at.inputs_end, 2 * self.at.end - self.at.state
        work = max(self.batch, _LEAST_ROWS) * terms * (shape[-1] + width)
        self.suits = self.batch > 0 and self.columns <= _STACK_FLOATS and work <= _MOST_WORK
        self.fields = [(*shape[:-1], width)] * len(cell.initial)
        self.shapes = [shape, (terms, shape[-1]), (terms, width), (terms,), (terms,), *self.fields]

    def _bind(self, backward: bool) -> Callable[..., None]:
        sizes = *self.at, self.batch, self.shapes[0][-1]
        return (_backward if backward else _forward).bound(program_address(self.cell, backward), *sizes)

    _forward = cached_property(lambda self: self._bind(False))
    _backward = cached_property(lambda self: self._bind(True))

    def forward(self, training: bool, cell: TracedCell, *tensors: Any) -> tuple[list[Tensor], list[Tensor]]:
        final = [*map(torch.empty_like, tensors[5:])] or [*map(tensors[0].new_empty, self.fields)]
        tape = tensors[0].new_empty(self.batch, self.columns) if training else None
        self._forward(*_addresses(tensors, 9), *_addresses(final, 4), 0 if tape is None else tape.data_ptr())
        return final, [] if tape is None else [tape]

    def backward(self, gradients: Any, tape: Any, needed: Sequence[bool], cell: TracedCell, *tensors: Any) -> list:
        # What was saved may come back laid out otherwise, through a hook.
        given: list = [
            None if tensor is None else tensor.contiguous() for tensor in (tape[0], *tensors[:3], *gradients)
        ]
        results = [
            given[0].new_empty(shape) if wanted else None for shape, wanted in zip(self.shapes, needed, strict=False)
        ]
        scratch = torch.empty_like(given[0])
        inputs = *_addresses(given[1:4], 5), *_addresses(given[4:], 4)
        self._backward(*inputs, *_addresses(results, 9), given[0].data_ptr(), scratch.data_ptr())
        return results
