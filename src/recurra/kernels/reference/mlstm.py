"""The mLSTM recurrence, step by step and in chunks.

q and k are (B, T, H, Dk), v is (B, T, H, Dv), and the gates are (B, T, H). The state is c (B, H, Dk, Dv),
n (B, H, Dk) and m (B, H). `recurra.equations.mlstm` has the equations.
"""

from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor
from torch.nn import functional

from recurra.equations.mlstm import divisor, gate, stabiliser
from recurra.kernels.reference import sequences
from recurra.kernels.reference.sequences import choose, fill_padding

CHUNK = 64


def mlstm(
    exp_forget: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    lengths: Tensor | None,
    resets: Tensor | None,
    *state: Tensor,
) -> tuple[Tensor, ...]:
    """Return h (B, T, H, Dv) and the final c, n and m. Without `state` it starts from zeros."""
    (batch, steps, heads, key_width), dtype = q.shape, sequences.state_dtype(q)
    shape = (batch, heads, key_width, v.shape[3])
    c, n, m = [field.to(dtype) for field in state] or [q.new_zeros(shape[:rank], dtype=dtype) for rank in (4, 3, 2)]
    if steps == 0:
        return v.to(q.dtype), c, n, m
    with sequences.without_autocast(q):
        # A padded step writes nothing and forgets nothing.
        query, k, v, f = (fill_padding(x, lengths).to(dtype) for x in (sequences.pin_length(q), k, v, f))
        log_f = fill_padding(f if exp_forget else functional.logsigmoid(f), lengths)
        inputs = (query * key_width**-0.5, k, v, fill_padding(i.to(dtype), lengths, -inf), log_f)
        form = recurrent if sequences.keeps_loop(steps) or steps == 1 else chunked
        h, *final = form(*inputs, sequences.real_resets(resets, lengths), c, n, m)
        if lengths is not None:
            keep = torch.exp(m - m.detach())[..., None]  # 1, through which a row of no steps gives m its gradient.
            unchanged = keep[..., None] * c, keep * n, m.detach()
            final = [choose(lengths > 0, *pair) for pair in zip(final, unchanged, strict=True)]
    return fill_padding(h, lengths).to(q.dtype), *final


def _read_out(numerator: Tensor, normaliser: Tensor, m: Tensor) -> Tensor:
    return numerator / divisor(normaliser, torch.exp(-m))[..., None]


def recurrent(
    q: Tensor, k: Tensor, v: Tensor, i: Tensor, log_f: Tensor, resets: Tensor | None, c: Tensor, n: Tensor, m: Tensor
) -> tuple[Tensor, ...]:
    return sequences.over_time(_step, (c, n, m), (q, k, v, i, log_f, resets))


def _step(
    state: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor, i: Tensor, log_f: Tensor, reset: Tensor | None
) -> tuple[Tensor, ...]:
    c, n, m = state if reset is None else [choose(~reset, field, 0) for field in state]
    log_keep, log_write, m = gate(i, log_f, m)
    keep, write = torch.exp(log_keep)[..., None], torch.exp(log_write)[..., None] * k
    c = keep[..., None] * c + write[..., None] * v[:, :, None]
    n = keep * n + write
    return _read_out((q[:, :, None] @ c)[:, :, 0], (q * n).sum(-1), m), c, n, m


def chunked(
    q: Tensor, k: Tensor, v: Tensor, i: Tensor, log_f: Tensor, resets: Tensor | None, c: Tensor, n: Tensor, m: Tensor
) -> tuple[Tensor, ...]:
    """The same function as `recurrent`, parallel within chunks of time."""
    resets = (q.new_zeros(q.shape[:2], dtype=torch.bool) if resets is None else resets)[..., None].expand_as(i)
    # In a matrix product 0 × NaN would reach earlier steps, so NaN is set aside and put back where it belongs.
    bad_step = ~(k.isfinite().all(-1) & v.isfinite().all(-1) & (i < inf) & (log_f < inf))
    bad_state = ~(c.isfinite().flatten(2).all(-1) & n.isfinite().all(-1) & (m < inf))
    document = resets.cumsum(1)
    tainted = (torch.where(bad_step, document, -1).cummax(1).values == document) | bad_state[:, None] & (document == 0)
    bad_query = ~q.isfinite().all(-1)
    inputs = [choose(~bad_query, q, 0), *(choose(~bad_step, x, 0) for x in (k, v, i, log_f))]
    h, c, n, m = _finite_chunks(*inputs, resets, *(choose(~bad_state, field, 0) for field in (c, n, m)))  # type: ignore[call-arg]
    taint = torch.where(tainted[:, -1], nan, 1).to(h.dtype)
    h = h * torch.where(tainted | bad_query, nan, 1).to(h.dtype)[..., None]
    return h, c * taint[..., None, None], n * taint[..., None], m * taint


def _finite_chunks(
    q: Tensor, k: Tensor, v: Tensor, i: Tensor, log_f: Tensor, resets: Tensor, c: Tensor, n: Tensor, m: Tensor
) -> tuple[Tensor, ...]:
    steps = q.shape[1]
    size = min(CHUNK, steps)

    def split(x: Tensor, filling: float = 0) -> Tensor:
        """(B, T, H, ...) to (B, H, chunks, size, ...)."""
        padded = functional.pad(x, (0, 0) * (x.ndim - 2) + (0, -steps % size), value=filling)
        return torch.unflatten(padded.transpose(1, 2), 2, (padded.shape[1] // size, size))

    # The stabiliser that each step would have, were it the first.
    floor = split(stabiliser(i, torch.where(resets, log_f, -inf)))
    q, k, v, i, log_f = split(q), split(k), split(v), split(i, -inf), split(log_f.masked_fill(resets, -inf))

    # Summing each segment afresh keeps the steps after a very negative gate exact.
    ones = torch.ones(size, size, dtype=torch.bool, device=q.device)
    segments = torch.where(ones.tril(-1), log_f[..., None], 0).cumsum(-2).masked_fill(~ones.tril(), -inf)
    decay = log_f.cumsum(-1)
    local_m = (segments.detach() + floor[..., None, :]).amax(-1)
    written = torch.exp(i - local_m[..., -1:] + segments[..., -1, :])[..., None] * k

    starts = []
    for chunk, (local_c, local_n) in enumerate(zip((written.mT @ v).unbind(2), written.sum(-2).unbind(2), strict=True)):
        starts.append((c, n, m))
        log_keep, log_write, m = gate(local_m[:, :, chunk, -1], decay[:, :, chunk, -1], m)  # A chunk is one long step.
        keep, write = torch.exp(log_keep)[..., None], torch.exp(log_write)[..., None]
        c, n = keep[..., None] * c + write[..., None] * local_c, keep * n + write * local_n
    start_c, start_n, start_m = (torch.stack(field, 2) for field in zip(*starts, strict=True))

    log_recall, _, step_m = gate(local_m, decay, start_m[..., None])
    scores = (q @ k.mT) * torch.exp(i[..., None, :] - step_m[..., None] + segments)
    q = q * torch.exp(log_recall)[..., None]
    h = _read_out(scores @ v + q @ start_c, scores.sum(-1) + (q * start_n[..., None, :]).sum(-1), step_m)
    return h.flatten(2, 3)[:, :, :steps].transpose(1, 2), c, n, m
