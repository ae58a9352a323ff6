# mypy: allow-untyped-defs
"""Layer norm and RMS norm over groups of a row. A tile holds whole groups, and the backward pass keeps only x."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recurra.kernels.gpu.launching import dense, launcher, power_of_two, tiles_in
from recurra.kernels.gpu.rows import load_float, run_bounds, split_rows

TILE_ELEMENTS = 2048
WIDEST_GROUP = 8192  # Beyond this a group does not fit in registers.
MOST_GROUPS = 65535  # The limit of a grid's second axis.


@triton.jit
def _normalise(x, mask, eps, CENTRE: tl.constexpr, WIDTH: tl.constexpr):
    """The normalised rows, and what each was multiplied by."""
    if CENTRE:
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    scale = 1 / tl.sqrt_rn(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    return x * scale, scale


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x, weight, bias, y, rows, eps,
    CENTRE: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    units, inside = tl.program_id(1) * WIDTH + tl.arange(0, TILE)[None, :], tl.arange(0, TILE)[None, :] < WIDTH
    places, mask = row * (GROUPS * WIDTH) + units, (row < rows) & inside
    result = _normalise(load_float(x + places, mask), mask, eps, CENTRE, WIDTH)[0] * load_float(weight + units, inside)
    if bias is not None:
        result += load_float(bias + units, inside)
    tl.store(y + places, result, mask)


@triton.jit(do_not_specialize=["rows", "run"])
def _backward(
    x, weight, d_y, d_x, shares, rows, run, eps,
    CENTRE: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    first, end = run_bounds(rows, run)
    units, inside = tl.program_id(1) * WIDTH + tl.arange(0, TILE)[None, :], tl.arange(0, TILE)[None, :] < WIDTH
    gain = load_float(weight + units, inside)
    d_weight, d_bias = tl.full((ROWS, TILE), 0.0, tl.float32), tl.full((ROWS, TILE), 0.0, tl.float32)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        places, mask = row * (GROUPS * WIDTH) + units, (row < end) & inside
        values, incoming = load_float(x + places, mask), load_float(d_y + places, mask)
        normalised, scale = _normalise(values, mask, eps, CENTRE, WIDTH)
        d_weight += tl.where(mask, incoming * normalised, 0.0)
        d_bias += incoming
        d_normalised = incoming * gain
        result = d_normalised - normalised * (tl.sum(d_normalised * normalised, 1)[:, None] / WIDTH)
        if CENTRE:
            result -= tl.sum(d_normalised, 1)[:, None] / WIDTH
        tl.store(d_x + places, result * scale, mask)
    share = shares + tl.program_id(0) * (2 * GROUPS * WIDTH) + units
    tl.store(share, tl.sum(d_weight, 0)[None, :], inside)
    tl.store(share + GROUPS * WIDTH, tl.sum(d_bias, 0)[None, :], inside)


def _plan(groups: int, centre: bool, x: Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of rows, the warps of a program, and the sizes."""
    width = x.shape[-1] // groups
    tile = power_of_two(width)
    sizes = {"CENTRE": centre, "GROUPS": groups, "WIDTH": width, "ROWS": max(1, TILE_ELEMENTS // tile), "TILE": tile}
    return x.numel() // x.shape[-1], max(4, tile // 512), sizes


def accepts(groups: int, centre: bool, eps: float, x: Tensor, *_: Any) -> bool:
    return groups <= MOST_GROUPS and x.shape[-1] <= groups * WIDEST_GROUP


def forward(
    training: bool, groups: int, centre: bool, eps: float, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Sequence[Tensor], tuple]:
    x, (rows, warps, sizes) = dense(x, None), _plan(groups, centre, x)
    y = torch.empty_like(x)
    launch = launcher(_forward, tiles_in(rows, sizes["ROWS"]), groups, warps=warps)
    launch(x, dense(weight, None), dense(bias, None), y, rows, float(eps), **sizes)
    return (y,), ()


def backward(
    gradients: Sequence[Any],
    tape: Any,
    needed: Any,
    groups: int,
    centre: bool,
    eps: float,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> list[Tensor]:
    x, (rows, warps, sizes) = dense(x, None), _plan(groups, centre, x)
    run, runs = split_rows(x, rows, sizes["ROWS"], groups)
    d_x, shares = torch.empty_like(x), x.new_empty(runs, 2, x.shape[-1], dtype=torch.float32)
    launch = launcher(_backward, runs, groups, warps=warps)
    launch(x, dense(weight, None), dense(gradients[0], x.dtype), d_x, shares, rows, run, float(eps), **sizes)
    return [d_x, *shares.sum(0)]
