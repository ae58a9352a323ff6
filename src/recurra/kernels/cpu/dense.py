"""Threaded matrix products for linear maps, with a leading axis of groups, that can skip rows of padding.

On CPUs for which PyTorch's BLAS picks narrow instructions, these are over twice as fast as `torch.matmul`.
"""

import math

import torch

from recurra.kernels.cpu.copying import copy_matrix
from recurra.kernels.cpu.gathering import widened
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.products import (
    FEW_ROWS,
    columns_from,
    multiply,
    multiply_by_dots,
    pack_panel,
    plain,
)
from recurra.kernels.cpu.runtime.frames import Floats2, Floats3, Floats4, Integers1, Narrow3, Strided3
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.memory import padded
from recurra.kernels.cpu.runtime.team import RANK, Team, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.host import LANES, PANEL, TILE_ROWS
from recurra.kernels.cpu.simd.vectors import Array, add_rows, fill, inlined

_DEPTH = 512  # Terms of a sum that are added in one pass.
_PACKED = 1 << 16  # Elements of a packed block: it stays in the second-level cache.
_ROWS = 4 * TILE_ROWS  # Rows of the left operand that stay in the first-level cache.
_MANY_ROWS = 256  # Rows that pay for a thread to pack all the weights for itself.
_NARROW_ROWS = 64  # Past this many, widening bfloat16 weights once costs less than reading them as they are.
_OUTER_ROWS, _OUTER_BLOCK = 96, 256
_SUMMED_ROWS = 1 << 16  # A weight's gradient over more rows than this is summed in parts, to keep its precision.


