"""What is estimated for each series and channel on its own: its scale, its effects and its smoothers."""

from typing import NamedTuple

import numpy as np

from recurra.forecast import effects, smoothing
from recurra.forecast.panel import Panel
from recurra.forecast.plan import Plan

RECENT_ROWS = 60_000
KNEE_DOUBT = 0.01


class Traits(NamedTuple):
    """The traits of one channel, or of all with the leading axes (S, C)."""

    knee: np.ndarray  # Above it values are taken on a logarithmic scale; 0 leaves them as they are.
    centre: np.ndarray
    spread: np.ndarray
    change: np.ndarray  # The usual change over a season, once standardised and adjusted.
    tables: np.ndarray  # The calendar's effects.
    slopes: np.ndarray  # The known-future covariates' effects.
    smoothers: np.ndarray

    def of_series(self, index: int) -> "Traits":
        return Traits(*(field[index] for field in self))


def estimate(panel: Panel, keys: np.ndarray, plan: Plan, known: dict[str, Traits], until: np.ndarray) -> Traits:
    """The traits of every series, from its rows before `until`, or from `known` where that has its id."""

    def of_series(index: int) -> Traits:
        rows, cut = slice(panel.starts[index], panel.ends[index]), until[index] - panel.starts[index]
        return _stack([_estimate(y, cut, keys[rows], panel.future[rows], plan) for y in panel.history(index).T])

    return _stack([known.get(str(name)) or of_series(index) for index, name in enumerate(panel.ids)])


def compress(y: np.ndarray, knee: np.ndarray) -> np.ndarray:
    return np.where(knee > 0, np.arcsinh(y / np.where(knee > 0, knee, 1)), y)


def expand(z: np.ndarray, knee: np.ndarray) -> np.ndarray:
    return np.where(knee > 0, knee * np.sinh(np.clip(z, -40, 40)), z)


def mean_change(y: np.ndarray, lag: int) -> float:
    """The mean absolute change over `lag` steps or, where no such pair was observed, between observations."""
    changes = abs(y[lag:] - y[:-lag])
    changes = changes[np.isfinite(changes)] if np.isfinite(changes).any() else abs(np.diff(y[np.isfinite(y)]))
    return float(changes.mean()) if len(changes) else 0.0


def _stack(parts: list[Traits]) -> Traits:
    return Traits(*(np.stack(field) for field in zip(*parts, strict=True)))


def _estimate(y: np.ndarray, cut: int, keys: np.ndarray, covariates: np.ndarray, plan: Plan) -> Traits:
    seen = np.flatnonzero(np.isfinite(y))
    early = seen[seen < cut]
    seen = early if len(early) > 1 and np.ptp(y[early]) else seen  # Flat or absent so far, it gives no scale.
    rows = slice(max(seen[0], seen[-1] - RECENT_ROWS), seen[-1] + 1)
    y, keys, covariates = y[rows], keys[rows], covariates[rows]
    knee = np.array(_knee(y, plan.season))
    z = compress(y, knee)
    centre = np.nanmean(z)
    spread = max(np.nanstd(z), 1e-9 * abs(centre)) or 1e-9
    z = (z - centre) / spread
    slopes = effects.covariate_effects(z, covariates, plan.season)
    z = z - np.nan_to_num(covariates) @ slopes
    tables = plan.calendar.estimate(z, keys)
    z = z - tables[keys + plan.calendar.offsets()].sum(1)
    change = max(mean_change(z, plan.season), 1e-4)
    smoothers = smoothing.tune(z, plan.season, plan.horizon)
    return Traits(knee, np.array(centre), np.array(spread), np.array(change), tables, slopes, smoothers)


def _knee(y: np.ndarray, season: int) -> float:
    """Choose the scale on which a positive series is likeliest, which is the one where its swings are steadiest."""
    seen = y[np.isfinite(y)]
    if len(seen) < 2 * season + 8 or seen.min() < 0 or (seen == 0).mean() > 0.05:
        return 0.0

    def cost(knee: float) -> float:
        z = compress(y, np.array(knee))
        changes = mean_change(z, season) * mean_change(z[season:] - z[:-season], 1)
        return np.log(changes + 1e-300) / 2 + (np.log(np.hypot(seen, knee)).mean() + KNEE_DOUBT if knee else 0)

    typical = float(np.median(seen))
    return min((0.0, typical, typical / 3, typical / 20), key=cost)
