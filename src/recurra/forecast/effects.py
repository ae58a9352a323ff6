"""What known covariates and holidays do to one series. It is taken out before forecasting, and put back after.

Each effect is estimated from the series' own history, and shrunk by how uncertain it is.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from dateutil.easter import easter

from recurra.forecast.cycles import credence, cycle

HOLIDAY_KEYS = 12 * 35 + 1  # The last key stands for "no such day".
HOLIDAY_DOUBT = 9.0  # An effect survives if its squared t-statistic exceeds this.
COVARIATE_DOUBT = 4.0
BEND_DOUBT = 8.0
MAX_EXCESS = np.log(3)  # A factor goes at most this far beyond those of the history.


class Effect(NamedTuple):
    """An observed value is `factor` times the underlying one, plus `offset`."""

    factor: np.ndarray
    offset: np.ndarray

    def removed_from(self, y: np.ndarray) -> np.ndarray:
        return (y - self.offset) / self.factor

    def applied_to(self, y: np.ndarray) -> np.ndarray:
        return y * self.factor + self.offset


def of_covariates(y: np.ndarray, covariates: np.ndarray, season: int) -> Effect:
    """The effect at each row of `covariates`, of which `y` covers the first: a factor, unless a sum fits better."""
    lag, planned = season if len(y) >= 4 * season else 1, np.nan_to_num(covariates)
    ones, seen = np.ones(len(planned)), np.isfinite(y)
    if not seen.any():
        return Effect(ones, 0 * ones)
    bends = _bends(covariates, len(y))

    def regressed(values: np.ndarray, excess: float | None = None) -> np.ndarray:
        slopes, rest = _regression(values, covariates[: len(y)], lag)
        effect = planned @ slopes
        if bends.shape[1]:
            slopes, bent_rest = _regression(values, np.hstack([covariates, bends])[: len(y)], lag)
            if rest - bent_rest > BEND_DOUBT * bends.shape[1] * rest / seen.sum():
                effect = np.hstack([planned, np.nan_to_num(bends)]) @ slopes
        effect -= np.median(effect[: len(y)][seen])  # The usual state, such as no promotion, has no effect.
        low, high = effect[: len(y)][seen].min(), effect[: len(y)][seen].max()
        inside, excess = effect.clip(low, high), excess or 2 * (high - low) + 1e-300
        return inside + excess * np.tanh((effect - inside) / excess)

    def misfit(effect: Effect) -> float:
        known = Effect(effect.factor[: len(y)], effect.offset[: len(y)])
        return np.nansum(abs(known.removed_from(y)[lag:] - known.removed_from(y)[:-lag]) * known.factor[lag:])

    added = Effect(ones, regressed(y))
    if np.nanmin(y) < 0:
        return added
    multiplied = Effect(np.exp(regressed(np.log(np.where(y > 0, y, np.nan)), MAX_EXCESS)), 0 * ones)
    if misfit(multiplied) < 1.02 * misfit(added):
        return multiplied
    if np.nanmin(y) == 0:
        return added
    # What has always sold is not taken below a third of its worst.
    return Effect(ones, np.maximum(added.offset, added.offset[: len(y)][seen].min() - np.nanmin(y) * 2 / 3))


def holiday_keys(days: pd.DatetimeIndex) -> np.ndarray:
    """(4, N) names of each day: its date, two ways of counting its weekday in the month, and its place by Easter."""
    month, none = (days.month - 1) * 35, HOLIDAY_KEYS - 1
    years, which = np.unique(days.year, return_inverse=True)
    after_easter = days.day_of_year - np.array([easter(year).timetuple().tm_yday for year in years])[which]
    keys = [
        month + days.day,
        month + (days.day - 1) // 7 * 7 + days.day_of_week,  # Such as the fourth Thursday of November.
        np.where(days.days_in_month - days.day < 7, month + days.day_of_week, none),
        np.where((after_easter >= -3) & (after_easter <= 50), after_easter + 3, none),
    ]
    return np.array(keys, np.int64)


def of_holidays(y: np.ndarray, keys: np.ndarray, week: int) -> Effect:
    """The effect at each day of `keys`, of which `y` covers the first: a factor, if the series is always above 0."""
    positive, effect = not (y <= 0).any(), np.zeros(keys.shape[1])
    rest = pd.Series(np.log(y) if positive else y)
    rest -= np.resize(cycle(rest.to_numpy(), week), len(y))
    rest -= rest.rolling(15, center=True, min_periods=5).median()
    for key in keys:
        effect += _standing_out(rest - effect[: len(y)], key[: len(y)])[key]
    return Effect(np.exp(effect), 0 * effect) if positive else Effect(np.ones_like(effect), effect)


def _standing_out(rest: pd.Series, key: np.ndarray) -> np.ndarray:
    """How far each kind of day stands out from the fortnight around it, where it does so year after year."""
    groups = rest.groupby(key)
    effect, count = groups.median(), groups.count()
    noise = np.maximum(rest.abs().mean() ** 2 * np.pi / 2, (groups.quantile(0.75) - groups.quantile(0.25)) ** 2 / 2)
    table = np.zeros(HOLIDAY_KEYS)
    kept = effect * credence(effect**2, noise * np.pi / 2 / count, HOLIDAY_DOUBT) * (count >= 2)
    table[effect.index] = kept.fillna(0)
    table[-1] = 0
    return table


def _bends(covariates: np.ndarray, known: int) -> np.ndarray:
    """Columns that let the effect of a continuous covariate bend, as that of temperature on load does."""
    columns = [np.empty((len(covariates), 0))]
    for column in covariates.T:
        seen = column[:known][np.isfinite(column[:known])]
        if len(np.unique(seen)) >= 30:
            columns.append(np.maximum(column[:, None] - np.quantile(seen, [0.2, 0.5, 0.8]), 0))
    return np.hstack(columns)


def _regression(y: np.ndarray, covariates: np.ndarray, season: int) -> tuple[np.ndarray, float]:
    """Coefficients and the squares left, after filtering out the season and persistence that would confound them."""
    table = np.column_stack([y, covariates])
    table = table[season:] - table[:-season]
    coefficients, persistence = np.zeros(covariates.shape[1]), 0.0
    for _ in range(3):
        filtered = table[1:] - persistence * table[:-1]
        filtered = filtered[np.isfinite(filtered).all(1)]
        if not covariates.shape[1] or len(filtered) < 2 * table.shape[1] + 4:
            return coefficients, np.nan
        x = filtered[:, 1:]
        inverse = np.linalg.inv(x.T @ x + 1e-3 * np.diag((x**2).sum(0)) + 1e-9 * np.eye(x.shape[1]))
        coefficients = inverse @ x.T @ filtered[:, 0]
        rest = np.nan_to_num(table[:, 0] - table[:, 1:] @ coefficients)
        persistence = float(rest[1:] @ rest[:-1] / (rest @ rest + 1e-300))
    explained = x @ coefficients
    variance = np.var(filtered[:, 0] - explained)
    trust = credence(explained @ explained, variance * np.linalg.matrix_rank(x), COVARIATE_DOUBT)
    return coefficients * trust, variance * len(x)
