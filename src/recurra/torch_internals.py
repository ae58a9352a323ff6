"""The private names of PyTorch that recurra uses. A release that drops one costs speed, and not a crash.

Most have a slower stand-in. The kernels are not safe without the others, and plain PyTorch then runs in their place.
"""

from collections.abc import Callable, Sequence
from operator import is_
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

type Extents = Sequence[Sequence[int | None]]  # For each tensor, each axis's size or stride; None admits any.

FOUND: dict[str, bool] = {}


def _find(name: str, stand_in: Any = None) -> Any:
    try:
        value, FOUND[name] = resolve_name(name), True
    except (AttributeError, ImportError):
        value, FOUND[name] = stand_in, False
    return value


# What the kernels need: to follow operators, and to know which calls they may take.

TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
decomposition_table = _find("torch._decomp:decomposition_table")
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 0)
has_storage = _find("torch._C:_has_storage")
is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_are_transforms_active = _find("torch._C:_are_functorch_transforms_active")
_find("torch.autograd.forward_ad:_current_level")
_find("torch:ops.aten.add.Tensor._schema")

LACKED_BY_KERNELS = ", ".join(name for name, found in FOUND.items() if not found)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode may be at work."""
    return LACKED_BY_KERNELS != "" or _are_transforms_active() or forward_ad._current_level >= 0


def schema_of(operator: Any) -> Any:
    return operator._schema


# Shortcuts and their stand-ins.


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _one_by_one(method: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def for_each(tensors: list[Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
        columns = [given if isinstance(given, list) else [given] * len(tensors) for given in arguments]
        return [method(*row, **options) for row in zip(tensors, *columns, strict=True)]

    return for_each


empty_strided = _find("torch._C:_dynamo.guards._empty_strided_cpu", _empty_strided)
may_autocast = _find("torch._C:_is_any_autocast_enabled", lambda: True)
is_jit_tracing = _find("torch._C:_is_tracing", lambda: False)  # It would go with TorchScript's tracer.
assert_async = _find("torch:_assert_async", _assert_now)
foreach_add_ = _find("torch:_foreach_add_", _one_by_one(Tensor.add_))
foreach_lerp_ = _find("torch:_foreach_lerp_", _one_by_one(Tensor.lerp_))
foreach_mul_ = _find("torch:_foreach_mul_", _one_by_one(Tensor.mul_))
foreach_norm = _find("torch:_foreach_norm", _one_by_one(torch.linalg.vector_norm))
native_library = _find("torch._C:__file__")
_run_backward = _find("torch.autograd:Variable._execution_engine.run_backward")
_TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards")


def gradients_of(outputs: Sequence[Tensor], inputs: Sequence[Tensor], incoming: Sequence[Tensor]) -> Sequence[Any]:
    """`torch.autograd.grad`, which imports SymPy to compare the shapes. An unused input gets None."""
    if _run_backward is None:
        return torch.autograd.grad(outputs, inputs, incoming, allow_unused=True)
    return _run_backward(
        tuple(outputs), tuple(incoming), False, False, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )


def tensor_guard(tensors: Sequence[Tensor], sizes: Extents, strides: Extents) -> Callable[..., bool]:
    """A test that as many tensors are like these in all but their values and addresses."""
    first = {id(x): index for index, x in reversed(list(enumerate(tensors)))}
    distinct, sources = sorted(first.values()), [first[id(x)] for x in tensors]
    if _TensorGuards and all(sizes[n] == size for n, size in zip(sources, sizes, strict=True)):
        check = _TensorGuards(
            *[tensors[n] for n in distinct],
            dynamic_dims_sizes=[sizes[n] for n in distinct],
            dynamic_dims_strides=[strides[n] for n in distinct],
        ).check

        def with_repeats(*given: Tensor) -> bool:
            """PyTorch's guard fails on seeing one tensor twice, as in a state of (zeros, zeros)."""
            return all(map(is_, given, [given[n] for n in sources])) and check(*[given[n] for n in distinct])

        return check if len(distinct) == len(tensors) else with_repeats

    def traits(x: Tensor) -> tuple:
        return type(x), x.dtype, x.device, x.layout, x.ndim, x.requires_grad, x.is_neg()

    expected = [(traits(x), (*size, *stride)) for x, size, stride in zip(tensors, sizes, strides, strict=True)]
    return lambda *given: all(
        isinstance(x, Tensor)
        and traits(x) == kind
        and all(wanted in (None, found) for wanted, found in zip(extents, (*x.shape, *x.stride()), strict=True))
        for x, (kind, extents) in zip(given, expected, strict=True)
    )


def has_hooks(module: nn.Module) -> bool:
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or every_module._global_forward_hooks
            or every_module._global_forward_pre_hooks
        )
    except AttributeError:
        return True


def constant_to_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without its second of imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Nested containers. The stand-ins know tuples, lists and dictionaries.


def _tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _tree_map(function, tree[key], *[other[key] for other in others]) for key in tree}
    if type(tree) in (tuple, list) or hasattr(tree, "_make"):
        items = [_tree_map(function, *row) for row in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", type(tree))(items)
    return function(tree, *others)


def _tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return _tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def _tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _tree_map(leaves.append, tree)
    return leaves


tree_map = _find("torch.utils._pytree:tree_map", _tree_map)
tree_map_only = _find("torch.utils._pytree:tree_map_only", _tree_map_only)
tree_leaves = _find("torch.utils._pytree:tree_leaves", _tree_leaves)
_registered_trees = _find("torch.utils._pytree:SUPPORTED_NODES")
_register_named_tuple = _find("torch.utils._pytree:_register_namedtuple")


# Export, which alone fails without these.


def register_named_tuple(kind: type) -> None:
    """Let `torch.export.save` write programs that return a `kind`."""
    if _register_named_tuple and _registered_trees and kind not in _registered_trees:
        _register_named_tuple(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")


def scan_operators() -> tuple[Any, Any]:
    """PyTorch's loop as Dynamo knows it, and the bare operator."""
    from torch._higher_order_ops.scan import scan, scan_op

    return scan, scan_op
