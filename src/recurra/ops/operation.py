"""The wrapper that makes a fused kernel behave as ordinary PyTorch.

Plain calls and first derivatives run on the kernels. Under `torch.compile` they become two opaque operators.
Everything rarer (float64, `torch.func`, forward mode, second derivatives, export, tensor subclasses) goes to the
reference, which is plain PyTorch and so supports it already.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from recurra.kernels import reference
from recurra.kernels.recording import recording
from recurra.kernels.reference.sequences import is_exporting
from recurra.kernels.traced import REGISTRY, Traced
from recurra.ops.backends import backend_for, kernels
from recurra.ops.checks import check_devices
from recurra.ops.gpu_route import gpu_route

Tensors = Sequence[Any]  # Tensors, with None for those that are absent.
PLAIN = (Tensor, torch.nn.Parameter)
_OPERATIONS: dict[str, "Operation"] = {}


class Operation:
    """An operation that the reference defines and that fused backends may offer.

    Args:
        name: Its name in `recurra.kernels`.
        shapes: The shapes of its outputs, from its options and tensors.
        constant_outputs: Which outputs carry no gradient.
        sequences: How many outputs have the input's dtype. The rest are states, in float32.
    """

    def __init__(
        self, name: str, shapes: Callable[..., Sequence[Any]], constant_outputs: Sequence[int] = (), sequences: int = 1
    ) -> None:
        self.name, self.shapes, self.constant_outputs, self.sequences = name, shapes, constant_outputs, sequences
        self.reference = getattr(reference, name)
        _OPERATIONS[name] = self

    def __call__(self, options: tuple, *tensors: Any) -> Sequence[Tensor]:
        x, compiling = tensors[0], torch.compiler.is_compiling()
        device, training = x.device, False
        fusable = x.dtype != torch.float64 and x.numel() > 0 and not needs_plain_pytorch(compiling)
        for tensor in tensors:
            if tensor is not None:
                if tensor.device != device:
                    check_devices(x, tensor)
                training = training or tensor.requires_grad
                fusable = fusable and (compiling or type(tensor) in PLAIN)
        backend = backend_for(x) if fusable else "reference"
        if backend == "triton":
            backend = gpu_route(self.name, options, tensors, training and torch.is_grad_enabled())
        module = kernels(backend, self.name)
        if module is None or (hasattr(module, "accepts") and not module.accepts(*options, *tensors)):
            return self.reference(*options, *tensors)
        training = training and torch.is_grad_enabled()
        if compiling:
            traced = options[0].key if options and isinstance(options[0], Traced) else ""
            call = (self.name, backend, traced, list(options[1:] if traced else options))
            if training:
                return _Compiled.apply(call, len(self.shapes(*options, *tensors)), *tensors)
            return torch.ops.recurra.forward(*call, tensors, False)
        if training:
            return Eager.apply(self, module, options, *tensors)
        return module.forward(False, *options, *tensors)[0]


def needs_plain_pytorch(compiling: bool) -> bool:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    if compiling:
        return is_exporting()
    return torch._C._is_tracing() or (torch._C._len_torch_dispatch_stack() > 0 and recording.current is None)


def _save(ctx: Any, operation: Operation, outputs: Tensors, tensors: Tensors, tape: Tensors) -> None:
    ctx.save_for_backward(*tensors, *tape)
    ctx.count = len(tensors)
    ctx.mark_non_differentiable(*[outputs[index] for index in operation.constant_outputs])


class Eager(torch.autograd.Function):
    """A backend's two passes, as one differentiable call."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, module: Any, options: tuple, *tensors: Any) -> tuple[Tensor, ...]:
        outputs, tape = module.forward(True, *options, *tensors)
        ctx.call = operation, module, options
        ctx.set_materialize_grads(False)
        _save(ctx, operation, outputs, tensors, tape)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (operation, module, options), saved, needed = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[3:]
        tensors, tape = saved[: ctx.count], saved[ctx.count :]
        gradients = tuple(None if g is None or g._is_zerotensor() else g for g in gradients)  # Those have no memory.
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            results: Tensors = [None] * len(tensors)
        elif torch.is_grad_enabled() or not all(type(g) in PLAIN and torch._C._has_storage(g) for g in given):
            results = _reference_backward(operation, options, tensors, gradients, needed)
        else:
            results = module.backward(gradients, tape, needed, *options, *tensors)
        return None, None, None, *(result if wanted else None for result, wanted in zip(results, needed, strict=True))


