"""The paper's 4 × 4 maps to queries, keys and values, and the gates that read all three, in one pass over memory.

A block mixes four lanes of a register. Each map's weights arrive as four rows: row i holds column i of every block.
"""

import math
from collections.abc import Sequence
from typing import Any

from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import multiply
from recurra.kernels.cpu.runtime.frames import Floats1, Floats2, Floats3, Floats4, Matrices, matrix_at
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import RANK, Team, partial_sum, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.vectors import Array, add_rows, inlined, lanewise, load, store, vectors

_WORK = 128  # What an element costs, in multiplications of a matrix product.
_ROWS = 12  # Rows that stay in the cache between the maps and the gates.


def _spread(index: int) -> Any:
    """The function that copies lane `index` of every four lanes to all four."""
    return lanewise(lambda x: x.shuffle([lane - lane % 4 + index for lane in range(LANES)]))


_first, _second, _third, _fourth = map(_spread, range(4))


@inlined
def _map(out: Array, x: Array, columns: Array, add: bool) -> None:
    for row in range(len(x)):
        for j in vectors(columns[0]):
            values = load(x[row], j)
            low = _first(values) * load(columns[0], j) + _second(values) * load(columns[1], j)
            mixed = low + _third(values) * load(columns[2], j) + _fourth(values) * load(columns[3], j)
            store(out[row], j, mixed + load(out[row], j) if add else mixed)


@inlined
def _add_outer(sums: Array, dy: Array, x: Array) -> None:
    for j in vectors(sums[0]):
        a, b, c, d = load(sums[0], j), load(sums[1], j), load(sums[2], j), load(sums[3], j)
        for row in range(len(x)):
            values, incoming = load(x[row], j), load(dy[row], j)
            a, b = a + incoming * _first(values), b + incoming * _second(values)
            c, d = c + incoming * _third(values), d + incoming * _fourth(values)
        for index, total in enumerate((a, b, c, d)):
            store(sums[index], j, total)


@kernel
def _forward(
    team: Team, inputs: Matrices, columns: Floats3, weight: Floats3, bias: Floats1, outputs: Matrices, gates: Floats2
) -> None:
    for block in share(team, (len(gates) + _ROWS - 1) // _ROWS):
        rows = slice(block * _ROWS, (block + 1) * _ROWS)
        for index in range(3):
            y = matrix_at(outputs, index)[rows]
            _map(y, matrix_at(inputs, index // 2)[rows], columns[index], False)
            if index:
                multiply(gates[rows], y, weight[index].T, gates[rows], 1)
            else:
                multiply(gates[rows], y, weight[index].T, bias, 1)


@kernel
def _backward(
    team: Team,
    inputs: Matrices,
    columns: Floats3,
    transposed: Floats3,
    weight: Floats3,
    d_outputs: Matrices,
    d_gates: Floats2,
    d_inputs: Matrices,
    d_columns: Floats4,
    d_weight: Floats4,
    d_bias: Floats2,
    scratch: Floats3,
) -> None:
    for block in share(team, (len(d_gates) + _ROWS - 1) // _ROWS):
        rows, part = slice(block * _ROWS, (block + 1) * _ROWS), partial_sum(team, d_bias, block >> 4)
        add_rows(d_bias[part], d_gates[rows])
        for index in range(3):
            x, sums = matrix_at(inputs, index // 2)[rows], d_weight[part, index]
            y, incoming = scratch[team[RANK], : len(x), : x.shape[1]], matrix_at(d_outputs, index)[rows]
            dx = matrix_at(d_inputs, index // 2)[rows]
            _map(y, x, columns[index], False)
            multiply(sums, d_gates[rows].T, y, sums, 1, incoming)
            multiply(y, d_gates[rows], weight[index], incoming, 1, dx)
            _map(dx, y, transposed[index], index == 1)
            _add_outer(d_columns[part, index], y, x)


def _columns(planner: Planner, maps: Sequence[View], transposed: bool = False) -> View:
    """(3, 4, width), from three maps (blocks, out, in)."""
    axes = (1, 0, 2) if transposed else (2, 0, 1)
    return planner.reshape(planner.stack([blocks.permute(*axes) for blocks in maps]), (3, 4, 4 * maps[0].shape[0]))


def _by_map(planner: Planner, gate_weight: View) -> View:
    return planner.reshape(gate_weight, (gate_weight.shape[0], 3, gate_weight.shape[1] // 3)).transpose(0, 1)


def forward(
    planner: Planner,
    training: bool,
    convolved: View,
    x: View,
    query: View,
    key: View,
    value: View,
    gate_weight: View,
    gate_bias: View,
) -> tuple[Sequence[View], Sequence[View]]:
    outputs, gates = [planner.empty(*x.shape) for _ in range(3)], planner.empty(*x.shape[:-1], gate_weight.shape[0])
    planner.call(
        _forward,
        planner.threads_for(_WORK * x.numel()),
        [planner.rows(convolved), planner.rows(x)],
        _columns(planner, (query, key, value)),
        _by_map(planner, gate_weight),
        gate_bias,
        [planner.rows(y) for y in outputs],
        planner.rows(gates),
    )
    return (*outputs, gates), ()


def backward(
    planner: Planner,
    gradients: Sequence[View | None],
    tape: Sequence[View],
    needed: Sequence[bool],
    convolved: View,
    x: View,
    query: View,
    key: View,
    value: View,
    gate_weight: View,
    gate_bias: View,
) -> Sequence[View | None]:
    threads, width, gates = planner.threads_for(_WORK * x.numel()), x.shape[-1], gate_weight.shape[0]
    rows, (*d_outputs, d_gates) = x.numel() // width, [gradient and planner.rows(gradient) for gradient in gradients]
    d_inputs = planner.empty(*x.shape), planner.empty(*x.shape)
    shapes = (3, 4, width), (3, gates, width), (gates,)
    sums = [planner.partial_sums(threads, math.ceil(rows / _ROWS), *shape) for shape in shapes]
    planner.call(
        _backward,
        threads,
        [planner.rows(convolved), planner.rows(x)],
        _columns(planner, (query, key, value)),
        _columns(planner, (query, key, value), transposed=True),
        _by_map(planner, gate_weight),
        d_outputs,
        d_gates or planner.zeros(rows, gates),
        [planner.rows(gradient) for gradient in d_inputs],
        *sums,
        planner.empty(threads, _ROWS, padded(width)),
    )
    d_columns, d_weight, d_bias = map(planner.total, sums)
    d_maps = [planner.reshape(d_columns[index].mT, query.shape) for index in range(3)]
    return *d_inputs, *d_maps, planner.reshape(d_weight.transpose(0, 1), gate_weight.shape), d_bias
