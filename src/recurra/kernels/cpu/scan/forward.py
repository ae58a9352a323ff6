"""The scan's forward pass."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.cpu.products import columns_from, multiply, right_operands
from recurra.kernels.cpu.programs import run_program
from recurra.kernels.cpu.runtime import launch
from recurra.kernels.cpu.runtime.frames import Flags2, Floats1, Floats2, Floats3, Integers2, Matrices, Strided4
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import empty, next_state, padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share, wait
from recurra.kernels.cpu.scan import layout
from recurra.kernels.cpu.scan.layout import ROW, Record, part_of
from recurra.kernels.cpu.simd.host import PANEL
from recurra.kernels.cpu.simd.vectors import Array, add, copy, fill, inlined
from recurra.kernels.cpu.tensors import like
from recurra.kernels.traced import TracedCell

_BLOCK = 48  # Records whose input terms are worked out together.
_TEAMWORK = 1 << 20  # Fewer multiplications do not pay for passing the terms between cores.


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
    slices: int,
    reverse: bool,
    together: bool,
    training: bool,
    at: Record,
    schedule: Integers2,
    resets: Flags2,
    x: Floats3,
    input_weight: Strided4,
    input_bias: Floats1,
    recurrent_weight: Strided4,
    recurrent_bias: Floats1,
    projection: Strided4,
    unit_params: Floats2,
    initial: Floats1,
    start: Matrices,
    y: Floats3,
    final: Matrices,
    records: Floats3,
    scratch: Floats3,
) -> None:
    """In training, `records` is the tape, with room for T + 1 a row; otherwise each thread reuses a block of its own.

    A team that works `together` runs one task: each member forms some columns of the products, in the first member's
    records, and then every member updates its own copy of the state. That takes one barrier a step.
    """
    batch, steps, heads = len(y), y.shape[1], y.shape[2] // (at.output_end - at.output)
    output, recurrent = slice(at.output, at.output_end), slice(at.recurrent, at.state)
    input_part, recurrent_part = _part(team, together, at.inputs_end), _part(team, together, at.state - at.recurrent)
    leads = team[RANK] == 0 or not together
    for task in range(1) if together else share(team, slices * heads):
        index, head = divmod(task, heads)
        members = layout.rows_of(batch, slices, index)
        rows = schedule[:, members]
        inputs, outputs = x[:, :, part_of(head, x.shape[2] // heads)], y[:, :, part_of(head, y.shape[2] // heads)]
        bias = input_bias[part_of(head, at.inputs_end)]
        own = records[head, members.start * (steps + 1) :] if training else records[team[RANK]]
        common = records[0] if together else own
        for member in range(rows.shape[1]):
            _clear(own[member], at, initial)
            layout.move_state(own[member], at, start, rows[ROW, member], head, True)

        position, previous, block, next_block = 0, rows.shape[1], max(1, _BLOCK // rows.shape[1]), 0
        for step in range(steps + 1):
            count = layout.running(rows, step)
            for member in range(count, previous if leads else 0):
                layout.move_state(own[position + member], at, final, rows[ROW, member], head, False)
                for padding in range(step, steps):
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
                size = layout.move_steps(gathered, inputs, rows, step, next_block, reverse, True)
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
            if recurrent_weight.size:
                out = common[position : position + count, recurrent][:, recurrent_part]
                weight = columns_from(recurrent_weight[head], recurrent_part.start)
                if at.recurrent:
                    addend = recurrent_bias[part_of(head, at.state - at.recurrent)]
                    multiply(out, now[:, output], weight, addend[recurrent_part], 1)
                else:
                    multiply(out, now[:, output], weight, out, 1)
            if together:
                wait(team)
                for member in range(0 if leads else count):
                    copy(now[member, : at.state], common[position + member])
            run_program(program, (at.width, now, unit_params[head], after[:, at.state :]))
            if projection.size:
                unprojected = slice(at.state, at.state + at.width)
                multiply(after[:, output], after[:, unprojected], projection[0], None, 1)
                for member in range(count):  # Kept for the backward pass, in a field that the cell never reads.
                    copy(now[member, unprojected], after[member, unprojected])
            if leads:
                layout.move_steps(after[:, output], outputs, rows, step, step + 1, reverse, False)
            position, previous = position + count, count


@cache
def _initial_values(cell: TracedCell) -> Tensor:
    return torch.tensor(cell.initial, dtype=torch.float32, device="cpu")


def empty_tape(cell: TracedCell, heads: int, reverse: bool, clip: float, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The records, and the number of slices that they are laid out for."""
    shape = layout.tape_shape(layout.record_of(cell, heads, x, rest[0], rest[4]), heads, x)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty((), dtype=torch.int64)


def forward(
    training: bool,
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
    batch, steps, input_size = x.shape
    at = layout.record_of(cell, heads, x, input_weight, projection)
    tokens, output_width, fed_back = batch * steps, at.output_end - at.output, layout.recurrent_size(at)
    threads = launch.threads_for(work := layout.work(at, heads, x, input_weight))
    together = heads == 1 and batch < 4 * threads and fed_back > layout.CACHED_WEIGHTS * 2 // 3 and work > _TEAMWORK
    together = together and threads > 1 and not training and input_weight is not None and launch.openmp is not None
    slices = 1 if together else layout.count_slices(batch, heads, threads, fed_back)
    threads, rows = launch.all_threads() if together else min(threads, slices * heads), -(-batch // slices)
    block = min(max(_BLOCK, rows), rows * steps)
    if cell.summed and recurrent_bias is not None:
        input_bias = recurrent_bias if input_bias is None else input_bias.float() + recurrent_bias.float()

    y = empty(batch, steps, heads * output_width, swapped=x.stride(0) < x.stride(1))
    widths = [output_width] + [at.width] * (len(cell.initial) - 1)
    final = [next_state(state[n] if state else None, batch, heads * width) for n, width in enumerate(widths)]
    records = empty(*layout.tape_shape(at, heads, x)) if training else empty(threads, block + rows, padded(at.end))
    _forward(
        threads,
        layout.program_address(cell, False),
        slices,
        reverse,
        together,
        training,
        at,
        layout.schedule_of(batch, steps, lengths, slices),
        resets,
        x,
        right_operands(input_weight, tokens, transposed=True),
        input_bias,
        right_operands(recurrent_weight, tokens, transposed=True),
        recurrent_bias,
        right_operands(projection, tokens, transposed=True),
        layout.units_by_head(unit_params, heads),
        _initial_values(cell),
        state,
        y,
        final,
        records,
        None if input_weight is None else empty(threads, block, padded(input_size)),
    )
    return (like(y, x), *final), (records, torch.tensor(slices, device="cpu")) if training else ()
