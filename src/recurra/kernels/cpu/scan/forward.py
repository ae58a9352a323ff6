"""The scan's forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra.kernels.arguments import ScanInputs, ScanOptions, output_width, state_widths
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import columns_from, multiply, right_operands
from recurra.kernels.cpu.programs import run_program
from recurra.kernels.cpu.runtime import launch
from recurra.kernels.cpu.runtime.frames import (
    Flags2,
    Floats1,
    Floats2,
    Floats3,
    Floats4,
    Integers1,
    Integers3,
    Matrices,
    Numbers,
    Strided4,
)
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share, wait
from recurra.kernels.cpu.runtime.views import View, at_most
from recurra.kernels.cpu.scan import layout
from recurra.kernels.cpu.scan.layout import ROW, Record, part_of
from recurra.kernels.cpu.simd.host import PANEL
from recurra.kernels.cpu.simd.vectors import Array, add, copy, fill, inlined

_BLOCK = 48  # Records whose input terms are worked out together.
_TEAMWORK = 400_000  # Fewer multiplications do not pay for passing the terms between cores.
_SMALLEST_SHARE = 13_000  # Nor does a step in which each reads fewer weights, if the cores share no cache.


@inlined
def _part(team: Team, together: bool, columns: int) -> slice:
    """The columns of a product that this member forms."""
    if not together:
        return slice(0, columns)
    panels = share(team, (columns + PANEL - 1) // PANEL)
    return slice(min(panels.start * PANEL, columns), min(panels.stop * PANEL, columns))


@inlined
def _clear(record: Array, at: Record, initial: Array) -> None:
    for field in range(len(initial)):
        fill(record[layout.field_of(at, field)], initial[field])


@kernel
def _forward(
    team: Team,
    program: int,
    heads: int,
    slices: int,
    reverse: bool,
    together: bool,
    training: bool,
    at: Record,
    shown_end: int,
    order: Integers1,
    lengths: Integers1,
    resets: Flags2,
    x: Floats3,
    masks: Floats3,
    feedback_mask: Floats3,
    input_weight: Strided4,
    input_bias: Floats1,
    recurrent_weight: Strided4,
    recurrent_bias: Floats1,
    projection: Strided4,
    unit_params: Floats2,
    initial: Numbers,
    start: Matrices,
    y: Floats3,
    final: Matrices,
    all_rows: Integers3,
    records: Floats3,
    scratch: Floats3,
    mask_scratch: Floats4,
) -> None:
    """In training, `records` is the tape, with room for T + 1 a row; otherwise each thread reuses a block of its own.

    A team that works `together` runs one task: each member forms some columns of the products, in the first member's
    records, and then every member updates its own copy of the state. That takes one barrier a step.
    """
    steps = x.shape[1]
    output, recurrent = slice(at.output, at.output_end), slice(at.recurrent, at.state)
    input_part, recurrent_part = _part(team, together, at.inputs_end), _part(team, together, at.state - at.recurrent)
    leads = team[RANK] == 0 or not together
    for task in range(1) if together else share(team, slices * heads):
        index, head = divmod(task, heads)
        first_row, row_count = layout.take_rows(all_rows[team[RANK]], order, lengths, x, slices, index)
        if row_count == 0:
            continue
        rows = all_rows[team[RANK], :, :row_count]
        inputs, outputs = x[:, :, part_of(head, x.shape[2] // heads)], y[:, :, part_of(head, y.shape[2] // heads)]
        own_masks = masks[:, :, part_of(head, masks.shape[2] // heads)]
        drawn, dropped = mask_scratch[team[RANK], 0, :, : own_masks.shape[2]], mask_scratch[team[RANK], 1]
        bias = input_bias[part_of(head, at.inputs_end)]
        own = records[head, first_row * (steps + 1) :] if training else records[team[RANK]]
        common = records[0] if together else own
        for member in range(rows.shape[1]):
            _clear(own[member], at, initial)
            layout.move_state(own[member], at, start, rows[ROW, member], head, True)

        position, previous, block, next_block = 0, rows.shape[1], max(1, _BLOCK // rows.shape[1]), 0
        for step in range(steps + 1):
            count = layout.running(rows, step)
            for member in range(count, previous if leads else 0):
                layout.move_state(own[position + member], at, final, rows[ROW, member], head, False)
                for padding in range(step, steps if y.size else 0):
                    fill(outputs[rows[ROW, member], padding], 0)
            if count == 0:
                break

            if step == next_block:
                next_block += block
                if position and not training:
                    for member in range(count):
                        copy(own[member, at.state : at.end], own[position + member, at.state :])
                    position = 0
                    if together:
                        wait(team)
                terms = common[position:, : at.inputs_end]
                gathered = scratch[team[RANK], :, : x.shape[2]] if input_weight.size else terms
                size = layout.count_records(rows, step, next_block)
                layout.move_steps(gathered, inputs, rows, step, next_block, reverse, True)
                if input_weight.size:
                    weight = columns_from(input_weight[0], input_part.start)
                    multiply(terms[:size, input_part], gathered[:size], weight, bias[input_part], 1)
                else:
                    for record in range(size if bias.size else 0):
                        add(terms[record], bias)

            now, after = own[position : position + count], own[position + count : position + 2 * count]
            for member in range(count if resets.size else 0):
                if layout.starts_afresh(resets, rows, member, step, reverse):
                    _clear(now[member], at, initial)
            if masks.size:
                layout.move_steps(drawn, own_masks, rows, step, step + 1, reverse, True)
            fed_back = now[:, output]
            if feedback_mask.size:
                fed_back, units = dropped[:count, : fed_back.shape[1]], part_of(head, fed_back.shape[1])
                layout.move_steps(fed_back, feedback_mask[:, :, units], rows, step, step + 1, reverse, True)
                layout.apply_mask(fed_back, now[:, output], fed_back)
            if recurrent_weight.size:
                out = common[position : position + count, recurrent][:, recurrent_part]
                weight = columns_from(recurrent_weight[head], recurrent_part.start)
                addend = recurrent_bias[part_of(head, at.state - at.recurrent)][recurrent_part]
                if at.recurrent:
                    multiply(out, fed_back, weight, addend, 1, None, step & 1)
                else:
                    multiply(out, fed_back, weight, out, 1, None, step & 1)
            if together:
                wait(team)
                for member in range(0 if leads else count):
                    copy(now[member, : at.state], common[position + member])
            run_program(program, (at.width, now, unit_params[head], drawn, after[:, at.state :]))
            if projection.size:
                unprojected = slice(at.state, at.state + at.width)
                multiply(after[:, output], after[:, unprojected], projection[0], None, 1)
                for member in range(count):  # Kept for the backward pass, in a field that the cell never reads.
                    copy(now[member, unprojected], after[member, unprojected])
            if leads and y.size:
                layout.move_steps(after[:, at.output : shown_end], outputs, rows, step, step + 1, reverse, False)
            position, previous = position + count, count


def works_together(planner: Planner, training: bool, options: ScanOptions, inputs: ScanInputs[View]) -> bool:
    """Whether the threads share each step, since there are too few rows to share, for weights of this size."""
    work, weights = layout.work(options, inputs), layout.recurrent_size(layout.record_of(options, inputs))
    threads = planner.threads_for(work)
    possible = threads > 1 and options.heads == 1 and not training and inputs.input_weight and launch.openmp
    if not possible or work < _TEAMWORK or weights < min(planner.threads, 8) * _SMALLEST_SHARE:
        return False
    rows_for_each = 4 if weights > layout.CACHED_WEIGHTS else 1
    return at_most(inputs.x.shape[0]) < rows_for_each * threads


def plan_forward(
    planner: Planner,
    training: bool,
    options: ScanOptions,
    inputs: ScanInputs[View],
    y: View | None,
    final: Sequence[View],
) -> Sequence[View]:
    """Plan a scan that writes its outputs to `y`, if given, and its state to `final`. Return the tape."""
    (cell, heads, reverse, *_), (batch, steps, input_size) = options, inputs.x.shape
    at = layout.record_of(options, inputs)
    together = works_together(planner, training, options, inputs)
    slices = 1 if together else layout.count_slices(planner, options, inputs)
    threads = planner.threads if together else planner.threads_for(layout.work(options, inputs), slices * heads)
    rows, tokens = -(-at_most(batch) // slices), layout.tokens(inputs) // min(threads, slices)
    block = min(max(_BLOCK, rows), rows * at_most(steps))
    input_bias = inputs.input_bias
    if cell.summed and inputs.recurrent_bias:
        biases = [bias for bias in (input_bias, inputs.recurrent_bias) if bias]
        input_bias = planner.sum(biases, inputs.recurrent_bias.shape)
    records = planner.empty(
        *layout.tape_shape(options, inputs) if training else (threads, block + rows, padded(at.end))
    )
    planner.call(
        _forward,
        threads,
        layout.cell_kernel(cell, False),
        heads,
        slices,
        reverse,
        together,
        training,
        at,
        layout.shown_end(options, at),
        layout.longest_first(planner, inputs),
        inputs.lengths,
        inputs.resets,
        inputs.x,
        inputs.masks,
        inputs.feedback_mask,
        right_operands(planner, inputs.input_weight, tokens, transposed=True),
        input_bias,
        right_operands(planner, inputs.recurrent_weight, tokens, transposed=True),
        inputs.recurrent_bias,
        right_operands(planner, inputs.projection, tokens, transposed=True),
        layout.units_by_head(planner, inputs.unit_params, heads),
        cell.initial,
        inputs.state,
        y,
        final,
        planner.empty(threads, 2, rows, dtype=torch.int64),
        records,
        inputs.input_weight and planner.empty(threads, block, padded(input_size)),
        layout.mask_scratch(planner, options, inputs, threads, rows),
    )
    return (records,) if training else ()


def forward(
    planner: Planner, training: bool, options: ScanOptions, inputs: ScanInputs[View]
) -> tuple[Sequence[View], Sequence[View]]:
    widths = state_widths(options, inputs)
    y = planner.empty_like(inputs.x, output_width(options, inputs))
    final = [planner.empty(inputs.x.shape[0], width) for width in widths]
    return (y, *final), plan_forward(planner, training, options, inputs, y, final)


def empty_tape(options: ScanOptions, inputs: ScanInputs[Tensor]) -> Sequence[Tensor]:
    return (inputs.x.new_empty(layout.tape_shape(options, inputs), dtype=torch.float32),)
