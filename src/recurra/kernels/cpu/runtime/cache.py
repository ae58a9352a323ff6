"""Compile a function with Numba, and keep the machine code in a folder of the user's.

Numba's own cache notices changes to a function's file alone. So each function is filed under a stamp whose folder is
named after all the kernel sources, the library versions and the CPU.
"""

import gc
import hashlib
import logging
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import numba

from recurra.kernels.cpu.simd import host
from recurra.kernels.cpu.simd.vectors import OPTIONS


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(os.environ.get("RECURRA_CACHE_DIR") or Path(base) / "recurra")


@cache
def _stamp() -> Path:
    digest = hashlib.sha256(repr((sys.version, numba.__version__, llvmlite.__version__)).encode())
    digest.update(repr((host.CPU, host.FEATURES, host.LANES)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    stamp = cache_folder() / digest.hexdigest()[:16] / "kernels.py"
    if not stamp.exists():
        _announce()
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.open("a").close()  # Not `touch`: a new time would outdate what another process has just compiled.
    return stamp


@cache
def _announce() -> None:
    level = logging.WARNING if sys.stderr and sys.stderr.isatty() else logging.INFO
    logging.getLogger("recurra").log(
        level, "Compiling recurra's CPU kernels; this happens once and takes some seconds."
    )


def compile_function(name: str, template: Callable[..., None], signature: Any, **names: Any) -> Any:
    """Compile `template` as a C function in which `names` are global. `name` must tell it from every other."""

    def filed_under(filename: str) -> Any:
        code = template.__code__.replace(co_filename=filename, co_name=name, co_qualname=name, co_firstlineno=1)
        return FunctionType(code, template.__globals__ | names)

    collecting = gc.isenabled()
    gc.disable()  # Collecting amid PyTorch's many objects would take a seventh of the compiler's time.
    try:
        return numba.cfunc(signature, cache=True, **OPTIONS)(filed_under(str(_stamp())))
    except (OSError, RuntimeError):  # Nowhere to write: compile for this process alone.
        _announce()
        return numba.cfunc(signature, **OPTIONS)(filed_under(template.__code__.co_filename))
    finally:
        if collecting:
            gc.enable()
