# mypy: allow-untyped-defs
"""From mLSTM's gates to the factors by which each step of a chunk reads, writes and forgets, and back to gradients.

A lane is one head of one row, and a block is one chunk of one lane. The arrays of factors are (B·H, chunks, CHUNK).

A cut is a step that forgets everything. A step's `cut` is the place of the latest one in its chunk, or −1, and its
`decay` is the sum of the log forget gates since then. Weights are differences of decays, and one very negative gate
would swamp the rest, so a decay is held as two floats: its rounded value and the `remainder`.
"""

import triton
import triton.language as tl

from recurra.kernels.gpu.arithmetic import INF, logsigmoid, scaled, sigmoid
from recurra.kernels.gpu.mlstm_equations import stabiliser

# A step's status. In a matrix product 0 × NaN would reach other steps, so a step that holds NaN is left out of the
# products and gets NaN afterwards. A bad query spoils its own step; anything else taints the rest of the document.
SOUND, BAD_QUERY, TAINTED, PADDING = map(tl.constexpr, range(4))
# A log forget gate below this is a cut. It bounds the decays, so that two floats hold them to float32's precision.
CLOSED = tl.constexpr(-(2.0**20))


@triton.jit
def tokens_of(block, steps, heads, CHUNK: tl.constexpr):
    """The indices in (B, T, H) of a block's steps, and which of them exist."""
    chunks = tl.cdiv(steps, CHUNK)
    lane, time = block // chunks, block % chunks * CHUNK + tl.arange(0, CHUNK)
    return (lane // heads * steps + time) * heads + lane % heads, time < steps


@triton.jit
def load_rows(array, rows, wanted, columns, WIDTH: tl.constexpr):
    return tl.load(array + rows[:, None] * WIDTH + columns[None, :], wanted[:, None] & (columns[None, :] < WIDTH), 0.0)


@triton.jit
def _running(x, starts, MAXIMUM: tl.constexpr):
    """For each step, the sum or the maximum of `x` from its place in `starts` up to it, by doubling the reach.

    No step before the start takes part, not even in the rounding.
    """
    t = tl.arange(0, x.shape[0])
    for level in tl.static_range(8):
        if 2**level < x.shape[0]:
            earlier = tl.gather(x, tl.maximum(t - 2**level, 0), 0)
            x = tl.where(t - 2**level >= starts, tl.maximum(x, earlier) if MAXIMUM else x + earlier, x)
    return x


@triton.jit
def _latest(flags):
    """For each step, the place of the latest flag up to it, or −1."""
    return _running(tl.where(flags, tl.arange(0, flags.shape[0]), -1), 0, True)


@triton.jit
def _last(x):
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == x.shape[0] - 1, x, 0), 0)


@triton.jit
def _are_finite(array, tokens, real, WIDTH: tl.constexpr, TILE: tl.constexpr):
    zeros = tl.full((tokens.shape[0], TILE), 0.0, tl.float32)
    for start in range(0, WIDTH, TILE):
        zeros += 0 * load_rows(array, tokens, real, start + tl.arange(0, TILE), WIDTH).to(tl.float32)
    return tl.sum(zeros, 1) == 0


