# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The scan of any cell, forward and backward. A program takes one head and 16 rows through time.

Every array ends in the axes (H, count, D), and a slot is an index into everything before `count`. A tile is the rows
by TILE units. If RESIDENT, a program has one tile, and its state and recurrent weights stay on chip. Otherwise it has
`tiles` of them, reads the weights at each step, and passes the state through `carried` (2, B, H, fields, D), whose
halves alternate so that one barrier a step is enough.
"""

import triton
import triton.language as tl

from recurra.kernels.gpu.arithmetic import maximum, minimum, product

ROWS = tl.constexpr(16)
_SIZES = ["batch", "steps", "heads", "reverse", "first", "last", "tiles"]


@triton.jit
def _load(array, slots, units, mask, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    first, mask = array + slots * (COUNT * WIDTH) + units, mask & (units < WIDTH)
    values = ()
    for index in tl.static_range(COUNT):
        values += (tl.load(first + index * WIDTH, mask, 0.0).to(tl.float32),)
    return values


@triton.jit
def _store(array, slots, units, mask, values, WIDTH: tl.constexpr):
    first, mask = array + slots * (len(values) * WIDTH) + units, mask & (units < WIDTH)
    for index in tl.static_range(len(values)):
        tl.store(first + index * WIDTH, values[index], mask)


@triton.jit
def _load_weights(weights, head, targets, sources, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """A tile of each term's matrix, oriented as `targets` and `sources` are."""
    first, mask = weights + (head * (COUNT * WIDTH) + targets) * WIDTH + sources, (targets < WIDTH) & (sources < WIDTH)
    matrices = ()
    for term in tl.static_range(COUNT):
        matrices += (tl.load(first + term * WIDTH * WIDTH, mask, 0.0),)
    return matrices


@triton.jit
def _constants(NUMBERS: tl.constexpr, TILE: tl.constexpr):
    values = ()
    for index in tl.static_range(len(NUMBERS)):
        values += (tl.full((ROWS, TILE), NUMBERS[index], tl.float32),)
    return values


@triton.jit
def _zeros(COUNT: tl.constexpr, TILE: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.full((ROWS, TILE), 0.0, tl.float32),)
    return values


@triton.jit
def _slice(values, START: tl.constexpr, COUNT: tl.constexpr):
    part = ()
    for index in tl.static_range(COUNT):
        part += (values[START + index],)
    return part


@triton.jit
def _add(left, right):
    sums = ()
    for index in tl.static_range(len(left)):
        sums += (left[index] + right[index],)
    return sums


@triton.jit
def _choose(mask, chosen, others):
    values = ()
    for index in tl.static_range(len(chosen)):
        values += (tl.where(mask, chosen[index], others[index]),)
    return values


@triton.jit
def _masked(mask, values):
    return [tl.where(mask, value, 0.0) for value in values]


@triton.jit
def _dropped(x, feedback_mask, slots, units, mask, WIDTH: tl.constexpr):
    if feedback_mask is not None:
        x *= _load(feedback_mask, slots, units, mask, 1, WIDTH)[0]
    return x


@triton.jit
def _spread(h, matrices, totals):
    """Add the output's product with each matrix to that term's total."""
    sums = ()
    for term in tl.static_range(len(matrices)):
        sums += (product(h.to(matrices[term].dtype), matrices[term], totals[term]),)
    return sums


@triton.jit
def _gather(gradients, matrices, total):
    """The transpose of `_spread`."""
    for term in tl.static_range(len(matrices)):
        total = product(gradients[term].to(matrices[term].dtype), matrices[term], total)
    return total


@triton.jit
def _place(lengths, batch, heads):
    """This program's head and, as columns, its rows, which of them exist, and their lengths."""
    program = tl.program_id(0).to(tl.int64)
    rows = program // heads * ROWS + tl.arange(0, ROWS)[:, None]
    return program % heads, rows, rows < batch, tl.load(lengths + rows, rows < batch, 0)


