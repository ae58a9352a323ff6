"""Block-diagonal linear maps. Blocks of 4 × 4, the paper's, mix lanes in registers; others are matrix products."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from recurra.kernels.cpu.dense import outer, project
from recurra.kernels.cpu.runtime.frames import Floats1, Floats2, Floats3
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.launch import threads_for
from recurra.kernels.cpu.runtime.memory import empty, zeros
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.vectors import Array, add, inlined, lanewise, load, store, vectors
from recurra.kernels.cpu.tensors import as_rows, like

_WORK = 32  # What an element costs, in multiplications of a matrix product.


def _spread(index: int) -> Any:
    """The function that copies lane `index` of every four lanes to all four."""
    return lanewise(lambda x: x.shuffle([lane - lane % 4 + index for lane in range(LANES)]))


_first, _second, _third, _fourth = map(_spread, range(4))


@inlined
def _mix(x: Any, columns: Array, j: int) -> Any:
    low = _first(x) * load(columns[0], j) + _second(x) * load(columns[1], j)
    return low + _third(x) * load(columns[2], j) + _fourth(x) * load(columns[3], j)


@kernel
def _forward(team: Team, x: Floats2, columns: Floats2, bias: Floats1, y: Floats2) -> None:
    for row in share(team, len(x)):
        values, out = x[row], y[row]
        for j in vectors(out):
            store(out, j, _mix(load(values, j), columns, j))
        if bias.size:
            add(out, bias)


@kernel
def _backward(team: Team, x: Floats2, rows: Floats2, dy: Floats2, dx: Floats2, d_columns: Floats3) -> None:
    sums = d_columns[team[RANK]]
    for row in share(team, len(x)):
        for j in vectors(x[row]):
            values, incoming = load(x[row], j), load(dy[row], j)
            store(dx[row], j, _mix(incoming, rows, j))
            store(sums[0], j, load(sums[0], j) + incoming * _first(values))
            store(sums[1], j, load(sums[1], j) + incoming * _second(values))
            store(sums[2], j, load(sums[2], j) + incoming * _third(values))
            store(sums[3], j, load(sums[3], j) + incoming * _fourth(values))


def _columns(weight: Tensor) -> Tensor:
    """(4, width): row i holds column i of every block."""
    return weight.permute(2, 0, 1).reshape(4, -1)


def _by_group(groups: int, x: Tensor) -> Tensor:
    return x.reshape(-1, groups, x.shape[-1] // groups).transpose(0, 1)


def forward(training: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    groups, outputs, inputs = weight.shape
    y = empty(*x.shape[:-1], groups * outputs)
    if outputs == inputs == 4:
        _forward(threads_for(_WORK * x.numel()), as_rows(x), _columns(weight), bias, as_rows(y))
    else:
        bias = None if bias is None else bias.reshape(groups, outputs)
        project(_by_group(groups, x), weight.mT, bias, None, _by_group(groups, y))
    return (like(y, x),), ()


def backward(gradients: Sequence[Tensor], tape: Any, needed: Any, x: Tensor, weight: Tensor, bias: Any) -> Any:
    (groups, outputs, inputs), dy, dx = weight.shape, gradients[0], empty(*x.shape)
    if outputs == inputs == 4:
        threads = threads_for(_WORK * x.numel())
        d_columns = zeros(threads, 4, 4 * groups)
        _backward(threads, as_rows(x), _columns(weight.mT), as_rows(dy), as_rows(dx), d_columns)
        return dx, d_columns.sum(0).t().reshape(weight.shape), as_rows(dy).sum(0) if needed[2] else None
    grouped = partial(_by_group, groups)
    project(grouped(dy), weight, None, None, grouped(dx))
    d_weight, d_bias = outer(grouped(dy), grouped(x), None, needed[2])
    return dx, d_weight, None if d_bias is None else d_bias.flatten()
