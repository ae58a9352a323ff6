"""mLSTM's forward pass."""

import math
from typing import Any

from torch import Tensor

from recurra.kernels.cpu.mlstm import chunks
from recurra.kernels.cpu.mlstm.chunks import FLOOR, FROM_START
from recurra.kernels.cpu.products import copy_matrix, multiply
from recurra.kernels.cpu.runtime.frames import Flags2, Floats2, Floats3, Floats4, Integers1, Strided3
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import empty, next_state, padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.simd.vectors import Array, fill, inlined, load, products, scale, splat, store, total, vectors
from recurra.kernels.cpu.tensors import length_of, like


@inlined
def _take_values(values: Array, v: Array) -> int:
    """Copy `v`, and return how many steps can share a chunk: in a product, 0 × NaN would reach earlier steps."""
    poison = splat(0)
    for t in range(len(v)):
        for j in vectors(v[t]):
            store(values[t], j, load(v[t], j))
            poison += load(v[t], j) * 0
    if total(poison) != 0:
        for t in range(len(v)):
            if math.isnan(total(products(v[t], v[t]) * 0)):
                return t or len(v)
    return len(v)


@kernel
def _forward(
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
    h: Floats4,
    final_c: Floats4,
    final_n: Floats3,
    final_m: Floats2,
    all_gates: Floats3,
    rows: Floats4,
    columns: Floats3,
) -> None:
    batch, steps, heads, key_width = q.shape
    query_scale, mine = 1 / math.sqrt(key_width), rows[team[RANK]]
    for task in share(team, batch * heads):
        row, head = divmod(task, heads)
        length, cuts, fresh = length_of(lengths, row, steps), resets[row], not start_c.size
        c, n = start_c[row, head], start_n[row, head]
        m = 0.0 if fresh else start_m[row, head]
        final_m[row, head] = chunks.stabilise(
            all_gates[team[RANK]], i[row, :length, head], f[row, :, head], cuts, m, exp_forget
        )

        start = 0
        while start < length:
            fresh = fresh or (cuts.size > 0 and cuts[start])
            stop = chunks.chunk_end(cuts, start, min(start + mine.shape[1], length))
            size = _take_values(mine[0, :, : v.shape[3]], v[row, start:stop, head])
            now = slice(start, start + size)
            values, scaled, scores = mine[0, :size, : v.shape[3]], mine[1, :size, :key_width], mine[2, :size, :size]
            queries, keys, out, gates = (
                q[row, now, head],
                k[row, now, head],
                h[row, now, head],
                all_gates[team[RANK], :, now],
            )
            start += size

            chunks.span_chunk(gates)
            copy_matrix(columns[team[RANK], :, :size], keys.T)
            multiply(scores, queries, columns[team[RANK]], None, 1)
            chunks.weigh_scores(scores, scores[:0], gates, query_scale)
            for t in range(size):
                reach = gates[FROM_START, t] * query_scale
                normaliser = chunks.row_total(scores[t], splat(0) if fresh else products(queries[t], n) * reach)
                inverse = chunks.inverse_divisor(normaliser, gates[FLOOR, t])
                scale(scores[t], scores[t], inverse)
                scale(scaled[t], queries[t], reach * inverse)
            multiply(out, scores, values, None, 1)
            if not fresh:
                multiply(out, scaled, c, out, 1)

            if start == length or not (cuts.size and cuts[start]):
                decay = gates[FROM_START, size - 1]
                chunks.weigh_keys(scaled, keys, gates)
                multiply(final_c[row, head], scaled.T, values, c[:0] if fresh else c, decay)
                scale(final_n[row, head], n[:0] if fresh else n, decay)
                c, n, fresh = final_c[row, head], final_n[row, head], False
                chunks.add_rows(n, scaled)

        for t in range(length, steps):
            fill(h[row, t, head], 0)
        if length == 0:
            scale(final_n[row, head], n, 1)
            for unit in range(key_width):
                scale(final_c[row, head, unit], c[unit], 1)


def forward(
    training: bool,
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
    (batch, steps, heads, key_width), (threads, chunk) = q.shape, chunks.plan(q, v)
    h, state, shape = empty(*v.shape), state or (None,) * 3, (batch, heads, key_width, v.shape[3])
    final = [next_state(field, *shape[:rank]) for field, rank in zip(state, (4, 3, 2), strict=True)]
    scratch = (
        empty(threads, chunks.GATE_ROWS, padded(steps)),
        empty(threads, 3, chunk, padded(max(chunk, *shape[2:]))),
        empty(threads, key_width, chunk),
    )
    _forward(threads, exp_forget, q, k, v, i, f, lengths, resets, *state, h, *final, *scratch)
    return (like(h, q), *final), ()
