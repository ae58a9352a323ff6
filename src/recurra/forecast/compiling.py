"""Numba for the loops that run along a series, with the machine code kept beside that of the kernels."""

from collections.abc import Callable
from typing import Any

import numba

from recurra.kernels.cpu.runtime.cache import cache_folder


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first use. Numba notices edits to the function's own file alone, so keep its callees there."""
    chosen = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = chosen or str(cache_folder() / "forecast")  # Numba reads it here, and not again.
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # No folder is writable, so each process compiles its own.
        return numba.njit(function, nogil=True, error_model="numpy")
    finally:
        numba.config.CACHE_DIR = chosen
