"""One step of a small cell, from bare addresses. Describing its tensors to the scan would take longer than the step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recurra.kernels.cpu.products import multiply
from recurra.kernels.cpu.programs import run_program
from recurra.kernels.cpu.runtime.frames import matrix_from
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.team import Team
from recurra.kernels.cpu.scan.layout import Record, program_address, record_for
from recurra.kernels.cpu.simd.lanes import FLOAT, I64
from recurra.kernels.cpu.simd.vectors import Array, add, copy, inlined, spliced
from recurra.kernels.traced import TracedCell

_STACK_FLOATS = 1 << 13  # The records lie on the stack.
_MOST_WORK = 1 << 22  # Multiplications; past this the scan's threads and packed weights win.
_LEAST_ROWS = 4  # Reading the weights takes as long as multiplying this many rows by them.


class Four(NamedTuple):
    """Four addresses. Those that are 0 stand for zeros."""

    first: int
    second: int
    third: int
    fourth: int


@intrinsic
def _stack_address(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, FLOAT, _STACK_FLOATS), I64)

    return types.int64(), build


@spliced
def _optional(address: int, rows: int, columns: int) -> Array:
    return matrix_from(address, rows, columns if address else 0)


@inlined
def _terms(records: Array, at: Record, x: Array, weights: Four) -> None:
    inputs, recurrent = records[:, : at.inputs_end], records[:, at.recurrent : at.state]
    input_bias, recurrent_bias = _optional(weights[2], 1, at.inputs_end)[0], _optional(weights[3], 1, at.inputs_end)[0]
    multiply(inputs, x, matrix_from(weights[0], at.inputs_end, x.shape[1]).T, input_bias, 1)
    h, weight = records[:, at.output : at.output_end], matrix_from(weights[1], at.inputs_end, at.width).T
    multiply(recurrent, h, weight, inputs[:0] if at.recurrent else inputs, 1)
    for row in range(len(records)):
        add(recurrent[row], recurrent_bias)


@kernel
def _step(
    team: Team, program: int, at: Record, batch: int, input_size: int, x: int, weights: Four, start: Four, final: Four
) -> None:
    space, fields = _stack_address(), (at.end - at.state) // at.width
    for top in range(0, batch, _STACK_FLOATS // at.end):
        records = matrix_from(space, min(batch - top, _STACK_FLOATS // at.end), at.end)
        state = records[:, at.state :]
        for field in range(fields):
            given = _optional(start[field], batch, at.width)
            for row in range(len(records)):
                copy(state[row, field * at.width : (field + 1) * at.width], given[top + row])
        _terms(records, at, matrix_from(x, batch, input_size)[top:], weights)
        run_program(program, (at.width, records, records[:0], state))
        for field in range(fields):
            result = matrix_from(final[field], batch, at.width)
            for row in range(len(records)):
                copy(result[top + row], state[row, field * at.width :])


def stepping(cell: TracedCell, batch: int, input_size: int, width: int) -> Callable[..., None] | None:
    """A function that takes a step of a built-in cell, or None if the scan is the better way.

    It takes 13 addresses of contiguous float32 tensors: the input, torch.nn's two weights and two biases, four fields
    of the state, and four of the new state. Absent biases and fields are 0.
    """
    at = record_for(cell, cell.input_terms * width, 0)
    if at.end > _STACK_FLOATS or max(batch, _LEAST_ROWS) * at.inputs_end * (input_size + width) > _MOST_WORK:
        return None
    return _step.bound(program_address(cell, False), *at, batch, input_size)
