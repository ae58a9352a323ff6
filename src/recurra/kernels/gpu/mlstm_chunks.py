# mypy: allow-untyped-defs
"""The matrix work of chunked mLSTM. With C and n the state at a chunk's start, and ′ marking the next chunk's:

    C′ = keep C + (write k)ᵀ v          dC = keep dC′ + (recall q)ᵀ dh                       `carry_memory`
    n′ = keep n + kᵀ write              dn = keep dn′ + qᵀ n_recall                          `carry_normaliser`
    h  = mixing v + recall (q C)        dv = mixingᵀ dh + write (k dC′)                      `read`
                                        dq = d_products k + recall (dh Cᵀ) + n_recall n      `read`
                                        dk = d_productsᵀ q + write (v dC′ᵀ + dn′)            `read`

`weigh` supplies `mixing` (CHUNK, CHUNK) and `recall` (CHUNK,), both already divided by the normaliser, and in the
backward pass the gradients `d_products`, of q kᵀ, and `n_recall`, of q·n. `mlstm_gates` explains the factors.
"""

import triton
import triton.language as tl

from recurra.kernels.gpu.arithmetic import INF, product, scaled
from recurra.kernels.gpu.mlstm_equations import divisor, divisor_slope
from recurra.kernels.gpu.mlstm_gates import BAD_QUERY, PADDING, SOUND, load_rows, tokens_of


@triton.jit
def _load_memory(memories, index, keys, values, KEYS: tl.constexpr, VALUES: tl.constexpr):
    return load_rows(memories + index * (KEYS * VALUES), keys, keys < KEYS, values, VALUES)


@triton.jit
def _store_memory(memories, index, keys, values, memory, KEYS: tl.constexpr, VALUES: tl.constexpr):
    inside = (keys[:, None] < KEYS) & (values[None, :] < VALUES)
    tl.store(memories + index * (KEYS * VALUES) + (keys[:, None] * VALUES + values[None, :]), memory, inside)


@triton.jit
def _segment_sums(decay, remainder, cut):
    """[t, s] is the sum of the log forget gates after s and up to t, or −inf if step t cannot see step s."""
    t, s = tl.arange(0, decay.shape[0])[:, None], tl.arange(0, decay.shape[0])[None, :]
    sums = (decay[:, None] - decay[None, :]) + (remainder[:, None] - remainder[None, :])
    return tl.where((s <= t) & (s >= cut[:, None]), sums, -INF)


@triton.jit
def _spoiled(field, last_m, lane):
    """The last state is NaN where its m is."""
    if last_m is not None:
        m = tl.load(last_m + lane)
        field = tl.where(m != m, m, field)
    return field


@triton.jit
def _chunk_tokens(lane, chunk, steps, heads, CHUNK: tl.constexpr):
    """As `tokens_of`, with the divisions where a loop over chunks can hoist them."""
    time = chunk * CHUNK + tl.arange(0, CHUNK)
    return lane // heads * steps * heads + lane % heads + time.to(tl.int64) * heads, time < steps


