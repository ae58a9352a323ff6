"""Launches mLSTM; `recurra.kernels.reference.mlstm` defines the arguments and `mlstm_chunks` gives the algebra.

The tape holds only the gates' factors. The chunks' states outweigh q, k and v, so the backward pass rebuilds them.
"""

from collections.abc import Sequence
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from recurra.kernels.gpu import mlstm_chunks, mlstm_gates, mlstm_step
from recurra.kernels.gpu.launching import dense, launcher, padding, tile_for, tiles_in

CHUNK = mlstm_gates.CHUNK.value


class _Factors(NamedTuple):
    """What `mlstm_gates.stabilise` writes."""

    log_inputs: Tensor
    log_forgets: Tensor
    stabilisers: Tensor
    carries: Tensor
    writes: Tensor
    statuses: Tensor
    keeps: Tensor


class _Call:
    """One call's arguments as the kernels take them, with a method for each kernel."""

    def __init__(self, exp_forget: bool, q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor, *rest: Any) -> None:
        self.exp_forget, (self.lengths, self.resets, *state) = exp_forget, rest
        self.q, self.k, self.v = (dense(x, q.dtype) for x in (q, k, v))
        self.i, self.f = dense(i), dense(f)
        batch, self.steps, self.heads, self.keys = q.shape
        self.values, self.lanes, self.chunks = v.shape[3], batch * self.heads, tiles_in(self.steps, CHUNK)
        self.state_shapes = [(batch, self.heads, self.keys, self.values)[:rank] for rank in (4, 3, 2)]
        self.state, self.resumes = self.state_or_zeros(state or [None] * 3), bool(state)
        # What one kernel hands the next. Memories and their gradients would overflow float16.
        self.working_dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
        self.largest_tile = 64 if q.dtype == torch.bfloat16 else 32
        key_tile, value_tile = tile_for(self.keys, self.largest_tile), tile_for(self.values, self.largest_tile)
        self.tiles = tiles_in(self.keys, key_tile), tiles_in(self.values, value_tile)
        self.widths = {"KEYS": self.keys, "VALUES": self.values, "KEY_TILE": key_tile, "VALUE_TILE": value_tile}

    def state_or_zeros(self, fields: Sequence[Tensor | None]) -> list[Tensor]:
        pairs = zip(fields, self.state_shapes, strict=False)
        return [self.i.new_zeros(shape) if field is None else dense(field) for field, shape in pairs]

    def per_block(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.q.new_empty(self.lanes, self.chunks, *shape, dtype=dtype)

    def step(self) -> list[Tensor]:
        results = [torch.empty_like(x) for x in (self.v, *self.state)]
        inputs = self.q, self.k, self.v, self.i, self.f, *padding(self.q, self.lengths, self.resets), *self.state
        run = launcher(mlstm_step.step, self.lanes, self.tiles[1])
        run(*inputs, *results, self.heads, self.exp_forget, **self.widths)
        return results

    def stabilise(self, factors: _Factors) -> Tensor:
        """Fill in `factors` and return the last m."""
        query_sums, key_sums, value_sums = (x.sum(3, dtype=torch.float32) for x in (self.q, self.k, self.v))
        c, n, m = self.state
        first_m = m + 0 * (c.sum((2, 3)) + n.sum(2)) if self.resumes else m  # NaN anywhere in the state marks its m.
        last_m = torch.empty_like(m)
        sums = dense(query_sums), dense(key_sums + value_sums)
        inputs = self.i, self.f, *sums, *padding(self.q, self.lengths, self.resets), dense(first_m)
        run = launcher(mlstm_gates.stabilise, self.lanes)
        run(*inputs, last_m, *factors, self.steps, self.heads, self.exp_forget)
        return last_m

    def accumulate(
        self, sources: Sequence[Tensor], first: Sequence[Tensor], last_m: Any = None, backward: Any = (None,) * 3
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return c and n as each chunk finds them, and after the last."""
        states = self.per_block(self.keys, self.values, dtype=self.working_dtype), self.per_block(self.keys)
        last = [torch.empty_like(field) for field in first]
        run = launcher(mlstm_chunks.accumulate, self.lanes * self.tiles[0] * self.tiles[1])
        run(*sources, *first, *states, *last, last_m, *backward, self.steps, self.heads, **self.widths)
        return states, last

    def remember(self, factors: _Factors, last_m: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return self.accumulate((self.k, self.v, factors.writes, factors.writes, factors.keeps), self.state[:2], last_m)

    def weigh(self, factors: _Factors, states: Sequence[Tensor], backward: Any = (None,) * 5) -> tuple[Tensor, Tensor]:
        """Return `mixing` and `recall`."""
        results = self.per_block(CHUNK, CHUNK, dtype=self.working_dtype), self.per_block(CHUNK)
        inputs = self.q, self.k, self.v, *states, *factors[:4], factors.statuses
        run = launcher(mlstm_chunks.weigh, self.lanes * self.chunks, warps=8)
        run(*inputs, *results, *backward, self.steps, self.heads, **self.widths)
        return results

    def read(
        self,
        factors: _Factors,
        within: tuple[Tensor, Tensor],
        across: tuple[Tensor, Tensor, Tensor],
        normaliser: Any = (None, None),
        partner: Any = (None, None),
        from_later: bool = False,
    ) -> Tensor:
        """Add the product `within` each chunk to the product `across` chunks, and to the normaliser's."""
        result = torch.empty_like(within[1])
        inner, outer = across[1].shape[3], result.shape[3]
        tiles = tile_for(inner, self.largest_tile), tile_for(outer, self.largest_tile)
        warps = 8 if result.itemsize == 4 else 4  # With 4, float32 spills registers.
        inputs = *within, *across, *normaliser, factors.statuses
        run = launcher(mlstm_chunks.read, self.lanes * self.chunks * tiles_in(outer, tiles[1]), warps=warps)
        run(*inputs, result, *partner, self.steps, self.heads, inner, outer, *tiles, from_later)
        return result

    def by_token(self, x: Tensor) -> Tensor:
        """(B·H, chunks, CHUNK) as (B, T, H)."""
        return x.view(-1, self.heads, self.chunks * CHUNK)[:, :, : self.steps].mT


def empty_tape(exp_forget: bool, q: Tensor, *_: Any) -> _Factors:
    blocks = q.shape[0] * q.shape[2], tiles_in(q.shape[1], CHUNK)
    return _Factors(*(q.new_empty(shape, dtype=torch.float32) for shape in [(*blocks, CHUNK)] * 6 + [blocks]))


def forward(training: bool, *arguments: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    call = _Call(*arguments)
    with torch.cuda.device_of(call.q):
        if call.steps == 1 and not training:
            return call.step(), ()
        factors = empty_tape(*arguments)
        m = call.stabilise(factors)
        states, last = call.remember(factors, m)
        mixing, recall = call.weigh(factors, states)
        h = call.read(factors, (mixing, call.v), (recall, call.q, states[0]))
    return (h, *last, m), factors if training else ()


def backward(gradients: Sequence[Any], tape: Sequence[Tensor], needed: Sequence[bool], *arguments: Any) -> list[Any]:
    call, factors = _Call(*arguments), _Factors(*map(dense, tape))
    q, k, v, write = call.q, call.k, call.v, factors.writes
    d_h = torch.zeros_like(v) if gradients[0] is None else dense(gradients[0], v.dtype)
    d_products = call.per_block(CHUNK, CHUNK, dtype=call.working_dtype)
    n_recall, d_i, d_log_f = (call.per_block(CHUNK) for _ in range(3))
    d_keep, d_write = call.per_block(call.tiles[0] * call.tiles[1]), call.per_block(CHUNK, call.tiles[0])
    with torch.cuda.device_of(q):
        (c, n), _ = call.remember(factors, call.state[2])
        mixing, recall = call.weigh(factors, (c, n), (d_h, d_products, n_recall, d_i, d_log_f))
        sources, d_last = (q, d_h, recall, n_recall, factors.keeps), call.state_or_zeros(gradients[1:3])
        (d_c, d_n), d_first = call.accumulate(sources, d_last, backward=(c, n, d_keep))
        d_q = call.read(factors, (d_products, k), (recall, d_h, c), (n_recall, n))
        d_k = call.read(factors, (d_products, q), (write, v, d_c), (write, d_n), (k, d_write), from_later=True)
        d_v = call.read(factors, (mixing, d_h), (write, k, d_c), from_later=True)

    # Across chunks, a forget gate scales the kept state and the writes of the steps before it.
    d_write = d_write.sum(3)
    d_log_f += d_keep.sum(2, keepdim=True) + functional.pad(d_write[..., :-1].cumsum(2), (1, 0))
    status = call.by_token(factors.statuses)
    sound, otherwise = status == mlstm_gates.SOUND.value, torch.where(status == mlstm_gates.PADDING.value, 0, nan)
    d_log_f = call.by_token(d_log_f)
    d_f = d_log_f if call.exp_forget else d_log_f * torch.sigmoid(-call.f)
    d_i, d_f = (torch.where(sound, x, otherwise) for x in (call.by_token(d_i + d_write), d_f))
    # The first m enters only through its sum with the first log forget gate, even in a row that is all padding.
    d_m = torch.where(sound[:, 0], d_log_f[:, 0], d_log_f[:, 0] + otherwise[:, 0])
    return [d_q, d_k, d_v, d_i, d_f, None, None, *d_first, d_m][: len(needed)]
