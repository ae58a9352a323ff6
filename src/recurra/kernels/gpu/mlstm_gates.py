# mypy: allow-untyped-defs
"""From mLSTM's gates to the factors by which each step of a chunk reads, writes and forgets.

A lane is one head of one row. The arrays written here are (B·H, chunks, CHUNK), and `keep` is (B·H, chunks).
"""

import triton
import triton.language as tl

from recurra.kernels.gpu.arithmetic import INF, logsigmoid
from recurra.kernels.gpu.mlstm_equations import stabiliser

CHUNK = tl.constexpr(64)

# A step's status. In a matrix product 0 × NaN would reach other steps, so a step that holds NaN is left out of the
# products and gets NaN afterwards. A bad query spoils its own step; anything else taints the rest of the document.
SOUND, BAD_QUERY, TAINTED, PADDING = map(tl.constexpr, range(4))


@triton.jit
def tokens_of(lane, chunk, steps, heads):
    """The indices in (B, T, H) of a chunk's steps, and which of them exist."""
    time = chunk * CHUNK + tl.arange(0, CHUNK)
    return (lane // heads * steps + time) * heads + lane % heads, time < steps


@triton.jit
def segment_sums(log_f):
    """[t, s] is the sum of `log_f` after s and up to t, or −inf if s is later than t.

    Each is summed afresh: a difference of running sums would lose the steps after a very negative gate.
    """
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.where(t >= s, tl.cumsum(tl.where(t > s, log_f[:, None], 0.0), 0), -INF)


@triton.jit
def _last(x):
    return tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, x, 0), 0)


@triton.jit(do_not_specialize=["steps", "heads"])
def stabilise(
    input_gates, forget_gates, query_sums, source_sums, lengths, resets, first_m, last_m,
    log_inputs, log_forgets, stabilisers, carries, writes, statuses, keeps,
    steps, heads, EXP_FORGET: tl.constexpr,
):  # fmt: skip
    """Walk a lane's chunks in order. The sums are finite where q, and k and v, are; a tainted state has m = NaN.

    A step's `carry` scales what it reads from the chunk's first state and its `write` what it adds to the next
    chunk's; `keep` scales the one state into the other.
    """
    lane, chunks = tl.program_id(0).to(tl.int64), (steps + CHUNK - 1) // CHUNK
    t = tl.arange(0, CHUNK)
    length, m = tl.load(lengths + lane // heads), tl.load(first_m + lane)
    for chunk in range(chunks):
        tokens, _ = tokens_of(lane, chunk, steps, heads)
        real = chunk * CHUNK + t < length
        fresh = tl.load(resets + lane // heads * steps + chunk * CHUNK + t, real, 0) != 0
        i = tl.load(input_gates + tokens, real, -INF)
        log_f = tl.load(forget_gates + tokens, real, 0.0)
        if not EXP_FORGET:
            log_f = tl.where(real, logsigmoid(log_f), 0.0)

        bad = ~((tl.abs(tl.load(source_sums + tokens, real, 0.0)) < INF) & (i < INF) & (log_f < INF))
        document = tl.cumsum(fresh.to(tl.int32), 0)
        latest_bad = tl.max(tl.where(bad[None, :] & (t[None, :] <= t[:, None]), document[None, :], -1), 1)
        tainted = (latest_bad == document) | ~(tl.where(document == 0, m, 0.0) < INF)
        status = tl.where(tl.abs(tl.load(query_sums + tokens, real, 0.0)) < INF, SOUND, BAD_QUERY)
        status = tl.where(real, tl.where(tainted, TAINTED, status), PADDING)
        i, log_f = tl.where(tainted, -INF, i), tl.where(tainted, -INF, log_f)

        # The stabiliser that each step would have, were it the first.
        floor = tl.where(real, stabiliser(i, tl.where(fresh, log_f, -INF)), -INF)
        log_f = tl.where(fresh, -INF, log_f)
        segments = segment_sums(log_f)
        carried = tl.cumsum(log_f, 0) + tl.where(m < INF, m, 0.0)
        step_m = tl.maximum(carried, tl.max(segments + floor[None, :], 1))
        carry = tl.where(tainted, 0.0, tl.where(carried == step_m, 1.0, tl.exp(carried - step_m)))
        m = _last(step_m)
        to_end = tl.sum(tl.where(t[:, None] == CHUNK - 1, segments, 0.0), 0)
        write = tl.where((i > -INF) & (to_end > -INF), tl.exp(i - m + to_end), 0.0)
        m = tl.where(_last(tainted.to(tl.int32)) != 0, float("nan"), m)

        places = (lane * chunks + chunk) * CHUNK + t
        tl.store(log_inputs + places, i)
        tl.store(log_forgets + places, log_f)
        tl.store(stabilisers + places, tl.where(status == SOUND, step_m, 0.0))
        tl.store(carries + places, tl.where(status == SOUND, carry, 0.0))
        tl.store(writes + places, write)
        tl.store(statuses + places, status.to(tl.float32))
        tl.store(keeps + lane * chunks + chunk, _last(carry))
    tl.store(last_m + lane, m)
