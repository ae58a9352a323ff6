# mypy: allow-untyped-defs, disable-error-code="assignment,misc"
"""The depthwise convolution with its SiLU; `recurra.kernels.reference.layers` defines the arguments.

Steps before 0 are the history's. A tap is numbered by its lag, and `weight` has the longest lag first. The backward
pass works out the convolution again, so there is no tape.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recurra.kernels.gpu.arithmetic import sigmoid
from recurra.kernels.gpu.launching import dense, launcher, tile_for, tiles_in
from recurra.kernels.gpu.rows import load_float, run_bounds, split_rows

ROWS = tl.constexpr(16)
MOST_TAPS = 8  # The loops over taps are unrolled.


@triton.jit
def _length(lengths, row, exists, steps):
    length = tl.where(exists, steps, 0)
    if lengths is not None:
        length = tl.load(lengths + row, exists, 0).to(tl.int32)
    return length


@triton.jit
def _crosses(connected, resets, row, time, length, steps):
    """Whether a path that is `connected` so far can pass between step `time` and the one before it."""
    if resets is not None:
        connected &= tl.load(resets + row * steps + time, (time >= 0) & (time < length), 0) == 0
    return connected


@triton.jit
def _input(x, history, row, time, steps, units, mask, WIDTH: tl.constexpr, PAST: tl.constexpr):
    values = load_float(x + (row * steps + time) * WIDTH + units, mask & (time >= 0))
    if history is not None:
        values += load_float(history + (row * PAST + PAST + time) * WIDTH + units, mask & (time < 0))
    return values


@triton.jit
def _convolve(x, weight, bias, lengths, resets, history, token, exists, steps, units, WIDTH: tl.constexpr,
              PAST: tl.constexpr):  # fmt: skip
    """The sums before the SiLU, what each tap saw, and which elements are real."""
    row, time = token // steps, (token % steps).to(tl.int32)
    length, inside = _length(lengths, row, exists, steps), units < WIDTH
    connected, total, seen = time < length, load_float(bias + units, inside), ()
    for lag in tl.static_range(PAST + 1):
        seen += (_input(x, history, row, time - lag, steps, units, connected & inside, WIDTH, PAST),)
        total += seen[lag] * load_float(weight + units * (PAST + 1) + (PAST - lag), inside)
        connected = _crosses(connected, resets, row, time - lag, length, steps)
    return total, seen, (time < length) & inside


@triton.jit(do_not_specialize=["batch", "steps"])
def _forward(
    x, weight, bias, lengths, resets, history, y, last_history, batch, steps,
    WIDTH: tl.constexpr, PAST: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The first programs take the tokens, and the rest the rows of the last history."""
    program, units = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    tokens = batch.to(tl.int64) * steps
    if program * ROWS < tokens:
        token = program * ROWS + tl.arange(0, ROWS)[:, None]
        exists = token < tokens
        total, _, real = _convolve(x, weight, bias, lengths, resets, history, token, exists, steps, units, WIDTH, PAST)
        tl.store(y + token * WIDTH + units, tl.where(real, total * sigmoid(total), 0.0), exists & (units < WIDTH))
    else:
        place = (program - tl.cdiv(tokens, ROWS)) * ROWS + tl.arange(0, ROWS)[:, None]
        row = place // PAST
        length = _length(lengths, row, row < batch, steps)
        time, kept = length - PAST + (place % PAST).to(tl.int32), row < batch
        for lag in tl.static_range(1, PAST):
            kept = _crosses(kept, resets, row, time + lag, length, steps)
        values = _input(x, history, row, time, steps, units, kept & (units < WIDTH), WIDTH, PAST)
        tl.store(last_history + place * WIDTH + units, values, (row < batch) & (units < WIDTH))


