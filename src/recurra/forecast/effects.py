"""What the calendar and known covariates add to one series: cycles, holidays and regression effects.

Each effect is shrunk by how much it varies between repeats, so a series without it keeps none.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from dateutil.easter import easter

from recurra.tables.timeline import DAY, Timeline

YEAR_PHASES = 365
HOLIDAY_KEYS = 12 * 35 + 1  # The last key stands for "no such day".
CYCLE_DOUBT = 2.0  # An effect survives if its squared t-statistic exceeds this.
YEAR_DOUBT = 3.0
HOLIDAY_DOUBT = 9.0
COVARIATE_DOUBT = 4.0


@dataclass(frozen=True)
class Calendar:
    """The effects that are looked for. Each gives every row a key, and its estimate is a table over those keys."""

    cycles: tuple[int, ...]
    year: float  # Steps in a year, or 0 for no yearly effect.
    holidays: bool

    @classmethod
    def infer(cls, timeline: Timeline, cycles: list[int], length: int) -> "Calendar":
        year = timeline.steps_a_year()
        year = year if length >= 2 * year else 0
        return cls(tuple(cycle for cycle in cycles if length >= 2 * cycle), year, year > 0 and timeline.stride == DAY)

    def sizes(self) -> list[int]:
        return [*self.cycles, *[YEAR_PHASES] * bool(self.year), *[HOLIDAY_KEYS] * 4 * self.holidays]

    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes()])[:-1]

    def keys(self, steps: np.ndarray, times: pd.Index) -> np.ndarray:
        """The (N, effects) keys of rows, each counted from the start of its own table."""
        keys = [steps % cycle for cycle in self.cycles]
        if self.year:
            keys.append((times.day_of_year - 1) * YEAR_PHASES // (365 + times.is_leap_year))
        if self.holidays:
            month, none = (times.month - 1) * 35, HOLIDAY_KEYS - 1
            years, which = np.unique(times.year, return_inverse=True)
            after_easter = times.day_of_year - np.array([easter(year).timetuple().tm_yday for year in years])[which]
            keys += [
                month + times.day,
                month + (times.day - 1) // 7 * 7 + times.day_of_week,  # Such as the fourth Thursday of November.
                np.where(times.days_in_month - times.day < 7, month + times.day_of_week, none),
                np.where((after_easter >= -3) & (after_easter <= 50), after_easter + 3, none),
            ]
        return np.array(keys, np.int64).reshape(len(keys), len(steps)).T

    def estimate(self, y: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """All tables, end to end, for a series with NaN in its blanks."""
        tables = [np.zeros(size) for size in self.sizes()]
        yearly = len(self.cycles) if self.year else None
        for index in sorted(range(len(tables)), key=lambda index: index == yearly):  # Holidays would blur the year.
            key = keys[:, index]
            if index < len(self.cycles):
                tables[index] = _cycle(y, key, self.cycles[index], self.cycles[index], CYCLE_DOUBT)
            elif index == yearly:  # It has many harmonics and few repeats, so the finer ones need stronger evidence.
                doubt = YEAR_DOUBT + np.log1p(np.arange(YEAR_PHASES // 2 + 1))
                tables[index] = _cycle(y, key, YEAR_PHASES, self.year, doubt)
            else:
                tables[index] = _holidays(y, key)
            y = y - tables[index][key]
        return np.concatenate([np.zeros(0), *tables])


def strongest_cycle(y: np.ndarray) -> int:
    """The season of an undated series: the first clear peak in the autocorrelation of its changes, or else 1."""
    best, longest = 1, min(len(y) // 3, 400)
    if longest < 4:
        return best
    for changes in (np.diff(y), y - _trend(y, longest)):  # Noise hides a slow cycle in the changes.
        changes = np.nan_to_num(changes - np.nanmean(changes)) if np.isfinite(changes).any() else np.zeros(len(y))
        covariance = np.fft.irfft(abs(np.fft.rfft(changes, 2 * len(changes))) ** 2)[: longest + 1]
        correlation = covariance / max(covariance[0], 1e-300)
        rise = correlation - np.maximum(np.minimum.accumulate(correlation), 0)
        peaks = np.flatnonzero((correlation[1:-1] > correlation[:-2]) & (correlation[1:-1] >= correlation[2:])) + 1
        floor = max(0.25 if best == 1 and len(changes) < len(y) else 0.5, 3.5 / len(y) ** 0.5)
        if len(peaks) and rise[peaks].max() > floor:
            first = peaks[rise[peaks] >= 0.7 * rise[peaks].max()][0]
            near = peaks[(peaks >= first) & (peaks < 1.5 * first)]
            return int(near[rise[near].argmax()])
    return best


def covariate_effects(y: np.ndarray, covariates: np.ndarray, season: int) -> np.ndarray:
    """Regression coefficients, found after filtering out the season and persistence that would confound them."""
    table = np.column_stack([y, covariates])
    table = table[season:] - table[:-season]
    coefficients, persistence = np.zeros(covariates.shape[1]), 0.0
    for _ in range(3):
        filtered = table[1:] - persistence * table[:-1]
        filtered = filtered[np.isfinite(filtered).all(1)]
        if not covariates.shape[1] or len(filtered) < 2 * table.shape[1] + 4:
            return coefficients
        x = filtered[:, 1:]
        inverse = np.linalg.inv(x.T @ x + 1e-3 * np.diag((x**2).sum(0)) + 1e-9 * np.eye(x.shape[1]))
        coefficients = inverse @ x.T @ filtered[:, 0]
        rest = np.nan_to_num(table[:, 0] - table[:, 1:] @ coefficients)
        persistence = float(rest[1:] @ rest[:-1] / (rest @ rest + 1e-12))
    explained = x @ coefficients
    noise = np.var(filtered[:, 0] - explained) * np.linalg.matrix_rank(x)
    return coefficients * _credence(explained @ explained, noise, COVARIATE_DOUBT)


def _credence(power: np.ndarray, noise: np.ndarray, doubt: float | np.ndarray) -> np.ndarray:
    return np.maximum(0, 1 - doubt * noise / np.maximum(power, 1e-300))


def _trend(y: np.ndarray, width: int) -> np.ndarray:
    """A centred moving average, continued in a straight line where it runs off either end."""
    average = pd.Series(y).rolling(width, center=True, min_periods=(width + 1) // 2).mean().to_numpy(copy=True)
    average[: width // 2] = average[len(y) - (width - 1) // 2 :] = np.nan
    known = np.flatnonzero(np.isfinite(average))
    if not len(known):
        return average
    reach = min(2 * width, len(known) - 1)
    rows = np.arange(len(y))
    trend = np.interp(rows, known, average[known])
    for edge, inner, outside in (
        (known[0], known[reach], rows < known[0]),
        (known[-1], known[-1 - reach], rows > known[-1]),
    ):
        trend[outside] += (rows[outside] - edge) * (average[edge] - average[inner]) / ((edge - inner) or 1)
    return trend


def _cycle(y: np.ndarray, phase: np.ndarray, size: int, period: float, doubt: float | np.ndarray) -> np.ndarray:
    """A periodic profile: the mean spectrum of the repeats, keeping the harmonics on which they agree."""
    width = round(period)
    rest = y - _trend(y, width)
    age = np.arange(len(y))[::-1] // width
    seen = np.isfinite(rest)
    count = np.bincount(age, seen)
    whole = (count > 0.6 * count.max()) & (np.bincount(age) > 0.9 * width)
    if whole.sum() < 2:
        return np.zeros(size)
    weights = 0.5 ** (np.flatnonzero(whole) / max(4, len(whole) / 6))  # Seasons drift, so recent repeats count more.
    weights /= weights.sum()
    mean = np.zeros(size // 2 + 1, complex)
    for _ in range(2):  # The second pass measures departures from the first, so blanks count as none.
        departures = np.nan_to_num(rest - np.fft.irfft(mean, size)[phase])
        repeats = np.bincount(age * size + phase, departures, len(count) * size).reshape(-1, size)[whole]
        spectra = np.fft.rfft(repeats) * size / width
        spectra[:, width // 2 + 1 :] = spectra[:, 0] = 0
        mean += weights @ spectra
    share = weights @ weights
    noise = weights @ abs(spectra - weights @ spectra) ** 2 * share / (1 - share)
    if whole.sum() < 8:  # Few repeats give a rough variance; neighbouring harmonics steady it.
        noise[1:] = np.maximum(noise[1:], np.convolve(np.pad(noise[1:], 2, "edge"), np.ones(5) / 5, "valid"))
    return np.fft.irfft(mean * _credence(abs(mean) ** 2, noise, doubt), size)


def _holidays(y: np.ndarray, key: np.ndarray) -> np.ndarray:
    """How far each kind of day stands out from the fortnight around it, where it does so year after year."""
    series = pd.Series(y)
    rest = series - series.rolling(15, center=True, min_periods=5).median()
    groups = rest.groupby(key)
    effect, count = groups.median(), groups.count()
    noise = np.maximum(rest.abs().mean() ** 2 * np.pi / 2, (groups.quantile(0.75) - groups.quantile(0.25)) ** 2 / 2)
    table = np.zeros(HOLIDAY_KEYS)
    kept = effect * _credence(effect**2, noise * np.pi / 2 / count, HOLIDAY_DOUBT) * (count >= 2)
    table[effect.index] = kept.fillna(0)
    table[-1] = 0
    return table
