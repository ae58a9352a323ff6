"""The steps that the forward and backward passes share."""

from typing import Any

from torch import Tensor

from recurra.equations.gating import MLSTM_EPSILON
from recurra.kernels.cpu.runtime.launch import threads_for
from recurra.kernels.cpu.simd.vectors import (
    Array,
    add,
    exp,
    inlined,
    lane_numbers,
    load,
    logsigmoid,
    scale,
    splat,
    store,
    total,
    vectors,
    where,
)

# The rows of a thread's gates. The last two are within a chunk: how much of its first state reaches each step, and
# how much of each step reaches its last state.
KEEP, WRITE, FLOOR, FROM_START, TO_END = range(GATE_ROWS := 5)


def plan(q: Tensor, v: Tensor) -> tuple[int, int]:
    """How many threads to use, and how many steps a chunk has."""
    batch, steps, heads, key_width = q.shape
    memory = key_width * v.shape[3]
    chunk = 32 if memory <= 128 * 128 else 64
    return threads_for(batch * heads * (steps + 4) * (2 * memory + 4096), batch * heads), min(chunk, steps)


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
        carried = keep[t] + (0.0 if resets.size and resets[t] else m)
        m = i[t] if i[t] > 0 else 0.0
        m = m if m >= carried else carried
        keep[t], write[t], floor[t] = carried - m, i[t] - m, -m
    for row in range(FLOOR + 1):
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
def span_chunk(gates: Array) -> None:
    """Fill in the last two rows of a chunk's gates."""
    size, ahead, behind = gates.shape[1], 1.0, 1.0
    for t in range(size):
        ahead *= gates[KEEP, t]
        gates[FROM_START, t], gates[TO_END, size - 1 - t] = ahead, behind * gates[WRITE, size - 1 - t]
        behind *= gates[KEEP, size - 1 - t]


@inlined
def weigh_scores(scores: Array, weights: Array, gates: Array, query_scale: float) -> None:
    """Turn q·k into what each step reads of each earlier step. `weights` gets the factors, unless it is empty."""
    for j in vectors(scores[0]):
        source, written, weight = lane_numbers(splat(j)), load(gates[WRITE], j) * query_scale, splat(0)
        for t in range(len(scores)):
            weight = where(source < t, weight * gates[KEEP, t], where(source <= t, written, 0))
            store(scores[t], j, where(source <= t, load(scores[t], j) * weight, 0))
            if weights.size:
                store(weights[t], j, weight)


@inlined
def row_total(row: Array, sums: Any) -> float:
    for j in vectors(row):
        sums += load(row, j)
    return total(sums)


@inlined
def inverse_divisor(normaliser: float, floor: float) -> float:
    return 1 / ((floor if abs(normaliser) < floor else abs(normaliser)) + MLSTM_EPSILON)


@inlined
def weigh_keys(written: Array, k: Array, gates: Array) -> None:
    """The keys as they stand in the chunk's last state."""
    for t in range(len(k)):
        scale(written[t], k[t], gates[TO_END, t])


@inlined
def add_rows(out: Array, rows: Array) -> None:
    for t in range(len(rows)):
        add(out, rows[t])
