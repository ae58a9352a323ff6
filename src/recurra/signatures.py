"""The signatures of users' functions."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:  # `make gpu-check` may run on an earlier Python.
    _OPTIONS = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which by default fails on an annotation that is imported only for type checkers."""
    return inspect.signature(function, **_OPTIONS)
