"""What lets a subclass of torch.nn's recurrent modules pass for the original in PyTorch's tools and other people's."""

from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from recurra.nn.stack import result_dtype
from recurra.ops import backends
from recurra.ops.modes import PLAIN, is_traced, is_transformed
from recurra.torch_internals import constant_to_dynamo, tree_leaves

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _EqualToOriginal(ABCMeta):
    """Makes `recurra.LSTM == torch.nn.LSTM`, since `quantize_dynamic`, profilers and others look a module's type up.

    Subclasses are equal only to themselves. It derives from ABCMeta so that they may mix in abstract classes.
    """

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_original", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_original", cls))

    # ABCMeta caches its answers by equality, and would take torch.nn's modules for ours.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


class Overridable:
    """A property that gives way to an attribute of the same name, which a subclass is free to set."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        try:  # A submodule, parameter or buffer is not in the instance's dictionary.
            return nn.Module.__getattr__(instance, self.name)
        except AttributeError:
            return self.function(instance)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class DropIn(metaclass=_EqualToOriginal):
    """Base of the six classes. They need nothing of an instance, so `from_torch` need only change its class."""

    _original: type[nn.Module]
    _recurra_noise: Any = None  # A layer's rates of recurrent dropout and zoneout, and its cell with the latter.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        _make_room(self, "_parameters", name)
        super().register_parameter(name, param)  # type: ignore[misc]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        _make_room(self, "_buffers", name)
        super().register_buffer(name, tensor, persistent)  # type: ignore[misc]

    def __prepare_scriptable__(self) -> Any:
        """TorchScript can compile only torch.nn's class, so the module takes that until it is next called."""
        if self._recurra_noise and self.training:  # type: ignore[attr-defined]
            raise RuntimeError("TorchScript has no recurrent dropout or zoneout; call eval() first")
        if type(self).forward.__module__.startswith(__package__):  # type: ignore[attr-defined]
            restoring = partial(_restore_and_call, self, type(self), vars(self).get("_compiled_call_impl"))
            vars(self)["_compiled_call_impl"], self.__class__ = restoring, self._original  # type: ignore[assignment]
        return self


def _restore_and_call(module: Any, kind: type, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    module.__class__ = kind
    del vars(module)["_compiled_call_impl"]
    vars(module).update({"_compiled_call_impl": compiled} if compiled else {})
    return module(*args, **kwargs)


def _make_room(module: Any, registry: str, name: str) -> None:
    """PyTorch refuses to register a name that the class has, unless it is registered already."""
    if isinstance(getattr(type(module), name, None), Overridable):
        getattr(module, registry).setdefault(name, None)


def overridable_method(function: Callable[..., Any]) -> Any:
    return Overridable(wraps(function)(lambda module: MethodType(function, module)))


def zero_state(module: Any, *leading: int) -> Any:
    """The state that torch.nn's module starts from."""
    weight = next(module.parameters())
    h = weight.new_zeros(*leading, getattr(module, "proj_size", 0) or module.hidden_size)
    return (h, weight.new_zeros(*leading, module.hidden_size)) if isinstance(module, nn.LSTM | nn.LSTMCell) else h


def torch_is_better(input: Any) -> bool:
    """Whether torch.nn's own `forward` should take a call that has no lengths or resets."""
    x = input.data if isinstance(input, PackedSequence) else input
    if type(x) is Tensor and x.dtype is torch.float32 and x.is_cpu and not (is_traced() or backends.unavailable):
        return False
    if not isinstance(x, Tensor):
        return False
    if is_traced():
        return not is_transformed()
    if is_transformed() or not x.numel() or x.is_meta or not (x.is_floating_point() or x.is_complex()):
        return False
    if x.dtype not in KERNEL_DTYPES:
        return not torch.compiler.is_compiling() or x.is_complex()
    if backends.requested_backend() or torch.compiler.is_compiling():
        return False
    return type(x) not in PLAIN or backends.backend_for(x) != "cpu"


def as_fx_leaf(module: nn.Module, input: Proxy, hx: Any, **padding: Any) -> Proxy:
    """One node, which is what `torch.fx` makes of torch.nn's own modules."""
    tracer: Any = input.tracer
    arguments = (input,) if hx is None else (input, hx)
    given = {name: value for name, value in padding.items() if value is not None}
    return tracer.create_proxy("call_module", tracer.path_of_module(module), arguments, given)


def ask_torch(forward: Callable[[Any, Any], Any], input: Any, hx: Any, refusal: Exception) -> Any:
    """What torch.nn makes of a call that we refused. Programs catch the type of its error, and match the text."""
    try:
        return forward(input, hx)
    except (RuntimeError, ValueError) as error:
        raise type(error)(f"{error} ({refusal})") from None
    except (AttributeError, LookupError, TypeError):  # It tripped over the arguments, and would not say what is wrong.
        raise refusal from None


def with_torch_dtypes(module: Any, x: Tensor, state: Sequence[Any], weight: Tensor, results: Sequence[Tensor]) -> list:
    """The results in the dtypes that torch.nn gives them, which under autocast depend on the operator and machine."""
    dtypes: Sequence[torch.dtype] = [x.dtype] * len(results)
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        given = tuple([x.dtype if field is None else field.dtype for field in state])
        options = getattr(module, "nonlinearity", None), bool(getattr(module, "proj_size", 0))
        dtypes = _probed_dtypes(
            module._original.__name__, *options, x.device, result_dtype(x), weight.dtype, x.dtype, given
        )
    return [result.to(dtype) for result, dtype in zip(results, dtypes, strict=True)]


@constant_to_dynamo
def _probed_dtypes(*settings: Any) -> Sequence[torch.dtype]:
    return _probe(*settings)


@cache
def _probe(
    name: str,
    nonlinearity: str | None,
    projected: bool,
    device: torch.device,
    narrow: torch.dtype,
    weight: torch.dtype,
    input: torch.dtype,
    state: tuple[torch.dtype, ...],
) -> Sequence[torch.dtype]:
    """Run a tiny module of torch.nn's under autocast, and note the dtypes of what it returns."""
    options = {"nonlinearity": nonlinearity} if name.startswith("RNN") else {"proj_size": 1} if projected else {}
    # It is built on the meta device, where it draws no random numbers.
    module = getattr(nn, name)(2, 2, device="meta", dtype=weight, **options).to_empty(device=device)
    leading = (1,) if name.endswith("Cell") else (1, 1)
    widths = [1 if projected else 2, 2]
    fields = [torch.zeros(*leading, n, dtype=dtype, device=device) for n, dtype in zip(widths, state, strict=False)]
    with torch.no_grad(), torch.autocast(device.type, narrow):
        try:
            results = module(torch.zeros(*leading, 2, dtype=input, device=device), fields if fields[1:] else fields[0])
        except RuntimeError:  # oneDNN has no 16-bit LSTM for some CPUs.
            return [narrow] * (len(state) + len(leading) - 1)
    return [result.dtype for result in tree_leaves(results)]
