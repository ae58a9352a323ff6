"""Operations under `torch.compile`, where each pass is one opaque operator.

A graph can hold strings and numbers but no objects, so it names the operation, the backend and the traced program. A
CPU tape is laid out for a number of threads, which follows it as a last tensor.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recurra.kernels.traced import REGISTRY, Traced
from recurra.ops import planned
from recurra.ops.autograd import OnGpu, save_for_backward
from recurra.ops.backends import kernels
from recurra.ops.modes import Tensors

if TYPE_CHECKING:
    from recurra.ops.operation import Operation

OPERATIONS: dict[str, "Operation"] = {}


def call(operation: "Operation", backend: str, options: tuple, tensors: Tensors, training: bool) -> Sequence[Tensor]:
    traced = options[0].key if options and isinstance(options[0], Traced) else ""
    names = (operation.name, backend, traced, list(options[1:] if traced else options))
    if training:
        return _Compiled.apply(names, len(operation.shapes(*operation.arguments(options, tensors))), *tensors)
    return torch.ops.recurra.forward(*names, tensors, False)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, names: tuple, outputs: int, *tensors: Any) -> tuple[Tensor, ...]:
        results = torch.ops.recurra.forward(*names, tensors, True)
        ctx.names = names
        save_for_backward(ctx, OPERATIONS[names[0]], results, tensors, results[outputs:])
        return tuple(results[:outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        tensors, tape = ctx.saved_tensors[: ctx.count], ctx.saved_tensors[ctx.count :]
        needed = [tensor is not None and tensor.requires_grad for tensor in tensors]
        found = iter(torch.ops.recurra.backward(*ctx.names, tensors, gradients, tape, needed))
        return None, None, *[next(found) if wanted else None for wanted in needed]


def _resolve(name: str, traced: str, numbers: list) -> tuple["Operation", tuple]:
    return OPERATIONS[name], (REGISTRY[traced], *numbers) if traced else tuple(numbers)


def _forward(name: str, backend: str, traced: str, numbers: list, tensors: Tensors, training: bool) -> list[Tensor]:
    (operation, options), threads = _resolve(name, traced, numbers), torch.get_num_threads()
    if backend == "cpu":
        outputs, tape = planned.find_or_plan(operation, options, tensors, training, threads).forward(tensors)
        tape = [*tape, torch.tensor(threads, device="cpu")] if training else tape
    else:
        outputs, tape = OnGpu(operation, kernels(backend, name), options, training).forward(tensors)
    return [tensor.contiguous() for tensor in (*outputs, *tape)]


def _fake_forward(name: str, backend: str, traced: str, numbers: list, tensors: Tensors, training: bool) -> list:
    operation, options = _resolve(name, traced, numbers)
    x, module, arguments = tensors[0], kernels(backend, name), operation.arguments(options, tensors)
    results = [
        x.new_empty(shape, dtype=x.dtype if index < operation.sequences(options) else torch.float32)
        for index, shape in enumerate(operation.shapes(*arguments))
    ]
    if training and hasattr(module, "empty_tape"):
        results += module.empty_tape(*arguments)
    return [*results, x.new_empty((), dtype=torch.int64)] if training and backend == "cpu" else results


def _backward(
    name: str,
    backend: str,
    traced: str,
    numbers: list,
    tensors: Tensors,
    gradients: Tensors,
    tape: Tensors,
    needed: list,
) -> list[Tensor]:
    operation, options = _resolve(name, traced, numbers)
    if backend == "cpu":
        on_cpu = planned.find_or_plan(operation, options, tensors, True, int(tape[-1]))
        results = on_cpu.backward(tensors, tape[:-1], gradients, needed)
    else:
        results = OnGpu(operation, kernels(backend, name), options, True).backward(tensors, tape, gradients, needed)
    # Copies, since an operator's results may not share memory with each other.
    return [
        tensor.new_empty(tensor.shape).copy_(result)
        for result, tensor, wanted in zip(results, tensors, needed, strict=True)
        if wanted
    ]


def _fake_backward(
    name: str,
    backend: str,
    traced: str,
    numbers: list,
    tensors: Tensors,
    gradients: Tensors,
    tape: Tensors,
    needed: list,
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, wanted in zip(tensors, needed, strict=True) if wanted]


_library = torch.library.Library("recurra", "DEF")
_CALL = "str name, str backend, str traced, Scalar[] numbers, Tensor?[] tensors"
_library.define(f"forward({_CALL}, bool training) -> Tensor[]")
_library.define(f"backward({_CALL}, Tensor[] gradients, Tensor[] tape, bool[] needed) -> Tensor[]")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("recurra::forward", _fake_forward, lib=_library)
torch.library.register_fake("recurra::backward", _fake_backward, lib=_library)
