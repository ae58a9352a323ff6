"""The wrapper that makes a fused kernel behave as ordinary PyTorch.

Plain calls and first derivatives run on the kernels. On a CPU, the first call with a signature checks its arguments
and makes a plan, and later ones only pass the plan's guard. Under `torch.compile` they become two opaque operators.
Everything rarer (float64, `torch.func`, forward mode, second derivatives, export, tensor subclasses) goes to the
reference, which is plain PyTorch and so supports it already.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from recurra.kernels import CompileError, reference
from recurra.kernels.recording import recording
from recurra.kernels.traced import Traced
from recurra.ops import compiled, planned
from recurra.ops.autograd import Differentiable, OnGpu
from recurra.ops.backends import backend_for, give_up, kernels, use_backend
from recurra.ops.checks import check_devices
from recurra.ops.gpu_route import gpu_route
from recurra.ops.modes import PLAIN, Tensors, cpu_mode, needs_plain_pytorch


def _one_by_one(options: tuple, tensors: Tensors) -> tuple:
    return *options, *tensors


class Operation:
    """An operation that the reference defines and that fused backends may offer.

    Args:
        name: Its name in `recurra.kernels`.
        check: Raises an error for arguments whose shapes or types are wrong.
        shapes: The shapes of its outputs, for `torch.compile`.
        arguments: What those two and the backends take, from the options and the flat sequence of tensors.
        constant_outputs: Which outputs carry no gradient.
        sequences: How many outputs have the input's dtype. The rest are states, in float32.
        pooled: Whether large outputs come from the pool even in inference. They cannot be resized, so this is for
            the inner parts of a network.
    """

    def __init__(
        self,
        name: str,
        check: Callable[..., None],
        shapes: Callable[..., Sequence[Sequence[int]]] = lambda *_: (),
        *,
        arguments: Callable[[tuple, Tensors], tuple] = _one_by_one,
        constant_outputs: Sequence[int] = (),
        sequences: int = 1,
        pooled: bool = False,
    ) -> None:
        self.name, self.check, self.shapes, self.arguments = name, check, shapes, arguments
        self.constant_outputs, self._sequences, self.pooled = constant_outputs, sequences, pooled
        compiled.OPERATIONS[name] = self

    def __call__(self, options: tuple, *tensors: Any) -> Sequence[Tensor]:
        key = None
        if mode := cpu_mode():
            key = self, options, mode, self.shape_class(options, tensors[0]), *map(type, tensors)
            present = [tensor for tensor in tensors if tensor is not None]
            for call in planned.CACHE.get(key, ()):
                if call.guard(*present):
                    return Differentiable.apply(call, *tensors) if call.training else call.run(present)
        return self._dispatch(key, options, tensors)

    def _dispatch(self, key: Hashable, options: tuple, tensors: Tensors) -> Sequence[Tensor]:
        self.check(*self.arguments(options, tensors))
        check_devices(*tensors)
        training = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
        backend = self.choose_backend(options, tensors, training)
        if backend == "reference":
            return self.reference(options, tensors)
        if is_compiling():
            return compiled.call(self, backend, options, tensors, training)
        if backend != "cpu":
            call: Any = OnGpu(self, kernels(backend, self.name), options, training)
        elif recording.current is not None:
            return recording.current.note_operation(self, options, tensors)
        else:
            try:
                call = planned.OnCpu(self, options, tensors, training, torch.get_num_threads())
            except CompileError as error:
                give_up("cpu", error)
                return self.reference(options, tensors)
            planned.remember(key, call)
        return Differentiable.apply(call, *tensors) if training else call.forward(tensors)[0]

    def choose_backend(self, options: tuple, tensors: Tensors, training: bool) -> str:
        x, compiling = tensors[0], is_compiling()
        if x.dtype == torch.float64 or x.numel() == 0 or needs_plain_pytorch():
            return "reference"
        if options and isinstance(options[0], Traced) and not options[0].fusable:
            return "reference"
        if not (compiling or all(tensor is None or type(tensor) in PLAIN for tensor in tensors)):
            return "reference"
        backend = backend_for(x)
        if backend == "triton":
            backend = gpu_route(self.name, options, tensors, training)
        module = kernels(backend, self.name)
        if module is None or (hasattr(module, "accepts") and not module.accepts(*self.arguments(options, tensors))):
            return "reference"
        return backend

    def reference(self, options: tuple, tensors: Tensors) -> Sequence[Tensor]:
        return getattr(reference, self.name)(*self.arguments(options, tensors))

    def twice_differentiable(self, options: tuple, tensors: Tensors) -> Sequence[Tensor]:
        """The fastest form whose gradients have gradients."""
        return self.reference(options, tensors)

    def sequences(self, options: tuple) -> int:
        return self._sequences

    def shape_class(self, options: tuple, x: Any) -> Hashable:
        """What the inputs of one plan have in common. It only narrows the search: the plan's guard decides."""
        return getattr(x, "shape", None)

    def dynamic_shapes(self, options: tuple, tensors: Tensors) -> dict[int, tuple]:
        """By position, the shapes of the tensors that may vary within a `shape_class`."""
        return {}


class Composite(Operation):
    """Several operations that the CPU plans as one. Its `reference` calls them, and every other backend runs that."""

    def choose_backend(self, options: tuple, tensors: Tensors, training: bool) -> str:
        return "reference" if is_compiling() else super().choose_backend(options, tensors, training)

    def twice_differentiable(self, options: tuple, tensors: Tensors) -> Sequence[Tensor]:
        with use_backend("reference"):
            return self.reference(options, tensors)
