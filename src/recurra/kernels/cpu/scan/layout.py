"""Where a scan keeps things, and how it moves steps between sequences and records."""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.kernels.cpu.programs import program_kernel
from recurra.kernels.cpu.runtime.frames import matrix_at
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.simd.vectors import Array, copy, inlined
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


def record_of(cell: TracedCell, heads: int, x: Tensor, input_weight: Any, projection: Any) -> Record:
    inputs_end = x.shape[2] // heads if input_weight is None else input_weight.shape[0]
    return record_for(cell, inputs_end, 0 if projection is None else projection.shape[0])


def record_for(cell: TracedCell, inputs_end: int, projected: int) -> Record:
    width = inputs_end // cell.input_terms
    recurrent = 0 if cell.summed else inputs_end
    state = recurrent + cell.recurrent_terms * width
    state_end = state + len(cell.initial) * width
    if not projected:
        return Record(width, inputs_end, recurrent, state, state_end, state, state + width, state_end)
    end = state_end + projected
    return Record(width, inputs_end, recurrent, state, state_end, state_end, end, end)


def tape_shape(at: Record, heads: int, x: Tensor) -> tuple[int, int, int]:
    return heads, x.shape[0] * (x.shape[1] + 1), padded(at.end)


def recurrent_size(at: Record) -> int:
    return (at.state - at.recurrent) * (at.output_end - at.output)


def work(at: Record, heads: int, x: Tensor, input_weight: Any) -> int:
    """About how many multiplications a scan takes, counting the reading of its weights and its pointwise work."""
    weights = recurrent_size(at) + (0 if input_weight is None else input_weight.numel())
    return heads * (x.shape[0] * x.shape[1] + 2) * (weights + 64 * at.width)


def units_by_head(unit_params: Tensor | None, heads: int) -> Tensor | None:
    """(count, H·D) as (H, count·D)."""
    return None if unit_params is None else unit_params.unflatten(1, (heads, -1)).transpose(0, 1).flatten(1)


@cache
def program_address(cell: TracedCell, backward: bool) -> int:
    """Forward: (records, unit parameters) to states. Backward: the same and the states' gradients, to theirs."""
    units, fields = cell.unit_params, len(cell.initial)
    terms = cell.forward.inputs - fields - units
    inputs: Any = (("in", terms + fields), ("in", units))
    if backward:
        return program_kernel(
            cell.backward, (*inputs, ("in", fields), ("out", terms), ("out", fields), ("sum", units))
        ).address
    return program_kernel(cell.forward, (*inputs, ("out", fields))).address


def count_slices(batch: int, heads: int, threads: int, weights: int) -> int:
    """Into how many slices to cut the batch: equal work for the threads, and few enough rows to stay in the cache."""
    multiple = threads // math.gcd(heads, threads)
    most_rows = 24 if weights <= CACHED_WEIGHTS else 96
    return min(batch, multiple * math.ceil(batch / (most_rows * multiple)))


def _deal(lengths: np.ndarray, slices: int) -> Tensor:
    order = np.argsort(-lengths, kind="stable")
    rows = np.concatenate([order[index::slices] for index in range(slices)])
    return torch.from_numpy(np.stack([rows, lengths[rows]]))


@lru_cache(256)
def _dense_schedule(batch: int, steps: int) -> Tensor:
    return _deal(np.full(batch, steps), 1)


def schedule_of(batch: int, steps: int, lengths: Tensor | None, slices: int) -> Tensor:
    """(2, B): each slice's rows in turn, longest first, and their lengths."""
    return _dense_schedule(batch, steps) if lengths is None else _deal(lengths.numpy().clip(0, steps), slices)


@inlined
def rows_of(batch: int, slices: int, index: int) -> slice:
    """A slice's part of the schedule."""
    size, larger = divmod(batch, slices)
    first = index * size + min(index, larger)
    return slice(first, first + size + (index < larger))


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


@inlined
def move_steps(records: Array, sequence: Array, rows: Array, first: int, stop: int, reverse: bool, gather: bool) -> int:
    """Copy the real steps in a range from (B, T, width) to records, or back; return how many there were."""
    count = 0
    for step in range(first, stop):
        for member in range(running(rows, step)):
            exchange(records[count], sequence[rows[ROW, member], time_of(rows, member, step, reverse)], gather)
            count += 1
    return count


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