@triton.jit
def _visit(step, resets, rows, length, steps, reverse):
    """Which rows are real at the scan's `step`, which of them start afresh, and where that step lies in (B, T)."""
    real = tl.where(step < 0, length, step) < length
    fresh = tl.load(resets + rows * steps + step, real, 0) != 0
    return real, fresh, rows * steps + tl.where(real, tl.where(reverse != 0, length - 1 - step, step), step)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    inputs, input_bias, weights, recurrent_bias, unit_params, lengths, resets, carried, outputs, terms_tape, state_tape,
    masks, feedback_mask, batch, steps, heads, reverse, first, last, tiles,
    PROGRAM: tl.constexpr, INITIAL: tl.constexpr, INPUTS: tl.constexpr, RECURRENT: tl.constexpr, SUMMED: tl.constexpr,
    UNIT_PARAMS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, RESIDENT: tl.constexpr,
    PREFETCH: tl.constexpr, MASKS: tl.constexpr, SHOWN: tl.constexpr,
):  # fmt: skip
    """Take steps `first` to `last` − 1. The tapes, if given, get the terms and state that each step's update saw.

    The outputs are the first SHOWN fields of the state.
    """
    FIELDS: tl.constexpr = len(INITIAL)
    head, rows, exists, length = _place(lengths, batch, heads)
    units = tl.program_id(1) * tiles * TILE + tl.arange(0, TILE)[None, :]
    state = _load(carried, (first % 2 * batch + rows) * heads + head, units, exists, FIELDS, WIDTH)
    if RESIDENT and RECURRENT > 0:
        matrices = _load_weights(weights, head, units, tl.arange(0, TILE)[:, None], RECURRENT, WIDTH)

    for step in tl.range(first, last, num_stages=2 if PREFETCH else 1):
        real, fresh, position = _visit(step, resets, rows, length, steps, reverse)
        slots = position * heads + head
        before = (step % 2 * batch + rows) * heads + head
        for tile in range(1 if RESIDENT else tiles):
            own = units + tile * TILE
            if not RESIDENT:
                state = _load(carried, before, own, exists, FIELDS, WIDTH)
            state = _choose(fresh, _constants(INITIAL, TILE), state)
            terms = _load(inputs, slots, own, real, INPUTS, WIDTH)
            if input_bias is not None:
                terms = _add(terms, _load(input_bias, head, own, True, INPUTS, WIDTH))

            if RECURRENT > 0:
                recurrent = _zeros(RECURRENT, TILE)
                if RESIDENT:
                    h = _dropped(tl.where(own < WIDTH, state[0], 0.0), feedback_mask, slots, own, real, WIDTH)
                    recurrent = _spread(h, matrices, recurrent)
                else:
                    for start in range(0, WIDTH, DEPTH):
                        sources = start + tl.arange(0, DEPTH)
                        inside = sources[None, :] < WIDTH
                        h = tl.load(carried + before * FIELDS * WIDTH + sources[None, :], real & inside, 0.0)
                        part = _load_weights(weights, head, own, sources[:, None], RECURRENT, WIDTH)
                        h = tl.where(fresh & inside, INITIAL[0], h)
                        h = _dropped(h, feedback_mask, slots, sources[None, :], real, WIDTH)
                        recurrent = _spread(h, part, recurrent)
                if recurrent_bias is not None:
                    recurrent = _add(recurrent, _load(recurrent_bias, head, own, True, RECURRENT, WIDTH))
                terms = _add(terms, recurrent) if SUMMED else terms + recurrent

            if terms_tape is not None:
                _store(terms_tape, slots, own, real, terms, WIDTH)
                _store(state_tape, slots, own, exists, _masked(real, state), WIDTH)
            values = terms + state
            if UNIT_PARAMS > 0:
                values += _load(unit_params, head + 0 * rows, own, exists, UNIT_PARAMS, WIDTH)
            if MASKS > 0:
                values += _load(masks, slots, own, real, MASKS, WIDTH)
            state = _choose(real, PROGRAM(values), state)
            _store(outputs, slots, own, exists, _masked(real, _slice(state, 0, SHOWN)), WIDTH)
            if not RESIDENT:
                _store(carried, ((step + 1) % 2 * batch + rows) * heads + head, own, exists, state, WIDTH)
        if not RESIDENT:
            tl.debug_barrier()

    if RESIDENT:
        tl.debug_barrier()  # Threads may share elements, and this may be the half that they first read.
        _store(carried, (last % 2 * batch + rows) * heads + head, units, exists, state, WIDTH)


