"""The depthwise causal convolution with its SiLU. Steps below 0 are the history's."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra.kernels.cpu.runtime.frames import Flags2, Floats1, Floats2, Floats3, Integers1
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.launch import threads_for
from recurra.kernels.cpu.runtime.memory import empty, next_state, zeros
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.vectors import Array, add, copy, fill, inlined, load, sigmoid, spliced, store, vectors
from recurra.kernels.cpu.tensors import length_of, like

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
    """Each thread's `sums` hold the gradient of each tap, then that of the bias, then a row to work in."""
    for task in share(team, len(x) * parts):
        row, units = _task(task, parts, x.shape[2])
        inputs, past, taps = x[row, :, units], history[row, :, units], weight[:, units]
        d_inputs, d_past, mine = dx[row, :, units], d_history[row, :, units], sums[team[RANK], :, units]
        d_taps, d_bias, d_sum = mine[:-2], mine[-2], mine[-1]
        length, first = length_of(lengths, row, x.shape[1]), -len(past)
        for t in range(length):
            first = t if resets.size and resets[row, t] else first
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


def _team(x: Tensor) -> tuple[int, int]:
    """How many threads to use, and into how many parts to cut the channels."""
    threads = threads_for(_WORK * x.numel())
    return threads, threads // math.gcd(threads, len(x))


def forward(training: bool, x: Tensor, weight: Tensor, bias: Tensor, lengths: Any, resets: Any, history: Any) -> Any:
    y, final = empty(*x.shape), next_state(history, len(x), weight.shape[1] - 1, x.shape[2])
    _forward(*_team(x), x, weight.t(), bias, lengths, resets, history, y, final)
    return (like(y, x), final), ()


def backward(
    gradients: Sequence[Any], tape: Any, needed: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any
) -> Any:
    (threads, parts), history = _team(x), rest[2]
    dx, d_history = empty(*x.shape), None if history is None else zeros(*history.shape)
    sums = zeros(threads, weight.shape[1] + 2, x.shape[2])
    _backward(threads, parts, x, weight.t(), bias, *rest, *gradients, dx, d_history, sums)
    totals = sums.sum(0)
    return dx, totals[:-2].t(), totals[-2], None, None, d_history
