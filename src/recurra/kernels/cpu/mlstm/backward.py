"""mLSTM's backward pass. It stores nothing from the forward pass: one sweep rebuilds the state at each chunk's start,
and a second goes back through the chunks.

The stabiliser is a constant, so a chunk is a function of its q, k and v, the factors keep and write, and its first
state C, n. With s ≤ t among its steps, and a = 1/√Dk, the forward pass is

    W[s,t] = write[s] keep[s+1] … keep[t]     R[t] = keep[0] … keep[t]      the weights of step s, and of C and n, at t
    S[s,t] = W[s,t] k[s]·q[t]                 Sn[t] = R[t] n·q[t]           the scores
    z[t] = Sn[t] + Σs S[s,t]                  g[t] = a / divisor(a z[t])
    h[t] = g[t] (R[t] Cᵀq[t] + Σs S[s,t] v[s])
    C′ = D C + Σs E[s] k[s] v[s]ᵀ             n′ = D n + Σs E[s] k[s]       where D and E are R and W at the last step

Given dh, dC′ and dn′, the chain rule runs through these in five steps, each a function below. A weight is a product of
factors, so what is wanted is the gradient of its logarithm, ℓx = x dx, which no weight of 0 can spoil.

1. The last state.    dv[s] = E[s] dC′ᵀk[s]                     ℓE[s] = dk[s]·k[s]
                      dk[s] = E[s] (dC′v[s] + dn′)              ℓD = D (⟨dC′, C⟩ + dn′·n)

2. The read-out.      u[t] = R[t] q[t]ᵀC dh[t]                  dg[t] = u[t] + Σs S[s,t] v[s]·dh[t]
                      dz[t] = −divisor′(a z[t]) g[t]² dg[t]     dS[s,t] = g[t] v[s]·dh[t] + dz[t]
                      ℓW[s,t] = S[s,t] dS[s,t]                  ℓR[t] = Sn[t] dz[t] + g[t] u[t]

3. The first state.   dq[t] = g[t] R[t] C dh[t]                 dC = D dC′ + Σt g[t] R[t] q[t] dh[t]ᵀ
                                                                dn = D dn′ + Σt R[t] dz[t] q[t]

4. The scores.        dq[t] += R[t] dz[t] n + Σs W[s,t] dS[s,t] k[s]
                      dk[s] += Σt W[s,t] dS[s,t] q[t]           dv[s] += Σt g[t] S[s,t] dh[t]

5. The gates.         A gate gets the ℓ of every weight that it is a factor of:
                      di[s] = ℓE[s] + Σt ℓW[s,t]
                      d log f[r] = ℓD + Σ(s < r) ℓE[s] + Σ(t ≥ r) (ℓR[t] + Σ(s < r) ℓW[s,t])

dC and dn are then the dC′ and dn′ of the chunk before, unless a reset lies between. In the scratch, what concerns the
first state (n, R, Sn, ℓR, ℓD) is row 0, ahead of the rows for the steps s. A `soon` argument is only prefetched.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from recurra.kernels.cpu.copying import copy_matrix
from recurra.kernels.cpu.mlstm import chunks
from recurra.kernels.cpu.mlstm.chunks import FLOOR, corner
from recurra.kernels.cpu.padding import length_of
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import multiply
from recurra.kernels.cpu.runtime.frames import Flags2, Floats2, Floats3, Floats4, Integers1, Integers2, Strided3
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd import vectors as simd
from recurra.kernels.cpu.simd.vectors import (
    Array,
    inlined,
    lane_numbers,
    load,
    products,
    splat,
    spliced,
    store,
    total,
    where,
)

_CHUNK = 32
# The matrices of a thread's scratch.
_KEYS, _WRITTEN, _QUERIES, _D_OUT, _SCORES, _D_LOGS, _D_SCORES, _PER_STEP = range(_MATRICES := 8)


class _Chunk(NamedTuple):
    """The views that the steps share. Those from `keys` on are a thread's scratch."""

    gates: Array
    values: Array
    state: Array  # Cᵀ above n, or no rows if the chunk starts afresh.
    d_queries: Array
    d_keys: Array
    d_values: Array
    keys: Array  # n, then k.
    queries: Array
    d_out: Array
    query_columns: Array  # q as columns, and after step 2 g R q.
    scores: Array  # After step 2, g S.
    d_scores: Array  # After step 2, R dz and then W dS.
    d_logs: Array  # After step 2, ℓR and then ℓW.
    d_logs_at_end: Array  # ℓD and then ℓE.
    state_reads: Array  # After step 2, g R.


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
            written = corner(mine[_WRITTEN], stop - start, k.shape[1])
            decay = chunks.weigh_keys(written, k[start:stop], gates[:, start:stop])
            multiply(after[:-1], v[start:stop].T, written, before[:-1], decay, k[stop : stop + len(written)])
            chunks.next_normaliser(after[-1], before[-1], decay, written)
            top, fresh = top + 1, False
        starts[count], count, start = start, count + 1, stop
    starts[count] = len(k)
    return count, top


