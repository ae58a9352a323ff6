# mypy: allow-untyped-defs
"""The matrix work of chunked mLSTM. With C and n the state at a chunk's start, and ′ marking the next chunk's:

    C′ = keep C + (write k)ᵀ v          dC = keep dC′ + (recall q)ᵀ dh                       `accumulate`
    h  = mixing v + recall (q C)        dv = mixingᵀ dh + write (k dC′)                      `read`
                                        dq = d_products k + recall (dh Cᵀ) + n_recall n      `read`
                                        dk = d_productsᵀ q + write (v dC′ᵀ + dn′)            `read`

`weigh` supplies `mixing` (CHUNK, CHUNK) and `recall` (CHUNK,), both already divided by the normaliser, and in the
backward pass the gradients `d_products`, of q kᵀ, and `n_recall`, of q·n. A block is one chunk of one lane.
"""

import triton
import triton.language as tl

from recurra.kernels.gpu.arithmetic import product, scaled
from recurra.kernels.gpu.mlstm_equations import divisor, divisor_slope
from recurra.kernels.gpu.mlstm_gates import BAD_QUERY, CHUNK, PADDING, SOUND, segment_sums, tokens_of


@triton.jit
def _load_rows(array, rows, wanted, columns, WIDTH: tl.constexpr):
    return tl.load(array + rows[:, None] * WIDTH + columns[None, :], wanted[:, None] & (columns[None, :] < WIDTH), 0.0)


@triton.jit
def _load_memory(memories, index, keys, values, KEYS: tl.constexpr, VALUES: tl.constexpr):
    return _load_rows(memories, index * KEYS + keys, keys < KEYS, values, VALUES)


@triton.jit
def _store_memory(memories, index, keys, values, memory, KEYS: tl.constexpr, VALUES: tl.constexpr):
    inside = (keys[:, None] < KEYS) & (values[None, :] < VALUES)
    tl.store(memories + (index * KEYS + keys[:, None]) * VALUES + values[None, :], memory, inside)


