"""Compile a function with Numba, and keep the machine code in a folder of the user's.

Numba's own cache notices changes to a function's file alone. So each function is filed under a stamp whose folder is
named after all the kernel sources, the library versions and the CPU. Numba also trusts whatever it finds there, so each
function's files have a checksum beside them.
"""

import gc
import hashlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import numba
from filelock import FileLock

from recurra.kernels import CompileError
from recurra.kernels.cache_folder import cache_folder
from recurra.kernels.cpu.simd import host
from recurra.kernels.cpu.simd.vectors import OPTIONS

_SOURCES = ("kernels/cpu/**/*.py", "kernels/program.py", "equations/*.py")  # All that can end up in machine code.


@cache
def _stamp() -> Path:
    digest = hashlib.sha256(repr((sys.version, numba.__version__, llvmlite.__version__)).encode())
    digest.update(repr((host.CPU, host.FEATURES, host.LANES)).encode())
    for pattern in _SOURCES:
        for source in sorted(Path(__file__).parents[3].glob(pattern)):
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


def _files(name: str) -> list[Path]:
    """Numba's index and machine code for a function."""
    folder, elsewhere = _stamp().parent, numba.config.CACHE_DIR
    pattern = f"{_stamp().stem}.{name}-*.nb[ic]"
    found = Path(elsewhere).glob(f"{folder.name}_*/{pattern}") if elsewhere else folder.glob(f"*/{pattern}")
    return sorted(found)


def _checksum(name: str) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in _files(name))).digest()


def _through_cache(name: str, build: Callable[[], Any]) -> Any:
    record = _stamp().with_name(f"{name}.sha256")

    def is_whole() -> bool:
        return record.exists() and record.read_bytes() == _checksum(name)

    if is_whole():
        return build()
    with FileLock(record.with_suffix(".lock")):
        if not is_whole():  # Another process may have compiled it meanwhile.
            for path in _files(name):
                path.unlink()
        function = build()
        record.write_bytes(_checksum(name))
    return function


def compile_function(name: str, template: Callable[..., None], signature: Any, **names: Any) -> Any:
    """Compile `template` as a C function in which `names` are global. `name` must tell it from every other."""

    def build(filename: str, cached: bool) -> Any:
        code = template.__code__.replace(co_filename=filename, co_name=name, co_qualname=name, co_firstlineno=1)
        return numba.cfunc(signature, cache=cached, **OPTIONS)(FunctionType(code, template.__globals__ | names))

    collecting = gc.isenabled()
    gc.disable()  # Collecting amid PyTorch's many objects would take a seventh of the compiler's time.
    try:
        with suppress(OSError, RuntimeError):
            return _through_cache(name, lambda: build(str(_stamp()), True))
        _announce()  # There is nowhere to write, so compile for this process alone.
        return build(template.__code__.co_filename, False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CompileError(f"Numba could not compile {name}: {type(error).__name__}: {cause}") from error
    finally:
        if collecting:
            gc.enable()
