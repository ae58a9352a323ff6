"""Exponential smoothing with a damped trend, a drift and a season. It steps over blanks, learning nothing there."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numba
import numpy as np

TUNING_ROWS = 3000
LEVEL_RATES = (0.02, 0.05, 0.1, 0.15, 0.22, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9, 1.0)
TRENDS = ((0.0, 0.9), (0.02, 0.98), (0.06, 0.98), (0.15, 0.95), (0.3, 0.85), (0.6, 0.8))  # Rate and damping.
SEASON_RATES = (0.0, 0.08, 0.2, 0.45)


def tune(y: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """The (2, 5) settings of a damped-trend smoother and of the theta method, which has half the drift.

    Settings are the rates of level, trend and season, the damping, and the drift.
    """
    y = y[-TUNING_ROWS:]
    seen = np.flatnonzero(np.isfinite(y))
    drift = np.polyfit(seen, y[seen], 1)[0] / 2 if len(seen) > 3 else 0.0
    seasons = SEASON_RATES if season > 1 else (0.0,)
    damped = [(a, a * b, (1 - a) * c, d, 0.0) for a, (b, d), c in product(LEVEL_RATES, TRENDS, seasons)]
    theta = [(a, 0.0, (1 - a) * c, 0.0, drift) for a, c in product(LEVEL_RATES, seasons)]
    leads = np.array([1, min(max(1, len(y) // 20), (horizon + 1) // 2)])
    return np.stack([grid[_errors(y, season, grid, leads).argmin()] for grid in (np.array(damped), np.array(theta))])


def extrapolate(recent: np.ndarray, settings: np.ndarray, horizon: int) -> np.ndarray:
    """Forecasts (..., horizon) from the states of the last season (..., season, 3) and settings (..., 5)."""
    lead = np.arange(1, horizon + 1, dtype=recent.dtype)
    level, trend, damping, drift = recent[..., -1, :1], recent[..., -1, 1:2], settings[..., 3:4], settings[..., 4:]
    seasonal = recent[..., np.arange(horizon) % recent.shape[-2], 2]
    return level + trend * np.cumsum(damping**lead, -1) + drift * lead + seasonal


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # No folder is writable, so each process compiles its own.
        return numba.njit(function, nogil=True)


@_compiled
def smooth(y: np.ndarray, season: int, settings: np.ndarray, states: np.ndarray) -> None:
    """Write the level, trend and seasonal term after each step into `states` (T, 3)."""
    level, trend, blanks = 0.0, 0.0, 0
    for t in range(len(y)):
        if not np.isnan(y[t]):
            level = y[t]
            break
    for t in range(len(y)):
        seasonal = states[t - season, 2] if t >= season else 0.0
        trend *= settings[3]
        blanks = blanks + 1 if np.isnan(y[t]) else 0
        level += trend + (settings[4] if blanks <= season else 0.0)  # Over a long gap, a drift would run off the scale.
        error = 0.0 if blanks else y[t] - level - seasonal
        level += settings[0] * error
        trend += settings[1] * error
        states[t, 0], states[t, 1], states[t, 2] = level, trend, seasonal + settings[2] * error


@_compiled
def _errors(y: np.ndarray, season: int, grid: np.ndarray, leads: np.ndarray) -> np.ndarray:
    """For each row of settings, the product of its absolute errors at the given leads."""
    states, errors = np.empty((len(y), 3)), np.ones(len(grid))
    for row in range(len(grid)):
        smooth(y, season, grid[row], states)
        damping, drift = grid[row, 3], grid[row, 4]
        for lead in leads:
            reach, total = damping * (1 - damping**lead) / (1 - damping), 0.0
            back = season - 1 - (lead - 1) % season
            for t in range(max(back, min(len(y) // 10, 2 * season + 5)), len(y) - lead):
                if not np.isnan(y[t + lead]):
                    total += abs(y[t + lead] - states[t, 0] - reach * states[t, 1] - lead * drift - states[t - back, 2])
            errors[row] *= total
    return errors