@triton.jit(do_not_specialize=["steps", "heads"])
def accumulate(
    left, right, weights, n_weights, keeps, first_c, first_n, memories, normalisers, last_c, last_n, last_m,
    forward_memories, forward_normalisers, d_keeps,
    steps, heads, KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    """Carry one tile of a lane's state across the chunks, and store it as each chunk finds it.

    Given `d_keeps` it runs backward, and stores there the tile's share of the gradient of each log `keep`.
    """
    ACROSS: tl.constexpr = (VALUES + VALUE_TILE - 1) // VALUE_TILE
    TILES: tl.constexpr = (KEYS + KEY_TILE - 1) // KEY_TILE * ACROSS
    lane, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    keys = tile // ACROSS * KEY_TILE + tl.arange(0, KEY_TILE)
    values = tile % ACROSS * VALUE_TILE + tl.arange(0, VALUE_TILE)
    owns_n = tl.where(tile % ACROSS == 0, keys, KEYS) < KEYS  # The first tile of values also answers for n.
    chunks = (steps + CHUNK - 1) // CHUNK
    memory = _load_memory(first_c, lane, keys, values, KEYS, VALUES)
    normaliser = tl.load(first_n + lane * KEYS + keys, keys < KEYS, 0.0)
    for turn in range(chunks):
        chunk = turn if d_keeps is None else chunks - 1 - turn
        block = lane * chunks + chunk
        _store_memory(memories, block, keys, values, memory, KEYS, VALUES)
        tl.store(normalisers + block * KEYS + keys, normaliser, owns_n)
        keep = tl.load(keeps + block)
        if d_keeps is not None:
            c = _load_memory(forward_memories, block, keys, values, KEYS, VALUES).to(tl.float32)
            n = tl.load(forward_normalisers + block * KEYS + keys, owns_n, 0.0)
            tl.store(d_keeps + block * TILES + tile, scaled(tl.sum(tl.sum(memory * c, 1) + normaliser * n, 0), keep))

        places = block * CHUNK + tl.arange(0, CHUNK)
        weight, n_weight = tl.load(weights + places), tl.load(n_weights + places)
        tokens, exists = tokens_of(lane, chunk, steps, heads)
        used = exists & ((weight != 0) | (n_weight != 0))
        rows = _load_rows(left, tokens, used, keys, KEYS).to(tl.float32)
        weighted = tl.trans((rows * weight[:, None]).to(memories.dtype.element_ty))
        memory = product(weighted, _load_rows(right, tokens, used, values, VALUES), scaled(memory, keep))
        normaliser = scaled(normaliser, keep) + tl.sum(rows * n_weight[:, None], 0)
    if last_m is not None:
        m = tl.load(last_m + lane)
        memory, normaliser = tl.where(m != m, m, memory), tl.where(m != m, m, normaliser)
    _store_memory(last_c, lane, keys, values, memory, KEYS, VALUES)
    tl.store(last_n + lane * KEYS + keys, normaliser, owns_n)


@triton.jit(do_not_specialize=["steps", "heads"])
def weigh(
    q, k, v, memories, normalisers, log_inputs, log_forgets, stabilisers, carries, statuses, mixings, recalls,
    d_h, d_products, n_recalls, d_log_inputs, d_log_forgets,
    steps, heads, KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    """Score a block's steps against each other. Given `d_h`, also differentiate all that stays within the block."""
    SCALE: tl.constexpr = KEYS**-0.5
    block, chunks = tl.program_id(0).to(tl.int64), (steps + CHUNK - 1) // CHUNK
    tokens, exists = tokens_of(block // chunks, block % chunks, steps, heads)
    t = tl.arange(0, CHUNK)
    places = block * CHUNK + t
    square = places[:, None] * CHUNK + t[None, :]

    products, recalled = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK,), 0.0, tl.float32)
    for start in range(0, KEYS, KEY_TILE):
        keys = start + tl.arange(0, KEY_TILE)
        queries = _load_rows(q, tokens, exists, keys, KEYS)
        products = product(queries, tl.trans(_load_rows(k, tokens, exists, keys, KEYS)), products)
        n = tl.load(normalisers + block * KEYS + keys, keys < KEYS, 0.0)
        recalled += tl.sum(queries.to(tl.float32) * n[None, :], 1)

    m, carry = tl.load(stabilisers + places), tl.load(carries + places) * SCALE
    exponents = tl.load(log_inputs + places)[None, :] - m[:, None] + segment_sums(tl.load(log_forgets + places))
    weights = tl.where((tl.load(statuses + places) == SOUND)[:, None], tl.exp(exponents) * SCALE, 0.0)
    scores, recalled = scaled(products, weights), scaled(recalled, carry)
    normaliser = tl.sum(scores, 1) + recalled
    inverse = 1 / divisor(normaliser, tl.exp(-m))
    tl.store(mixings + square, scores * inverse[:, None])
    tl.store(recalls + places, carry * inverse)

    if d_h is not None:
        # dh·h is built from the same products as the terms that it cancels; a rounded h would leave them standing.
        overlaps, from_memory = tl.full((CHUNK, CHUNK), 0.0, tl.float32), tl.full((CHUNK,), 0.0, tl.float32)
        for offset in range(0, VALUES, VALUE_TILE):
            values = offset + tl.arange(0, VALUE_TILE)
            incoming = _load_rows(d_h, tokens, exists, values, VALUES)
            overlaps = product(incoming, tl.trans(_load_rows(v, tokens, exists, values, VALUES)), overlaps)
            found = tl.full((CHUNK, VALUE_TILE), 0.0, tl.float32)
            for start in range(0, KEYS, KEY_TILE):
                keys = start + tl.arange(0, KEY_TILE)
                memory = _load_memory(memories, block, keys, values, KEYS, VALUES)
                found = product(_load_rows(q, tokens, exists, keys, KEYS), memory, found)
            from_memory += tl.sum(found * incoming.to(tl.float32), 1)
        overlaps = tl.where(weights != 0, overlaps * inverse[:, None], 0.0)
        from_memory = scaled(from_memory, carry) * inverse
        slope = scaled(-inverse, divisor_slope(normaliser, tl.exp(-m)))
        d_normaliser = (tl.sum(scores * overlaps, 1) + from_memory) * slope
        d_scores = overlaps + d_normaliser[:, None]
        tl.store(d_products + square, scaled(d_scores, weights))
        tl.store(n_recalls + places, scaled(d_normaliser, carry))

        # A forget gate is in every weight from an earlier step to its own or a later one.
        d_exponents = scaled(d_scores, scores)
        onward = tl.cumsum(d_exponents, 0, reverse=True)
        d_carry = from_memory + scaled(d_normaliser, recalled)
        d_forget = tl.sum(tl.where(t[None, :] < t[:, None], onward, 0.0), 1) + tl.cumsum(d_carry, 0, reverse=True)
        tl.store(d_log_inputs + places, tl.sum(d_exponents, 0))
        tl.store(d_log_forgets + places, d_forget)


@triton.jit(do_not_specialize=["steps", "heads"])
def read(
    squares, mixed, weights, probes, memories, n_weights, normalisers, statuses, results, partners, d_log_weights,
    steps, heads, INNER: tl.constexpr, OUTER: tl.constexpr, INNER_TILE: tl.constexpr, OUTER_TILE: tl.constexpr,
    FROM_LATER: tl.constexpr,
):  # fmt: skip
    """One tile of a block of `results` = squares mixed + weights (probes memory) + n_weights normaliser.

    FROM_LATER transposes the squares. With `normalisers` the results lie along the keys, so the memory is transposed.
    With `partners`, `d_log_weights` gets each step's product of them with the tile's last two terms.
    """
    TILES: tl.constexpr = (OUTER + OUTER_TILE - 1) // OUTER_TILE
    block, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    chunks = (steps + CHUNK - 1) // CHUNK
    tokens, exists = tokens_of(block // chunks, block % chunks, steps, heads)
    t, outer = tl.arange(0, CHUNK), tile * OUTER_TILE + tl.arange(0, OUTER_TILE)
    places = block * CHUNK + t

    result = tl.full((CHUNK, OUTER_TILE), 0.0, tl.float32)
    for start in range(0, INNER, INNER_TILE):
        inner = start + tl.arange(0, INNER_TILE)
        if normalisers is None:
            memory = _load_memory(memories, block, inner, outer, INNER, OUTER)
        else:
            memory = tl.trans(_load_memory(memories, block, outer, inner, OUTER, INNER))
        result = product(_load_rows(probes, tokens, exists, inner, INNER), memory, result)
    weight = tl.load(weights + places)
    result = scaled(result, weight[:, None])
    if normalisers is not None:
        normaliser = tl.load(normalisers + block * OUTER + outer, outer < OUTER, 0.0)
        result += scaled(normaliser[None, :], tl.load(n_weights + places)[:, None])
    if partners is not None:
        partner = _load_rows(partners, tokens, exists & (weight != 0), outer, OUTER).to(tl.float32)
        tl.store(d_log_weights + places * TILES + tile, tl.sum(result * partner, 1))

    status, square = tl.load(statuses + places), tl.load(squares + places[:, None] * CHUNK + t[None, :])
    if FROM_LATER:
        result = product(tl.trans(square), _load_rows(mixed, tokens, status == SOUND, outer, OUTER), result)
    else:
        result = product(square, _load_rows(mixed, tokens, status <= BAD_QUERY, outer, OUTER), result)
    result = tl.where((status == SOUND)[:, None], result, tl.where(status == PADDING, 0.0, float("nan"))[:, None])
    tl.store(results + tokens[:, None] * OUTER + outer[None, :], result, exists[:, None] & (outer[None, :] < OUTER))
