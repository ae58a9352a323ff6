"""The two places where PyTorch's tools turn a subclass away, and where they are taught to take ours.

Each change applies to our classes alone. If a release moves these names, it is left out.

Dynamo refuses every instance of torch.nn's recurrent layers unless its option `allow_rnn` is set. Setting that for good
would change how torch.nn's own layers compile, so it is set only while Dynamo looks at one of ours. Importing Dynamo
takes seconds, so the change waits until someone else does.

`quantize_dynamic` picks the cells to quantise by equality of their types, and then compares those by identity.
"""

import copy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from recurra.nn.classic.drop_in import DropIn

_BUILDER = "torch._dynamo.variables.builder"


def _adapt_dynamo(builder: Any) -> None:
    wrap_module = getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)
    if wrap_module is None or not hasattr(getattr(builder, "config", None), "allow_rnn"):
        return

    def wrap_any_module(self: Any, value: Any) -> Any:
        if not isinstance(value, DropIn):
            return wrap_module(self, value)
        with builder.config.patch(allow_rnn=True):
            return wrap_module(self, value)

    builder.VariableBuilder.wrap_module = wrap_any_module


class _WhenImported:
    """A finder for `sys.meta_path` that finds the builder as usual, and adapts it once it has been run."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _BUILDER else None
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_adapt(module: ModuleType) -> None:
                run(module)
                _adapt_dynamo(module)

            loader.exec_module = run_and_adapt
        return spec


def _adapt_quantized_cells() -> None:
    base: Any = getattr(sys.modules.get("torch.ao.nn.quantized.dynamic.modules.rnn"), "RNNCellBase", None)
    from_float = getattr(getattr(base, "from_float", None), "__func__", None)
    if from_float is None:
        return

    def from_any_cell(cls: type, mod: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(mod, DropIn):
            mod = copy.copy(mod)
            mod.__class__ = mod._original
        return from_float(cls, mod, *args, **kwargs)

    base.from_float = classmethod(from_any_cell)


def admit_drop_ins() -> None:
    _adapt_quantized_cells()
    if _BUILDER in sys.modules:
        _adapt_dynamo(sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _WhenImported())
