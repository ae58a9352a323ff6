"""A backend's two passes as one differentiable call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from recurra.kernels import CompileError
from recurra.ops.backends import give_up
from recurra.ops.modes import PLAIN, Tensors
from recurra.torch_internals import has_storage, is_zero_tensor

if TYPE_CHECKING:
    from recurra.ops.operation import Operation


class OnGpu(NamedTuple):
    """An operation on a backend that launches its kernels as it goes. `planned.OnCpu` has the same members."""

    operation: "Operation"
    module: Any
    options: tuple
    training: bool

    def forward(self, tensors: Tensors) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return self.module.forward(self.training, *self.operation.arguments(self.options, tensors))

    def backward(self, tensors: Tensors, tape: Tensors, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
        found = self.module.backward(gradients, tape, needed, *self.operation.arguments(self.options, tensors))
        return [gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True)]


def save_for_backward(ctx: Any, operation: "Operation", outputs: Tensors, tensors: Tensors, tape: Tensors) -> None:
    ctx.save_for_backward(*tensors, *tape)
    ctx.count = len(tensors)
    if operation.constant_outputs:
        ctx.mark_non_differentiable(*[outputs[index] for index in operation.constant_outputs])


class Differentiable(torch.autograd.Function):
    """Takes an `OnGpu` or an `OnCpu`, and then the tensors."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> tuple[Tensor, ...]:
        outputs, tape = call.forward(tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        save_for_backward(ctx, call.operation, outputs, tensors, tape)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        call, saved, needed = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, tape = saved[: ctx.count], saved[ctx.count :]
        gradients = [None if g is None or is_zero_tensor(g) else g for g in incoming]  # Those have no memory.
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * (1 + len(tensors))
        if not all(type(gradient) in PLAIN and has_storage(gradient) for gradient in given):
            return None, *gradients_through(call.operation.reference, call.options, tensors, gradients, needed)
        if torch.is_grad_enabled():
            return None, *gradients_through(
                call.operation.twice_differentiable, call.options, tensors, gradients, needed
            )
        try:
            return None, *call.backward(tensors, tape, gradients, needed)
        except CompileError as error:
            give_up("cpu", error)
            return None, *gradients_through(call.operation.reference, call.options, tensors, gradients, needed)


def gradients_through(
    function: Any, options: tuple, tensors: Tensors, gradients: Tensors, needed: Sequence[bool]
) -> Tensors:
    """The gradients that autograd finds when `function` is run again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through aliases, or an input that depends on another input would be counted twice.
        aliases = [tensor.view_as(tensor) if wanted else tensor for tensor, wanted in zip(tensors, needed, strict=True)]
        pairs = zip(function(options, aliases), gradients, strict=True)
        outputs, incoming = zip(*((y, g) for y, g in pairs if g is not None and y.requires_grad), strict=True)
        inputs = [alias for alias, wanted in zip(aliases, needed, strict=True) if wanted]
        found = iter(torch.autograd.grad(outputs, inputs, incoming, create_graph=create_graph, allow_unused=True))
    return [next(found) if wanted else None for wanted in needed]
