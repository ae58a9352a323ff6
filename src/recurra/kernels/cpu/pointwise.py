"""A traced pointwise function in one pass over memory."""

from collections.abc import Sequence

from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.programs import Role, program_kernel
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.program import Program
from recurra.kernels.traced import TracedMap

_WORK = 32  # What an element costs, in multiplications of a matrix product.
_IN: tuple[Role] = (("in", 1),)
_OUT: tuple[Role] = (("out", 1),)


def _as_matrices(planner: Planner, operands: Sequence[View]) -> list[View]:
    """Each operand with the rows of the first."""
    return [planner.rows(operand.expand(operands[0].shape)) for operand in operands]


def apply_program(planner: Planner, program: Program, out: View, operands: Sequence[View]) -> None:
    """Plan `out = program(*operands)`, with the operands broadcast to the shape of `out`, which is contiguous."""
    result, *matrices = _as_matrices(planner, [out, *operands])
    kernel = program_kernel(program, _IN * program.inputs + _OUT)
    planner.call(kernel, planner.threads_for(_WORK * out.numel()), out.shape[-1], *matrices, result)


def forward(
    planner: Planner, training: bool, traced: TracedMap, *operands: View
) -> tuple[Sequence[View], Sequence[View]]:
    y = planner.empty(*operands[0].shape)
    apply_program(planner, traced.forward, y, operands)
    return (y,), ()


def backward(
    planner: Planner,
    gradients: Sequence[View],
    tape: Sequence[View],
    needed: Sequence[bool],
    traced: TracedMap,
    *operands: View,
) -> Sequence[View | None]:
    shape, size, units = operands[0].shape, operands[0].numel(), traced.unit_params
    threads, width = planner.threads_for(_WORK * size), shape[-1]
    results = [planner.empty(*shape) for _ in range(traced.inputs)]
    sums = [planner.partial_sums(threads, size // width, units * width)] if units else []
    roles = _IN * traced.backward.inputs + _OUT * traced.inputs + (("sum", units),) * len(sums)
    matrices = _as_matrices(planner, [*operands, gradients[0], *results])
    planner.call(program_kernel(traced.backward, roles), threads, width, *matrices, *sums)
    totals = [planner.reshape(planner.total(parts), (units, width)) for parts in sums]
    return [*results, *(total[unit] for total in totals for unit in range(units))]
