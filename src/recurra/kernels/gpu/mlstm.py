"""Launches mLSTM; `recurra.kernels.reference.mlstm` defines the arguments and `mlstm_chunks` gives the algebra.

The tape holds the gates' factors and the chunks' normalisers. Their memories outweigh q, k and v, so the backward pass
rebuilds them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.kernels.gpu import mlstm_chunks, mlstm_gates, mlstm_step
from recurra.kernels.gpu.launching import card_of, dense, launcher, padding, power_of_two, tile_for, tiles_in
from recurra.kernels.gpu.mlstm_tiling import Tiles, choose_tiling


class _Factors(NamedTuple):
    """What `mlstm_gates.survey` writes, and then what `mlstm_gates.stabilise` makes of it."""

    log_inputs: Tensor
    decays: Tensor
    remainders: Tensor
    cuts: Tensor
    local_stabilisers: Tensor
    local_statuses: Tensor
    continuing: Tensor
    stabilisers: Tensor
    carries: Tensor
    writes: Tensor
    statuses: Tensor


_SURVEYED = _Factors._fields.index("stabilisers")


class _MLSTMCall:
    """One call's arguments and tape as the kernels take them, with a method for each kernel."""

    def __init__(self, exp_forget: bool, q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor, *rest: Any) -> None:
        self.exp_forget, (self.lengths, self.resets, *self.state) = exp_forget, rest
        self.q, self.k, self.v, self.i, self.f = q, k, v, i, f
        (self.batch, self.steps, self.heads, self.keys), self.values = q.shape, v.shape[3]
        card = card_of(q.device)
        self.tiling = choose_tiling(card, q.dtype, self.keys, self.values)
        self.chunk, self.lanes = self.tiling.chunk, self.batch * self.heads
        self.chunks = tiles_in(self.steps, self.chunk)
        self.blocks = self.lanes * self.chunks
        # What one kernel hands the next. Memories and their gradients would overflow float16.
        self.working_dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
        self.sizes = {"steps": self.steps, "heads": self.heads, "CHUNK": self.chunk}
        self.precision = card.float32_precision()

    def densify(self) -> None:
        self.q, self.k, self.v = (dense(x, self.q.dtype) for x in (self.q, self.k, self.v))
        self.state = [dense(field) for field in self.state]

    def floats(self, *shape: int) -> Tensor:
        return self.q.new_empty(shape, dtype=torch.float32)

    def squares(self) -> Tensor:
        return self.q.new_empty(self.blocks, self.chunk, self.chunk, dtype=self.working_dtype)

    def empty_state(self) -> list[Tensor]:
        return [self.floats(*(self.batch, self.heads, self.keys, self.values)[:rank]) for rank in (4, 3, 2)]

    def empty_tape(self) -> tuple[Tensor, Tensor, Tensor]:
        factors = self.floats(len(_Factors._fields), self.blocks, self.chunk)
        return factors, self.floats(self.blocks), self.floats(self.blocks, self.keys)

    def use_tape(self, factors: Tensor, keeps: Tensor, normalisers: Tensor) -> None:
        self.factors, self.keeps, self.normalisers = _Factors(*factors), keeps, normalisers

    def tiled(self, tiles: Tiles) -> dict[str, Any]:
        """The arguments of a kernel that is tiled over keys and values."""
        widths = {"KEYS": self.keys, "VALUES": self.values, "PRECISION": self.precision} | self.sizes
        return widths | {
            "KEY_TILE": tile_for(self.keys, tiles.first),
            "VALUE_TILE": tile_for(self.values, tiles.second),
        }

    def step(self) -> list[Tensor]:
        results = [torch.empty_like(self.v), *self.empty_state()]
        state = self.state or [torch.zeros_like(field) for field in results[1:]]
        tiles = tile_for(self.keys, 128), tile_for(self.values, 32)
        padded = dense(self.lengths, torch.int64), dense(self.resets, torch.bool)
        inputs = self.q, self.k, self.v, dense(self.i), dense(self.f), *padded, *state
        run = launcher(mlstm_step.step, self.lanes, tiles_in(self.values, tiles[1]))
        run(*inputs, *results, self.heads, self.exp_forget, self.keys, self.values, *tiles)
        return results

    def stabilise(self, last_m: Tensor) -> None:
        """Fill in the factors."""
        tiles = self.tiling.survey
        inputs = self.q, self.k, self.v, dense(self.i), dense(self.f), *padding(self.q, self.lengths, self.resets)
        widths = {"KEYS": self.keys, "VALUES": self.values, "TILE": tile_for(max(self.keys, self.values), tiles.first)}
        run = launcher(mlstm_gates.survey, self.blocks, warps=tiles.warps)
        run(*inputs, *self.factors[:_SURVEYED], EXP_FORGET=self.exp_forget, **widths, **self.sizes)
        if self.state:  # NaN anywhere in the state marks its m.
            c, n, m = self.state
            first_m = m + 0 * (c.sum((2, 3)) + n.sum(2))
        else:
            first_m = torch.zeros_like(last_m)
        run = launcher(mlstm_gates.stabilise, self.lanes, warps=1)
        run(*self.factors, self.keeps, first_m, last_m, self.chunks, self.chunk)

    def carry_memory(
        self, sources: Sequence[Tensor], first: Any, last: Any, last_m: Any = None, forward_memories: Any = None
    ) -> tuple[Tensor, Any]:
        """Return the memory as each chunk finds it. Given `forward_memories`, also shares of the gradient of `keep`."""
        tiles = self.tiling.carry if forward_memories is None else self.tiling.carry_back
        sizes = self.tiled(tiles)
        down, across = tiles_in(self.keys, sizes["KEY_TILE"]), tiles_in(self.values, sizes["VALUE_TILE"])
        memories = self.q.new_empty(self.blocks, self.keys, self.values, dtype=self.working_dtype)
        d_keeps = None if forward_memories is None else self.floats(self.blocks, across * self.keys)
        run = launcher(mlstm_chunks.carry_memory, self.lanes * down * across, warps=tiles.warps, stages=tiles.stages)
        run(*sources, self.keeps, first, memories, last, last_m, forward_memories, d_keeps, **sizes)
        return memories, d_keeps

    def remember(self, last: Tensor | None = None, last_m: Tensor | None = None) -> Tensor:
        first = self.state[0] if self.state else None
        return self.carry_memory((self.k, self.v, self.factors.writes), first, last, last_m)[0]

    def carry_normaliser(self, sources: Sequence[Tensor], first: Any, each: Tensor, last: Tensor, last_m: Any) -> None:
        tile = tile_for(self.keys, 32)
        run = launcher(mlstm_chunks.carry_normaliser, self.lanes, tiles_in(self.keys, tile))
        run(*sources, self.keeps, first, each, last, last_m, KEYS=self.keys, KEY_TILE=tile, **self.sizes)

    def probe(self, d_h: Tensor, memories: Tensor) -> Tensor:
        tiles = self.tiling.probe
        sizes = self.tiled(tiles)
        shares = tiles_in(self.values, sizes["VALUE_TILE"])
        results = self.floats(self.blocks, shares, self.chunk)
        run = launcher(mlstm_chunks.probe, self.blocks * shares, warps=tiles.warps, stages=tiles.stages)
        run(self.q, d_h, memories, results, **sizes)
        return results

    def weigh(self, d_h: Any = None, probed: Any = None, gradients: Any = (None,) * 5) -> tuple[Tensor, Tensor]:
        """Return `mixing` and `recall`. Given `d_h`, also fill in the `gradients`."""
        tiles, factors = self.tiling.weigh if d_h is None else self.tiling.weigh_back, self.factors
        results = self.squares(), self.floats(self.blocks, self.chunk)
        gates = factors.log_inputs, factors.decays, factors.remainders, factors.cuts, factors.stabilisers
        inputs = self.q, self.k, self.v, self.normalisers, *gates, factors.carries, factors.statuses
        shares = 0 if probed is None else probed.shape[1]
        run = launcher(mlstm_chunks.weigh, self.blocks, warps=tiles.warps, stages=tiles.stages)
        run(*inputs, *results, d_h, probed, *gradients, PROBE_SHARES=shares, **self.tiled(tiles))
        return results

    def read(
        self,
        within: tuple[Tensor, Tensor],
        across: tuple[Tensor, Tensor, Tensor],
        normaliser: Any = (None, None),
        partner: Tensor | None = None,
        from_later: bool = False,
    ) -> tuple[Tensor, Any]:
        """Add the product `within` each chunk to the product `across` chunks, and to the normaliser's.

        Given a `partner`, it also returns shares of the gradient of each step's log weight across chunks.
        """
        result, tiles = torch.empty_like(within[1]), self.tiling.read if partner is None else self.tiling.read_back
        inner, outer = across[1].shape[3], result.shape[3]
        widths = inner, outer, tile_for(inner, tiles.first), tile_for(outer, tiles.second)
        shares = tiles_in(outer, widths[3])
        d_weights = None if partner is None else self.floats(self.blocks, self.chunk, shares)
        arrays = *within, *across, *normaliser, self.factors.statuses, result, partner, d_weights
        run = launcher(mlstm_chunks.read, self.blocks * shares, warps=tiles.warps, stages=tiles.stages)
        run(*arrays, self.steps, self.heads, *widths, from_later, self.chunk, self.precision)
        return result, d_weights

    def differentiate(self, within: Sequence[Tensor], d_writes: Tensor, d_keeps: Tensor, d_m: Tensor) -> list[Tensor]:
        """The gradients of i and f."""
        results, shares = [self.floats(*self.i.shape) for _ in range(2)], d_writes.shape[2]
        inputs = dense(self.f), self.factors.cuts, self.factors.statuses, self.keeps, *within, d_writes, d_keeps
        widths = {"WRITE_SHARES": shares, "WRITE_TILE": power_of_two(shares)}
        run = launcher(mlstm_gates.differentiate, self.blocks)
        run(*inputs, *results, d_m, EXP_FORGET=self.exp_forget, **widths, **self.sizes)
        return results


