"""The scan's backward pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra.kernels.cpu.products import multiply, right_operands
from recurra.kernels.cpu.programs import run_program
from recurra.kernels.cpu.runtime.frames import Flags2, Floats2, Floats3, Floats4, Integers2, Matrices, Strided4
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.launch import threads_for
from recurra.kernels.cpu.runtime.memory import empty, padded, zeros
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.scan import layout
from recurra.kernels.cpu.scan.layout import LENGTH, ROW, Record, part_of
from recurra.kernels.cpu.simd.vectors import Array, add, copy, fill, inlined, load, store, vectors, where
from recurra.kernels.cpu.tensors import summed
from recurra.kernels.traced import TracedCell

_BLOCK = 96  # Records whose share of the weights' gradients is added at once.


@inlined
def _add_clipped(out: Array, row: Array, limit: float) -> None:
    for j in vectors(out):
        x = load(row, j)
        store(out, j, load(out, j) + where(x > limit, limit, where(x < -limit, -limit, x)))


@inlined
def _add_outer(total: Array, left: Array, right: Array) -> None:
    if total.size:
        multiply(total, left.T, right, total, 1)


@kernel
def _backward(
    team: Team,
    program: int,
    slices: int,
    reverse: bool,
    clip: float,
    at: Record,
    schedule: Integers2,
    resets: Flags2,
    x: Floats3,
    input_weight: Strided4,
    recurrent_weight: Strided4,
    projection: Strided4,
    unit_params: Floats2,
    tape: Floats3,
    dy: Floats3,
    d_final: Matrices,
    dx: Floats3,
    d_start: Matrices,
    d_input_weight: Floats3,
    d_recurrent_weight: Floats4,
    d_projection: Floats3,
    d_bias: Floats3,
    d_unit_params: Floats3,
    d_records: Floats3,
    carries: Floats3,
    scratch: Floats3,
) -> None:
    """The gradients of weights are summed for each thread. `carries` holds those of the state, laid out as records."""
    batch, steps, heads, rank = len(x), x.shape[1], len(tape), team[RANK]
    output, recurrent = slice(at.output, at.output_end), slice(at.recurrent, at.state)
    unprojected = slice(at.state, at.state + at.width)
    for task in share(team, slices * heads):
        index, head = divmod(task, heads)
        members = layout.rows_of(batch, slices, index)
        rows, records = schedule[:, members], tape[head, members.start * (steps + 1) :]
        d_inputs, d_outputs = (
            dx[:, :, part_of(head, x.shape[2] // heads)],
            dy[:, :, part_of(head, dy.shape[2] // heads)],
        )
        position, block = 0, max(1, _BLOCK // rows.shape[1])
        for member in range(rows.shape[1]):
            position += rows[LENGTH, member]
            fill(carries[rank, member], 0)
            layout.move_state(carries[rank, member], at, d_final, rows[ROW, member], head, True)
            for padding in range(rows[LENGTH, member], steps if dx.size else 0):
                fill(d_inputs[rows[ROW, member], padding], 0)

        for stop in range(rows[LENGTH, 0], 0, -block):
            first, size = max(stop - block, 0), 0
            for step in range(first, stop):
                size += layout.running(rows, step)
            position, offset = position - size, size
            taped, d_block = records[position : position + size], d_records[rank, :size]
            if dy.size:
                layout.move_steps(d_block[:, output], d_outputs, rows, first, stop, reverse, True)

            for step in range(stop - 1, first - 1, -1):
                count = layout.running(rows, step)
                offset -= count
                now, d_now, carry = (
                    taped[offset : offset + count],
                    d_block[offset : offset + count],
                    carries[rank, :count],
                )
                d_output, d_state = carry[:, output], carry[:, at.state :]
                for member in range(count if dy.size else 0):
                    add(d_output[member], d_now[member, output])
                if projection.size:
                    multiply(carry[:, unprojected], d_output, projection[0], None, 1)
                    for member in range(count):
                        copy(d_now[member, output], d_output[member])
                        fill(d_output[member], 0)
                run_program(
                    program, (at.width, now, unit_params[head], d_state, d_now, d_state, d_unit_params[rank, head])
                )
                if recurrent_weight.size and clip:
                    feedback = carry[:, : at.output_end - at.output]  # The columns of the terms are free here.
                    multiply(feedback, d_now[:, recurrent], recurrent_weight[head], None, 1)
                    for member in range(count):
                        _add_clipped(d_output[member], feedback[member], clip)
                elif recurrent_weight.size:
                    multiply(d_output, d_now[:, recurrent], recurrent_weight[head], d_output, 1)
                for member in range(count if resets.size else 0):
                    if layout.starts_afresh(resets, rows, member, step, reverse):
                        fill(carry[member], 0)

            _add_outer(d_recurrent_weight[rank, head], d_block[:, recurrent], taped[:, output])
            _add_outer(d_projection[rank], d_block[:, output], taped[:, unprojected])
            for record in range(size if d_bias.size else 0):
                add(d_bias[rank, head], d_block[record])
            d_terms = d_block[:, : at.inputs_end]
            if input_weight.size:
                gathered = scratch[rank, :size, : x.shape[2]]
                layout.move_steps(gathered, x, rows, first, stop, reverse, True)
                _add_outer(d_input_weight[rank], d_terms, gathered)
                if dx.size:
                    multiply(gathered, d_terms, input_weight[0], None, 1)
                d_terms = gathered
            if dx.size:
                layout.move_steps(d_terms, d_inputs, rows, first, stop, reverse, False)

        for member in range(rows.shape[1]):
            layout.move_state(carries[rank, member], at, d_start, rows[ROW, member], head, False)


def backward(
    gradients: Sequence[Any],
    tape: Sequence[Tensor],
    needed: Sequence[bool],
    cell: TracedCell,
    heads: int,
    reverse: bool,
    clip: float,
    x: Tensor,
    input_weight: Any,
    input_bias: Any,
    recurrent_weight: Any,
    recurrent_bias: Any,
    projection: Any,
    unit_params: Any,
    lengths: Any,
    resets: Any,
    *state: Tensor,
) -> Any:
    (batch, steps, input_size), slices = x.shape, int(tape[1])
    at = layout.record_of(cell, heads, x, input_weight, projection)
    threads = threads_for(2 * layout.work(at, heads, x, input_weight), slices * heads)
    tokens, rows = batch * steps, -(-batch // slices)
    block = min(max(_BLOCK, rows), rows * steps)

    def sums(weight: Any, wanted: bool) -> Any:
        return zeros(threads, *weight.shape) if wanted else None

    dx = empty(*x.shape, swapped=x.stride(0) < x.stride(1)) if needed[0] else None
    d_start = [empty(*field.shape) for field in state]
    d_weights = sums(input_weight, needed[1]), sums(recurrent_weight, needed[3]), sums(projection, needed[5])
    d_bias = zeros(threads, heads, at.state) if needed[2] or needed[4] else None
    units = layout.units_by_head(unit_params, heads)
    d_units = sums(units, units is not None)
    _backward(
        threads,
        layout.program_address(cell, True),
        slices,
        reverse,
        clip,
        at,
        layout.schedule_of(batch, steps, lengths, slices),
        resets,
        x,
        right_operands(input_weight, tokens if needed[0] else 0),
        right_operands(recurrent_weight, tokens),
        right_operands(projection, tokens),
        units,
        tape[0],
        gradients[0],
        gradients[1:],
        dx,
        d_start,
        *d_weights,
        d_bias,
        d_units,
        empty(threads, block, padded(at.end)),
        empty(threads, rows, padded(at.end)),
        None if input_weight is None else empty(threads, block, padded(input_size)),
    )
    d_input_weight, d_recurrent_weight, d_projection, d_bias, d_units = map(summed, (*d_weights, d_bias, d_units))
    return (
        dx,
        d_input_weight,
        d_bias[:, : at.inputs_end].flatten() if needed[2] else None,
        d_recurrent_weight,
        d_bias[:, at.recurrent :].clone().flatten() if needed[4] else None,  # Two gradients must not share memory.
        d_projection,
        None if d_units is None else d_units.unflatten(1, (-1, at.width)).transpose(0, 1).flatten(1),
        None,
        None,
        *d_start,
    )
