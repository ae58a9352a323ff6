# mypy: allow-untyped-defs, disable-error-code="assignment"
"""A traced pointwise function as one kernel. The backward pass works the function out again, so there is no tape."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recurra.kernels.gpu.launching import dense, launcher, tile_for, tiles_in
from recurra.kernels.gpu.programs import device_function
from recurra.kernels.gpu.rows import load_float, run_bounds, split_rows
from recurra.kernels.traced import TracedMap

TILE_ELEMENTS = 1024


@triton.jit
def _operands(inputs, unit_params, places, units, mask):
    values = ()
    for index in tl.static_range(len(inputs)):
        values += (load_float(inputs[index] + places, mask),)
    if unit_params is not None:
        for index in tl.static_range(len(unit_params)):
            values += (load_float(unit_params[index] + tl.broadcast_to(units, places.shape), mask),)
    return values


@triton.jit(do_not_specialize=["rows"])
def _forward(y, inputs, unit_params, rows, PROGRAM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
             TILE: tl.constexpr):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    places, mask = row * WIDTH + units, (row < rows) & (units < WIDTH)
    tl.store(y + places, PROGRAM(_operands(inputs, unit_params, places, units, mask))[0], mask)


@triton.jit(do_not_specialize=["rows", "run"])
def _backward(
    d_y, inputs, unit_params, d_inputs, d_unit_params, rows, run,
    PROGRAM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, UNIT_PARAMS: tl.constexpr,
):  # fmt: skip
    first, end = run_bounds(rows, run)
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    totals = (tl.full((ROWS, TILE), 0.0, tl.float32),)
    for _ in tl.static_range(1, UNIT_PARAMS):
        totals += (totals[0],)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        places, mask = row * WIDTH + units, (row < end) & (units < WIDTH)
        gradients = PROGRAM(_operands(inputs, unit_params, places, units, mask) + (load_float(d_y + places, mask),))  # noqa: RUF005
        for index in tl.static_range(len(inputs)):
            tl.store(d_inputs[index] + places, gradients[index], mask)
        if UNIT_PARAMS > 0:
            sums = ()
            for index in tl.static_range(UNIT_PARAMS):
                sums += (totals[index] + tl.where(mask, gradients[len(inputs) + index], 0.0),)
            totals = sums
    for index in tl.static_range(UNIT_PARAMS):
        share = d_unit_params + (tl.program_id(0) * UNIT_PARAMS + index) * WIDTH + units
        tl.store(share, tl.sum(totals[index], 0)[None, :], units < WIDTH)


def _prepare(traced: TracedMap, operands: Sequence[Tensor]) -> tuple[tuple, tuple | None, int, dict[str, int]]:
    """The inputs, the unit parameters, the number of rows and the sizes."""
    arrays, width = tuple([dense(x, None) for x in operands]), operands[0].shape[-1]
    tile = tile_for(width, 256)
    sizes = {"WIDTH": width, "ROWS": TILE_ELEMENTS // tile, "TILE": tile}
    return arrays[: traced.inputs], arrays[traced.inputs :] or None, arrays[0].numel() // width, sizes


def forward(training: bool, traced: TracedMap, *operands: Tensor) -> tuple[Sequence[Tensor], tuple]:
    inputs, unit_params, rows, sizes = _prepare(traced, operands)
    y = torch.empty_like(inputs[0])
    launch = launcher(_forward, tiles_in(rows, sizes["ROWS"]), tiles_in(sizes["WIDTH"], sizes["TILE"]))
    launch(y, inputs, unit_params, rows, device_function(traced.forward), **sizes)
    return (y,), ()


def backward(gradients: Sequence[Any], tape: Any, needed: Any, traced: TracedMap, *operands: Tensor) -> list[Tensor]:
    inputs, unit_params, rows, sizes = _prepare(traced, operands)
    x, across = inputs[0], tiles_in(sizes["WIDTH"], sizes["TILE"])
    run, runs = split_rows(x, rows, sizes["ROWS"], across) if unit_params else (sizes["ROWS"], 0)
    d_inputs = tuple([torch.empty_like(operand) for operand in inputs])
    shares = x.new_empty(runs, traced.unit_params, sizes["WIDTH"], dtype=torch.float32) if unit_params else None
    arrays = dense(gradients[0], x.dtype), inputs, unit_params, d_inputs, shares
    launch = launcher(_backward, tiles_in(rows, run), across)
    launch(*arrays, rows, run, device_function(traced.backward), **sizes, UNIT_PARAMS=traced.unit_params)
    return [*d_inputs, *(() if shares is None else shares.sum(0))]