@triton.jit(do_not_specialize=["steps", "heads"])
def carry_memory(
    left, right, weights, keeps, first_c, memories, last_c, last_m, forward_memories, d_keeps, steps, heads,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Carry one tile of a lane's memory across the chunks, and store it as each chunk finds it.

    Given `forward_memories` it runs backward, and `d_keeps` gets each row's share of the gradient of `keep`.
    """
    ACROSS: tl.constexpr = (VALUES + VALUE_TILE - 1) // VALUE_TILE
    TILES: tl.constexpr = (KEYS + KEY_TILE - 1) // KEY_TILE * ACROSS
    lane, tile, chunks = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES, tl.cdiv(steps, CHUNK)
    keys = tile // ACROSS * KEY_TILE + tl.arange(0, KEY_TILE)
    values = tile % ACROSS * VALUE_TILE + tl.arange(0, VALUE_TILE)
    memory = tl.full((KEY_TILE, VALUE_TILE), 0.0, tl.float32)
    if first_c is not None:
        memory = _load_memory(first_c, lane, keys, values, KEYS, VALUES)
    for turn in range(chunks):
        chunk = turn if forward_memories is None else chunks - 1 - turn
        block = lane * chunks + chunk
        _store_memory(memories, block, keys, values, memory, KEYS, VALUES)
        if forward_memories is not None:
            shares = tl.sum(memory * _load_memory(forward_memories, block, keys, values, KEYS, VALUES), 1)
            tl.store(d_keeps + (block * ACROSS + tile % ACROSS) * KEYS + keys, shares, keys < KEYS)

        weight = tl.load(weights + block * CHUNK + tl.arange(0, CHUNK))
        tokens, exists = _chunk_tokens(lane, chunk, steps, heads, CHUNK)
        used = exists & (weight != 0)
        rows = tl.trans(load_rows(left, tokens, used, keys, KEYS))
        weighted = (rows * weight[None, :]).to(memories.dtype.element_ty)
        kept = scaled(memory, tl.load(keeps + block))
        memory = product(weighted, load_rows(right, tokens, used, values, VALUES), kept, PRECISION)
    if last_c is not None:
        _store_memory(last_c, lane, keys, values, _spoiled(memory, last_m, lane), KEYS, VALUES)


@triton.jit(do_not_specialize=["steps", "heads"])
def carry_normaliser(
    left, weights, keeps, first_n, normalisers, last_n, last_m, steps, heads,
    KEYS: tl.constexpr, KEY_TILE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The same for one tile of a lane's normaliser. Without `last_m` it runs backward."""
    lane, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(steps, CHUNK)
    keys = tl.program_id(1) * KEY_TILE + tl.arange(0, KEY_TILE)
    normaliser = tl.full((KEY_TILE,), 0.0, tl.float32)
    if first_n is not None:
        normaliser = tl.load(first_n + lane * KEYS + keys, keys < KEYS, 0.0)
    for turn in tl.range(chunks, num_stages=3):
        chunk = chunks - 1 - turn if last_m is None else turn
        block = lane * chunks + chunk
        tl.store(normalisers + block * KEYS + keys, normaliser, keys < KEYS)
        tokens, exists = _chunk_tokens(lane, chunk, steps, heads, CHUNK)
        rows = load_rows(left, tokens, exists, keys, KEYS)
        added = scaled(rows, tl.load(weights + block * CHUNK + tl.arange(0, CHUNK))[:, None])
        normaliser = scaled(normaliser, tl.load(keeps + block)) + tl.sum(added, 0)
    tl.store(last_n + lane * KEYS + keys, _spoiled(normaliser, last_m, lane), keys < KEYS)


@triton.jit(do_not_specialize=["steps", "heads"])
def probe(
    q, d_h, memories, results, steps, heads,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of values' share of dh·(q C).

    It is part of dh·h, which is built from the same products as the terms that it cancels. The rounded h of the forward
    pass would leave them standing.
    """
    TILES: tl.constexpr = (VALUES + VALUE_TILE - 1) // VALUE_TILE
    block, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    tokens, exists = tokens_of(block, steps, heads, CHUNK)
    values = tile * VALUE_TILE + tl.arange(0, VALUE_TILE)
    found = tl.full((CHUNK, VALUE_TILE), 0.0, tl.float32)
    for start in range(0, KEYS, KEY_TILE):
        keys = start + tl.arange(0, KEY_TILE)
        memory = _load_memory(memories, block, keys, values, KEYS, VALUES)
        found = product(load_rows(q, tokens, exists, keys, KEYS), memory, found, PRECISION)
    shares = tl.sum(found * load_rows(d_h, tokens, exists, values, VALUES), 1)
    tl.store(results + (block * TILES + tile) * CHUNK + tl.arange(0, CHUNK), shares)


@triton.jit(do_not_specialize=["steps", "heads"])
def weigh(
    q, k, v, normalisers, log_inputs, decays, remainders, cuts, stabilisers, carries, statuses, mixings, recalls,
    d_h, probed, d_products, n_recalls, d_sources, d_readers, d_carries, steps, heads,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr, PROBE_SHARES: tl.constexpr,
):  # fmt: skip
    """Score a block's steps against each other. Given `d_h`, also differentiate all that stays within the block."""
    SCALE: tl.constexpr = KEYS**-0.5
    block, t = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    tokens, exists = tokens_of(block, steps, heads, CHUNK)
    places, corner, square = block * CHUNK + t, block * (CHUNK * CHUNK), t[:, None] * CHUNK + t[None, :]

    products, recalled = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK,), 0.0, tl.float32)
    for start in range(0, KEYS, KEY_TILE):
        keys = start + tl.arange(0, KEY_TILE)
        queries = load_rows(q, tokens, exists, keys, KEYS)
        products = product(queries, tl.trans(load_rows(k, tokens, exists, keys, KEYS)), products, PRECISION)
        recalled += tl.sum(queries * tl.load(normalisers + block * KEYS + keys, keys < KEYS, 0.0)[None, :], 1)
    if d_h is not None:
        overlaps, from_memory = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK,), 0.0, tl.float32)
        for start in range(0, VALUES, VALUE_TILE):
            values = start + tl.arange(0, VALUE_TILE)
            incoming = load_rows(d_h, tokens, exists, values, VALUES)
            overlaps = product(incoming, tl.trans(load_rows(v, tokens, exists, values, VALUES)), overlaps, PRECISION)
        for share in range(PROBE_SHARES):
            from_memory += tl.load(probed + (block * PROBE_SHARES + share) * CHUNK + t)

    m, carry = tl.load(stabilisers + places), tl.load(carries + places) * SCALE
    # A cut beyond the chunk hides every step from one that is not sound.
    cut = tl.where(tl.load(statuses + places) == SOUND, tl.load(cuts + places), CHUNK)
    segments = _segment_sums(tl.load(decays + places), tl.load(remainders + places), cut)
    weights = tl.exp(tl.load(log_inputs + places)[None, :] - m[:, None] + segments) * SCALE
    scores, recalled = scaled(products, weights), scaled(recalled, carry)
    normaliser = tl.sum(scores, 1) + recalled
    inverse = 1 / divisor(normaliser, tl.exp(-m))
    tl.store(mixings + corner + square, scores * inverse[:, None])
    tl.store(recalls + places, carry * inverse)

    if d_h is not None:
        overlaps = tl.where(weights != 0, overlaps * inverse[:, None], 0.0)
        from_memory = scaled(from_memory, carry) * inverse
        slope = scaled(-inverse, divisor_slope(normaliser, tl.exp(-m)))
        d_normaliser = (tl.sum(scores * overlaps, 1) + from_memory) * slope
        d_scores = overlaps + d_normaliser[:, None]
        tl.store(d_products + corner + square, scaled(d_scores, weights))
        tl.store(n_recalls + places, scaled(d_normaliser, carry))
        d_exponents = scaled(d_scores, scores)
        tl.store(d_sources + places, tl.sum(d_exponents, 0))
        tl.store(d_readers + places, tl.sum(d_exponents, 1))
        tl.store(d_carries + places, from_memory + scaled(d_normaliser, recalled))