def empty_tape(*arguments: Any) -> Sequence[Tensor]:
    return _MLSTMCall(*arguments).empty_tape()


def forward(training: bool, *arguments: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    call = _MLSTMCall(*arguments)
    call.densify()
    if call.steps == 1 and not training:
        return call.step(), ()
    tape, (c, n, m) = call.empty_tape(), call.empty_state()
    call.use_tape(*tape)
    call.stabilise(m)
    memories = call.remember(c, m)
    call.carry_normaliser((call.k, call.factors.writes), call.state[1] if call.state else None, call.normalisers, n, m)
    mixing, recall = call.weigh()
    h, _ = call.read((mixing, call.v), (recall, call.q, memories))
    return (h, c, n, m), tape if training else ()


def backward(gradients: Sequence[Any], tape: Sequence[Tensor], needed: Sequence[bool], *arguments: Any) -> list[Any]:
    call = _MLSTMCall(*arguments)
    call.densify()
    call.use_tape(*map(dense, tape))
    q, k, v, n, write = call.q, call.k, call.v, call.normalisers, call.factors.writes
    d_h = torch.zeros_like(v) if gradients[0] is None else dense(gradients[0], v.dtype)
    d_products, (n_recall, *d_within) = call.squares(), call.floats(4, call.blocks, call.chunk)
    d_first, d_n = call.empty_state(), torch.empty_like(n)

    c = call.remember()
    mixing, recall = call.weigh(d_h, call.probe(d_h, c), (d_products, n_recall, *d_within))
    d_q, _ = call.read((d_products, k), (recall, d_h, c), (n_recall, n))
    d_c, d_keeps = call.carry_memory((q, d_h, recall), dense(gradients[1]), d_first[0], forward_memories=c)
    del c
    call.carry_normaliser((q, n_recall), dense(gradients[2]), d_n, d_first[1], None)
    d_k, d_writes = call.read((d_products, q), (write, v, d_c), (write, d_n), k, from_later=True)
    d_v, _ = call.read((mixing, d_h), (write, k, d_c), from_later=True)
    d_gates = call.differentiate(d_within, d_writes, d_keeps.sum(1) + (d_n * n).sum(1), d_first[2])
    return [d_q, d_k, d_v, *d_gates, None, None, *d_first][: len(needed)]
