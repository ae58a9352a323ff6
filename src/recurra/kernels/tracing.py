"""Turn a pointwise PyTorch function, and the derivative that autograd gives it, into programs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from recurra.kernels.lowering import RULES, Unfusable
from recurra.kernels.program import Program, Value, as_value, assemble
from recurra.kernels.recording import VALUE_READERS, LightDispatchMode

T = TypeVar("T")
Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_MEASURES = (Tensor.__len__, Tensor.numel, Tensor.nelement, torch.numel, Tensor.stride, Tensor.requires_grad.__get__)  # type: ignore[attr-defined]


class _SealedShape(tuple):
    """A shape that can be handed to PyTorch, but that Python cannot look into: a branch on it would be frozen."""

    def _refuse(self, *_: Any) -> Any:
        raise Unfusable("the shape of its arguments")

    __getitem__ = __iter__ = __contains__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = numel = _refuse
    __add__ = __radd__ = __hash__ = __repr__ = _refuse


class _Blindfold(TorchFunctionMode):
    """Refuses the ways of reading a tensor from Python that no operator would reveal."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in VALUE_READERS:
            raise Unfusable("the values of its arguments in Python")
        if function in _MEASURES or (function is Tensor.size and (len(args) > 1 or kwargs)):
            raise Unfusable("the shape of its arguments")
        args, kwargs = tree_map_only(
            _SealedShape, lambda shape: torch.Size(tuple.__iter__(shape)), (args, kwargs or {})
        )
        result = function(*args, **kwargs)
        return _SealedShape(result) if isinstance(result, torch.Size) else result


class _Tracer(LightDispatchMode):
    """Follows real operators on sample tensors and notes, for each buffer, the expression that it holds."""

    def __init__(self, shape: tuple[int, ...], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.shape = shape
        self.held: dict[int, Value] = {}
        self.tensors: list[Tensor] = []  # Kept alive, so that no address is used twice.
        for index, tensor in enumerate(inputs):
            self.bind(tensor, Value("input", index))

    def bind(self, tensor: Tensor, value: Value) -> None:
        if tensor.shape not in (self.shape, ()):
            raise Unfusable("a change of shape")
        self.held[tensor.data_ptr()] = value
        self.tensors.append(tensor)

    def value(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if argument.data_ptr() not in self.held:
            raise Unfusable("a tensor that is not one of its arguments")
        return self.held[argument.data_ptr()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if name == "lift_fresh" and args[0].ndim == 0:
            self.bind(args[0], as_value(args[0].item()))
        if name.startswith("bitwise") and args[0].dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        values = NotImplemented
        if name in RULES and "out" not in kwargs:
            values = RULES[name](*map(self.value, args), **{key: self.value(item) for key, item in kwargs.items()})
        if values is NotImplemented:
            with self:
                result = decomposition_table.get(func, func.decompose)(*args, **kwargs)
            if result is NotImplemented:
                raise Unfusable(name)
            return result
        result = func(*args, **kwargs)
        for tensor, value in zip(result, values, strict=True) if isinstance(result, tuple) else [(result, values)]:
            if tensor.dtype == torch.bool:
                value = Value("where", value, 1, 0)
            elif tensor.dtype != torch.float32 and name not in ("where", "scalar_tensor"):
                raise Unfusable(f"{tensor.dtype}")
            self.bind(tensor, as_value(value))
        return result


def _sample(shape: tuple[int, ...]) -> Tensor:
    return torch.full(shape, 1 / shape[0], dtype=torch.float32, device="cpu")


def _run_forward(function: Function, arguments: Sequence[Tensor]) -> tuple[_Tracer, Sequence[Tensor], Program]:
    with _Tracer(tuple(arguments[0].shape), arguments) as tracer:
        copies = [argument.clone() for argument in arguments]
        with _Blindfold():
            outputs = function(copies)
    return tracer, outputs, assemble(len(arguments), [tracer.value(output) for output in outputs])


def trace_forward(function: Function, inputs: int) -> Program:
    """The forward program alone, as it is without gradients."""

    def run() -> Program:
        with torch.no_grad():
            return _run_forward(function, [_sample((3, 8)) for _ in range(inputs)])[2]

    return _on_new_thread(run)


def _trace_both(function: Function, inputs: int) -> tuple[Program, Program]:
    arguments = [_sample((2, 4)).requires_grad_() for _ in range(inputs)]
    tracer, outputs, forward = _run_forward(function, arguments)
    incoming = [_sample(tracer.shape) for _ in outputs]
    for index, gradient in enumerate(incoming):
        tracer.bind(gradient, Value("input", inputs + index))
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    with tracer:
        # The engine itself: `torch.autograd.grad` imports SymPy to compare the shapes.
        gradients = torch.autograd.Variable._execution_engine.run_backward(
            tuple(outputs[index] for index in live),
            tuple(incoming[index] for index in live),
            False,
            False,
            tuple(arguments),
            allow_unreachable=True,
            accumulate_grad=False,
        )
    values = [as_value(0) if gradient is None else tracer.value(gradient) for gradient in gradients]
    return forward, assemble(inputs + len(outputs), values)


def _on_new_thread(job: Callable[[], T]) -> T:
    """A new thread is free of the caller's modes: no_grad, autocast, a default device, fake tensors."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(job).result()


def trace(function: Function, inputs: int) -> tuple[Program, Program]:
    """Return the forward program, and the one from inputs and output gradients to input gradients.

    Raises `Unfusable`, naming the obstacle, if `function` is not pointwise.
    """
    forward, backward = _on_new_thread(lambda: _trace_both(function, inputs))
    if trace_forward(function, inputs) != forward:
        raise Unfusable("something that differs from call to call, such as the shape or the gradient mode")
    return forward, backward