@triton.jit(do_not_specialize=["steps", "heads"])
def read(
    squares, mixed, weights, probes, memories, n_weights, normalisers, statuses, results, partners, d_log_weights,
    steps, heads, INNER: tl.constexpr, OUTER: tl.constexpr, INNER_TILE: tl.constexpr, OUTER_TILE: tl.constexpr,
    FROM_LATER: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of a block of `results` = squares mixed + weights (probes memory) + n_weights normaliser.

    FROM_LATER transposes the squares. With `normalisers` the results lie along the keys, so the memory is transposed.
    With `partners`, `d_log_weights` gets each step's product of them with the tile's last two terms.
    """
    TILES: tl.constexpr = (OUTER + OUTER_TILE - 1) // OUTER_TILE
    block, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    tokens, exists = tokens_of(block, steps, heads, CHUNK)
    t, outer = tl.arange(0, CHUNK), tile * OUTER_TILE + tl.arange(0, OUTER_TILE)
    places = block * CHUNK + t
    weight, status = tl.load(weights + places), tl.load(statuses + places)

    result = tl.full((CHUNK, OUTER_TILE), 0.0, tl.float32)
    for start in range(0, INNER, INNER_TILE):
        inner = start + tl.arange(0, INNER_TILE)
        if normalisers is None:
            memory = _load_memory(memories, block, inner, outer, INNER, OUTER)
        else:
            memory = tl.trans(_load_memory(memories, block, outer, inner, OUTER, INNER))
        result = product(load_rows(probes, tokens, exists, inner, INNER), memory, result, PRECISION)
    result = scaled(result, weight[:, None])
    if normalisers is not None:
        normaliser = tl.load(normalisers + block * OUTER + outer, outer < OUTER, 0.0)
        result += scaled(normaliser[None, :], tl.load(n_weights + places)[:, None])
    if partners is not None:
        partner = load_rows(partners, tokens, exists & (weight != 0), outer, OUTER)
        tl.store(d_log_weights + places * TILES + tile, tl.sum(result * partner, 1))

    square = tl.load(squares + block * (CHUNK * CHUNK) + (t[:, None] * CHUNK + t[None, :]))
    if FROM_LATER:
        result = product(tl.trans(square), load_rows(mixed, tokens, status == SOUND, outer, OUTER), result, PRECISION)
    else:
        result = product(square, load_rows(mixed, tokens, status <= BAD_QUERY, outer, OUTER), result, PRECISION)
    result = tl.where((status == SOUND)[:, None], result, tl.where(status == PADDING, 0.0, float("nan"))[:, None])
    tl.store(results + tokens[:, None] * OUTER + outer[None, :], result, exists[:, None] & (outer[None, :] < OUTER))
