# mypy: allow-untyped-defs, disable-error-code="assignment"
"""mLSTM's three block-diagonal maps and its gates; `recurra.kernels.reference.layers` defines the arguments.

A program takes TILE units, and multiplies by their 4 × 4 blocks as one matrix that is mostly zeros. Tensor cores do
that faster than memory supplies the rows. Each tile of units gives a share of the gates.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recurra.kernels.gpu.arithmetic import product
from recurra.kernels.gpu.launching import card_of, dense, launcher, tile_for, tiles_in
from recurra.kernels.gpu.rows import load_float, run_bounds, split_rows

BLOCK = tl.constexpr(4)
MOST_GATES = 32


@triton.jit
def _blocks(units, WIDTH: tl.constexpr):
    """Where a weight holds each element of the matrix from `units` to `units`, and which elements it holds."""
    source, target = units[:, None], units[None, :]
    return target * BLOCK + source % BLOCK, (source // BLOCK == target // BLOCK) & (target < WIDTH)


@triton.jit
def _gate_columns(part, units, WIDTH: tl.constexpr, GATES: tl.constexpr, GATE_TILE: tl.constexpr):
    """The same for the matrix from `units` of q, k or v to the gates."""
    gates = tl.arange(0, GATE_TILE)[None, :]
    return (gates * 3 + part) * WIDTH + units[:, None], (gates < GATES) & (units[:, None] < WIDTH)


@triton.jit
def _times(a, b, PRECISION: tl.constexpr):
    return product(a, b, tl.full((a.shape[0], b.shape[1]), 0.0, tl.float32), PRECISION)


@triton.jit
def _load_maps(weights, gate_weight, units, dtype: tl.constexpr, WIDTH: tl.constexpr, GATES: tl.constexpr,
               GATE_TILE: tl.constexpr):  # fmt: skip
    """The matrices of q, k and v, and those from them to the gates."""
    maps, to_gates = (), ()
    places, held = _blocks(units, WIDTH)
    for part in tl.static_range(3):
        maps += (tl.load(weights[part] + places, held, 0.0).to(dtype),)
        columns, inside = _gate_columns(part, units, WIDTH, GATES, GATE_TILE)
        to_gates += (tl.load(gate_weight + columns, inside, 0.0).to(dtype),)
    return maps, to_gates


@triton.jit(do_not_specialize=["rows", "run"])
def _forward(
    convolved, x, weights, gate_weight, gate_bias, results, gate_shares, rows, run,
    WIDTH: tl.constexpr, GATES: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, GATE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    first, end = run_bounds(rows, run)
    units, gates = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, GATE_TILE)[None, :]
    maps, to_gates = _load_maps(weights, gate_weight, units, x.dtype.element_ty, WIDTH, GATES, GATE_TILE)
    bias = load_float(gate_bias + gates, gates < tl.where(tl.program_id(1) == 0, GATES, 0))
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        places, mask = row * WIDTH + units[None, :], (row < end) & (units[None, :] < WIDTH)
        inputs = tl.load(convolved + places, mask, 0.0), tl.load(x + places, mask, 0.0)
        share = tl.broadcast_to(bias, (ROWS, GATE_TILE))
        for part in tl.static_range(3):
            result = _times(inputs[part // 2], maps[part], PRECISION).to(x.dtype.element_ty)
            tl.store(results[part] + places, result, mask)
            share = product(result, to_gates[part], share, PRECISION)
        shares = gate_shares + (tl.program_id(1).to(tl.int64) * rows + row) * GATES + gates
        tl.store(shares, share, (row < end) & (gates < GATES))


@triton.jit(do_not_specialize=["rows", "run"])
def _backward(
    x, weights, gate_weight, d_results, d_gates, d_x, map_shares, gate_shares, rows, run,
    FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, GATES: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, GATE_TILE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Differentiate the COUNT maps that read `x`, from number FIRST of q, k and v on."""
    dtype: tl.constexpr = x.dtype.element_ty
    first, end = run_bounds(rows, run)
    units, gates = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, GATE_TILE)[None, :]
    maps, to_gates = _load_maps(weights, gate_weight, units, dtype, WIDTH, GATES, GATE_TILE)
    d_maps, with_gates = (), tl.full((TILE, GATE_TILE), 0.0, tl.float32)
    for _ in tl.static_range(COUNT):
        d_maps += (tl.full((TILE, TILE), 0.0, tl.float32),)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        places, mask = row * WIDTH + units[None, :], (row < end) & (units[None, :] < WIDTH)
        inputs = tl.trans(tl.load(x + places, mask, 0.0))
        from_gates = tl.load(d_gates + row * GATES + gates, (row < end) & (gates < GATES), 0.0)
        with_gates = product(inputs, from_gates, with_gates, PRECISION)
        total, sums = tl.full((ROWS, TILE), 0.0, tl.float32), ()
        for part in tl.static_range(FIRST, FIRST + COUNT):
            direct = load_float(d_results[part] + places, mask)
            d_result = product(from_gates, tl.trans(to_gates[part]), direct, PRECISION).to(dtype)
            total = product(d_result, tl.trans(maps[part]), total, PRECISION)
            sums += (product(inputs, d_result, d_maps[part - FIRST], PRECISION),)
        d_maps = sums
        tl.store(d_x + places, total, mask)

    elements, held = _blocks(units, WIDTH)
    for part in tl.static_range(FIRST, FIRST + COUNT):
        tl.store(map_shares + (tl.program_id(0) * 3 + part) * (WIDTH * BLOCK) + elements, d_maps[part - FIRST], held)
        # The gates read the map's result, so their weight's gradient is that for its input, mapped.
        d_gate_weight = _times(tl.trans(maps[part]).to(tl.float32), with_gates, PRECISION)
        columns, inside = _gate_columns(part, units, WIDTH, GATES, GATE_TILE)
        tl.store(gate_shares + tl.program_id(0) * (3 * WIDTH * GATES) + columns, d_gate_weight, inside)