@spliced
def _through_last_state(
    chunk: _Chunk, dc: Array, d_state: Array, written: Array, k_soon: Array, v_soon: Array
) -> float:
    """Step 1. Returns D. The last row of `d_state` is dn′, and the rows above it get dC′ᵀ."""
    dc_transposed, d_keys = d_state[:-1], chunk.d_keys
    copy_matrix(dc_transposed, dc.T)
    decay = chunks.weigh_keys(written, chunk.keys[1:], chunk.gates)
    multiply(chunk.d_values, written, dc, None, 1, v_soon)
    multiply(d_keys, chunk.values, dc_transposed, d_state[-1], 1, k_soon)
    for s in range(len(written)):
        chunk.d_logs_at_end[s + 1] = total(products(d_keys[s], written[s]))
    chunks.weigh_keys(d_keys, d_keys, chunk.gates)
    overlap = splat(0)
    for unit in range(len(chunk.state)):
        overlap += products(d_state[unit], chunk.state[unit])
    chunk.d_logs_at_end[0] = decay * total(overlap)
    return decay


@spliced
def _form_products(chunk: _Chunk, d_out_columns: Array, q_soon: Array) -> None:
    """What step 2 starts from: k·q in `scores`, qᵀC dh above v·dh in `d_scores`, and C dh in `d_queries`."""
    copy_matrix(chunk.query_columns, chunk.queries.T)
    copy_matrix(d_out_columns, chunk.d_out.T)
    multiply(chunk.scores, chunk.keys, chunk.query_columns, None, 1)
    multiply(chunk.d_scores[1:], chunk.values, d_out_columns, None, 1)
    simd.fill(chunk.d_scores[0], 0)
    if len(chunk.state):
        multiply(chunk.d_queries, chunk.d_out, chunk.state[:-1], None, 1, q_soon)
        for t in range(len(chunk.queries)):
            chunk.d_scores[0, t] = total(products(chunk.queries[t], chunk.d_queries[t]))


@inlined
def _through_read_out(scores: Array, d_scores: Array, d_logs: Array, gates: Array, query_scale: float, j: int) -> Any:
    """Step 2, for the vector of queries at `j`. Returns g R. Until it has their gradients, `d_logs` holds R and W."""
    rows, size = scores.shape  # Told that the three have one shape, the compiler looks for the end of a row only once.
    d_scores, d_logs = corner(d_scores, rows, size), corner(d_logs, rows, size)
    sums, floor = chunks.weigh_scores(scores, d_logs, gates, j), load(gates[FLOOR], j)
    factor, reach = chunks.read_out_factor(sums, floor, query_scale), load(d_logs[0], j)
    d_factor = from_state = load(d_scores[0], j) * reach
    for key in range(1, rows):
        d_factor += load(d_scores[key], j) * load(scores[key], j)
    d_sums = 0 - chunks.divisor_slope(sums * query_scale, floor) * d_factor * factor * factor
    store(d_scores[0], j, d_sums * reach)
    store(d_logs[0], j, d_sums * load(scores[0], j) + from_state * factor)
    for key in range(1, rows):
        d_score, score = load(d_scores[key], j) * factor + d_sums, load(scores[key], j)
        store(d_scores[key], j, d_score * load(d_logs[key], j))
        store(d_logs[key], j, d_score * score)
        store(scores[key], j, score * factor)
    return reach * factor


@spliced
def _through_first_state(chunk: _Chunk, dc: Array, dn: Array, feeds: bool, decay: float, dh_soon: Array) -> None:
    """Step 3. `dc` and `dn` hold dC′ and dn′ if the last state `feeds` anything, and become dC and dn."""
    for t in range(len(chunk.queries)):
        d_query = chunk.d_queries[t]
        simd.scale(d_query, d_query, chunk.state_reads[t])
    multiply(dc, chunk.query_columns, chunk.d_out, dc if feeds else dc[:0], decay, dh_soon)
    multiply(dn, chunk.d_scores[0], chunk.queries, dn if feeds else dn[:0], decay)


@spliced
def _through_scores(chunk: _Chunk, feeds: bool, dq_soon: Array, dk_soon: Array, dv_soon: Array) -> None:
    """Step 4. It adds to what steps 1 and 3 wrote, if they ran."""
    dq, dk, dv = chunk.d_queries, chunk.d_keys, chunk.d_values
    multiply(dq, chunk.d_scores.T, chunk.keys, dq if len(chunk.state) else dq[:0], 1, dq_soon)
    multiply(dk, chunk.d_scores[1:], chunk.queries, dk if feeds else dk[:0], 1, dk_soon)
    multiply(dv, chunk.scores[1:], chunk.d_out, dv if feeds else dv[:0], 1, dv_soon)


