"""The depthwise causal convolution with its SiLU. Steps below 0 are the history's."""

import math
from collections.abc import Sequence

from recurra.kernels.cpu.padding import length_of
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime.frames import Flags2, Floats1, Floats2, Floats3, Integers1
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.team import Team, partial_sum, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.vectors import Array, add, copy, fill, inlined, load, sigmoid, spliced, store, vectors

_WORK = 64  # What an element costs, in multiplications of a matrix product.


@inlined
def _task(task: int, parts: int, width: int) -> tuple[int, slice]:
    """A task's row of the batch, and its channels."""
    row, part = divmod(task, parts)
    size = (width + parts * LANES - 1) // (parts * LANES) * LANES
    return row, slice(part * size, (part + 1) * size)


@spliced
def _step(sequence: Array, history: Array, t: int) -> Array:
    return sequence[t] if t >= 0 else history[t]


@inlined
def _add_product(out: Array, left: Array, right: Array) -> None:
    for j in vectors(out):
        store(out, j, load(out, j) + load(left, j) * load(right, j))


@inlined
def _convolve(out: Array, x: Array, history: Array, taps: Array, bias: Array, first: int, t: int) -> None:
    """The sum for step `t`, in a document that starts at step `first`."""
    for j in vectors(out):
        store(out, j, load(bias, j) + load(taps[-1], j) * load(x[t], j))
    for source in range(max(first, t + 1 - len(taps)), t):
        _add_product(out, taps[source - t - 1], _step(x, history, source))


@kernel
def _forward(
    team: Team,
    parts: int,
    x: Floats3,
    weight: Floats2,
    bias: Floats1,
    lengths: Integers1,
    resets: Flags2,
    history: Floats3,
    y: Floats3,
    final: Floats3,
) -> None:
    for task in share(team, len(x) * parts):
        row, units = _task(task, parts, x.shape[2])
        inputs, past, taps = x[row, :, units], history[row, :, units], weight[:, units]
        length, first = length_of(lengths, row, x.shape[1]), -len(past)
        for t in range(length):
            first = t if resets.size and resets[row, t] else first
            out = y[row, t, units]
            _convolve(out, inputs, past, taps, bias[units], first, t)
            for j in vectors(out):
                store(out, j, load(out, j) * sigmoid(load(out, j)))
        for t in range(length, x.shape[1]):
            fill(y[row, t, units], 0)
        for back in range(-final.shape[1], 0):  # Oldest first, since `final` may be `history`.
            if length + back < first:
                fill(final[row, back, units], 0)
            else:
                copy(final[row, back, units], _step(inputs, past, length + back))


@kernel
def _backward(
    team: Team,
    parts: int,
    x: Floats3,
    weight: Floats2,
    bias: Floats1,
    lengths: Integers1,
    resets: Flags2,
    history: Floats3,
    dy: Floats3,
    d_final: Floats3,
    dx: Floats3,
    d_history: Floats3,
    sums: Floats3,
) -> None:
    """Each of the partial `sums` holds the gradient of each tap, then that of the bias, then a row to work in."""
    for task in share(team, len(x) * parts):
        row, units = _task(task, parts, x.shape[2])
        inputs, past, taps = x[row, :, units], history[row, :, units], weight[:, units]
        d_inputs, d_past = dx[row, :, units], d_history[row, :, units]
        length, first = length_of(lengths, row, x.shape[1]), -len(past)
        for t in range(length):
            first = t if resets.size and resets[row, t] else first
            part = sums[partial_sum(team, sums, (row * x.shape[1] + t) >> 4), :, units]
            d_taps, d_bias, d_sum = part[:-2], part[-2], part[-1]
            fill(d_inputs[t], 0)
            _convolve(d_sum, inputs, past, taps, bias[units], first, t)
            incoming = dy[row, t, units]
            for j in vectors(d_sum):
                gate = sigmoid(load(d_sum, j))
                store(d_sum, j, load(incoming, j) * gate * (1 + load(d_sum, j) * (1 - gate)))
            add(d_bias, d_sum)
            for source in range(max(first, t + 1 - len(taps)), t + 1):
                _add_product(_step(d_inputs, d_past, source), taps[source - t - 1], d_sum)
                _add_product(d_taps[source - t - 1], _step(inputs, past, source), d_sum)
        for t in range(length, x.shape[1]):
            fill(d_inputs[t], 0)
        for back in range(max(-d_final.shape[1], first - length), 0):
            add(_step(d_inputs, d_past, length + back), d_final[row, back, units])


def _team(planner: Planner, x: View) -> tuple[int, int]:
    """How many threads to use, and into how many parts to cut the channels."""
    threads = planner.threads_for(_WORK * x.numel())
    return threads, threads // math.gcd(threads, x.shape[0])


def forward(
    planner: Planner,
    training: bool,
    x: View,
    weight: View,
    bias: View,
    lengths: View | None,
    resets: View | None,
    history: View | None,
) -> tuple[Sequence[View], Sequence[View]]:
    y = planner.empty(*x.shape)
    final = planner.empty(x.shape[0], weight.shape[1] - 1, x.shape[2], may_overwrite=history)
    planner.call(_forward, *_team(planner, x), x, weight.mT, bias, lengths, resets, history, y, final)
    return (y, final), ()


def backward(
    planner: Planner,
    gradients: Sequence[View | None],
    tape: Sequence[View],
    needed: Sequence[bool],
    x: View,
    weight: View,
    bias: View,
    lengths: View | None,
    resets: View | None,
    history: View | None,
) -> Sequence[View | None]:
    (threads, parts), (batch, steps, width) = _team(planner, x), x.shape
    dx, d_history = planner.empty(*x.shape), history and planner.zeros(*history.shape)
    sums = planner.partial_sums(threads, batch * steps * parts, weight.shape[1] + 2, width)
    inputs = x, weight.mT, bias, lengths, resets, history
    planner.call(_backward, threads, parts, *inputs, *gradients, dx, d_history, sums)
    totals = planner.total(sums)
    return dx, totals[:-2].mT, totals[-2], None, None, d_history
