"""Turn a PyTorch function that treats each row alone, and the derivative that autograd gives it, into programs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.kernels.lowering import REDUCTION_RULES, RULES, Unfusable
from recurra.kernels.program import Program, Value, as_value, assemble
from recurra.kernels.recording import VALUE_READERS, LightDispatchMode
from recurra.torch_internals import decomposition_table, gradients_of, schema_of, tree_map_only

type Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_WIDEST_REDUCTION = 4096  # A row's intermediate values wait on the stack.
_MEASURES = (Tensor.__len__, Tensor.numel, Tensor.nelement, torch.numel, Tensor.stride, Tensor.requires_grad.__get__)  # type: ignore[attr-defined]
_READS_BATCH = "the size of the batch"


class _Sample(NamedTuple):
    """The shape (rows, width) that a function is traced at. The two differ, so that an axis is known by its size."""

    rows: int
    width: int
    is_real_width: bool

    def tensor(self, per_row: bool = True) -> Tensor:
        shape = (self.rows, self.width) if per_row else (self.width,)
        return torch.full(shape, 1 / self.rows, dtype=torch.float32, device="cpu")

    def admits(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape has a number for each row, for each unit, for both or for neither."""
        rows, width = self.rows, self.width
        return tuple(shape) in ((rows, width), (rows, 1), (rows,), (1, width), (width,), (1, 1), (1,), ())


def _samples(width: int | None) -> list[_Sample]:
    if width is None:
        return [_Sample(2, 4, False), _Sample(3, 8, False)]
    return [_Sample(rows, width, True) for rows in (2, 3, 5) if rows != width][:2]


class _SealedShape(tuple):
    """A shape that can be handed to PyTorch, but whose batch size Python cannot see: a branch on it would be frozen."""

    def __getitem__(self, index: Any) -> Any:
        axes = range(len(self))[index]
        if axes == 0 or (isinstance(axes, range) and 0 in axes):
            raise Unfusable(_READS_BATCH)
        return torch.Size(tuple.__iter__(self))[index]

    def _refuse(self, *_: Any) -> Any:
        raise Unfusable(_READS_BATCH)

    __iter__ = __contains__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = numel = _refuse
    __add__ = __radd__ = __hash__ = __repr__ = _refuse


