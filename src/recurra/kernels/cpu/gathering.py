"""Copying rows that are picked by number, or that are held in bfloat16."""

import torch

from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.runtime.frames import Floats2, Integers1, Narrow2
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.team import Team, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.vectors import Array, copy, inlined

_WORK = 8  # What an element costs, in multiplications of a matrix product.


@inlined
def _gather(team: Team, out: Array, table: Array, rows: Array) -> None:
    for row in share(team, len(out)):
        copy(out[row], table[min(max(rows[row], 0), len(table) - 1) if rows.size else row])


@kernel
def _gather_floats(team: Team, out: Floats2, table: Floats2, rows: Integers1) -> None:
    _gather(team, out, table, rows)


@kernel
def _gather_narrow(team: Team, out: Floats2, table: Narrow2, rows: Integers1) -> None:
    _gather(team, out, table, rows)


def gather(planner: Planner, out: View, table: View, rows: View | None) -> None:
    """out = table[rows], or all of the table. Numbers outside it are clamped, so the caller must check them."""
    function = _gather_narrow if table.dtype == torch.bfloat16 else _gather_floats
    planner.call(function, planner.threads_for(_WORK * out.numel()), out, table, rows)


def widened(planner: Planner, x: View) -> View:
    """`x` in float32, with the strides that it has."""
    if x.dtype != torch.bfloat16:
        return x
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    row = max(x.strides) if span % max(*x.strides, 1) == 0 and max(x.strides) > 1 else span
    out = planner.empty(span // row, row, constant=x.buffer.constant)
    gather(planner, out, x.strided(out.shape, out.strides), None)
    return out.strided(x.shape, x.strides)
