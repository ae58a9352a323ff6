"""A traced pointwise function in one pass over memory."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from recurra.kernels.cpu.programs import Role, program_kernel
from recurra.kernels.cpu.runtime.kernel import Kernel
from recurra.kernels.cpu.runtime.launch import threads_for
from recurra.kernels.cpu.runtime.memory import empty, zeros
from recurra.kernels.cpu.tensors import as_rows, like, summed
from recurra.kernels.traced import TracedMap

_WORK = 32  # What an element costs, in multiplications of a matrix product.
_IN: tuple[Role] = (("in", 1),)
_OUT: tuple[Role] = (("out", 1),)
_SUM: tuple[Role] = (("sum", 1),)


@cache
def _kernel(traced: TracedMap, backward: bool) -> Kernel:
    if backward:
        return program_kernel(
            traced.backward, _IN * traced.backward.inputs + _OUT * traced.inputs + _SUM * traced.unit_params
        )
    return program_kernel(traced.forward, _IN * traced.forward.inputs + _OUT)


def _operands(traced: TracedMap, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [*map(as_rows, tensors[: traced.inputs]), *tensors[traced.inputs :]]


def forward(training: bool, traced: TracedMap, *tensors: Tensor) -> Any:
    y = empty(*tensors[0].shape)
    _kernel(traced, False)(threads_for(_WORK * y.numel()), y.shape[-1], *_operands(traced, tensors), as_rows(y))
    return (like(y, tensors[0]),), ()


def backward(gradients: Sequence[Tensor], tape: Any, needed: Any, traced: TracedMap, *tensors: Tensor) -> Any:
    shape, threads = tensors[0].shape, threads_for(_WORK * tensors[0].numel())
    results = [empty(*shape) for _ in range(traced.inputs)]
    sums = [zeros(threads, shape[-1]) for _ in range(traced.unit_params)]
    matrices = [*_operands(traced, tensors), as_rows(gradients[0]), *map(as_rows, results), *sums]
    _kernel(traced, True)(threads, shape[-1], *matrices)
    return [*results, *map(summed, sums)]
