"""What the held-out windows decide: the weight of each member forecast, and how far the bands stretch.

Both are drawn towards a sensible prior, the more so the fewer independent windows there are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MEMBERS = ("last value", "seasonal naive", "damped trend", "theta", "linear", "xLSTM")
PRIOR = np.array([0.5, 0.2, 1.0, 1.0, 1.5, 1.5])
COVERAGES = np.array([0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98])
WEIGHT_PRIOR_WINDOWS = 2.0
BAND_PRIOR_WINDOWS = 4.0
OPTIMISM = 1.06  # Held-out errors run a little small, since they chose the weights and when to stop.
MAX_ERRORS = 50_000


class Members(NamedTuple):
    """Forecasts for B windows, in the units of the data."""

    forecasts: np.ndarray  # (members, B, C, H)
    widths: np.ndarray  # (2, B, C, H) below and above the median

    def select(self, windows: np.ndarray) -> "Members":
        return Members(self.forecasts[:, windows], self.widths[:, windows])


class Blend(NamedTuple):
    weights: np.ndarray  # (members,), summing to 1
    stretches: np.ndarray  # The multiple of the widths that a band needs for each of COVERAGES.

    @classmethod
    def fit(cls, members: Members, truth: np.ndarray, scale: np.ndarray, windows: float) -> "Blend":
        """`scale` (B, C, 1) makes errors comparable between series; `windows` counts those that do not overlap."""
        errors = (members.forecasts - truth) / scale
        known = np.isfinite(errors).all(0)
        if not known.any():
            return cls(PRIOR / PRIOR.sum(), _logistic(COVERAGES))
        weights = _weights(errors[:, known], WEIGHT_PRIOR_WINDOWS / windows)
        misses = (truth - np.tensordot(weights, members.forecasts, 1))[known]
        ratios = abs(misses) / np.maximum(np.where(misses < 0, *members.widths[:, known]), 1e-300)
        trust = windows / (windows + BAND_PRIOR_WINDOWS)
        return cls(weights, OPTIMISM * np.quantile(ratios, COVERAGES) ** trust * _logistic(COVERAGES) ** (1 - trust))

    def quantiles(self, members: Members, levels: Sequence[float]) -> np.ndarray:
        """The (levels, B, C, H) forecasts. The stretch grows with the distance from 0.5, so they cannot cross."""
        point = np.tensordot(self.weights, members.forecasts, 1)
        below, above = members.widths
        return np.stack([point + self._stretch(abs(2 * q - 1)) * (above if q > 0.5 else -below) for q in levels])

    def _stretch(self, coverage: float) -> float:
        """Past the widest band that was measured, the tail goes on like a logistic distribution's."""
        position, known = _logistic(np.array(coverage)), _logistic(COVERAGES)
        return float(np.interp(position, known, self.stretches) * max(1, position / known[-1]))


def _logistic(coverage: np.ndarray) -> np.ndarray:
    """The half-width of a logistic distribution's band, in units near that of its 80% band."""
    return 1.15 * np.arctanh(coverage) / np.arctanh(0.8)


def _weights(errors: np.ndarray, pull: float) -> np.ndarray:
    """Minimise log(absolute error) + pull * KL(weights, prior) by mirror descent."""
    if errors.shape[1] > MAX_ERRORS:
        errors = errors[:, np.random.default_rng(0).integers(errors.shape[1], size=MAX_ERRORS)]
    sizes = abs(errors).mean(1) + 1e-12
    prior = np.log(PRIOR) - 4 * np.log(sizes)
    logits = prior
    for step in 4 / (1 + np.arange(300) / 10):
        weights = np.exp(logits - logits.max())
        weights /= weights.sum()
        blended = weights @ errors
        slope = np.clip(errors @ np.sign(blended) / (abs(blended).sum() + 1e-12), -5, 5)
        logits = (logits - step * slope + step * pull * prior) / (1 + step * pull)
    return weights
