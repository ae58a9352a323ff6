"""The limits that a forecast keeps to when the user gives none."""

import re

import numpy as np

from recurra.forecast.panel import Panel

MAX_RETURNS = 0.05  # The share of values that may be negative in a series that counts as never being so.


def natural_floor(panel: Panel, origins: np.ndarray) -> np.ndarray:
    """(B, C, 1) 0 or -inf. A series stays at 0 or above if it has done so, but for the odd return between sales."""
    negative = panel.targets < 0
    lasting = negative & np.roll(negative, 1, 0)
    returns, spells = (_count(rows, panel, origins) for rows in (negative, lasting))
    rare = returns <= MAX_RETURNS * _count(np.isfinite(panel.targets), panel, origins)
    # A last value below 0 may be the first of many, unless the series is one that rests at 0.
    crossing = negative[origins - 1] & (_count(panel.targets == 0, panel, origins) < 3)
    return np.where(rare & (spells <= returns // 10) & ~crossing, 0, -np.inf)[..., None]


def natural_cap(panel: Panel, origins: np.ndarray, targets: list[str]) -> np.ndarray:
    """(B, C, 1) 100 or inf. What is named a percentage, and has never passed 100, does not do so."""
    named = np.array([bool(re.search(r"(?i)%|percent|(?<![a-z])pct", name)) for name in targets])
    return np.where(named & (_count(panel.targets > 100, panel, origins) == 0), 100, np.inf)[..., None]


def _count(rows: np.ndarray, panel: Panel, origins: np.ndarray) -> np.ndarray:
    """(B, C) how many of the (N, C) `rows` are true in the history before each origin."""
    sums = np.pad(np.cumsum(rows, 0), ((1, 0), (0, 0)))
    return sums[origins] - sums[panel.starts[panel.series[origins]]]
