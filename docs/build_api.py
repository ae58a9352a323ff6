"""Write api.md from the signatures and docstrings of the public names."""

import inspect
import re
import textwrap
from pathlib import Path

import recurra
from recurra.nn.architecture import Architecture
from recurra.nn.classic.drop_in import Overridable

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("ops", "nn", "training", "language")


def public_names():
    """Each section's names. What the top level exports is listed there alone."""
    top = {name: getattr(recurra, name) for name in dir(recurra) if not inspect.ismodule(getattr(recurra, name))}
    yield "recurra", top
    for package in PACKAGES:
        module = getattr(recurra, package)
        yield f"recurra.{package}", {name: getattr(module, name) for name in module.__all__ if name not in top}
    yield "recurra.nn.architecture", {"Architecture": Architecture}


def call(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return "```py\n" + textwrap.fill(f"{name}{plain}", 116, subsequent_indent="    ") + "\n```"


def prose(thing):
    """A docstring as Markdown, with its `Args:` and `Attributes:` as lists."""
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(thing.__doc__ or ""), flags=re.MULTILINE)
    return re.sub(r"^    ([\w*, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE).replace("\n        ", "\n  ")


def member_entry(name, value):
    if isinstance(value, Overridable):  # It holds a property's function, or one that wraps a method.
        value = getattr(value.function, "__wrapped__", None) or property(value.function)
    if isinstance(value, property) and value.__doc__:
        yield from (f"```py\n{name}\n```", prose(value))
    elif inspect.isroutine(value) and value.__doc__:
        yield from (call(name, value), prose(value))


def entry(name, thing, described):
    is_exception = inspect.isclass(thing) and issubclass(thing, BaseException)
    yield from (f"### {name}", "" if is_exception else call(name, thing), prose(thing))
    for owner in thing.__mro__ if inspect.isclass(thing) else ():
        if owner in described or not owner.__module__.startswith("recurra") or issubclass(owner, tuple):
            continue
        described.add(owner)
        for member in vars(owner):
            if member[0] != "_" or member == "__call__":
                yield from member_entry(f"{name}.{member}", getattr(owner, member))


def reference():
    parts = ["# API reference", "Built from the docstrings. A method that classes share stands with the first of them."]
    described = set()
    for section, names in public_names():
        parts.append(f"## {section}")
        for name in sorted(names, key=str.lower):
            parts += entry(name, names[name], described)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
