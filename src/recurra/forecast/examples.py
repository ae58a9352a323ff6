"""Series as batches to learn from, in pretraining and in fine-tuning alike, and the loss on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.forecast.features import MAX_HINT, Features, Seasons
from recurra.forecast.network import LEVELS, Inputs, Network

CONTEXT = 24  # The most tokens that a forecast reads.


class Example(NamedTuple):
    """T origins of a series, each of which forecasts K leads."""

    tokens: np.ndarray
    resets: np.ndarray
    steps: np.ndarray
    hints: np.ndarray
    leads: np.ndarray
    targets: np.ndarray  # (T, K)
    weights: np.ndarray  # (T, K), 0 where the target is unknown
    resting: np.ndarray  # (T, K) where the target is 0 and the series has never been less


class Batch(NamedTuple):
    inputs: Inputs
    targets: Tensor
    weights: Tensor
    resting: Tensor


def example(y: np.ndarray, seasons: Seasons, origins: np.ndarray, leads: np.ndarray, features: Features) -> Example:
    rows = origins[:, None] + leads - 1
    values = np.where(rows < len(y), y[np.minimum(rows, len(y) - 1)], np.nan)
    # A series that has been constant has no scale to measure errors in.
    known = np.isfinite(values) & (features.scale > 1e-4 * abs(features.level) + 1e-90)
    targets = np.where(known, (values - features.level) / features.scale, 0).clip(-MAX_HINT, MAX_HINT)
    weights = known / np.sqrt(1 + leads / (2 * seasons.short + 4))  # Far leads have large errors, and would dominate.
    return Example(
        features.tokens,
        origins == origins[0],
        features.steps,
        features.hints,
        np.broadcast_to(leads.astype(np.float32), rows.shape),
        targets.astype(np.float32),
        weights.astype(np.float32),
        (values == 0) & ~features.signed,
    )


def batch(examples: Sequence[Example]) -> Batch:
    """Lay examples end to end in rows of CONTEXT tokens, which they must fill exactly."""
    parts = [torch.from_numpy(np.concatenate(part)).unflatten(0, (-1, CONTEXT)) for part in zip(*examples, strict=True)]
    return Batch(Inputs(*parts[:5]), *parts[5:])


def spread_leads(random: np.random.Generator, horizon: int, count: int) -> np.ndarray:
    """`count` leads up to `horizon`, spread over it and somewhat denser at its start."""
    return (horizon * ((np.arange(count) + random.random(count)) / count) ** 1.3).astype(np.int64) + 1


def quantile_loss(network: Network, batch: Batch) -> Tensor:
    """The pinball loss. Each row's is taken to a power below 1, so that easy series count beside hard ones."""
    error = batch.targets[..., None] - network(batch.inputs)
    # Forecasts are cut off at 0 later, so one below it is exactly right for a 0.
    under = error.new_tensor(LEVELS) * ~batch.resting[..., None]
    pinball = (error * torch.where(error > 0, under, error.new_tensor(LEVELS) - 1)).sum(-1)
    weights = batch.weights.sum((1, 2))
    rows = (pinball * batch.weights).sum((1, 2)) / weights.clamp(min=1e-6)
    return ((rows + 0.05).sqrt() * weights).sum() / weights.sum().clamp(min=1e-6)
