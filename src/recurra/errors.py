"""Errors that the user can mend, and that the command line prints as one line."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A file, folder or option that cannot be used; the message names the cause."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f'this needs {module}: run pip install ".[{extra}]" in a clone of recurra') from error
