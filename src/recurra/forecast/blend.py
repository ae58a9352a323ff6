"""What the held-out windows decide: the weight of each member's median, and how far the bands stretch.

Both are drawn towards a prior, the more so the fewer independent windows there are.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from recurra.forecast.network import LEVELS, MEDIAN

LINEAR_PRIOR = 0.3
SHARE_PRIOR_WINDOWS = 1.0
BAND_PRIOR_WINDOWS = 8.0
PASSING = 0.15  # Series share their calm and wild spells, so half of a stretch, up to this logarithm, will not last.
OPTIMISM = 1.04  # Held-out errors run a little small, since they chose the blend and approved the tuning.
SHARES = np.linspace(0, 1, 21)
STRETCHES = 2.0 ** np.linspace(-4, 2, 61)
BAND = (0.1, 0.9)


class Forecasts(NamedTuple):
    """The members' forecasts for B windows, in the units of the data."""

    neural: np.ndarray  # (LEVELS, B, C, H)
    linear: np.ndarray  # (B, C, H); the xLSTM's median where the linear map has none

    def select(self, windows: np.ndarray) -> "Forecasts":
        return Forecasts(self.neural[:, windows], self.linear[windows])

    def width(self) -> np.ndarray:
        """(B, C, 1) the mean width of the xLSTM's band."""
        return (self.neural[LEVELS.index(BAND[1])] - self.neural[LEVELS.index(BAND[0])]).mean(-1, keepdims=True)


class Blend(NamedTuple):
    linear_share: float = 0.0
    stretch: float = 1.0
    # The most that the members differed on held-out windows, in widths. A larger difference was never judged: it may be
    # a yearly peak or a shift that the linear map cannot see.
    disagreement: float = 0.0

    @classmethod
    def fit(
        cls, forecasts: Forecasts, truth: np.ndarray, floor: np.ndarray, units: np.ndarray, windows: float
    ) -> "Blend":
        """`units` (B, C, 1) make errors comparable between series; `windows` counts those that do not overlap."""
        known = np.isfinite(truth) & np.isfinite(forecasts.linear)
        if not known.any():
            return cls()

        def loss(quantiles: np.ndarray, levels: Sequence[float]) -> float:
            errors, level = ((truth - np.maximum(quantiles, floor)) / units)[:, known], np.array(levels)[:, None]
            return np.log(np.maximum(level * errors, (level - 1) * errors).mean() + 1e-300)

        share, median = 0.0, forecasts.neural[MEDIAN]
        if not np.array_equal(forecasts.linear, median, equal_nan=True):
            losses = np.array([loss((median + x * (forecasts.linear - median))[None], [0.5]) for x in SHARES])
            prior = LINEAR_PRIOR / (LINEAR_PRIOR + (1 - LINEAR_PRIOR) * np.exp(min(4 * (losses[-1] - losses[0]), 50)))
            share = SHARES[np.argmin(losses + SHARE_PRIOR_WINDOWS / windows * (SHARES - prior) ** 2)]
        differences = abs(forecasts.linear - median) / np.maximum(forecasts.width(), 1e-200)
        blend = cls(float(share), 1.0, float(np.quantile(differences[known], 0.995)))
        low, point, high = blend.quantiles(forecasts, (BAND[0], 0.5, BAND[1]))
        losses = np.array([loss(point + x * np.stack([low - point, high - point]), BAND) for x in STRETCHES])
        best = np.log(STRETCHES)[np.argmin(losses + 1e-4 * abs(np.log(STRETCHES)))]  # Ties go to the bands as they are.
        best -= np.clip(best / 2, -PASSING, PASSING)
        return blend._replace(stretch=float(OPTIMISM * np.exp(best * windows / (windows + BAND_PRIOR_WINDOWS))))

    def quantiles(self, forecasts: Forecasts, levels: Sequence[float]) -> np.ndarray:
        """The (levels, B, C, H) forecasts: the xLSTM's distribution, moved and stretched, so they cannot cross."""
        median, limit = forecasts.neural[MEDIAN], self.disagreement * forecasts.width()
        point = median + self.linear_share * np.clip(forecasts.linear - median, -limit, limit)
        offsets = self.stretch * (forecasts.neural - median)
        return np.stack([point + _at_level(offsets, level) for level in levels])


def _at_level(quantiles: np.ndarray, level: float) -> np.ndarray:
    """Interpolate as between a normal distribution's quantiles. Beyond the outermost, the tails are exponential."""
    scale = NormalDist().inv_cdf if LEVELS[0] <= level <= LEVELS[-1] else lambda p: np.log(p / (1 - p))
    below = int(np.clip(np.searchsorted(LEVELS, level, "right") - 1, 0, len(LEVELS) - 2))
    part = (scale(level) - scale(LEVELS[below])) / (scale(LEVELS[below + 1]) - scale(LEVELS[below]))
    return quantiles[below] + part * (quantiles[below + 1] - quantiles[below])
