"""mLSTM's backward pass. It stores nothing from the forward pass: one sweep rebuilds the state at each chunk's start,
and a second goes back through the chunks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.cpu.mlstm import chunks
from recurra.kernels.cpu.mlstm.chunks import FLOOR, FROM_START, TO_END
from recurra.kernels.cpu.products import copy_matrix, multiply
from recurra.kernels.cpu.runtime.frames import Flags2, Floats2, Floats3, Floats4, Integers1, Integers2, Strided3
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import empty, padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.simd import vectors as simd
from recurra.kernels.cpu.simd.vectors import Array, inlined, lane_numbers, load, products, splat, store, total, where
from recurra.kernels.cpu.tensors import length_of

# The matrices of a thread's scratch, each with a row for each step of a chunk.
_KEYS, _WRITTEN, _D_NUMERATOR, _SCORES, _WEIGHTS, _D_SCORES, _D_LOGS = range(_MATRICES := 7)


@inlined
def _rebuild_states(
    states: Array, starts: Array, k: Array, v: Array, all_gates: Array, cuts: Array, fresh: bool, mine: Array
) -> tuple[int, int]:
    """Note where each chunk starts, and stack the states that chunks start from: Cᵀ, with n as a last row.

    `states[0]` holds the initial state. Returns the number of chunks, and the place of the last state.
    """
    count, top, start = 0, 0, 0
    while start < len(k):
        fresh = fresh or (cuts.size > 0 and cuts[start])
        stop = chunks.chunk_end(cuts, start, min(start + mine.shape[1], len(k)))
        gates, written = all_gates[:, start:stop], mine[_WRITTEN, : stop - start, : k.shape[1]]
        chunks.span_chunk(gates)
        if stop < len(k) and not (cuts.size and cuts[stop]):
            before, after, decay = (
                states[top, : 0 if fresh else states.shape[1]],
                states[top + 1],
                gates[FROM_START, -1],
            )
            chunks.weigh_keys(written, k[start:stop], gates)
            multiply(after[:-1], v[start:stop].T, written, before[:-1], decay)
            simd.scale(after[-1], states[top, -1, : 0 if fresh else k.shape[1]], decay)
            chunks.add_rows(after[-1], written)
            top, fresh = top + 1, False
        starts[count], count, start = start, count + 1, stop
    starts[count] = len(k)
    return count, top


@inlined
def _gate_gradients(d_logs: Array, d_to_end: Array, d_from_start: Array, d_decay: float) -> None:
    """From the gradients of the logarithms of a chunk's weights to those of its gates, in place.

    `d_to_end` becomes the gradient of the input gates, and `d_from_start` that of the logarithms of the forget gates.
    Keep t stands in the weights from before t to t or later, so `d_to_end` gathers the later rows of `d_logs`.
    """
    for t in range(len(d_logs) - 1, -1, -1):
        d_decay += d_from_start[t]
        crossing = splat(0)
        for j in simd.vectors(d_to_end):
            column = load(d_to_end, j) + load(d_logs[t], j)
            store(d_to_end, j, column)
            crossing += where(lane_numbers(splat(j)) < t, column, 0)
        d_from_start[t] = d_decay + total(crossing)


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
            fresh = (index == 0 and not given) or (cuts.size > 0 and cuts[now.start])
            queries, values, gates = q[row, now, head], v[row, now, head], all_gates[rank, :, now]
            d_queries, d_keys, d_values = dq[row, now, head], dk[row, now, head], dv[row, now, head]
            keys, written = mine[_KEYS, :size, :key_width], mine[_WRITTEN, :size, :key_width]
            d_numerator = mine[_D_NUMERATOR, :size, :value_width]
            scores, weights = mine[_SCORES, :size, :size], mine[_WEIGHTS, :size, :size]
            d_scores, d_logs = mine[_D_SCORES, :size, :size], mine[_D_LOGS, :size, :size]
            d_from_start, d_to_end = df[row, head, now], di[row, head, now]
            c_transposed, n, decay = states[top, :-1], states[top, -1], gates[FROM_START, -1]

            # Through the last state, to the keys and values that it holds.
            copy_matrix(keys, k[row, now, head])
            simd.fill(d_to_end, 0)
            d_decay = 0.0
            if feeds:
                copy_matrix(dc_transposed, dc.T)
                chunks.weigh_keys(written, keys, gates)
                multiply(d_values, written, dc, None, 1)
                multiply(d_keys, values, dc_transposed, dn, 1)
                for t in range(size):
                    d_to_end[t] = total(products(d_keys[t], written[t]))
                    simd.scale(d_keys[t], d_keys[t], gates[TO_END, t])
                overlap = splat(0)
                for unit in range(0 if fresh else value_width + 1):
                    overlap += products(states[-1, unit], states[top, unit])
                d_decay = decay * total(overlap)

            # Through the outputs, to the scores and the first state.
            copy_matrix(columns[rank, :key_width, :size], keys.T)
            multiply(scores, queries, columns[rank], None, 1)
            chunks.weigh_scores(scores, weights, gates, query_scale)
            for t in range(size):
                simd.copy(d_numerator[t], dh[row, now.start + t, head])
            copy_matrix(columns[rank, :value_width, :size], values.T)
            multiply(d_scores, d_numerator, columns[rank], None, 1)
            if not fresh:
                multiply(d_queries, d_numerator, c_transposed, None, 1)
                simd.scale(dn, dn if feeds else dn[:0], decay)
            for t in range(size):
                reach = gates[FROM_START, t] * query_scale
                read = 0.0 if fresh else reach * total(products(queries[t], d_queries[t]))
                held = 0.0 if fresh else reach * total(products(queries[t], n))
                normaliser = held + chunks.row_total(scores[t], splat(0))
                inverse = chunks.inverse_divisor(normaliser, gates[FLOOR, t])
                d_normaliser = (read + total(products(d_scores[t], scores[t]))) * inverse * inverse
                d_normaliser *= 0.0 if abs(normaliser) <= gates[FLOOR, t] else -math.copysign(1.0, normaliser)
                for j in simd.vectors(scores[t]):
                    d_score = load(d_scores[t], j) * inverse + d_normaliser
                    store(d_logs[t], j, d_score * load(scores[t], j))
                    store(d_scores[t], j, d_score * load(weights[t], j))
                simd.scale(d_numerator[t], d_numerator[t], inverse)
                d_from_start[t] = read * inverse + held * d_normaliser
                if not fresh:
                    for j in simd.vectors(n):
                        store(d_queries[t], j, (load(d_queries[t], j) * inverse + load(n, j) * d_normaliser) * reach)
                    simd.scale(written[t], queries[t], reach)
                    simd.add_scaled(dn, written[t], d_normaliser)
            if not fresh:
                multiply(dc, written.T, d_numerator, dc if feeds else dc[:0], decay)

            # Through the scores.
            copy_matrix(written, queries)
            multiply(d_queries, d_scores, keys, d_queries[:0] if fresh else d_queries, 1)
            multiply(d_keys, d_scores.T, written, d_keys if feeds else d_keys[:0], 1)
            multiply(d_values, scores.T, d_numerator, d_values if feeds else d_values[:0], 1)
            _gate_gradients(d_logs, d_to_end, d_from_start, d_decay)
            feeds, top = not fresh, top - (not fresh)

        if given:
            d_start_m[row, head] = df[row, head, 0] if length else 0
            simd.copy(d_start_n[row, head], dn if feeds else dn[:0])
            for unit in range(key_width):
                simd.copy(d_start_c[row, head, unit], dc[unit, : value_width if feeds else 0])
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
    gradients: Sequence[Any],
    tape: Any,
    needed: Any,
    exp_forget: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    lengths: Any,
    resets: Any,
    *state: Any,
) -> Any:
    (batch, steps, heads, key_width), value_width = q.shape, v.shape[3]
    threads, chunk = chunks.plan(q, v)
    d_vectors = empty(*q.shape), empty(*k.shape), empty(*v.shape)
    d_gates = empty(batch, heads, steps), empty(batch, heads, steps)
    d_state = [empty(*field.shape) for field in state]
    scratch = (
        empty(threads, chunks.GATE_ROWS, padded(steps)),
        torch.empty(threads, steps + 1, dtype=torch.int64, device="cpu"),
        empty(threads, steps // chunk + 2, value_width + 1, padded(key_width)),  # The last holds the state's gradient.
        empty(threads, key_width, padded(value_width)),
        empty(threads, _MATRICES, chunk, padded(max(chunk, key_width, value_width))),
        empty(threads, max(key_width, value_width), chunk),
    )
    inputs = (q, k, v, i, f, lengths, resets, *(state or (None,) * 3))
    _backward(threads, exp_forget, *inputs, *gradients[:3], *d_vectors, *d_gates, *(d_state or (None,) * 3), *scratch)
    return *d_vectors, d_gates[0].mT, d_gates[1].mT, None, None, *d_state
