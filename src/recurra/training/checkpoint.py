"""Resumable checkpoints: a folder for each saved step, in which every process writes its own part."""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from recurra import storage
from recurra.errors import InputError
from recurra.training.hardware import rank, total, world_size

KIND = "TrainingCheckpoint"
FREE_ON_RESUME = ("device", "recompute")  # Every other setting shapes the result.
type Groups = dict[str, dict[str, Tensor]]


@runtime_checkable
class Stateful(Protocol):
    """Batches that can say where they stand, and go back there."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often a run is saved. `fit` resumes from what it finds there, and clears it once finished.

    Attributes:
        folder: A folder for this run's checkpoints, which all processes can reach.
        seconds: Training time between checkpoints.
        publish: Called in the first process with the best weights so far, after each checkpoint and at the end.
    """

    folder: storage.PathLike
    seconds: float = 300.0
    publish: Callable[[dict[str, Tensor]], None] | None = None

    def __post_init__(self) -> None:
        if not self.seconds >= 0:
            raise InputError(f"the time between checkpoints must be at least 0 seconds, got {self.seconds}")

    def latest(self) -> Path | None:
        """The newest step that every process finished writing."""
        return next((step for step in reversed(self._steps()) if (step / "complete").exists()), None)

    def write(self, step: int, record: dict[str, Any], shared: Groups, own: Groups) -> None:
        """Save tensors that are the same in all processes once, and each process's own. Older steps go last."""
        folder = Path(self.folder, f"step-{step:012d}")
        groups = {**shared, **own} if rank() == 0 else own
        tensors = {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
        storage.write(folder / f"rank-{rank()}", KIND, record, tensors)
        total([0])
        if rank() == 0:
            with storage.replacing(folder / "complete") as marker:
                marker.touch()
            self.clear(keep=folder)

    def read(self, step: Path) -> tuple[dict[str, Any], Groups]:
        """This process's record and tensors, on top of the shared ones."""
        first = storage.read(step / "rank-0", KIND)
        if (processes := len(list(step.glob("rank-*")))) != world_size():
            raise InputError(f"{step} was written by {processes} processes, so it cannot resume on {world_size()}")
        own = storage.read(step / f"rank-{rank()}", KIND) if rank() else first
        groups: Groups = {}
        for name, tensor in (first.tensors | own.tensors).items():
            group, _, member = name.partition("/")
            groups.setdefault(group, {})[member] = tensor
        return first.config, groups

    def finish(self, weights: dict[str, Tensor], diverged: bool) -> None:
        """Publish the weights that the run ended with, and only then remove its checkpoints."""
        if self.publish:
            self.publish(weights)
        self.clear()

    def clear(self, keep: Path | None = None) -> None:
        for step in self._steps():
            if step != keep:
                # The marker goes first, so that half a checkpoint never passes for one.
                remove_own(step, ["complete", "rank-[0-9]*"])

    def _steps(self) -> list[Path]:
        return sorted(Path(self.folder).glob("step-" + "[0-9]" * 12))


def check_unchanged(
    folder: storage.PathLike, began: Mapping[str, object], asked: Mapping[str, object], *, show_values: bool = True
) -> None:
    """Refuse to resume the run in `folder` with anything but what it `began` with."""
    for name, value in asked.items():
        if name in began and name not in FREE_ON_RESUME and _as_saved(began[name]) != _as_saved(value):
            difference = f"{name}={began[name]}, not {value}" if show_values else name
            raise InputError(f"cannot resume: the run in {folder} began with {difference}")


def _as_saved(value: object) -> object:
    """The value as it comes back from a config, where tuples are lists and NumPy's numbers are Python's."""
    return json.loads(json.dumps(value, default=float))


def remove_own(folder: Path, patterns: list[str]) -> None:
    """Remove what matches, in order, and what a killed save left. The folder goes too, unless it holds more."""
    for pattern in [*patterns, ".recurra-*"]:
        for path in list(folder.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    with suppress(OSError):
        folder.rmdir()
