"""How a model is trained: budget, optimiser, schedule and hardware."""

import math
from dataclasses import dataclass

from recurra.errors import InputError

CHOICES = {"optimizer": ("adamw", "muon"), "precision": ("auto", "float32", "bfloat16")}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything `fit` needs besides a model and data. Give exactly one of `steps` and `minutes`.

    Attributes:
        steps: Budget in optimiser steps. Such a run repeats exactly on a CPU.
        minutes: Budget in wall-clock time, counted from the end of the first step, which compiles the kernels.
        optimizer: "adamw", or "muon" for the hidden matrices with AdamW for the rest.
        learning_rate: Peak rate. Muon's updates are scaled to AdamW's size, so one rate serves both.
        betas: AdamW's decay rates.
        epsilon: AdamW treats gradients much smaller than this as noise, and does not scale them up.
        weight_decay: Decoupled decay of weight matrices; embeddings, norms and biases have none.
        warmup: Share of the budget over which the rate rises from zero.
        cooldown: Share of the budget, at its end, over which the rate falls linearly to zero.
        clip: Largest gradient norm.
        accumulate: Batches whose gradients are averaged into one step.
        average: Span of a moving average of the weights, as a share of the budget. The average is what is validated
            and kept; 0 turns it off.
        validations: How many times to validate, evenly spaced over the budget.
        patience: Stop after this many validations in a row without a new best.
        target: Stop once the validation loss is this low.
        max_loss: A running loss above both this and twice the first loss counts as divergence, as NaN always does.
        seed: Seeds PyTorch's generators for the run; the caller's random state is restored afterwards.
        device: "auto" takes a GPU if there is one.
        precision: "auto" is bfloat16 autocast on a GPU that has it, else "float32". Weights stay in float32.
        recompute: Recompute each block's activations in the backward pass instead of storing them.
        shard: Under torchrun, split weights and optimiser state over the processes (FSDP2) instead of copying them.
    """

    steps: int | None = None
    minutes: float | None = None
    optimizer: str = "adamw"
    learning_rate: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.99)
    epsilon: float = 1e-8
    weight_decay: float = 0.1
    warmup: float = 0.03
    cooldown: float = 0.8
    clip: float = 1.0
    accumulate: int = 1
    average: float = 0.0
    validations: int = 10
    patience: int | None = None
    target: float = -math.inf
    max_loss: float = math.inf
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    recompute: bool = False
    shard: bool = False

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.minutes is None):
            raise InputError("give a budget in steps or in minutes, but not both")
        for name in ("steps", "minutes", "learning_rate", "epsilon", "accumulate", "validations", "patience"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, got {value}")
        for name in ("warmup", "cooldown", "average"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} must be a share of the budget, from 0 to 1, got {getattr(self, name)}")
        if not (self.clip > 0 and 0 <= self.weight_decay < math.inf):
            raise InputError(f"clip must be positive and weight_decay at least 0, got {self.clip}, {self.weight_decay}")
        if not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be from 0 to 2**63 - 1, got {self.seed}")
        if not isinstance(self.optimizer, str):
            raise InputError("Settings takes an optimiser's name; pass one from torch.optim as fit(..., optimizer=...)")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")

    def spent(self, step: int, seconds: float) -> float:
        """The share of the budget that is gone after `step` steps and `seconds` of training."""
        return seconds / (60 * self.minutes) if self.minutes else step / (self.steps or 1)

    def rate(self, spent: float) -> float:
        """The learning rate when the share `spent` of the budget is gone."""
        rising = spent / self.warmup if self.warmup else 1.0
        falling = (1 - spent) / self.cooldown if self.cooldown else 1.0
        return self.learning_rate * max(0.0, min(rising, falling, 1.0))
