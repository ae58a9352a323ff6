"""The paper's 4 × 4 maps to queries, keys and values, and the gates that read all three, in one pass over memory.

A block mixes four lanes of a register. Each map's weights arrive as four rows: row i holds column i of every block.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.cpu.products import multiply
from recurra.kernels.cpu.runtime.frames import Floats1, Floats2, Floats3, Floats4, Matrices, matrix_at
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.launch import threads_for
from recurra.kernels.cpu.runtime.memory import empty, padded, zeros
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.vectors import Array, inlined, lanewise, load, store, vectors
from recurra.kernels.cpu.tensors import as_rows, like, summed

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
    scratch: Floats3,
) -> None:
    for block in share(team, (len(d_gates) + _ROWS - 1) // _ROWS):
        rows = slice(block * _ROWS, (block + 1) * _ROWS)
        for index in range(3):
            x, sums = matrix_at(inputs, index // 2)[rows], d_weight[team[RANK], index]
            y, incoming = scratch[team[RANK], : len(x), : x.shape[1]], matrix_at(d_outputs, index)[rows]
            dx = matrix_at(d_inputs, index // 2)[rows]
            _map(y, x, columns[index], False)
            multiply(sums, d_gates[rows].T, y, sums, 1, incoming)
            multiply(y, d_gates[rows], weight[index], incoming, 1, dx)
            _map(dx, y, transposed[index], index == 1)
            _add_outer(d_columns[team[RANK], index], y, x)


def accepts(convolved: Tensor, x: Tensor, *weights: Tensor) -> bool:
    return weights[0].shape[1:] == (4, 4)


def _columns(maps: Sequence[Tensor], transposed: bool = False) -> Tensor:
    return torch.stack(list(maps)).permute((0, 2, 1, 3) if transposed else (0, 3, 1, 2)).flatten(2)


def _by_map(gate_weight: Tensor) -> Tensor:
    return gate_weight.reshape(len(gate_weight), 3, -1).transpose(0, 1)


def forward(training: bool, convolved: Tensor, x: Tensor, *weights: Tensor) -> Any:
    *maps, gate_weight, gate_bias = weights
    outputs, gates = [empty(*x.shape) for _ in maps], empty(*x.shape[:-1], len(gate_weight))
    parameters = _columns(maps), _by_map(gate_weight), gate_bias
    matrices = [as_rows(tensor) for tensor in (convolved, x, *outputs, gates)]
    _forward(threads_for(_WORK * x.numel()), matrices[:2], *parameters, matrices[2:5], matrices[5])
    return [like(y, convolved) for y in (*outputs, gates)], ()


def backward(gradients: Sequence[Any], tape: Any, needed: Any, convolved: Tensor, x: Tensor, *weights: Tensor) -> Any:
    *maps, gate_weight, _ = weights
    threads, width, gates = threads_for(_WORK * x.numel()), x.shape[-1], len(gate_weight)
    incoming = [None if gradient is None else as_rows(gradient) for gradient in gradients]
    d_gates = zeros(x.numel() // width, gates) if incoming[3] is None else incoming[3]
    d_inputs = empty(*x.shape), empty(*x.shape)
    d_columns, d_weight = zeros(threads, 3, 4, width), zeros(threads, 3, gates, width)
    _backward(
        threads,
        [as_rows(convolved), as_rows(x)],
        _columns(maps),
        _columns(maps, transposed=True),
        _by_map(gate_weight),
        incoming[:3],
        d_gates,
        [as_rows(gradient) for gradient in d_inputs],
        d_columns,
        d_weight,
        empty(threads, _ROWS, padded(width)),
    )
    d_maps = [columns.t().reshape(-1, 4, 4) for columns in summed(d_columns)]
    return *d_inputs, *d_maps, summed(d_weight).transpose(0, 1).flatten(1), d_gates.sum(0)