@inlined
def _run_of_rows(lengths: Array, rows: int, row: int, stop: int) -> tuple[int, int]:
    """Where the real rows from `row` on end, and where the padding after them does."""
    if not lengths.size:
        return stop, stop
    steps = rows // len(lengths)
    start = row - row % steps
    stop = min(stop, start + steps)
    return min(max(start + lengths[row // steps], row), stop), stop


@inlined
def _block(task: int, tasks: int, rows: int, parts: int, columns: int, width: int) -> tuple[int, int, int, int, slice]:
    """Split a task's number into a block's number, a part's number, that part's rows and a slice of columns."""
    part, task = divmod(task, tasks // parts)
    block, column = divmod(task, (columns + width - 1) // width)
    return block, part, rows * part // parts, rows * (part + 1) // parts, slice(column * width, (column + 1) * width)


@kernel
def _project(
    team: Team,
    row_parts: int,
    width: int,
    x: Floats3,
    weight: Strided3,
    bias: Floats2,
    lengths: Integers1,
    y: Floats3,
    scratch: Floats4,
) -> None:
    groups, rows, columns = y.shape
    depth = scratch.shape[2] if scratch.size else x.shape[2]
    tasks = groups * ((columns + width - 1) // width) * row_parts
    for task in share(team, tasks):
        group, _, top, bottom, block = _block(task, tasks, rows, row_parts, columns, width)
        out = y[group, :, block]
        for first in range(0, x.shape[2], depth):
            left, right = x[group, :, first : first + depth], weight[group : group + 1, first : first + depth, block]
            if scratch.size:
                for panel in range((out.shape[1] + PANEL - 1) // PANEL):
                    pack_panel(scratch[team[RANK]], right[0], panel)
                right = scratch[team[RANK]]
            row = top
            while row < bottom:
                end, stop = _run_of_rows(lengths, rows, row, bottom)
                for start in range(row, end, _ROWS):
                    some, soon = (
                        slice(start, min(start + _ROWS, end)),
                        left[start + _ROWS : min(start + 2 * _ROWS, end)],
                    )
                    if first:
                        multiply(out[some], left[some], right, out[some], 1, soon)
                    else:
                        multiply(out[some], left[some], right, bias[group, block], 1, soon)
                for padding in range(end, stop):
                    fill(out[padding], 0)
                row = stop


@kernel
def _project_narrow(team: Team, x: Floats2, weight: Narrow3, bias: Floats2, y: Floats2) -> None:
    for panel in share(team, (y.shape[1] + PANEL - 1) // PANEL):
        block = slice(panel * PANEL, (panel + 1) * PANEL)
        multiply_by_dots(
            y[:, block], x, columns_from(weight, panel * PANEL), bias[:, block] if bias.size else bias, 1.0
        )


@kernel
def _outer(
    team: Team, dy: Floats3, x: Floats3, lengths: Integers1, d_weight: Floats4, d_bias: Floats3, scratch: Floats4
) -> None:
    row_parts, groups, outputs, inputs = d_weight.shape
    across = (outputs + _OUTER_BLOCK - 1) // _OUTER_BLOCK
    tasks = groups * across * ((inputs + _OUTER_BLOCK - 1) // _OUTER_BLOCK) * row_parts
    for task in share(team, tasks):
        block, part, row, bottom, columns = _block(task, tasks, x.shape[1], row_parts, inputs, _OUTER_BLOCK)
        group, first = block // across, block % across * _OUTER_BLOCK
        units = slice(first, first + _OUTER_BLOCK)
        out = d_weight[part, group, units, columns]
        left, right = scratch[team[RANK], 0, :, : out.shape[0]], scratch[team[RANK], 1, :, : out.shape[1]]
        start = out[:0]
        while row < bottom or not start.size:
            count = 0
            while row < bottom and count < _OUTER_ROWS:
                end, stop = _run_of_rows(lengths, x.shape[1], row, min(bottom, row + _OUTER_ROWS - count))
                copy_matrix(left[count : count + end - row], dy[group, row:end, units])
                copy_matrix(right[count : count + end - row], x[group, row:end, columns])
                count, row = count + end - row, stop
            half, soon = len(out) // (2 * TILE_ROWS) * TILE_ROWS, slice(row, min(row + _OUTER_ROWS, bottom))
            multiply(out[:half], left[:count, :half].T, right, start[:half], 1, dy[group, soon, units])
            multiply(out[half:], left[:count, half:].T, right, start[half:], 1, x[group, soon, columns])
            start = out
            if d_bias.size and columns.start == 0:
                add_rows(d_bias[part, group, units], left[:count])


def _even(size: int, most: int, multiple: int) -> int:
    """The size of equal blocks, a multiple of `multiple` and about `most` at most, that cover `size`."""
    return multiple * math.ceil(size / math.ceil(size / most) / multiple)


def _row_parts(blocks: int, threads: int) -> int:
    """Into how many parts to cut the rows as well, for the threads to get equal shares."""
    return 1 if blocks >= 8 * threads else threads // math.gcd(blocks, threads)


def project(planner: Planner, x: View, weight: View, bias: View | None, lengths: View | None, y: View) -> None:
    """y = x @ weight + bias, for (groups, rows, in), (groups, in, out) and (groups, out), or all without groups."""
    (rows, inputs), outputs = x.shape[-2:], y.shape[-1]
    threads = planner.threads_for(x.numel() * max(outputs, 32) + 8 * weight.numel())
    if weight.dtype == torch.bfloat16:
        if rows <= _NARROW_ROWS and weight.strides[0] == 1 and lengths is None:
            planner.call(_project_narrow, threads, x, weight, bias, y)
            return
        weight = widened(planner, weight)
    groups = x.numel() // (rows * inputs)
    if rows <= FEW_ROWS or outputs <= LANES:
        width = _even(outputs, math.ceil(outputs / math.ceil(threads / groups)), LANES)
        weight, scratch = plain(planner, weight), None
    else:
        depth = _even(inputs, _DEPTH, LANES)
        width = _even(outputs, max(_PACKED // depth // PANEL, 1) * PANEL, PANEL)
        scratch = planner.empty(threads, width // PANEL, depth, PANEL)
    # Other kernels share out rows, so doing the same keeps data on its core.
    blocks = 1 if rows >= _MANY_ROWS * threads else groups * math.ceil(outputs / width)
    row_parts = min(_row_parts(blocks, threads), rows)
    planner.call(_project, threads, row_parts, width, x, weight, bias, lengths, y, scratch)


def outer(planner: Planner, dy: View, x: View, lengths: View | None, bias: bool) -> tuple[View, View | None]:
    """The gradients of the weight (groups, out, in) and, if `bias`, of the bias (groups, out)."""
    (groups, rows, inputs), outputs = x.shape, dy.shape[2]
    threads = planner.threads_for(x.numel() * max(outputs, 32))
    blocks = groups * math.ceil(inputs / _OUTER_BLOCK) * math.ceil(outputs / _OUTER_BLOCK)
    parts = min(_row_parts(blocks, threads), math.ceil(rows / _OUTER_ROWS))
    parts *= math.ceil(rows / (parts * _SUMMED_ROWS))
    d_weight = planner.empty(parts, groups, outputs, inputs)
    d_bias = planner.zeros(parts, groups, outputs) if bias else None
    scratch = planner.empty(threads, 2, _OUTER_ROWS, padded(_OUTER_BLOCK))
    planner.call(_outer, threads, dy, x, lengths, d_weight, d_bias, scratch)
    return planner.total(d_weight), d_bias and planner.total(d_bias)
