"""The steps that the forward and backward passes share."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from recurra.equations import mlstm
from recurra.kernels.cpu.numba_internals import array_value
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd import elementary
from recurra.kernels.cpu.simd.vectors import (
    Array,
    exp,
    inlined,
    lane_numbers,
    lanewise,
    load,
    logsigmoid,
    scale,
    splat,
    spliced,
    store,
    vectors,
    where,
)

KEEP, WRITE, FLOOR = range(GATE_ROWS := 3)  # The rows of a thread's gates.

# Each step's gating needs the one before, so it runs on numbers; the read-out runs on vectors of steps.
_gate = mlstm.compiled_with(spliced, maximum=np.maximum, constant=np.float64).gate
_on_vectors = mlstm.compiled_with(lambda equation: equation, maximum=elementary.maximum, where=elementary.where)
_divisor, divisor_slope = lanewise(_on_vectors.divisor, 2), lanewise(_on_vectors.divisor_slope, 2)


def threads_and_chunk(planner: Planner, q: View, v: View, chunk: int) -> tuple[int, int]:
    """How many threads to use, and how many steps a chunk has: `chunk`, or more if the memory is large."""
    batch, steps, heads, key_width = q.shape
    memory = key_width * v.shape[3]
    chunk *= 1 if memory <= 128 * 128 else 2
    return planner.threads_for(batch * heads * (steps + 4) * (2 * memory + 4096), batch * heads), min(chunk, steps)


@intrinsic
def corner(_: Any, matrix: Any, rows: Any, columns: Any) -> Any:
    """`matrix[:rows, :columns]`, for sizes that are known to fit. Compiling a slice's clamping takes much longer."""
    kind = matrix.copy(layout="A")

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = context.make_array(matrix)(context, builder, values[0])
        for size in values[1:]:  # The compiler knows this of a slice, and uses it.
            builder.assume(builder.icmp_signed(">=", size, size.type(0)))
        return array_value(context, builder, kind, whole.data, values[1:], whole.strides, whole.itemsize)

    return kind(matrix, types.intp, types.intp), build


@inlined
def stabilise(gates: Array, i: Array, f: Array, resets: Array, m: Any, exp_forget: bool) -> float:
    """Fill in the keep and write factors and the normaliser's floor for each step, and return the last stabiliser."""
    keep, write, floor = gates[KEEP, : len(i)], gates[WRITE, : len(i)], gates[FLOOR, : len(i)]
    for t in range(len(i)):
        keep[t] = f[t]
    if not exp_forget:
        for j in vectors(keep):
            store(keep, j, logsigmoid(load(keep, j)))
    for t in range(len(i)):  # In float64, so that a long run of small steps does not drift.
        keep[t], write[t], m = _gate(i[t], keep[t], 0.0 if resets.size and resets[t] else m)
        floor[t] = -m
    for row in range(GATE_ROWS):
        for j in vectors(keep):
            store(gates[row, : len(i)], j, exp(load(gates[row], j)))
    return m


@inlined
def chunk_end(resets: Array, start: int, stop: int) -> int:
    for t in range(start + 1, stop if resets.size else 0):
        if resets[t]:
            return t
    return stop


@inlined
def weigh_scores(scores: Array, weights: Array, gates: Array, j: int) -> Any:
    """For the vector of queries at `j`, multiply each k·q by its weight, and keep the weights. Return the sums."""
    query, reach, sums = lane_numbers(splat(j)), splat(0), splat(0)
    for key in range(len(scores) - 2, -1, -1):
        reach = where(query > key, reach, query >= key)
        weight = reach * gates[WRITE, key]
        score = where(query >= key, load(scores[key + 1], j) * weight, 0)
        store(weights[key + 1], j, weight)
        store(scores[key + 1], j, score)
        sums += score
        reach *= gates[KEEP, key]
    score = load(scores[0], j) * reach
    store(weights[0], j, reach)
    store(scores[0], j, score)
    return sums + score


@inlined
def read_out_factor(sums: Any, floor: Any, query_scale: float) -> Any:
    """What the weighted sum of values is multiplied by."""
    return query_scale / _divisor(sums * query_scale, floor)


@inlined
def scale_columns(matrix: Array, j: int, factor: Any) -> None:
    for row in range(len(matrix)):
        store(matrix[row], j, load(matrix[row], j) * factor)


@inlined
def weigh_keys(written: Array, k: Array, gates: Array) -> float:
    """Form the keys as they stand in the chunk's last state, and return how much of its first state is left there."""
    left = 1.0
    for t in range(len(k) - 1, -1, -1):
        scale(written[t], k[t], left * gates[WRITE, t])
        left *= gates[KEEP, t]
    return left


@inlined
def next_normaliser(out: Array, n: Array, decay: float, written: Array) -> None:
    for j in vectors(out):
        sums = load(n, j) * decay
        for t in range(len(written)):
            sums += load(written[t], j)
        store(out, j, sums)
