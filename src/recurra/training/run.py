"""Everything about a run that changes as it trains, and how that is kept in a checkpoint."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from recurra.errors import InputError
from recurra.torch_internals import foreach_lerp_
from recurra.training.checkpoint import Checkpoints, Groups, Stateful, check_unchanged
from recurra.training.hardware import Replica, rank
from recurra.training.optimizer import BuiltInOptimizer, Optimizer, TorchOptimizer
from recurra.training.settings import Settings


@dataclass
class History:
    """What a run did. Each record has step, seconds, loss, learning_rate, gradient_norm and maybe validation_loss."""

    step: int = 0
    seconds: float = 0.0
    first_loss: float = 0.0
    loss: float = 0.0  # A running mean of the training loss.
    best_step: int = 0
    best_loss: float | None = None  # The validation loss of the weights that are kept.
    stale: int = 0  # Validations since the best.
    records: list[dict[str, float]] = field(default_factory=list)


class Run:
    """A model in training, with its optimiser, moving average, best weights and history."""

    def __init__(
        self, model: nn.Module, settings: Settings, device: torch.device, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self.settings, self.device = settings, device
        self.replica = Replica(model, device, shard=settings.shard)
        self.optimizer: Optimizer = (
            BuiltInOptimizer(self.replica.module, settings, sharded=self.replica.sharded)
            if optimizer is None
            else TorchOptimizer(model, settings, optimizer)
        )
        self.choices = dataclasses.asdict(settings) | self.optimizer.describe()
        self.history = History()
        values = self.optimizer.values
        self.average = {name: value.clone() for name, value in values.items()} if settings.average else {}
        self.best: dict[str, Tensor] = {}
        self.keep(None)

    def update_average(self, progress: float) -> None:
        """Move the average towards the weights, after a step that took the share `progress` of the budget."""
        if self.average:
            weight = max(1 - math.exp(-progress / self.settings.average), 1 / self.history.step)
            foreach_lerp_(list(self.average.values()), list(self.optimizer.values.values()), weight)

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """The model as it would be kept: in eval mode, with the averaged weights if there are any."""
        trained = {name: self.optimizer.values[name].clone() for name in self.average}
        _overwrite(self.optimizer.values, self.average)
        try:
            with torch.no_grad():
                yield self.replica.module.eval()
        finally:
            self.replica.reshard()
            _overwrite(self.optimizer.values, trained)
            self.replica.module.train()

    def keep(self, validation_loss: float | None) -> None:
        """Make the model's present weights the best."""
        self.best = _copy_to_host(self.replica.weights())
        self.history.best_step, self.history.best_loss, self.history.stale = self.history.step, validation_loss, 0

    def whole_weights(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state_dict on the CPU from every process's part of one."""
        if not self.replica.sharded:
            return shards
        return {name: tensor.cpu() for name, tensor in self.replica.gather(shards)}

    def save(self, checkpoints: Checkpoints, data: Stateful) -> None:
        record = {"settings": self.choices, "history": dataclasses.asdict(self.history)}
        own = {"data": data.state_dict(), "random": {name: g.get_state() for name, g in self.generators().items()}}
        shared = self._tensors() | self.optimizer.state()
        if self.replica.sharded:
            shared, own = {}, shared | own
        checkpoints.write(self.history.step, record, shared, own)

    def resume(self, checkpoints: Checkpoints, data: Stateful) -> bool:
        """Go back to the latest checkpoint, if there is one."""
        if (step := checkpoints.latest()) is None:
            return False
        record, saved = checkpoints.read(step)
        check_unchanged(step.parent, {"optimizer_class": None} | record["settings"], self.choices)
        for group, live in self._tensors().items():
            if _shapes(live) != _shapes(saved.get(group, {})):
                raise InputError(f"the run in {step.parent} belongs to a model of another shape")
            _overwrite(live, saved.get(group, {}))
        self.optimizer.load_state(saved)
        self.history = History(**record["history"])
        data.load_state_dict(saved.get("data", {}))
        for name, generator in self.generators().items():
            generator.set_state(saved["random"].get(name, generator.get_state()))
        return True

    def generators(self) -> dict[str, torch.Generator]:
        gpu = {"cuda": torch.cuda.default_generators[self.device.index]} if self.device.type == "cuda" else {}
        return {"cpu": torch.default_generator, **gpu}

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Give the run its own random numbers, different in each process, and the caller's back afterwards."""
        before = {generator: generator.get_state() for generator in self.generators().values()}
        for generator in before:
            generator.manual_seed(self.settings.seed + rank())
        try:
            yield
        finally:
            for generator, state in before.items():
                generator.set_state(state)

    def _tensors(self) -> Groups:
        return {"weights": self.replica.weights(), "average": self.average, "best": self.best}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _overwrite(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    for name, source in sources.items():
        targets[name].copy_(source)


def _copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy to the CPU, where tied tensors stay tied."""
    views = {name: (tensor.data_ptr(), tensor.shape, tensor.stride()) for name, tensor in tensors.items()}
    copies = {view: tensors[name].to("cpu", copy=True) for name, view in views.items()}
    return {name: copies[view] for name, view in views.items()}
