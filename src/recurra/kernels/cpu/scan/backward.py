"""The scan's backward pass."""

import math
from collections.abc import Sequence

import torch

from recurra.kernels.arguments import ScanInputs, ScanOptions
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import multiply, right_operands
from recurra.kernels.cpu.programs import run_program
from recurra.kernels.cpu.runtime.frames import (
    Flags2,
    Floats2,
    Floats3,
    Floats4,
    Integers1,
    Integers3,
    Matrices,
    Strided4,
)
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import RANK, Team, partial_sum, share
from recurra.kernels.cpu.runtime.views import View, at_most
from recurra.kernels.cpu.scan import layout
from recurra.kernels.cpu.scan.layout import LENGTH, ROW, Record, part_of
from recurra.kernels.cpu.simd.vectors import Array, add, add_rows, copy, fill, inlined, load, store, vectors, where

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
    shown_end: int,
    order: Integers1,
    lengths: Integers1,
    resets: Flags2,
    x: Floats3,
    masks: Floats3,
    feedback_mask: Floats3,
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
    all_rows: Integers3,
    d_records: Floats3,
    carries: Floats3,
    scratch: Floats3,
    mask_scratch: Floats4,
) -> None:
    """The gradients of weights are partial sums. `carries` holds those of the state, laid out as records."""
    steps, heads, rank, blocks_done = x.shape[1], len(tape), team[RANK], 0
    output, recurrent = slice(at.output, at.output_end), slice(at.recurrent, at.state)
    unprojected, shown = slice(at.state, at.state + at.width), slice(at.output, shown_end)
    for task in share(team, slices * heads):
        index, head = divmod(task, heads)
        first_row, row_count = layout.take_rows(all_rows[rank], order, lengths, x, slices, index)
        if row_count == 0:
            continue
        rows, records = all_rows[rank, :, :row_count], tape[head, first_row * (steps + 1) :]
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
            first = max(stop - block, 0)
            size = offset = layout.count_records(rows, first, stop)
            position -= size
            taped, d_block = records[position : position + size], d_records[rank, :size]
            part, blocks_done = partial_sum(team, d_bias, blocks_done), blocks_done + 1
            d_units = d_unit_params[partial_sum(team, d_unit_params, blocks_done), head]
            if dy.size:
                layout.move_steps(d_block[:, shown], d_outputs, rows, first, stop, reverse, True)
            drawn = mask_scratch[rank, 0, :size, : masks.shape[2] // heads]
            kept = mask_scratch[rank, 1, :size, : feedback_mask.shape[2] // heads]
            if masks.size:
                layout.move_steps(drawn, masks[:, :, part_of(head, drawn.shape[1])], rows, first, stop, reverse, True)
            if feedback_mask.size:
                own_mask = feedback_mask[:, :, part_of(head, kept.shape[1])]
                layout.move_steps(kept, own_mask, rows, first, stop, reverse, True)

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
                    add(carry[member, shown], d_now[member, shown])
                if projection.size:
                    multiply(carry[:, unprojected], d_output, projection[0], None, 1)
                    for member in range(count):
                        copy(d_now[member, output], d_output[member])
                        fill(d_output[member], 0)
                run_program(
                    program, (at.width, now, unit_params[head], drawn[offset:], d_state, d_now, d_state, d_units)
                )
                if recurrent_weight.size and (clip or feedback_mask.size):
                    feedback = carry[:, : at.output_end - at.output]  # The columns of the terms are free here.
                    multiply(feedback, d_now[:, recurrent], recurrent_weight[head], None, 1)
                    if feedback_mask.size:
                        layout.apply_mask(feedback, feedback, kept[offset:])
                    for member in range(count):
                        _add_clipped(d_output[member], feedback[member], clip if clip else math.inf)
                elif recurrent_weight.size:
                    multiply(d_output, d_now[:, recurrent], recurrent_weight[head], d_output, 1, None, step & 1)
                for member in range(count if resets.size else 0):
                    if layout.starts_afresh(resets, rows, member, step, reverse):
                        fill(carry[member], 0)

            fed_back = taped[:, output]
            if feedback_mask.size:
                layout.apply_mask(kept, fed_back, kept)
                fed_back = kept
            _add_outer(d_recurrent_weight[part, head], d_block[:, recurrent], fed_back)
            _add_outer(d_projection[part], d_block[:, output], taped[:, unprojected])
            add_rows(d_bias[part, head], d_block)
            d_terms = d_block[:, : at.inputs_end]
            if input_weight.size:
                gathered = scratch[rank, :size, : x.shape[2]]
                layout.move_steps(gathered, x, rows, first, stop, reverse, True)
                _add_outer(d_input_weight[part], d_terms, gathered)
                if dx.size:
                    multiply(gathered, d_terms, input_weight[0], None, 1)
                d_terms = gathered
            if dx.size:
                layout.move_steps(d_terms, d_inputs, rows, first, stop, reverse, False)

        for member in range(rows.shape[1]):
            layout.move_state(carries[rank, member], at, d_start, rows[ROW, member], head, False)


def plan_backward(
    planner: Planner,
    options: ScanOptions,
    inputs: ScanInputs[View],
    needed: ScanInputs[bool],
    tape: View,
    gradients: Sequence[View | None],
    dx: View | None,
    d_start: Sequence[View],
) -> ScanInputs[View | None]:
    """Plan the pass from the `gradients` of the outputs and final state to `dx` and `d_start`. Return all gradients."""
    (cell, heads, reverse, clip, _), (batch, steps, input_size) = options, map(at_most, inputs.x.shape)
    at, tokens = layout.record_of(options, inputs), layout.tokens(inputs)
    slices = layout.count_slices(planner, options, inputs)  # As in the forward pass, which laid out the tape.
    threads, rows = planner.threads_for(2 * layout.work(options, inputs), slices * heads), -(-batch // slices)
    block, blocks = min(max(_BLOCK, rows), rows * steps), slices * heads * math.ceil(steps / max(1, _BLOCK // rows))

    def sums(weight: View | None, wanted: bool | None) -> View | None:
        return planner.partial_sums(threads, blocks, *weight.shape) if weight and wanted else None

    units = layout.units_by_head(planner, inputs.unit_params, heads)
    partial_sums = (
        sums(inputs.input_weight, needed.input_weight),
        sums(inputs.recurrent_weight, needed.recurrent_weight),
        sums(inputs.projection, needed.projection),
        planner.partial_sums(threads, blocks, heads, at.state),
        units and planner.partial_sums(threads, batch * steps * heads, *units.shape),
    )
    planner.call(
        _backward,
        threads,
        layout.cell_kernel(cell, True),
        slices,
        reverse,
        clip,
        at,
        layout.shown_end(options, at),
        layout.longest_first(planner, inputs),
        inputs.lengths,
        inputs.resets,
        inputs.x,
        inputs.masks,
        inputs.feedback_mask,
        right_operands(planner, inputs.input_weight, tokens if dx else 0),
        right_operands(planner, inputs.recurrent_weight, tokens),
        right_operands(planner, inputs.projection, tokens),
        units,
        tape,
        gradients[0],
        gradients[1:],
        dx,
        d_start,
        *partial_sums,
        planner.empty(threads, 2, rows, dtype=torch.int64),
        planner.empty(threads, block, padded(at.end)),
        planner.empty(threads, rows, padded(at.end)),
        inputs.input_weight and planner.empty(threads, block, padded(input_size)),
        layout.mask_scratch(planner, options, inputs, threads, block),
    )
    d_input_weight, d_recurrent_weight, d_projection, d_bias, d_units = (
        parts and planner.total(parts) for parts in partial_sums
    )
    assert d_bias
    if d_units and inputs.unit_params:
        by_unit = planner.reshape(d_units, (heads, cell.unit_params, at.width)).transpose(0, 1)
        d_units = planner.reshape(by_unit, inputs.unit_params.shape)
    return ScanInputs(
        x=dx,
        input_weight=d_input_weight,
        input_bias=inputs.input_bias and planner.reshape(d_bias[:, : at.inputs_end], inputs.input_bias.shape),
        recurrent_weight=d_recurrent_weight,
        recurrent_bias=inputs.recurrent_bias
        and planner.reshape(d_bias[:, at.recurrent :], inputs.recurrent_bias.shape),
        projection=d_projection,
        unit_params=d_units,
        state=d_start,
    )


def backward(
    planner: Planner,
    gradients: Sequence[View | None],
    tape: Sequence[View],
    needed: Sequence[bool],
    options: ScanOptions,
    inputs: ScanInputs[View],
) -> Sequence[View | None]:
    wanted = ScanInputs.from_flat(needed)
    dx = planner.empty_like(inputs.x, inputs.x.shape[2]) if wanted.x else None
    d_start = [planner.empty(*field.shape) for field in inputs.state]
    return plan_backward(planner, options, inputs, wanted, tape[0], gradients, dx, d_start).flat()
