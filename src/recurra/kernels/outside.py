"""The Python values that traced code reads from outside its arguments, and that tracing therefore freezes."""

import operator
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from recurra.kernels.lowering import Unfusable

# What these define is taken not to change, and so is not looked into.
_STABLE = ("builtins", "collections", "functools", "math", "numpy", "operator", "_operator", "recurra", "torch")
_UNPREDICTABLE = ("random", "_random", "numpy.random", "secrets", "time", "datetime", "itertools")
_MOST_ITEMS = 256  # Of a container. A larger one is watched only for being replaced.


def _comes_from(value: Any, packages: tuple[str, ...]) -> bool:
    if isinstance(value, ModuleType):
        home = value.__name__
    else:
        home = getattr(value, "__module__", None) or type(getattr(value, "__self__", value)).__module__
    return any(f"{home}.".startswith(f"{package}.") for package in packages)


def _names_in(code: CodeType) -> set[str]:
    """The globals and attributes that `code` names, and the strings with which it could look up others."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)


class OutsideValues:
    """All that the function `owner.name` can reach by name: globals, closures, their attributes and items, and so on.

    Attributes:
        unpredictable: Whether it reaches a random generator, a counter or the clock.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self._names: set[str] = set()
        known = None
        while known != len(self._names):  # An object may be met before the function that reads its attributes.
            known, self.unpredictable = len(self._names), False
            self._readers: list[Callable[[], Any]] = []
            self._seen: dict[int, Any] = {}
            self._watch(partial(getattr, owner, name))
        self._values = [read() for read in self._readers]

    def changed(self) -> bool:
        try:
            return [read() for read in self._readers] != self._values
        except (AttributeError, LookupError, RuntimeError, ValueError):  # It is gone, or is now an array.
            return True

    def _watch(self, read: Callable[[], Any]) -> None:
        try:
            value = read()
        except Exception:  # Most names are not attributes of this object, and a property may raise anything.
            return
        self._readers.append(read)
        self._visit(value)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, Tensor):  # The tracer refuses a tensor from outside.
            return
        self._seen[id(value)] = value
        if _comes_from(value, _UNPREDICTABLE):
            self.unpredictable = True
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__))
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords))
        elif isinstance(value, np.ndarray):
            self._readers.append(value.tobytes)
        elif isinstance(value, dict | list | tuple):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            for key in keys if len(keys) <= _MOST_ITEMS else self._names.intersection(keys):
                self._watch(partial(operator.getitem, value, key))
        elif isinstance(value, FunctionType):
            if not _comes_from(value, _STABLE):
                self._visit_function(value)
        elif not (isinstance(value, type | ModuleType) and _comes_from(value, _STABLE)):
            self._visit_attributes(value)

    def _visit_function(self, function: FunctionType) -> None:
        names = _names_in(function.__code__)
        self._names |= names
        self._watch(partial(getattr, function, "__code__"))  # Reloading a module in place replaces it.
        self._visit((function.__defaults__, function.__kwdefaults__))
        for name in names:
            self._watch(partial(operator.getitem, function.__globals__, name))
        for variable in function.__closure__ or ():
            self._watch(partial(getattr, variable, "cell_contents"))

    def _visit_attributes(self, value: Any) -> None:
        if hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            for name in [*self._names, "__call__", "forward"] if not isinstance(value, type) else list(self._names):
                self._watch(partial(getattr, value, name))


@contextmanager
def refusing_random_numbers() -> Iterator[None]:
    """Raise `Unfusable` if the block drew from Python's or NumPy's global generator."""

    def states() -> tuple[Any, ...]:
        _, keys, position, *_ = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), position

    before = states()
    yield
    if states() != before:
        raise Unfusable("random numbers")