def _plan(x: Tensor, gates: int) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid and the sizes."""
    card, width = card_of(x.device), x.shape[-1]
    side = 64 if x.itemsize == 2 and card.has_tensor_cores else 32
    rows, tile = x.numel() // width, tile_for(width, side)
    run, runs = split_rows(x, rows, side, tiles_in(width, tile))
    tiles = {"ROWS": side, "TILE": tile, "GATE_TILE": tile_for(gates, MOST_GATES)}
    sizes = {"rows": rows, "run": run, "WIDTH": width, "GATES": gates, "PRECISION": card.float32_precision()}
    return (runs, tiles_in(width, tile)), sizes | tiles


def accepts(convolved: Tensor, x: Tensor, *weights: Tensor) -> bool:
    return convolved.dtype == x.dtype and 0 < weights[-1].shape[0] <= MOST_GATES


def forward(training: bool, *arguments: Tensor) -> tuple[Sequence[Tensor], tuple]:
    convolved, x, *weights, gate_weight, gate_bias = (dense(tensor, None) for tensor in arguments)
    grid, sizes = _plan(x, len(gate_bias))
    results = tuple([torch.empty_like(x) for _ in weights])
    shares = x.new_empty(grid[1], *x.shape[:-1], len(gate_bias), dtype=torch.float32)
    launcher(_forward, *grid)(convolved, x, tuple(weights), gate_weight, gate_bias, results, shares, **sizes)
    return (*results, shares.sum(0).to(x.dtype)), ()


def backward(gradients: Sequence[Any], tape: Any, needed: Any, *arguments: Tensor) -> list[Tensor]:
    convolved, x, *weights, gate_weight, gate_bias = (dense(tensor, None) for tensor in arguments)
    gates, shapes = len(gate_bias), [x.shape] * 3 + [(*x.shape[:-1], len(gate_bias))]
    pairs = zip(gradients, shapes, strict=True)
    *d_results, d_gates = (x.new_zeros(shape) if d is None else dense(d, x.dtype) for d, shape in pairs)
    grid, sizes = _plan(x, gates)
    d_inputs = torch.empty_like(convolved), torch.empty_like(x)
    shapes = [(3, *weights[0].shape), gate_weight.shape]
    map_shares, gate_shares = (x.new_empty(grid[0], *shape, dtype=torch.float32) for shape in shapes)
    for source, d_source, first, count in ((convolved, d_inputs[0], 0, 2), (x, d_inputs[1], 2, 1)):
        arrays = source, tuple(weights), gate_weight, tuple(d_results), d_gates, d_source, map_shares, gate_shares
        launcher(_backward, *grid, warps=8)(*arrays, FIRST=first, COUNT=count, **sizes)
    d_gate_bias = d_gates.view(-1, gates).sum(0, dtype=torch.float32)
    return [*d_inputs, *map_shares.sum(0), gate_shares.sum(0), d_gate_bias]