@triton.jit(do_not_specialize=_SIZES)
def backward(
    d_outputs, weights, unit_params, lengths, resets, terms_tape, state_tape, carried, d_inputs, d_recurrent, d_units,
    masks, feedback_mask, clip, batch, steps, heads, reverse, first, last, tiles,
    PROGRAM: tl.constexpr, INITIAL: tl.constexpr, INPUTS: tl.constexpr, RECURRENT: tl.constexpr, SUMMED: tl.constexpr,
    UNIT_PARAMS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, RESIDENT: tl.constexpr,
    PREFETCH: tl.constexpr, MASKS: tl.constexpr, SHOWN: tl.constexpr,
):  # fmt: skip
    """Take turns `first` to `last` − 1 of T + 1, carrying the state's gradient from the last step to the first.

    A turn begins by sending the later step's gradient back through the weights; the extra turn does only that.
    If SUMMED, `d_recurrent` is `d_inputs`.
    """
    FIELDS: tl.constexpr = len(INITIAL)
    TERMS: tl.constexpr = INPUTS if SUMMED else INPUTS + RECURRENT
    head, rows, exists, length = _place(lengths, batch, heads)
    units = tl.program_id(1) * tiles * TILE + tl.arange(0, TILE)[None, :]
    d_state = _load(carried, (first % 2 * batch + rows) * heads + head, units, exists, FIELDS, WIDTH)
    if RESIDENT and RECURRENT > 0:
        matrices = _load_weights(weights, head, tl.arange(0, TILE)[:, None], units, RECURRENT, WIDTH)
        d_later = _zeros(RECURRENT, TILE)

    for turn in tl.range(first, last, num_stages=2 if PREFETCH else 1):
        real, fresh, position = _visit(steps - 1 - turn, resets, rows, length, steps, reverse)
        later_real, later_fresh, later_position = _visit(steps - turn, resets, rows, length, steps, reverse)
        slots, later_slots, linked = position * heads + head, later_position * heads + head, later_real & ~later_fresh
        written = rows < tl.where(turn < steps, batch, 0)
        for tile in range(1 if RESIDENT else tiles):
            own = units + tile * TILE
            if not RESIDENT:
                d_state = _load(carried, (turn % 2 * batch + rows) * heads + head, own, exists, FIELDS, WIDTH)
            d_shown = _add(_slice(d_state, 0, SHOWN), _load(d_outputs, slots, own, real, SHOWN, WIDTH))
            d_h = d_shown[0]

            if RECURRENT > 0:
                fed_back = tl.full((ROWS, TILE), 0.0, tl.float32)
                if RESIDENT:
                    fed_back = _gather(d_later, matrices, fed_back)
                else:
                    for start in range(0, WIDTH, DEPTH):
                        targets = start + tl.arange(0, DEPTH)
                        later = _load(d_recurrent, later_slots, targets[None, :], linked, RECURRENT, WIDTH)
                        part = _load_weights(weights, head, targets[:, None], own, RECURRENT, WIDTH)
                        fed_back = _gather(later, part, fed_back)
                fed_back = _dropped(fed_back, feedback_mask, later_slots, own, linked, WIDTH)
                d_h += tl.where(linked, minimum(maximum(fed_back, -clip), clip), 0.0)
            d_new = (d_h,)
            if SHOWN > 1:
                d_new += _slice(d_shown, 1, SHOWN - 1)
            elif FIELDS > 1:
                d_new += _slice(d_state, 1, FIELDS - 1)

            values = _load(terms_tape, slots, own, real, TERMS, WIDTH)
            values += _load(state_tape, slots, own, real, FIELDS, WIDTH)
            if UNIT_PARAMS > 0:
                values += _load(unit_params, head + 0 * rows, own, exists, UNIT_PARAMS, WIDTH)
            if MASKS > 0:
                values += _load(masks, slots, own, real, MASKS, WIDTH)
            gradients = _masked(real & (own < WIDTH), PROGRAM(values + d_new))

            _store(d_inputs, slots, own, written, _slice(gradients, 0, INPUTS), WIDTH)
            if RECURRENT > 0 and not SUMMED:
                _store(d_recurrent, slots, own, written, _slice(gradients, INPUTS, RECURRENT), WIDTH)
            if UNIT_PARAMS > 0:
                _store(d_units, slots, own, written, _slice(gradients, TERMS + FIELDS, UNIT_PARAMS), WIDTH)
            d_state = _choose(real, _masked(~fresh, _slice(gradients, TERMS, FIELDS)), d_new)
            if not RESIDENT:
                _store(carried, ((turn + 1) % 2 * batch + rows) * heads + head, own, exists, d_state, WIDTH)
            elif RECURRENT > 0:
                d_later = _slice(gradients, TERMS - RECURRENT, RECURRENT)
        if not RESIDENT:
            tl.debug_barrier()

    if RESIDENT:
        tl.debug_barrier()
        _store(carried, (last % 2 * batch + rows) * heads + head, units, exists, d_state, WIDTH)
