"""Layer, head and RMS norms. The backward pass works the statistics out again instead of storing them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime.frames import Floats1, Floats2
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.team import Team, partial_sum, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.vectors import (
    Array,
    add,
    inlined,
    lane_numbers,
    load,
    splat,
    store,
    total,
    vectors,
    where,
)

_WORK = 32  # What an element costs, in multiplications of a matrix product.


@inlined
def _statistics(x: Array, centre: bool, eps: float, per_unit: float) -> tuple[Any, Any]:
    """The mean, and the reciprocal of the deviation."""
    sums, squares = splat(0), splat(0)
    for j in vectors(x if centre else x[:0]):
        sums += load(x, j)
    mean = total(sums) * per_unit
    for j in vectors(x):
        offset = where(lane_numbers(splat(0)) < len(x) - j, load(x, j) - mean, 0)
        squares += offset * offset
    return mean, np.float32(1) / math.sqrt(total(squares) * per_unit + eps)


@kernel
def _forward(
    team: Team, width: int, centre: bool, eps: float, x: Floats2, weight: Floats1, bias: Floats1, y: Floats2
) -> None:
    per_unit = np.float32(1 / width)
    for row in share(team, len(x)):
        for first in range(0, x.shape[1], width):
            units = slice(first, first + width)
            values, gain, out = x[row, units], weight[units], y[row, units]
            mean, factor = _statistics(values, centre, eps, per_unit)
            for j in vectors(values):
                store(out, j, (load(values, j) - mean) * factor * load(gain, j))
        if bias.size:
            add(y[row], bias)


@kernel
def _backward(
    team: Team,
    width: int,
    centre: bool,
    eps: float,
    x: Floats2,
    weight: Floats1,
    dy: Floats2,
    dx: Floats2,
    d_weight: Floats2,
    d_bias: Floats2,
) -> None:
    per_unit = np.float32(1 / width)
    for row in share(team, len(x)):
        part = partial_sum(team, d_weight, row >> 4)
        if d_bias.size:
            add(d_bias[part], dy[row])
        for first in range(0, x.shape[1], width):
            units = slice(first, first + width)
            values, gain, incoming = x[row, units], weight[units], dy[row, units]
            out, d_gain = dx[row, units], d_weight[part, units]
            mean, factor = _statistics(values, centre, eps, per_unit)
            sums, moments = splat(0), splat(0)
            for j in vectors(values):
                weighted = load(incoming, j) * ((load(values, j) - mean) * factor)
                store(d_gain, j, load(d_gain, j) + weighted)
                sums += load(incoming, j) * load(gain, j)
                moments += weighted * load(gain, j)
            shift, slope = total(sums) * per_unit * np.float32(centre), total(moments) * per_unit * factor
            for j in vectors(values):
                store(out, j, (load(incoming, j) * load(gain, j) - shift - (load(values, j) - mean) * slope) * factor)


def forward(
    planner: Planner, training: bool, groups: int, centre: bool, eps: float, x: View, weight: View, bias: View | None
) -> tuple[Sequence[View], Sequence[View]]:
    y, threads, width = planner.empty(*x.shape), planner.threads_for(_WORK * x.numel()), x.shape[-1] // groups
    planner.call(_forward, threads, width, centre, eps, planner.rows(x), weight, bias, planner.rows(y))
    return (y,), ()


def backward(
    planner: Planner,
    gradients: Sequence[View],
    tape: Sequence[View],
    needed: Sequence[bool],
    groups: int,
    centre: bool,
    eps: float,
    x: View,
    weight: View,
    bias: View | None,
) -> Sequence[View | None]:
    rows, dy, dx = planner.rows(x), planner.rows(gradients[0]), planner.empty(*x.shape)
    threads, width = planner.threads_for(_WORK * x.numel()), x.shape[-1] // groups
    d_weight, d_bias = planner.partial_sums(threads, *rows.shape), bias and planner.partial_sums(threads, *rows.shape)
    planner.call(_backward, threads, width, centre, eps, rows, weight, dy, planner.rows(dx), d_weight, d_bias)
    return dx, planner.total(d_weight), d_bias and planner.total(d_bias)
