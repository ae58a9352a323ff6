"""The one place where a backend is chosen."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from recurra.ops.checks import check_choice
from recurra.torch_internals import LACKED_BY_KERNELS, constant_to_dynamo

_DEFAULTS = {"cpu": "cpu", "cuda": "triton"}
_PACKAGES = {"reference": "recurra.kernels.reference", "cpu": "recurra.kernels.cpu", "triton": "recurra.kernels.gpu"}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None  # Set here and not on the class, which torch.compile cannot follow.


_choice = _Choice()
unavailable: set[str] = set()
if LACKED_BY_KERNELS:
    unavailable.update(_DEFAULTS.values())
    warnings.warn(
        f"recurra's kernels cannot run (this release of PyTorch lacks {LACKED_BY_KERNELS}); plain PyTorch runs instead",
        stacklevel=1,
    )


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's calls on "reference" (plain PyTorch), "cpu" (Numba) or "triton"; None picks by device."""
    if name is not None:
        import_module(_PACKAGES[check_choice("backend", name, _PACKAGES)])
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def requested_backend() -> str | None:
    return _choice.name


def give_up(name: str, error: Exception) -> None:
    """Stop using a backend whose kernels do not work, unless it was asked for by name."""
    if _choice.name == name:
        raise error
    if name not in unavailable:
        unavailable.add(name)
        warnings.warn(f"recurra's {name} kernels did not load ({error}); plain PyTorch runs instead", stacklevel=2)


@cache
def _load(name: str) -> None:
    try:
        import_module(_PACKAGES[name])
    except (ImportError, OSError) as error:
        give_up(name, error)


@constant_to_dynamo
def _available(name: str) -> bool:
    _load(name)
    return name not in unavailable


def backend_for(x: Tensor) -> str:
    """The name of the backend that should run on `x`."""
    device = "cpu" if x.is_cpu else x.device.type
    name, default = _choice.name, _DEFAULTS.get(device, "reference")
    if name is None:
        return default if _available(default) else "reference"
    if name not in ("reference", default) and not (name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        raise ValueError(f"the {name!r} backend cannot run on {device} tensors; use {default!r}")
    return name


def kernels(backend: str, operation: str) -> Any:
    """The backend's module for an operation, or None if it leaves that operation to the reference."""
    if backend == "cpu":
        from recurra.kernels import cpu

        return getattr(cpu, operation, None)
    if backend == "triton":
        from recurra.kernels.gpu import operations

        return getattr(operations, operation, None)
    return None
