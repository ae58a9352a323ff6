"""Where a scan keeps things, and how it moves steps between sequences and records."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from recurra.kernels.arguments import ScanInputs, ScanOptions, head_width
from recurra.kernels.cpu.padding import length_of
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.programs import Role, program_kernel
from recurra.kernels.cpu.runtime.frames import Floats2, Floats3, Integers1, Integers2, matrix_at
from recurra.kernels.cpu.runtime.kernel import Kernel, kernel, routine
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import Team
from recurra.kernels.cpu.runtime.views import View, at_most, typical
from recurra.kernels.cpu.simd.vectors import Array, copy, inlined, multiply_rows
from recurra.kernels.traced import TracedCell

ROW, LENGTH = range(2)
CACHED_WEIGHTS = 1 << 16  # Elements that stay in one core's second-level cache.


class Record(NamedTuple):
    """The columns of a step's record: input terms, recurrent terms, the state before the step, and its projection.

    A summed cell has one set of terms, so `recurrent` is 0. Without a projection, `output` is the first state field.
    """

    width: int  # Units of a head.
    inputs_end: int
    recurrent: int
    state: int
    state_end: int
    output: int
    output_end: int
    end: int


def record_of(options: ScanOptions, inputs: ScanInputs) -> Record:
    cell, width = options.cell, head_width(options, inputs)
    inputs_end = cell.input_terms * width
    recurrent = 0 if cell.summed else inputs_end
    state = recurrent + cell.recurrent_terms * width
    state_end = state + len(cell.initial) * width
    if inputs.projection is None:
        return Record(width, inputs_end, recurrent, state, state_end, state, state + width, state_end)
    end = state_end + inputs.projection.shape[0]
    return Record(width, inputs_end, recurrent, state, state_end, state_end, end, end)


def shown_end(options: ScanOptions, at: Record) -> int:
    """The outputs are a record's columns from `output` to this."""
    return at.end if options.every_field else at.output_end


def accepts(options: ScanOptions, inputs: ScanInputs) -> bool:
    """A record does not hold a projected output beside the other fields."""
    return not (options.every_field and inputs.projection is not None)


def tape_shape(options: ScanOptions, inputs: ScanInputs) -> tuple[int, int, int]:
    batch, steps, _ = inputs.x.shape
    return options.heads, batch * (steps + 1), padded(record_of(options, inputs).end)


def recurrent_size(at: Record) -> int:
    return (at.state - at.recurrent) * (at.output_end - at.output)


def tokens(inputs: ScanInputs[View]) -> int:
    return typical(inputs.x.shape[0]) * typical(inputs.x.shape[1])


def work(options: ScanOptions, inputs: ScanInputs[View]) -> int:
    """About how many multiplications a scan takes, counting the reading of its weights and its pointwise work."""
    at = record_of(options, inputs)
    weights = recurrent_size(at) + (inputs.input_weight.numel() if inputs.input_weight else 0)
    return options.heads * (tokens(inputs) + 2) * (weights + 64 * at.width)


