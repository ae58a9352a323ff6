"""Follows a step, and keeps a view for each tensor that it meets."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.kernels import cpu
from recurra.kernels.cpu.calls import own_buffers
from recurra.kernels.cpu.gathering import widened
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.replay import operators
from recurra.kernels.cpu.runtime.views import Buffer, View
from recurra.kernels.lowering import Unfusable
from recurra.kernels.recording import VALUE_READERS, LightDispatchMode
from recurra.torch_internals import schema_of, tree_leaves, tree_map_only

_HELD_AS_FLOAT = (torch.float32, torch.bfloat16, torch.bool)
_READ_AS_THEY_ARE = (*_HELD_AS_FLOAT, torch.int64)


class Unrecordable(BaseException):
    """The step does something that a plan cannot repeat. It is no `Exception`, so that the module cannot catch it."""


class _Root(NamedTuple):
    """The elements of a storage that a buffer stands for. The buffer is None if the step must not read them."""

    elements: range
    buffer: Buffer | None
    storage: torch.UntypedStorage  # Kept alive, so that its identity stays its own.


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.storage_offset(), tensor.storage_offset() + max(last, 0) + 1)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class Recorder(LightDispatchMode):
    """A tensor is live if it was `declare`d or computed from one that was. Any other is a constant.

    Attributes:
        constants: The tensor that holds each constant buffer that the plan reads.
        id_limit: How many rows the smallest embedding has, if there is one.
        watched_cells: The users' cells that ran, whose programs may come to be out of date.
    """

    def __init__(self, planner: Planner) -> None:
        super().__init__()
        self.planner = planner
        self.constants: dict[Buffer, Tensor] = {}
        self.id_limit: int | None = None
        self.watched_cells: list[Any] = []
        self._roots: defaultdict[int, list[_Root]] = defaultdict(list)
        self._computed: set[Buffer] = set()

    def declare(self, tensor: Tensor, dtype: torch.dtype) -> View:
        """Make a tensor live. At each launch it will be bound to one of the same layout and of this dtype."""
        self._bind(tensor, Buffer(len(_span(tensor)) if tensor.numel() else 0, dtype))
        return self.view(tensor)

    def _bind(self, tensor: Tensor, buffer: Buffer | None) -> None:
        storage = tensor.untyped_storage()
        self._roots[id(storage)].append(_Root(_span(tensor), buffer, storage))

    def _root(self, tensor: Tensor) -> _Root | None:
        roots, span = self._roots.get(id(tensor.untyped_storage()), ()), _span(tensor)
        covering = (root for root in roots if span[0] in root.elements and span[-1] in root.elements)
        return next(covering, None) if tensor.numel() else next(iter(roots), None)

    def is_live(self, tensor: Tensor) -> bool:
        root = self._root(tensor)
        return root is not None and not (root.buffer and root.buffer.constant)

    def view(self, tensor: Tensor) -> View:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu or tensor.is_neg():
            raise Unrecordable(f"a {type(tensor).__name__} that the kernels cannot read")
        if tensor.dtype not in _READ_AS_THEY_ARE:
            raise Unrecordable(f"a {tensor.dtype} tensor")
        if self._root(tensor) is None:
            buffer = Buffer(len(_span(tensor)), tensor.dtype, constant=True)
            self.constants[buffer] = tensor
            self._bind(tensor, buffer)
        elements, found, _ = self._root(tensor)  # type: ignore[misc]
        if found is None:
            raise Unrecordable("a result that was not planned")
        return View(found, tensor.storage_offset() - elements.start, tuple(tensor.shape), tensor.stride())

    def _as_floats(self, tensor: Tensor) -> View:
        """The view of an operand of arithmetic."""
        view = self.view(tensor if self.is_live(tensor) or tensor.dtype == torch.bfloat16 else tensor.float())
        if not view.dtype.is_floating_point:
            raise Unrecordable("arithmetic on ids")
        return view

    def note_operation(self, operation: Any, options: tuple, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        """Plan one of recurra's operations. Nothing may read its results, so they need only their shapes."""
        module, dtype = getattr(cpu, operation.name), tensors[0].dtype  # type: ignore[union-attr]
        views = [None if tensor is None else self.view(tensor) for tensor in tensors]
        narrow = getattr(module, "NARROW_INPUTS", ())
        views = [view and (view if n in narrow else widened(self.planner, view)) for n, view in enumerate(views)]
        if options and getattr(options[0], "outside", None):
            self.watched_cells.append(options[0])
        outputs, _ = module.forward(self.planner, False, *operation.arguments(options, views))
        results = []
        for index, view in enumerate(own_buffers(self.planner, outputs, ())):
            assert view
            kind = dtype if index < operation.sequences(options) else torch.float32
            results.append(torch.empty_strided(view.shape, view.strides, dtype=kind, device="cpu"))
            self._bind(results[-1], view.buffer)
            self._computed.add(view.buffer)
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        inputs, mutates = _tensors((args, kwargs)), schema_of(func).is_mutable
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unrecordable("random numbers")
        if mutates and ("out" in kwargs or torch.Tag.inplace_view in func.tags or not self._is_computed(args[0])):
            raise Unrecordable(f"{name}, which changes something other than the step's own results")
        if not any(map(self.is_live, inputs)) or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        with self:
            decomposed = func.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        if name == "native_layer_norm" and args[2] is None:
            args = (*args[:2], torch.ones(args[1], dtype=args[0].dtype, device="cpu"), *args[3:])
        result = func(*args, **kwargs)
        if not (outputs := _tensors(result)):
            raise Unrecordable("the values of a tensor in Python")
        storages = {id(tensor.untyped_storage()) for tensor in inputs}
        if not mutates and all(id(output.untyped_storage()) in storages for output in outputs):
            if any(output.dtype != inputs[0].dtype for output in outputs):
                raise Unrecordable("a view of a tensor's bits")
            return result
        try:
            self._plan(func, args, kwargs, outputs, mutates)
        except Unfusable as error:
            raise Unrecordable(str(error)) from None
        return result

    def _is_computed(self, tensor: Any) -> bool:
        root = self._root(tensor) if isinstance(tensor, Tensor) else None
        return root is not None and root.buffer in self._computed

    def _plan(self, func: Any, args: Any, kwargs: dict[str, Any], outputs: Sequence[Tensor], in_place: bool) -> None:
        (output, *others), name = outputs, func.overloadpacket.__name__.removesuffix("_")
        if output.dtype not in _HELD_AS_FLOAT or not output.is_cpu:
            raise Unrecordable(f"a {output.dtype} result")
        out = self.planner.empty(*output.shape)
        if output.numel():
            self._plan_into(out, name, func, args, kwargs, output.dtype)
        if in_place:
            self.planner.copy(self.view(output), out)
        elif output.is_contiguous():
            self._bind(output, out.buffer)
        else:
            self.planner.copy(self.declare(output, torch.float32), out)
        self._computed.add(self.view(output).buffer)
        for other in others:
            self._bind(other, None)

    def _plan_into(
        self, out: View, name: str, func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype
    ) -> None:
        name = "clone" if name == "_to_copy" and dtype != torch.bool else name
        if name == "embedding":
            self.id_limit = min(self.id_limit or len(args[0]), len(args[0]))
            operators.PLANNED[name](self.planner, out, self.view(args[0]), self.view(args[1]))
        elif name in operators.PLANNED:
            args, kwargs = tree_map_only(Tensor, self._as_floats, (args, kwargs))
            operators.PLANNED[name](self.planner, out, *args, **kwargs)
        elif name in operators.COMPOSED:
            with self:
                composed = operators.COMPOSED[name](*args, **kwargs)
            self.planner.copy(out, self._as_floats(composed))
        else:
            operands = [self._as_floats(tensor) for tensor in _tensors((args, kwargs))]
            operators.pointwise(self.planner, out, operators.pointwise_program(func, args, kwargs), operands)


class ValueWatch(TorchFunctionMode):
    """Stops a recording if Python looks at what a live tensor holds, since it may branch on that."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in VALUE_READERS and self.recorder.is_live(args[0]):
            raise Unrecordable("the values of a tensor in Python")
        return function(*args, **kwargs or {})
