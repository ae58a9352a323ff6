"""mLSTM's backward pass. It stores nothing from the forward pass: one sweep rebuilds the state at each chunk's start,
and a second goes back through the chunks."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from recurra.kernels.cpu.copying import copy_matrix
from recurra.kernels.cpu.mlstm import chunks
from recurra.kernels.cpu.mlstm.chunks import FLOOR
from recurra.kernels.cpu.padding import length_of
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import multiply
from recurra.kernels.cpu.runtime.frames import Flags2, Floats2, Floats3, Floats4, Integers1, Integers2, Strided3
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd import vectors as simd
from recurra.kernels.cpu.simd.vectors import Array, inlined, lane_numbers, load, products, splat, store, total, where

_CHUNK = 32
# The matrices of a thread's scratch.
_KEYS, _WRITTEN, _QUERIES, _D_OUT, _SCORES, _WEIGHTS, _D_SCORES, _PER_STEP = range(_MATRICES := 8)


@inlined
def _rebuild_states(
    states: Array, starts: Array, k: Array, v: Array, gates: Array, cuts: Array, fresh: bool, mine: Array
) -> tuple[int, int]:
    """Note where each chunk starts, and stack the states that chunks start from: Cᵀ, with n as a last row.

    `states[0]` holds the initial state. Returns the number of chunks, and the place of the last state.
    """
    count, top, start = 0, 0, 0
    while start < len(k):
        fresh = fresh or (cuts.size > 0 and cuts[start])
        stop = chunks.chunk_end(cuts, start, min(start + mine.shape[1] - 1, len(k)))
        if stop < len(k) and not (cuts.size and cuts[stop]):
            before, after = states[top, :, : 0 if fresh else k.shape[1]], states[top + 1]
            written = mine[_WRITTEN, : stop - start, : k.shape[1]]
            decay = chunks.weigh_keys(written, k[start:stop], gates[:, start:stop])
            multiply(after[:-1], v[start:stop].T, written, before[:-1], decay, k[stop : stop + len(written)])
            chunks.next_normaliser(after[-1], before[-1], decay, written)
            top, fresh = top + 1, False
        starts[count], count, start = start, count + 1, stop
    starts[count] = len(k)
    return count, top


@inlined
def _through_read_out(mine: Array, size: int, gates: Array, query_scale: float, j: int) -> Any:
    """For the vector of queries at `j`, go from k·q and v·dh to the gradients of the scores and of their weights.

    The first row of the latter, for n, holds q·C·dh. The scores become what each query read of each value, and the
    weights become the gradients of their own logarithms. Returns how much each query read of the first state.
    """
    scores, weights = mine[_SCORES, : size + 1, :size], mine[_WEIGHTS, : size + 1, :size]
    d_scores = mine[_D_SCORES, : size + 1, :size]
    sums, floor = chunks.weigh_scores(scores, weights, gates, j), load(gates[FLOOR], j)
    factor, reach = chunks.read_out_factor(sums, floor, query_scale), load(weights[0], j)
    overlap = from_state = load(d_scores[0], j) * reach
    for key in range(1, size + 1):
        overlap += load(d_scores[key], j) * load(scores[key], j)
    slope = (sums * query_scale < 0 - floor) - (sums * query_scale > floor)
    d_sums = slope * overlap * factor * factor
    store(d_scores[0], j, d_sums * reach)
    store(weights[0], j, d_sums * load(scores[0], j) + from_state * factor)
    for key in range(1, size + 1):
        d_score, score = load(d_scores[key], j) * factor + d_sums, load(scores[key], j)
        store(d_scores[key], j, d_score * load(weights[key], j))
        store(weights[key], j, d_score * score)
        store(scores[key], j, score * factor)
    return reach * factor


@inlined
def _gate_gradients(di: Array, d_log_f: Array, d_logs: Array, d_to_end: Array) -> None:
    """From the gradients of the logarithms of the weights, at each query and at the last state, to those of the gates.

    Keep t stands in the weights from before t to t or later, so the first row of `d_logs` gathers the rows up to t.
    """
    before = 0.0
    for t in range(len(di)):
        before += d_to_end[t]
        crossing, own = splat(0), splat(0)
        for j in simd.vectors(di):
            gathered, row = load(d_logs[0], j), load(d_logs[t + 1], j)
            store(d_logs[0], j, gathered + row)
            crossing += where(lane_numbers(splat(j)) >= t, gathered, 0)
            own += row
        di[t], d_log_f[t] = d_to_end[t + 1] + total(own), before + total(crossing)


@kernel
def _backward(
    team: Team,
    exp_forget: bool,
    q: Floats4,
    k: Floats4,
    v: Floats4,
    i: Strided3,
    f: Strided3,
    lengths: Integers1,
    resets: Flags2,
    start_c: Floats4,
    start_n: Floats3,
    start_m: Floats2,
    dh: Floats4,
    d_final_c: Floats4,
    d_final_n: Floats3,
    dq: Floats4,
    dk: Floats4,
    dv: Floats4,
    di: Floats3,
    df: Floats3,
    d_start_c: Floats4,
    d_start_n: Floats3,
    d_start_m: Floats2,
    all_gates: Floats3,
    all_starts: Integers2,
    all_states: Floats4,
    d_memories: Floats3,
    rows: Floats4,
    columns: Floats3,
) -> None:
    """`di` and `df` are (B, H, T)."""
    batch, steps, heads, key_width = q.shape
    value_width, query_scale, rank = v.shape[3], 1 / math.sqrt(key_width), team[RANK]
    mine, starts, states = rows[rank], all_starts[rank], all_states[rank, :, :, :key_width]
    dc, dc_transposed, dn = d_memories[rank, :, :value_width], states[-1, :-1], states[-1, -1]
    for task in share(team, batch * heads):
        row, head = divmod(task, heads)
        length, cuts, given = length_of(lengths, row, steps), resets[row], start_c.size > 0
        m = start_m[row, head] if given else 0.0
        chunks.stabilise(all_gates[rank], i[row, :length, head], f[row, :, head], cuts, m, exp_forget)
        if given:
            copy_matrix(states[0, :-1], start_c[row, head].T)
            simd.copy(states[0, -1], start_n[row, head])
        count, top = _rebuild_states(
            states, starts, k[row, :length, head], v[row, :, head], all_gates[rank], cuts, not given, mine
        )

        feeds = d_final_c.size > 0 or d_final_n.size > 0  # Whether the chunk's last state has a gradient.
        simd.copy(dn, d_final_n[row, head])
        for unit in range(key_width):
            simd.copy(dc[unit], d_final_c[row, head, unit])
        for index in range(count - 1, -1, -1):
            now, size = slice(starts[index], starts[index + 1]), starts[index + 1] - starts[index]
            soon = slice(starts[max(index - 1, 0)], now.start)
            fresh = (index == 0 and not given) or (cuts.size > 0 and cuts[now.start])
            values, gates = v[row, now, head], all_gates[rank, :, now]
            d_queries, d_keys, d_values = dq[row, now, head], dk[row, now, head], dv[row, now, head]
            keys, written = mine[_KEYS, : size + 1, :key_width], mine[_WRITTEN, :size, :key_width]
            queries, d_out = mine[_QUERIES, :size, :key_width], mine[_D_OUT, :size, :value_width]
            scores, d_scores = mine[_SCORES, : size + 1, :size], mine[_D_SCORES, : size + 1, :size]
            query_columns, d_out_columns = columns[rank, :key_width, :size], columns[rank, key_width:, :size]
            d_to_end, state_reads = mine[_PER_STEP, 0, : size + 1], mine[_PER_STEP, 1, :size]
            simd.copy(keys[0], states[top, -1, : 0 if fresh else key_width])
            copy_matrix(keys[1:], k[row, now, head])
            copy_matrix(queries, q[row, now, head])
            copy_matrix(d_out, dh[row, now, head])

            # Through the last state, to the keys and values that it holds.
            simd.fill(d_to_end, 0)
            decay = 0.0
            if feeds:
                copy_matrix(dc_transposed, dc.T)
                decay = chunks.weigh_keys(written, keys[1:], gates)
                multiply(d_values, written, dc, None, 1, v[row, soon, head])
                multiply(d_keys, values, dc_transposed, dn, 1, k[row, soon, head])
                for t in range(size):
                    d_to_end[t + 1] = total(products(d_keys[t], written[t]))
                chunks.weigh_keys(d_keys, d_keys, gates)
                overlap = splat(0)
                for unit in range(0 if fresh else value_width + 1):
                    overlap += products(states[-1, unit], states[top, unit])
                d_to_end[0] = decay * total(overlap)

            # Through the outputs, to the scores and the first state.
            copy_matrix(query_columns, queries.T)
            copy_matrix(d_out_columns, d_out.T)
            multiply(scores, keys, query_columns, None, 1)
            multiply(d_scores[1:], values, d_out_columns, None, 1)
            simd.fill(d_scores[0], 0)
            if not fresh:
                multiply(d_queries, d_out, states[top, :-1], None, 1, q[row, soon, head])
                for t in range(size):
                    d_scores[0, t] = total(products(queries[t], d_queries[t]))
            for j in simd.vectors(state_reads):
                store(state_reads, j, _through_read_out(mine, size, gates, query_scale, j))
                chunks.scale_columns(query_columns, j, load(state_reads, j))
            if not fresh:
                for t in range(size):
                    simd.scale(d_queries[t], d_queries[t], state_reads[t])
                multiply(dc, query_columns, d_out, dc if feeds else dc[:0], decay, dh[row, soon, head])
                multiply(dn, d_scores[0], queries, dn if feeds else dn[:0], decay)

            # Through the scores.
            multiply(d_queries, d_scores.T, keys, d_queries[:0] if fresh else d_queries, 1, dq[row, soon, head])
            multiply(d_keys, d_scores[1:], queries, d_keys if feeds else d_keys[:0], 1, dk[row, soon, head])
            multiply(d_values, scores[1:], d_out, d_values if feeds else d_values[:0], 1, dv[row, soon, head])
            _gate_gradients(di[row, head, now], df[row, head, now], mine[_WEIGHTS, :, :size], d_to_end)
            feeds, top = not fresh, top - (not fresh)

        if given:
            simd.copy(d_start_n[row, head], dn if feeds else dn[:0])
            overlap = products(d_start_n[row, head], start_n[row, head])  # The state is c·exp(m) and n·exp(m).
            for unit in range(key_width):
                simd.copy(d_start_c[row, head, unit], dc[unit, : value_width if feeds else 0])
                overlap += products(d_start_c[row, head, unit], start_c[row, head, unit])
            d_start_m[row, head] = total(overlap) if feeds else 0
        for t in range(length, steps):
            di[row, head, t] = df[row, head, t] = 0
            for gradient in (dq, dk, dv):
                simd.fill(gradient[row, t, head], 0)
        if not exp_forget:
            d_log_f, forget = df[row, head, :length], all_gates[rank, 0, :length]
            for t in range(length):
                forget[t] = -f[row, t, head]
            for j in simd.vectors(forget):
                store(d_log_f, j, load(d_log_f, j) * simd.sigmoid(load(forget, j)))


def backward(
    planner: Planner,
    gradients: Sequence[View | None],
    tape: Sequence[View],
    needed: Sequence[bool],
    exp_forget: bool,
    q: View,
    k: View,
    v: View,
    i: View,
    f: View,
    lengths: View | None,
    resets: View | None,
    *state: View,
) -> Sequence[View | None]:
    (batch, steps, heads, key_width), value_width, empty = q.shape, v.shape[3], planner.empty
    threads, chunk = chunks.threads_and_chunk(planner, q, v, _CHUNK)
    d_vectors = empty(*q.shape), empty(*k.shape), empty(*v.shape)
    di, df = empty(batch, heads, steps), empty(batch, heads, steps)
    d_state = [empty(*field.shape) for field in state]
    scratch = (
        empty(threads, chunks.GATE_ROWS, padded(steps)),
        empty(threads, steps + 1, dtype=torch.int64),
        empty(threads, steps // chunk + 2, value_width + 1, padded(key_width)),  # The last holds the state's gradient.
        empty(threads, key_width, padded(value_width)),
        empty(threads, _MATRICES, chunk + 1, padded(max(chunk + 1, key_width, value_width))),
        empty(threads, key_width + value_width, chunk),
    )
    inputs = (q, k, v, i, f, lengths, resets, *(state or (None,) * 3))
    dh, d_final_c, d_final_n, _ = gradients
    incoming = dh or planner.zeros(*v.shape), d_final_c, d_final_n
    results = *d_vectors, di, df, *(d_state or (None,) * 3)
    planner.call(_backward, threads, exp_forget, *inputs, *incoming, *results, *scratch)
    return *d_vectors, di.mT, df.mT, None, None, *d_state