def units_by_head(planner: Planner, unit_params: View | None, heads: int) -> View | None:
    """(count, H·D) as (H, count·D)."""
    if unit_params is None:
        return None
    count, width = unit_params.shape
    by_head = planner.reshape(unit_params, (count, heads, width // heads)).transpose(0, 1)
    return planner.reshape(by_head, (heads, count * width // heads))


def mask_scratch(
    planner: Planner, options: ScanOptions, inputs: ScanInputs[View], threads: int, rows: int
) -> View | None:
    """For each thread, room for so many rows of the cell's masks, and for as many of the feedback mask."""
    if not (inputs.masks or inputs.feedback_mask):
        return None
    return planner.empty(threads, 2, rows, padded(max(options.cell.masks, 1) * head_width(options, inputs)))


@lru_cache(256)
def cell_kernel(cell: TracedCell, backward: bool) -> Kernel:
    """Forward: records, unit parameters and masks to states. Backward: those and the states' gradients, to theirs."""
    units, fields = cell.unit_params, len(cell.initial)
    terms = cell.forward.inputs - fields - units - cell.masks
    inputs: tuple[Role, ...] = (("in", terms + fields), ("in", units), ("in", cell.masks))
    if backward:
        return program_kernel(cell.backward, (*inputs, ("in", fields), ("out", terms), ("out", fields), ("sum", units)))
    return program_kernel(cell.forward, (*inputs, ("out", fields)))


def count_slices(planner: Planner, options: ScanOptions, inputs: ScanInputs[View]) -> int:
    """Into how many slices to cut the batch: equal work for the threads, and few enough rows to stay in the cache."""
    batch, threads = inputs.x.shape[0], planner.threads_for(work(options, inputs))
    multiple = threads // math.gcd(options.heads, threads)
    most_rows = 24 if recurrent_size(record_of(options, inputs)) <= CACHED_WEIGHTS else 96
    return min(at_most(batch), multiple * math.ceil(typical(batch) / (most_rows * multiple)))


@kernel
def _sort_by_length(team: Team, steps: int, lengths: Integers1, order: Integers1, places: Integers1) -> None:
    """A counting sort. `places` comes to hold, for each length, where its next row goes."""
    for length in range(steps + 1):
        places[length] = 0
    for row in range(len(order)):
        places[length_of(lengths, row, steps)] += 1
    longer = 0
    for length in range(steps, -1, -1):
        places[length], longer = longer, longer + places[length]
    for row in range(len(order)):
        length = length_of(lengths, row, steps)
        order[places[length]] = row
        places[length] += 1


def longest_first(planner: Planner, inputs: ScanInputs[View]) -> View | None:
    """The rows' numbers in order of falling length, or None if they are in that order as they stand."""
    batch, steps, _ = inputs.x.shape
    if inputs.lengths is None or batch == 1:
        return None
    order, places = (planner.empty(size, dtype=torch.int64) for size in (batch, at_most(steps) + 1))
    planner.call(_sort_by_length, 1, steps, inputs.lengths, order, places)
    return order


@inlined
def take_rows(rows: Array, order: Array, lengths: Array, x: Array, slices: int, index: int) -> tuple[int, int]:
    """Write the numbers and lengths of a slice's rows. Return how many rows earlier slices have, and this one.

    Rows of unequal lengths are dealt out in turn, so that the slices get equal work.
    """
    size, larger = divmod(len(x), slices)
    first, count = index * size + min(index, larger), size + (index < larger)
    for member in range(count):
        row = order[index + member * slices] if order.size else first + member
        rows[ROW, member], rows[LENGTH, member] = row, length_of(lengths, row, x.shape[1])
    return first, count


@inlined
def time_of(rows: Array, member: int, step: int, reverse: bool) -> int:
    return rows[LENGTH, member] - 1 - step if reverse else step


@inlined
def starts_afresh(resets: Array, rows: Array, member: int, step: int, reverse: bool) -> bool:
    """A flag cuts between its step and the one before, so a reverse scan meets it a step late."""
    if reverse:
        return step > 0 and resets[rows[ROW, member], rows[LENGTH, member] - step]
    return resets[rows[ROW, member], step]


@inlined
def running(rows: Array, step: int) -> int:
    """How many rows have a real step `step`."""
    count = rows.shape[1]
    while count and rows[LENGTH, count - 1] <= step:
        count -= 1
    return count


@inlined
def exchange(ours: Array, theirs: Array, gather: bool) -> None:
    copy(ours if gather else theirs, theirs if gather else ours)


@routine
def move_steps(
    team: Team, records: Floats2, sequence: Floats3, rows: Integers2, first: int, stop: int, reverse: bool, gather: bool
) -> None:
    """Copy the real steps in a range from (B, T, width) to records, or back."""
    count = 0
    for step in range(first, stop):
        for member in range(running(rows, step)):
            exchange(records[count], sequence[rows[ROW, member], time_of(rows, member, step, reverse)], gather)
            count += 1


@inlined
def count_records(rows: Array, first: int, stop: int) -> int:
    """How many real steps the rows have in a range."""
    count = 0
    for member in range(rows.shape[1]):
        count += max(min(rows[LENGTH, member], stop) - first, 0)
    return count


@inlined
def apply_mask(out: Array, matrix: Array, mask: Array) -> None:
    for row in range(len(out)):
        multiply_rows(out[row], matrix[row], mask[row])


@inlined
def part_of(head: int, width: int) -> slice:
    return slice(head * width, (head + 1) * width)


@inlined
def field_of(at: Record, field: int) -> slice:
    """The columns of a field of the state that callers see."""
    first = at.state + field * at.width
    return slice(first, first + at.width) if field else slice(at.output, at.output_end)


@inlined
def move_state(record: Array, at: Record, fields: Array, row: int, head: int, gather: bool) -> None:
    """Copy a row's fields, which are (B, H·width) or absent, to a record, or back."""
    for field in range(len(fields)):
        place, matrix = record[field_of(at, field)], matrix_at(fields, field)
        if matrix.size:
            exchange(place, matrix[row, part_of(head, len(place))], gather)
