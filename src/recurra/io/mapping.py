"""How another library's tensors correspond to recurra's parameters."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.errors import InputError
from recurra.io.checkpoint import Checkpoint
from recurra.nn.description import check_shapes

type Shape = tuple[int, ...]


def stack_rows(*tensors: Tensor) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class Rule(NamedTuple):
    """`join` makes one tensor of theirs, and its rows are dealt out to ours."""

    theirs: dict[str, Shape]
    ours: dict[str, int]
    join: Callable[..., Tensor]


@dataclass
class TensorMapping:
    """The rules for one model, or for one part of it whose names have these prefixes."""

    their_prefix: str = ""
    our_prefix: str = ""
    rules: list[Rule] = field(default_factory=list)

    def within(self, theirs: str, ours: str) -> "TensorMapping":
        """A view of this mapping that adds rules for a submodule."""
        return TensorMapping(self.their_prefix + theirs, self.our_prefix + ours, self.rules)

    def add(self, theirs: Mapping[str, Shape], ours: dict[str, int], join: Callable[..., Tensor] = stack_rows) -> None:
        theirs = {self.their_prefix + name: shape for name, shape in theirs.items()}
        self.rules.append(Rule(theirs, {self.our_prefix + name: rows for name, rows in ours.items()}, join))

    def rename(self, theirs: str, ours: str, shape: Shape, convert: Callable[..., Tensor] = stack_rows) -> None:
        self.add({theirs: shape}, {ours: shape[0]}, convert)

    def linear(self, theirs: dict[str, int], ours: dict[str, int], inputs: int, bias: bool) -> None:
        """Linear maps of one input, by name and output width. Either side may fuse what the other keeps apart."""
        for kind, columns in [("weight", (inputs,)), ("bias", ())][: 1 + bias]:
            shapes = {f"{name}.{kind}": (rows, *columns) for name, rows in theirs.items()}
            self.add(shapes, {f"{name}.{kind}": rows for name, rows in ours.items()})

    def check(self, checkpoint: Checkpoint) -> None:
        expected = {name: shape for rule in self.rules for name, shape in rule.theirs.items()}
        found = {name: entry.shape for name, entry in checkpoint.entries.items()}
        check_shapes(found, expected, "the checkpoint's tensors do not make an xLSTM")

    def read(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """Our tensors, in `dtype` or else in that of their largest."""
        tensors: dict[str, Tensor] = {}
        # Largest first, so that the copies made on the way are small by the time that memory is full.
        for rule in sorted(self.rules, key=lambda rule: -sum(map(math.prod, rule.theirs.values()))):
            joined = rule.join(*map(checkpoint.read, rule.theirs))
            dtype = dtype or joined.dtype
            copy = len(rule.ours) > 1 or any(checkpoint.entries[name].borrowed for name in rule.theirs)
            for name, part in zip(rule.ours, joined.split(list(rule.ours.values())), strict=True):
                tensors[name] = part.to(dtype, copy=copy).contiguous()
        return tensors


class Blueprint(NamedTuple):
    """What to build from a checkpoint."""

    network: dict[str, Any]  # The arguments of xLSTM.
    language_model: dict[str, Any] | None  # Those of LanguageModel, if the checkpoint is one.
    mapping: TensorMapping
    assumed: dict[str, Any]  # The official defaults that stand in for a missing config, written as one.


def count_blocks(checkpoint: Checkpoint, prefix: str) -> int:
    pattern = re.compile(re.escape(prefix) + r"blocks\.(\d+)\.")
    indices = {int(match[1]) for name in checkpoint.entries if (match := pattern.match(name))}
    if gap := [index for index in range(len(indices)) if index not in indices]:
        raise InputError(f"the checkpoint is missing every tensor of {prefix}blocks.{gap[0]}")
    return len(indices)


def setting(config: Mapping[str, Any], path: str, default: Any = None) -> Any:
    """The entry of a nested config at a dotted path."""
    value: Any = config
    for key in path.split("."):
        if not isinstance(value, Mapping) or key not in value:
            return default
        value = value[key]
    return value


def check_config(config: Mapping[str, Any], measured: Mapping[str, int]) -> None:
    """Refuse a config whose sizes or flags differ from those that the tensors show."""
    for path, actual in measured.items():
        stated = setting(config, path)
        if isinstance(stated, int | float) and stated != actual:  # Text is an unresolved reference, as in "${.dim}".
            raise InputError(f"the config disagrees with the tensors: it has {path} = {stated}, and they have {actual}")
