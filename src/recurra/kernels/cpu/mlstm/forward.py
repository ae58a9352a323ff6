"""mLSTM's forward pass."""

import math
from collections.abc import Sequence

from recurra.kernels.cpu.copying import copy_matrix
from recurra.kernels.cpu.mlstm import chunks
from recurra.kernels.cpu.mlstm.chunks import FLOOR, corner
from recurra.kernels.cpu.padding import length_of
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import multiply
from recurra.kernels.cpu.runtime.frames import Flags2, Floats2, Floats3, Floats4, Integers1, Strided3
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.vectors import Array, copy, fill, inlined, load, products, splat, store, total, vectors

_CHUNK = 16
_VALUES, _KEYS, _SCORES, _WEIGHTS = range(_MATRICES := 4)  # A thread's scratch.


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
    query_scale, rank, chunk = 1 / math.sqrt(key_width), team[RANK], columns.shape[2]
    mine, n = rows[rank], rows[rank, _KEYS, 0, :key_width]
    for task in share(team, batch * heads):
        row, head = divmod(task, heads)
        length, cuts, fresh = length_of(lengths, row, steps), resets[row], not start_c.size
        c, m = start_c[row, head], 0.0 if fresh else start_m[row, head]
        m = chunks.stabilise(all_gates[rank], i[row, :length, head], f[row, :, head], cuts, m, exp_forget)
        final_m[row, head] = m
        copy(n, start_n[row, head])

        start = 0
        while start < length:
            if cuts.size and cuts[start]:
                fresh = True
                fill(n, 0)
            stop = chunks.chunk_end(cuts, start, min(start + chunk, length))
            size = _take_values(mine[_VALUES, :, : v.shape[3]], v[row, start:stop, head])
            now, soon, start = slice(start, start + size), slice(start + size, start + size + size), start + size
            values, keys = corner(mine[_VALUES], size, v.shape[3]), corner(mine[_KEYS], size + 1, key_width)
            scores, weights = corner(mine[_SCORES], size + 1, size), corner(mine[_WEIGHTS], size + 1, size)
            queries, out, gates = columns[rank, :, :size], h[row, now, head], all_gates[rank, :, now]

            copy_matrix(queries, q[row, now, head].T)
            copy_matrix(keys[1:], k[row, now, head])
            multiply(scores, keys, queries, None, 1, q[row, soon, head])
            for j in vectors(scores[0]):
                sums = chunks.weigh_scores(scores, weights, gates, j)
                factor = chunks.read_out_factor(sums, load(gates[FLOOR], j), query_scale)
                chunks.scale_columns(scores, j, factor)
                chunks.scale_columns(queries, j, factor * load(weights[0], j))
            if not fresh:
                multiply(out, queries.T, c, None, 1, k[row, soon, head])
            multiply(out, scores[1:].T, values, out[:0] if fresh else out, 1)

            if start == length or not (cuts.size and cuts[start]):
                decay = chunks.weigh_keys(keys[1:], keys[1:], gates)
                multiply(final_c[row, head], keys[1:].T, values, c[:0] if fresh else c, decay, v[row, soon, head])
                chunks.next_normaliser(n, n, decay, keys[1:])
                c, fresh = final_c[row, head], False

        copy(final_n[row, head], n)
        for t in range(length, steps):
            fill(h[row, t, head], 0)
        for unit in range(0 if length else key_width):
            copy(final_c[row, head, unit], c[unit])


def forward(
    planner: Planner,
    training: bool,
    exp_forget: bool,
    q: View,
    k: View,
    v: View,
    i: View,
    f: View,
    lengths: View | None,
    resets: View | None,
    *state: View,
) -> tuple[Sequence[View], Sequence[View]]:
    (batch, steps, heads, key_width), (threads, chunk) = q.shape, chunks.threads_and_chunk(planner, q, v, _CHUNK)
    h, start, shape = planner.empty(*v.shape), state or (None,) * 3, (batch, heads, key_width, v.shape[3])
    final = [planner.empty(*shape[:rank], may_overwrite=field) for field, rank in zip(start, (4, 3, 2), strict=True)]
    scratch = (
        planner.empty(threads, chunks.GATE_ROWS, padded(steps)),
        planner.empty(threads, _MATRICES, chunk + 1, padded(max(chunk, *shape[2:]))),
        planner.empty(threads, key_width, chunk),
    )
    planner.call(_forward, threads, exp_forget, q, k, v, i, f, lengths, resets, *start, h, *final, *scratch)
    return (h, *final), ()