@triton.jit(do_not_specialize=["batch", "steps", "run"])
def _through_silu(
    x, weight, bias, lengths, resets, history, d_y, d_totals, shares, batch, steps, run,
    WIDTH: tl.constexpr, PAST: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The gradient of the sums, and a share of those of the bias and then of each lag's weight."""
    first, end = run_bounds(batch.to(tl.int64) * steps, run)
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = ()
    for _index in tl.static_range(PAST + 2):
        sums += (tl.full((ROWS, TILE), 0.0, tl.float32),)
    for start in range(first, end, ROWS):
        token = start + tl.arange(0, ROWS)[:, None]
        exists = token < end
        total, seen, real = _convolve(
            x, weight, bias, lengths, resets, history, token, exists, steps, units, WIDTH, PAST
        )
        gate = sigmoid(total)
        d_total = tl.where(real, load_float(d_y + token * WIDTH + units, real) * gate * (1 + total * (1 - gate)), 0.0)
        tl.store(d_totals + token * WIDTH + units, d_total, exists & (units < WIDTH))
        added = (sums[0] + d_total,)
        for lag in tl.static_range(PAST + 1):
            added += (sums[lag + 1] + d_total * seen[lag],)
        sums = added
    for index in tl.static_range(PAST + 2):
        share = shares + (tl.program_id(0) * (PAST + 2) + index) * WIDTH + units
        tl.store(share, tl.sum(sums[index], 0)[None, :], units < WIDTH)


@triton.jit(do_not_specialize=["batch", "steps"])
def _through_taps(
    d_totals, weight, lengths, resets, d_last_history, d_x, d_history, batch, steps,
    WIDTH: tl.constexpr, PAST: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The gradients of the history and of x, as of one sequence of PAST + T steps."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, time = place // (steps + PAST), (place % (steps + PAST)).to(tl.int32) - PAST
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    length, inside = _length(lengths, row, row < batch, steps), units < WIDTH
    connected, total = (row < batch) & (time < length), tl.full((ROWS, TILE), 0.0, tl.float32)
    for lag in tl.static_range(PAST + 1):
        later = time + lag
        if lag > 0:
            connected = _crosses(connected, resets, row, later, length, steps)
        read = connected & (later >= 0) & (later < length) & inside
        tap = load_float(weight + units * (PAST + 1) + (PAST - lag), inside)
        total += load_float(d_totals + (row * steps + later) * WIDTH + units, read) * tap
    if d_last_history is not None:
        slot = time - (length - PAST)
        total += load_float(d_last_history + (row * PAST + slot) * WIDTH + units, connected & (slot >= 0) & inside)
    tl.store(d_x + (row * steps + time) * WIDTH + units, total, (row < batch) & (time >= 0) & inside)
    if d_history is not None:
        tl.store(d_history + (row * PAST + PAST + time) * WIDTH + units, total, (row < batch) & (time < 0) & inside)


def _prepare(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None, resets: Tensor | None, history: Tensor | None
) -> tuple[list[Any], int, dict[str, int]]:
    """The arguments as the kernels take them, the number of tiles across the width, and the sizes."""
    (batch, steps, width), past = x.shape, weight.shape[1] - 1
    floats = [dense(tensor, None) for tensor in (x, weight, bias)]
    arrays = [*floats, dense(lengths, torch.int64), dense(resets, torch.bool), dense(history)]
    tile = tile_for(width, 64)
    return arrays, tiles_in(width, tile), {"batch": batch, "steps": steps, "WIDTH": width, "PAST": past, "TILE": tile}


def accepts(x: Tensor, weight: Tensor, *_: Any) -> bool:
    return 1 < weight.shape[1] <= MOST_TAPS


def forward(training: bool, *arguments: Any) -> tuple[Sequence[Tensor], tuple]:
    arrays, across, sizes = _prepare(*arguments)
    x, batch, past = arrays[0], sizes["batch"], sizes["PAST"]
    y, history = torch.empty_like(x), x.new_empty(batch, past, x.shape[2], dtype=torch.float32)
    down = tiles_in(batch * x.shape[1], ROWS.value) + tiles_in(batch * past, ROWS.value)
    launcher(_forward, down, across)(*arrays, y, history, **sizes)
    return (y, history), ()


def backward(gradients: Sequence[Any], tape: Any, needed: Any, *arguments: Any) -> list[Any]:
    arrays, across, sizes = _prepare(*arguments)
    (x, weight, _, lengths, resets, history), past = arrays, sizes["PAST"]
    batch, steps, width = x.shape
    d_y = torch.zeros_like(x) if gradients[0] is None else dense(gradients[0], x.dtype)
    run, runs = split_rows(x, batch * steps, ROWS.value, across)
    d_totals, shares = torch.empty_like(x), x.new_empty(runs, past + 2, width, dtype=torch.float32)
    launcher(_through_silu, runs, across)(*arrays, d_y, d_totals, shares, run=run, **sizes)

    d_x, d_history = torch.empty_like(x), None if history is None else torch.empty_like(history)
    launch = launcher(_through_taps, tiles_in(batch * (steps + past), ROWS.value), across)
    launch(d_totals, weight, lengths, resets, dense(gradients[1]), d_x, d_history, **sizes)
    sums = shares.sum(0)
    return [d_x, sums[1:].flip(0).T, sums[0], None, None, d_history]
