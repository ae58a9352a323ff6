# mypy: allow-untyped-defs
"""One token of mLSTM in one launch: the memory is read once and written once."""

import triton
import triton.language as tl

from recurra.kernels.gpu.arithmetic import logsigmoid
from recurra.kernels.gpu.mlstm_equations import divisor, gate


@triton.jit(do_not_specialize=["heads"])
def step(
    q, k, v, input_gates, forget_gates, lengths, resets, first_c, first_n, first_m, h, last_c, last_n, last_m,
    heads, EXP_FORGET: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    """A program takes one lane's memory for one tile of values."""
    SCALE: tl.constexpr = KEYS**-0.5
    lane, leads = tl.program_id(0).to(tl.int64), tl.program_id(1) == 0
    values = tl.program_id(1) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    real, remembers = lane >= 0, lane >= 0
    if lengths is not None:
        real = tl.load(lengths + lane // heads) > 0
    if resets is not None:
        remembers = tl.load(resets + lane // heads, real, 0) == 0

    i, log_f = tl.load(input_gates + lane), tl.load(forget_gates + lane)
    if not EXP_FORGET:
        log_f = logsigmoid(log_f)
    m = tl.where(remembers, tl.load(first_m + lane), 0.0)
    log_keep, log_write, new_m = gate(i, log_f, m)
    keep, write = tl.exp(log_keep), tl.exp(log_write)
    value = tl.load(v + lane * VALUES + values, values < VALUES, 0.0).to(tl.float32)

    numerator, normaliser = tl.full((KEY_TILE, VALUE_TILE), 0.0, tl.float32), tl.full((KEY_TILE,), 0.0, tl.float32)
    for start in range(0, KEYS, KEY_TILE):
        keys = start + tl.arange(0, KEY_TILE)
        rows, inside = lane * KEYS + keys, keys < KEYS
        cells, covered = rows[:, None] * VALUES + values[None, :], inside[:, None] & (values[None, :] < VALUES)
        query = tl.load(q + rows, inside, 0.0).to(tl.float32) * SCALE
        key = tl.load(k + rows, inside, 0.0).to(tl.float32) * write
        c = tl.where(remembers, tl.load(first_c + cells, covered, 0.0), 0.0)
        n = tl.where(remembers, tl.load(first_n + rows, inside, 0.0), 0.0)
        c = tl.where(real, keep * c + key[:, None] * value[None, :], c)
        n = tl.where(real, keep * n + key, n)
        tl.store(last_c + cells, c, covered)
        if leads:
            tl.store(last_n + rows, n, inside)
        numerator += query[:, None] * c
        normaliser += query * n

    output = tl.sum(numerator, 0) / divisor(tl.sum(normaliser, 0), tl.exp(-new_m))
    tl.store(h + lane * VALUES + values, tl.where(real, output, 0.0), values < VALUES)
    if leads:
        tl.store(last_m + lane, tl.where(real, new_m, m))