class _Blindfold(TorchFunctionMode):
    """Refuses the ways of reading a tensor from Python that no operator would reveal."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in VALUE_READERS:
            raise Unfusable("the values of its arguments in Python")
        args, kwargs = tree_map_only(
            _SealedShape, lambda shape: torch.Size(tuple.__iter__(shape)), (args, kwargs or {})
        )
        result = function(*args, **kwargs)
        if (function in _MEASURES and self.rows in args[0].shape) or (function is Tensor.size and result == self.rows):
            raise Unfusable(_READS_BATCH)
        return _SealedShape(result) if isinstance(result, torch.Size) and self.rows in result else result


class _Tracer(LightDispatchMode):
    """Follows real operators on sample tensors and notes, for each buffer, the expression that it holds."""

    def __init__(self, sample: _Sample, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.sample, self.in_backward = sample, False
        self.held: dict[int, Value] = {}
        self.tensors: list[Tensor] = []  # Kept alive, so that no address is used twice.
        for index, tensor in enumerate(inputs):
            self.bind(tensor, Value("input", index))

    def bind(self, tensor: Tensor, value: Value) -> None:
        if not self.sample.admits(tensor.shape):
            raise Unfusable("a change of shape")
        self.held[tensor.data_ptr()] = value
        self.tensors.append(tensor)

    def value(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if argument.data_ptr() not in self.held:
            raise Unfusable("a tensor that is not one of its arguments")
        return self.held[argument.data_ptr()]

    def _reduction(self, name: str, x: Tensor, given: dict[str, Any]) -> Any:
        axes = given.get("dim") or given.get("dims") or range(x.ndim)
        sizes = [x.shape[axis] for axis in axes if x.ndim and x.shape[axis] != 1]
        # The kernels add up the rows of a unit parameter's gradient, so until then each row keeps its own share.
        if self.sample.rows in sizes and not (self.in_backward and name == "sum"):
            raise Unfusable("a sum over the batch")
        across = self.sample.width in sizes
        if across and not (self.sample.is_real_width and self.sample.width <= _WIDEST_REDUCTION):
            raise Unfusable(f"a sum over more than {_WIDEST_REDUCTION} units")

        def reduce(value: Value, primitive: str) -> Value:
            return Value(primitive, value) if across else value

        correction = int(given.get("unbiased", True)) if given.get("correction") is None else given["correction"]
        options = {"correction": correction} if name.startswith(("var", "std")) else {}
        return REDUCTION_RULES[name](reduce, self.sample.width if across else 1, self.value(x), **options)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if name == "lift_fresh" and args[0].ndim == 0:
            self.bind(args[0], as_value(args[0].item()))
        if name.startswith("bitwise") and args[0].dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        values = NotImplemented
        if name in REDUCTION_RULES and "out" not in kwargs:
            names = (argument.name for argument in schema_of(func).arguments)
            values = self._reduction(name, args[0], {**dict(zip(names, args, strict=False)), **kwargs})
        elif name in RULES and "out" not in kwargs:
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
            elif tensor.dtype == torch.int64 and name == "sum":  # A count of ties, in the gradient of a maximum.
                pass
            elif tensor.dtype != torch.float32 and name not in ("where", "scalar_tensor"):
                raise Unfusable(f"{tensor.dtype}")
            self.bind(tensor, as_value(value))
        return result


def _run_forward(
    function: Function, sample: _Sample, arguments: Sequence[Tensor]
) -> tuple[_Tracer, Sequence[Tensor], Program]:
    with _Tracer(sample, arguments) as tracer:
        copies = [argument.clone() for argument in arguments]
        with _Blindfold(sample.rows):
            outputs = function(copies)
    if any(output.shape != sample[:2] for output in outputs):
        raise Unfusable("a change of shape")
    return tracer, outputs, assemble(len(arguments), [tracer.value(output) for output in outputs], sample.width)


def _without_gradients(function: Function, sample: _Sample, per_row: Sequence[bool]) -> Program:
    with torch.no_grad():
        return _run_forward(function, sample, [sample.tensor(flag) for flag in per_row])[2]


def _with_gradients(
    function: Function, sample: _Sample, per_row: Sequence[bool], masks: int
) -> tuple[Program, Program]:
    arguments = [sample.tensor(flag) for flag in per_row]
    sources = [argument.requires_grad_() for argument in arguments[: len(arguments) - masks]]
    tracer, outputs, forward = _run_forward(function, sample, arguments)
    incoming, tracer.in_backward = [sample.tensor() for _ in outputs], True
    for index, gradient in enumerate(incoming):
        tracer.bind(gradient, Value("input", len(arguments) + index))
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    with tracer:
        gradients = gradients_of([outputs[index] for index in live], sources, [incoming[index] for index in live])
    values = [as_value(0) if gradient is None else tracer.value(gradient) for gradient in gradients]
    return forward, assemble(len(arguments) + len(outputs), values, sample.width)


def _on_new_thread[T](job: Callable[..., T], *arguments: Any) -> T:
    """A new thread is free of the caller's modes: no_grad, autocast, a default device, fake tensors."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(job, *arguments).result()


def trace_forward(function: Function, inputs: int) -> Program:
    """The program of a pointwise function, without its derivative."""
    return _on_new_thread(_without_gradients, function, _samples(None)[0], [True] * inputs)


def trace(
    function: Function, inputs: int, units: int = 0, masks: int = 0, width: int | None = None
) -> tuple[Program, Program]:
    """Return the forward program, and the one from its inputs and the outputs' gradients to the inputs' gradients.

    The function takes `inputs` matrices (rows, width), then `units` vectors (width,), then `masks` matrices that get
    no gradient. Only if the `width` is given may it sum over it, or depend on it.

    Raises:
        Unfusable: If it does anything that a program cannot; the error names the obstacle.
    """
    (first, second), per_row = _samples(width), [True] * inputs + [False] * units + [True] * masks
    forward, backward = _on_new_thread(_with_gradients, function, first, per_row, masks)
    if _on_new_thread(_without_gradients, function, second, per_row) != forward:
        raise Unfusable("something that differs from call to call, such as the shape or the gradient mode")
    return forward, backward
