# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The scan of any cell, forward and backward. A program takes 16 rows by TILE units of one head through time.

Every array ends in the axes (H, count, D), and a slot is an index into everything before `count`. The state stays on
chip, and passes from one launch to the next through `carried` (2, B, H, fields, D). `scan_tiling` explains WHOLE, HELD,
SLICES, DEPTH and STAGES.

The programs that share a head and rows are a group. Unless WHOLE, each needs what the others found in the step before:
the output, which goes through `carried`, whose halves alternate so that one barrier a step is enough, or the gradient
of the recurrent terms. A group's barrier is its count of `arrivals`.
"""

import triton
import triton.language as tl

from recurra.kernels.gpu import scan_tiling
from recurra.kernels.gpu.arithmetic import maximum, minimum, product

ROWS, PARTS_AT_ONCE = tl.constexpr(scan_tiling.ROWS), tl.constexpr(scan_tiling.PARTS_AT_ONCE)
COUNTER_STRIDE = tl.constexpr(16)  # Each group's count has a cache line to itself.
_SIZES = ["batch", "steps", "heads", "reverse", "first", "last", "first_group"]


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
def _zeros(COUNT: tl.constexpr, TILE: tl.constexpr, SLICES: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.full((ROWS, TILE) if SLICES == 1 else (SLICES, ROWS, TILE), 0.0, tl.float32),)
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
def _spread(h, matrices, totals, PRECISION: tl.constexpr):
    """Add the output's product with each matrix to that term's total."""
    sums = ()
    for term in tl.static_range(len(matrices)):
        sums += (product(h.to(matrices[term].dtype), matrices[term], totals[term], PRECISION),)
    return sums


@triton.jit
def _gather(gradients, matrices, total, PRECISION: tl.constexpr):
    """The transpose of `_spread`."""
    for term in tl.static_range(len(matrices)):
        total = product(gradients[term].to(matrices[term].dtype), matrices[term], total, PRECISION)
    return total


@triton.jit
def _inner_units(part, SLICES: tl.constexpr, DEPTH: tl.constexpr):
    """The units that one part of a product sums over, shaped for its left operand and for its right."""
    if SLICES == 1:
        units = part * DEPTH + tl.arange(0, DEPTH)
        across, down = units[None, :], units[:, None]
    else:
        units = (part * SLICES + tl.arange(0, SLICES)[:, None]) * DEPTH + tl.arange(0, DEPTH)[None, :]
        across, down = units[:, None, :], units[:, :, None]
    return across, down


@triton.jit
def _add_halves(x):
    """Sum over all the axes after the first two, each of which has two elements."""
    if len(x.shape) > 2:
        left, right = tl.split(x)
        x = _add_halves(left) + _add_halves(right)
    return x


@triton.jit
def _join_slices(total):
    """Each warp has a slice. `tl.sum` would leave all of them with all of the result, to repeat the work on it."""
    if len(total.shape) == 3:
        total = _add_halves(tl.reshape(tl.permute(total, (1, 2, 0)), (ROWS, total.shape[2], 2, 2, 2)))
    return total


@triton.jit
def _arrive(counter):
    tl.debug_barrier()  # One thread signals for all.
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def _wait(counter, rounds):
    """Until all the group's programs have arrived `rounds` times."""
    while tl.atomic_add(counter, 0, sem="acquire") < rounds.to(tl.int64) * tl.num_programs(1):
        pass


@triton.jit
def _place(group, lengths, batch, heads):
    """A group's head and, as columns, its rows, which of them exist, and their lengths."""
    rows = group // heads * ROWS + tl.arange(0, ROWS)[:, None]
    return group % heads, rows, rows < batch, tl.load(lengths + rows, rows < batch, 0).to(tl.int32)


@triton.jit
def _visit(step, resets, rows, length, steps, reverse):
    """Which rows are real at the scan's `step`, which of them start afresh, and where that step lies in (B, T)."""
    real = tl.where(step < 0, length, step) < length
    fresh = tl.load(resets + rows * steps + step, real, 0) != 0
    return real, fresh, rows * steps + tl.where(real, tl.where(reverse != 0, length - 1 - step, step), step)