@inlined
def _through_gates(di: Array, d_log_f: Array, d_logs: Array, d_logs_at_end: Array) -> None:
    """Step 5. The first row of `d_logs` gathers the rows of the steps before r."""
    d_logs = corner(d_logs, len(di) + 1, len(di))
    before, earlier = 0.0, d_logs[0]
    for r in range(len(di)):
        before += d_logs_at_end[r]
        crossing, own = splat(0), splat(0)
        for j in simd.vectors(di):
            gathered, row = load(earlier, j), load(d_logs[r + 1], j)
            store(earlier, j, gathered + row)
            crossing += where(lane_numbers(splat(j)) >= r, gathered, 0)
            own += row
        di[r], d_log_f[r] = d_logs_at_end[r + 1] + total(own), before + total(crossing)


@spliced
def _store_start_gradients(d_c: Array, d_n: Array, dc: Array, dn: Array, feeds: bool, c: Array, n: Array) -> float:
    """Copy out dC and dn, or zeros, and return the gradient of m: the true state is C·exp(m) and n·exp(m)."""
    simd.copy(d_n, dn if feeds else dn[:0])
    overlap = products(d_n, n)
    for unit in range(len(c)):
        simd.copy(d_c[unit], dc[unit, : c.shape[1] if feeds else 0])
        overlap += products(d_c[unit], c[unit])
    return total(overlap) if feeds else 0


@spliced
def _through_log_sigmoid(df: Array, f: Array, scratch: Array) -> None:
    """From the gradient of log σ(f) to that of f, in place."""
    for t in range(len(scratch)):
        scratch[t] = -f[t]
    for j in simd.vectors(scratch):
        store(df, j, load(df, j) * simd.sigmoid(load(scratch, j)))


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
    dc, d_state, dn = d_memories[rank, :, :value_width], states[-1], states[-1, -1]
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
            chunk = _Chunk(
                gates=all_gates[rank, :, now],
                values=v[row, now, head],
                state=corner(states[top], 0 if fresh else value_width + 1, key_width),
                d_queries=dq[row, now, head],
                d_keys=dk[row, now, head],
                d_values=dv[row, now, head],
                keys=corner(mine[_KEYS], size + 1, key_width),
                queries=corner(mine[_QUERIES], size, key_width),
                d_out=corner(mine[_D_OUT], size, value_width),
                query_columns=corner(columns[rank], key_width, size),
                scores=corner(mine[_SCORES], size + 1, size),
                d_scores=corner(mine[_D_SCORES], size + 1, size),
                d_logs=corner(mine[_D_LOGS], size + 1, size),
                d_logs_at_end=mine[_PER_STEP, 0, : size + 1],
                state_reads=mine[_PER_STEP, 1, :size],
            )
            simd.copy(chunk.keys[0], states[top, -1, : 0 if fresh else key_width])
            copy_matrix(chunk.keys[1:], k[row, now, head])
            copy_matrix(chunk.queries, q[row, now, head])
            copy_matrix(chunk.d_out, dh[row, now, head])
            simd.fill(chunk.d_logs_at_end, 0)

            decay = 0.0
            if feeds:
                written = corner(mine[_WRITTEN], size, key_width)
                decay = _through_last_state(chunk, dc, d_state, written, k[row, soon, head], v[row, soon, head])
            _form_products(chunk, columns[rank, key_width:, :size], q[row, soon, head])
            for j in simd.vectors(chunk.state_reads):
                reads = _through_read_out(chunk.scores, chunk.d_scores, chunk.d_logs, chunk.gates, query_scale, j)
                store(chunk.state_reads, j, reads)
                chunks.scale_columns(chunk.query_columns, j, reads)
            if not fresh:
                _through_first_state(chunk, dc, dn, feeds, decay, dh[row, soon, head])
            _through_scores(chunk, feeds, dq[row, soon, head], dk[row, soon, head], dv[row, soon, head])
            _through_gates(di[row, head, now], df[row, head, now], chunk.d_logs, chunk.d_logs_at_end)
            feeds, top = not fresh, top - (not fresh)

        if given:
            d_start_m[row, head] = _store_start_gradients(
                d_start_c[row, head], d_start_n[row, head], dc, dn, feeds, start_c[row, head], start_n[row, head]
            )
        for t in range(length, steps):
            di[row, head, t] = df[row, head, t] = 0
            for gradient in (dq, dk, dv):
                simd.fill(gradient[row, t, head], 0)
        if not exp_forget:
            _through_log_sigmoid(df[row, head, :length], f[row, :, head], all_gates[rank, 0, :length])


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