@triton.jit(do_not_specialize=["steps", "heads"])
def survey(
    q, k, v, input_gates, forget_gates, lengths, resets,
    log_inputs, decays, remainders, cuts, local_stabilisers, local_statuses, continuing,
    steps, heads, EXP_FORGET: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Work out all of a block that does not depend on the state. The stabiliser of a tainted step is NaN.

    A step is `continuing` if it belongs to the document that was under way when the chunk began.
    """
    block, chunks, t = tl.program_id(0).to(tl.int64), tl.cdiv(steps, CHUNK), tl.arange(0, CHUNK)
    row, time = block // chunks // heads, block % chunks * CHUNK + t
    tokens, _ = tokens_of(block, steps, heads, CHUNK)
    real = time < tl.load(lengths + row)
    fresh = tl.load(resets + row * steps + time, real, 0) != 0
    i = tl.load(input_gates + tokens, real, -INF)
    log_f = tl.load(forget_gates + tokens, real, 0.0)
    if not EXP_FORGET:
        log_f = tl.where(real, logsigmoid(log_f), 0.0)

    finite = _are_finite(k, tokens, real, KEYS, TILE) & _are_finite(v, tokens, real, VALUES, TILE)
    document = _latest(fresh)
    tainted = _latest(~(finite & (i < INF) & (log_f < INF))) >= tl.maximum(document, 0)
    i, log_f = tl.where(tainted, -INF, i), tl.where(tainted, -INF, log_f)
    status = tl.where(real, tl.where(_are_finite(q, tokens, real, KEYS, TILE), SOUND, BAD_QUERY), PADDING)

    cut = _latest(fresh | (log_f < CLOSED))
    start = tl.maximum(cut, 0)
    exact = _running(tl.where(t > cut, log_f, 0.0).to(tl.float64), start, False)
    decay = exact.to(tl.float32)
    remainder = (exact - decay.to(tl.float64)).to(tl.float32)
    # The stabiliser that each step would have, were it the first.
    floor = tl.where(real, stabiliser(i, tl.where(fresh, log_f, -INF)), -INF)
    local_m = (_running(floor.to(tl.float64) - exact, start, True) + exact).to(tl.float32)

    places = block * CHUNK + t
    tl.store(log_inputs + places, i)
    tl.store(decays + places, decay)
    tl.store(remainders + places, remainder)
    tl.store(cuts + places, cut.to(tl.float32))
    tl.store(local_stabilisers + places, tl.where(tainted, float("nan"), local_m))
    tl.store(local_statuses + places, status.to(tl.float32))
    tl.store(continuing + places, (document < 0).to(tl.float32))


@triton.jit(do_not_specialize=["chunks"])
def stabilise(
    log_inputs, decays, remainders, cuts, local_stabilisers, local_statuses, continuing,
    stabilisers, carries, writes, statuses, keeps, first_m, last_m, chunks, CHUNK: tl.constexpr,
):  # fmt: skip
    """Carry a lane's m across its chunks. A tainted state has m = NaN.

    A step's `carry` scales what it reads from the chunk's first state and its `write` what it adds to the next
    chunk's; `keep`, of which a block has one, scales the one state into the other.
    """
    lane, t = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    m = tl.load(first_m + lane)
    for chunk in tl.range(chunks, num_stages=3):
        block = lane * chunks + chunk
        places = block * CHUNK + t
        i, local_m = tl.load(log_inputs + places), tl.load(local_stabilisers + places)
        decay, remainder, cut = tl.load(decays + places), tl.load(remainders + places), tl.load(cuts + places)
        tainted = (local_m != local_m) | ~(tl.where(tl.load(continuing + places) != 0, m, 0.0) < INF)
        status = tl.load(local_statuses + places)
        status = tl.where(tainted & (status != PADDING), TAINTED, status)

        carried = tl.where(cut < 0, decay + m, -INF)
        step_m = tl.where(tainted, float("nan"), tl.maximum(carried, local_m))
        carry = tl.where(tainted, 0.0, tl.where(carried == step_m, 1.0, tl.exp(carried - step_m)))
        m = _last(step_m)
        to_end = (_last(decay) - decay) + (_last(remainder) - remainder)
        write = tl.where((i > -INF) & (t >= _last(cut)), tl.exp(i - m + to_end), 0.0)

        tl.store(stabilisers + places, tl.where(status == SOUND, step_m, 0.0))
        tl.store(carries + places, tl.where(status == SOUND, carry, 0.0))
        tl.store(writes + places, tl.where(m == m, write, 0.0))
        tl.store(statuses + places, status)
        tl.store(keeps + block, _last(carry))
    tl.store(last_m + lane, m)


@triton.jit
def _row_sums(array, rows, WIDTH: tl.constexpr, TILE: tl.constexpr):
    return tl.sum(load_rows(array, rows, rows >= 0, tl.arange(0, TILE), WIDTH), 1)


@triton.jit(do_not_specialize=["steps", "heads"])
def differentiate(
    forget_gates, cuts, statuses, keeps, d_sources, d_readers, d_carries, d_writes, d_keeps, d_i, d_f, d_m,
    steps, heads, EXP_FORGET: tl.constexpr, CHUNK: tl.constexpr, WRITE_SHARES: tl.constexpr, WRITE_TILE: tl.constexpr,
):  # fmt: skip
    """Gather the gradients of a block's gates from those of the logarithms of its weights.

    Within the chunk, `d_sources` and `d_readers` sum them by the step that is read and by the step that reads it.
    `d_writes` comes in shares that add up, and `d_keeps` is the gradient of `keep` itself.
    """
    block, chunks, t = tl.program_id(0).to(tl.int64), tl.cdiv(steps, CHUNK), tl.arange(0, CHUNK)
    tokens, exists = tokens_of(block, steps, heads, CHUNK)
    places = block * CHUNK + t
    d_source, d_write = tl.load(d_sources + places), _row_sums(d_writes, places, WRITE_SHARES, WRITE_TILE)

    # A forget gate is in every weight from an earlier step to its own or a later one, as far as the next cut.
    reaches = (t[None, :] >= t[:, None]) & (tl.load(cuts + places)[None, :] < t[:, None])
    within = tl.where(t[:, None] > 0, (tl.load(d_readers + places) - d_source)[None, :], 0.0)
    from_later = tl.where(reaches, within + tl.load(d_carries + places)[None, :], 0.0)
    d_log_f = tl.sum(from_later + tl.where(t[None, :] < t[:, None], d_write[None, :], 0.0), 1)
    d_log_f += scaled(tl.load(d_keeps + block), tl.load(keeps + block))

    status = tl.load(statuses + places)
    unsound = tl.where(status == PADDING, 0.0, float("nan"))
    # The first m enters only through its sum with the first log forget gate, even in a row that is all padding.
    first_step = block % chunks + t == 0
    tl.store(d_m + block // chunks + 0 * t, d_log_f + tl.where(status == SOUND, 0.0, unsound), first_step)
    if not EXP_FORGET:
        d_log_f *= sigmoid(-tl.load(forget_gates + tokens, exists, 0.0))
    tl.store(d_i + tokens, tl.where(status == SOUND, d_source + d_write, unsound), exists)
    tl.store(d_f + tokens, tl.where(status == SOUND, d_log_f, unsound), exists)