def _reference_backward(
    operation: Operation, options: tuple, tensors: Tensors, gradients: Tensors, needed: Sequence[bool]
) -> Tensors:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through aliases, or an input that depends on another input would be counted twice.
        aliases = [tensor.view_as(tensor) if wanted else tensor for tensor, wanted in zip(tensors, needed, strict=True)]
        pairs = zip(operation.reference(*options, *aliases), gradients, strict=True)
        outputs, incoming = zip(*((y, g) for y, g in pairs if g is not None and y.requires_grad), strict=True)
        inputs = [alias for alias, wanted in zip(aliases, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(outputs, inputs, incoming, create_graph=create_graph, allow_unused=True))
    return [next(found) if wanted else None for wanted in needed]


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, outputs: int, *tensors: Any) -> tuple[Tensor, ...]:
        results = torch.ops.recurra.forward(*call, tensors, True)
        ctx.call = call
        _save(ctx, _OPERATIONS[call[0]], results, tensors, results[outputs:])
        return tuple(results[:outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        tensors, tape = ctx.saved_tensors[: ctx.count], ctx.saved_tensors[ctx.count :]
        needed = [tensor is not None and tensor.requires_grad for tensor in tensors]
        found = iter(torch.ops.recurra.backward(*ctx.call, tensors, gradients, tape, needed))
        return None, None, *[next(found) if wanted else None for wanted in needed]


def _resolve(name: str, backend: str, traced: str, options: list) -> tuple[Any, list]:
    return kernels(backend, name), [REGISTRY[traced], *options] if traced else options


def _forward(name: str, backend: str, traced: str, options: list, tensors: Tensors, training: bool) -> list[Tensor]:
    module, options = _resolve(name, backend, traced, options)
    outputs, tape = module.forward(training, *options, *tensors)
    return [tensor.contiguous() for tensor in (*outputs, *tape)]


def _fake_forward(name: str, backend: str, traced: str, options: list, tensors: Tensors, training: bool) -> list:
    module, options = _resolve(name, backend, traced, options)
    x, operation = tensors[0], _OPERATIONS[name]
    shapes = enumerate(operation.shapes(*options, *tensors))
    tape = module.empty_tape(*options, *tensors) if training and hasattr(module, "empty_tape") else ()
    outputs = [x.new_empty(shape, dtype=x.dtype if n < operation.sequences else torch.float32) for n, shape in shapes]
    return [*outputs, *tape]


def _backward(*arguments: Any) -> list[Tensor]:
    *call, tensors, gradients, tape, needed = arguments
    module, options = _resolve(*call)
    results = module.backward(gradients, tape, needed, *options, *tensors)
    # Copies, since an operator's results may not share memory with each other.
    return [
        tensor.new_empty(tensor.shape).copy_(result)
        for result, tensor, wanted in zip(results, tensors, needed, strict=True)
        if wanted
    ]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    *_, tensors, _, _, needed = arguments
    return [tensor.new_empty(tensor.shape) for tensor, wanted in zip(tensors, needed, strict=True) if wanted]


_library = torch.library.Library("recurra", "DEF")
_CALL = "str name, str backend, str traced, Scalar[] options, Tensor?[] tensors"
_library.define(f"forward({_CALL}, bool training) -> Tensor[]")
_library.define(f"backward({_CALL}, Tensor[] gradients, Tensor[] tape, bool[] needed) -> Tensor[]")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("recurra::forward", _fake_forward, lib=_library)
torch.library.register_fake("recurra::backward", _fake_backward, lib=_library)