@triton.jit
def _shared_output(outputs, across, real, fresh, feedback_mask, slots, INITIAL: tl.constexpr, WIDTH: tl.constexpr):
    """The units `across` of the group's last output, as the recurrent weights see them."""
    h = tl.load(outputs + across, real & (across < WIDTH), 0.0)
    return _dropped(tl.where(fresh & (across < WIDTH), INITIAL, h), feedback_mask, slots, across, real, WIDTH)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    carried, inputs, input_bias, weights, recurrent_bias, unit_params, lengths, resets, outputs, terms_tape, state_tape,
    masks, feedback_mask, arrivals, batch, steps, heads, reverse, first, last, first_group,
    PROGRAM: tl.constexpr, INITIAL: tl.constexpr, INPUTS: tl.constexpr, RECURRENT: tl.constexpr, SUMMED: tl.constexpr,
    UNIT_PARAMS: tl.constexpr, MASKS: tl.constexpr, SHOWN: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    TILE: tl.constexpr, WHOLE: tl.constexpr, HELD: tl.constexpr, SLICES: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Take steps `first` to `last` − 1. The tapes, if given, get the terms and state that each step's update saw.

    The outputs are the first SHOWN fields of the state.
    """
    FIELDS: tl.constexpr = len(INITIAL)
    PARTS: tl.constexpr = (WIDTH + SLICES * DEPTH - 1) // (SLICES * DEPTH)
    group = first_group + tl.program_id(0).to(tl.int64)
    head, rows, exists, length = _place(group, lengths, batch, heads)
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    state = _load(carried, (first % 2 * batch + rows) * heads + head, units, exists, FIELDS, WIDTH)
    if input_bias is not None:
        input_biases = _load(input_bias, head, units, True, INPUTS, WIDTH)
    if recurrent_bias is not None:
        recurrent_biases = _load(recurrent_bias, head, units, True, RECURRENT, WIDTH)
    if UNIT_PARAMS > 0:
        parameters = _load(unit_params, head + 0 * rows, units, exists, UNIT_PARAMS, WIDTH)
    if WHOLE and RECURRENT > 0:
        matrices = _load_weights(weights, head, units, tl.arange(0, TILE)[:, None], RECURRENT, WIDTH)
    elif HELD and RECURRENT > 0:
        matrices = ()
        for part in tl.static_range(PARTS):
            matrices += _load_weights(weights, head, units, _inner_units(part, SLICES, DEPTH)[1], RECURRENT, WIDTH)

    for step in tl.range(first, last, num_stages=STAGES):
        real, fresh, position = _visit(step, resets, rows, length, steps, reverse)
        slots = position * heads + head
        terms = _load(inputs, slots, units, real, INPUTS, WIDTH)
        state = _choose(fresh, _constants(INITIAL, TILE), state)

        if RECURRENT > 0:
            recurrent = _zeros(RECURRENT, TILE, SLICES)
            if WHOLE:
                h = _dropped(tl.where(units < WIDTH, state[0], 0.0), feedback_mask, slots, units, real, WIDTH)
                recurrent = _spread(h, matrices, recurrent, PRECISION)
            else:
                shared = carried + ((step % 2 * batch + rows) * heads + head) * (FIELDS * WIDTH)
                _wait(arrivals + group * COUNTER_STRIDE, step - first)
                if HELD:
                    parts = ()  # All the loads go first, so that their latencies overlap.
                    for part in tl.static_range(PARTS):
                        across = _inner_units(part, SLICES, DEPTH)[0]
                        parts += (_shared_output(shared, across, real, fresh, feedback_mask, slots, INITIAL[0], WIDTH),)
                    for part in tl.static_range(PARTS):
                        recurrent = _spread(
                            parts[part], _slice(matrices, part * RECURRENT, RECURRENT), recurrent, PRECISION
                        )
                else:
                    for part in range(PARTS):
                        across, down = _inner_units(part, SLICES, DEPTH)
                        h = _shared_output(shared, across, real, fresh, feedback_mask, slots, INITIAL[0], WIDTH)
                        streamed = _load_weights(weights, head, units, down, RECURRENT, WIDTH)
                        recurrent = _spread(h, streamed, recurrent, PRECISION)
            sums = ()
            for term in tl.static_range(RECURRENT):
                sums += (_join_slices(recurrent[term]),)
            if recurrent_bias is not None:
                sums = _add(sums, recurrent_biases)
        if input_bias is not None:
            terms = _add(terms, input_biases)
        if RECURRENT > 0:
            terms = _add(terms, sums) if SUMMED else terms + sums

        values = terms + state
        if UNIT_PARAMS > 0:
            values += parameters
        if MASKS > 0:
            values += _load(masks, slots, units, real, MASKS, WIDTH)
        earlier, state = state, _choose(real, PROGRAM(values), state)
        if not WHOLE:
            following = (((step + 1) % 2 * batch + rows) * heads + head) * FIELDS
            _store(carried, following, units, exists, (state[0],), WIDTH)
            _arrive(arrivals + group * COUNTER_STRIDE)
        _store(outputs, slots, units, exists, _masked(real, _slice(state, 0, SHOWN)), WIDTH)
        if terms_tape is not None:
            _store(terms_tape, slots, units, real, terms, WIDTH)
            _store(state_tape, slots, units, exists, _masked(real, earlier), WIDTH)

    tl.debug_barrier()  # Threads may share elements, and this may be the half that they first read.
    _store(carried, (last % 2 * batch + rows) * heads + head, units, exists, state, WIDTH)


@triton.jit(do_not_specialize=_SIZES)
def backward(
    carried, d_outputs, weights, unit_params, lengths, resets, terms_tape, state_tape, d_inputs, d_recurrent, d_units,
    masks, feedback_mask, arrivals, clip, batch, steps, heads, reverse, first, last, first_group,
    PROGRAM: tl.constexpr, INITIAL: tl.constexpr, INPUTS: tl.constexpr, RECURRENT: tl.constexpr, SUMMED: tl.constexpr,
    UNIT_PARAMS: tl.constexpr, MASKS: tl.constexpr, SHOWN: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    TILE: tl.constexpr, WHOLE: tl.constexpr, HELD: tl.constexpr, SLICES: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Take turns `first` to `last` − 1 of T + 1, carrying the state's gradient from the last step to the first.

    A turn begins by sending the later step's gradient back through the weights; the extra turn does only that.
    If SUMMED, `d_recurrent` is `d_inputs`.
    """
    FIELDS: tl.constexpr = len(INITIAL)
    TERMS: tl.constexpr = INPUTS if SUMMED else INPUTS + RECURRENT
    PARTS: tl.constexpr = (WIDTH + SLICES * DEPTH - 1) // (SLICES * DEPTH)
    group = first_group + tl.program_id(0).to(tl.int64)
    head, rows, exists, length = _place(group, lengths, batch, heads)
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    d_state = _load(carried, (first % 2 * batch + rows) * heads + head, units, exists, FIELDS, WIDTH)
    if UNIT_PARAMS > 0:
        parameters = _load(unit_params, head + 0 * rows, units, exists, UNIT_PARAMS, WIDTH)
    if WHOLE and RECURRENT > 0:
        matrices = _load_weights(weights, head, tl.arange(0, TILE)[:, None], units, RECURRENT, WIDTH)
        d_later = _zeros(RECURRENT, TILE, 1)
    elif HELD and RECURRENT > 0:
        matrices = ()
        for part in tl.static_range(PARTS):
            matrices += _load_weights(weights, head, _inner_units(part, SLICES, DEPTH)[1], units, RECURRENT, WIDTH)

    for turn in tl.range(first, last, num_stages=STAGES):
        real, fresh, position = _visit(steps - 1 - turn, resets, rows, length, steps, reverse)
        later_real, later_fresh, later_position = _visit(steps - turn, resets, rows, length, steps, reverse)
        slots, later_slots, linked = position * heads + head, later_position * heads + head, later_real & ~later_fresh
        written = rows < tl.where(turn < steps, batch, 0)
        incoming = _load(d_outputs, slots, units, real, SHOWN, WIDTH)
        values = _load(terms_tape, slots, units, real, TERMS, WIDTH)
        values += _load(state_tape, slots, units, real, FIELDS, WIDTH)
        if UNIT_PARAMS > 0:
            values += parameters
        if MASKS > 0:
            values += _load(masks, slots, units, real, MASKS, WIDTH)

        if RECURRENT > 0:
            total = _zeros(1, TILE, SLICES)[0]
            if WHOLE:
                total = _gather(d_later, matrices, total, PRECISION)
            else:
                _wait(arrivals + group * COUNTER_STRIDE, turn - first)
                if HELD:
                    for start in tl.static_range(0, PARTS, PARTS_AT_ONCE):
                        parts = ()
                        for part in tl.static_range(start, min(start + PARTS_AT_ONCE, PARTS)):
                            across = _inner_units(part, SLICES, DEPTH)[0]
                            parts += _load(d_recurrent, later_slots, across, later_real, RECURRENT, WIDTH)
                        total = _gather(parts, _slice(matrices, start * RECURRENT, len(parts)), total, PRECISION)
                else:
                    for part in range(PARTS):
                        across, down = _inner_units(part, SLICES, DEPTH)
                        later = _load(d_recurrent, later_slots, across, later_real, RECURRENT, WIDTH)
                        streamed = _load_weights(weights, head, down, units, RECURRENT, WIDTH)
                        total = _gather(later, streamed, total, PRECISION)
            fed_back = _dropped(_join_slices(total), feedback_mask, later_slots, units, linked, WIDTH)
        d_shown = _add(_slice(d_state, 0, SHOWN), incoming)
        d_h = d_shown[0]
        if RECURRENT > 0:
            d_h += tl.where(linked, minimum(maximum(fed_back, -clip), clip), 0.0)
        d_new = (d_h,)
        if SHOWN > 1:
            d_new += _slice(d_shown, 1, SHOWN - 1)
        elif FIELDS > 1:
            d_new += _slice(d_state, 1, FIELDS - 1)
        gradients = _masked(real & (units < WIDTH), PROGRAM(values + d_new))

        _store(d_inputs, slots, units, written, _slice(gradients, 0, INPUTS), WIDTH)
        if RECURRENT > 0 and not SUMMED:
            _store(d_recurrent, slots, units, written, _slice(gradients, INPUTS, RECURRENT), WIDTH)
        if not WHOLE:
            _arrive(arrivals + group * COUNTER_STRIDE)
        elif RECURRENT > 0:
            d_later = _slice(gradients, TERMS - RECURRENT, RECURRENT)
        if UNIT_PARAMS > 0:
            _store(d_units, slots, units, written, _slice(gradients, TERMS + FIELDS, UNIT_PARAMS), WIDTH)
        d_state = _choose(real, _masked(~fresh, _slice(gradients, TERMS, FIELDS)), d_new)

    tl.debug_barrier()
    _store(carried, (last % 2 * batch + rows) * heads + head, units, exists, d_state, WIDTH)
