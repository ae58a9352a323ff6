"""The two seasons of a set of series: those of its calendar, unless its values plainly follow another."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from recurra.forecast.features import Seasons
from recurra.tables.timeline import Timeline

VOTERS = 12  # The longest series decide.
RECENT = 6000
LONGEST_CYCLE = 400


def choose_seasons(series: Sequence[np.ndarray], timeline: Timeline, season: int | None = None) -> Seasons:
    """`season`, if given, is the short one."""
    voters = [y[-RECENT:] for y in sorted(series, key=len, reverse=True)[:VOTERS]]
    calendar = _of_calendar(timeline)
    if season is None:
        found, votes = Counter(_own_cycle(y, calendar.short) for y in voters).most_common(1)[0]
        season = found if timeline.unit == "count" or 2 * votes > len(voters) else calendar.short
    if season > 1 and calendar.long % season == 0 and calendar.long != 7 * season:
        return Seasons(season, calendar.long)
    # The season may be a day, whose week has fewer days where an export leaves some out. Undated hours have weeks too.
    expected = 7 if calendar.long == 7 * season > 7 or season == 24 else 1
    return Seasons(season, season * _days_a_week(voters, season, expected))


def _of_calendar(timeline: Timeline) -> Seasons:
    cycles, year = timeline.cycles(), timeline.steps_a_year()
    short = cycles[0] if cycles else max(1, round(year)) if year < LONGEST_CYCLE else 1
    if len(cycles) > 1:
        return Seasons(short, cycles[1])
    # A year is taken as whole weeks, so that it keeps the weekday.
    return Seasons(short, short * max(1, round(year / short)) if year < LONGEST_CYCLE else short)


def _own_cycle(y: np.ndarray, expected: int) -> int:
    """The cycle in the values, if it repeats far better than the `expected` one."""
    found = _strongest_cycle(y)
    if found == 1 or expected == 1:
        return max(found, expected)
    unrelated = expected % found and found % expected and abs(found / expected - 1) > 0.05
    return found if unrelated and mean_change(y, found) < 0.6 * mean_change(y, expected) else expected


def _days_a_week(series: Sequence[np.ndarray], day: int, expected: int) -> int:
    """Five, six or seven, if the values repeat clearly better after so many days than after the `expected` number."""
    series = [y for y in series if day >= 8 and len(y) >= 14 * day and mean_change(y, expected * day) > 0]
    if not series:
        return expected
    changes = {
        days: np.mean([mean_change(y, days * day) / mean_change(y, expected * day) for y in series])
        for days in (4, 5, 6, 7)
    }
    best = min((5, 6, 7), key=changes.__getitem__)
    # With a trend any shorter lag is better, so a week must also beat a day fewer.
    return best if changes[best] < 0.85 * min(1, changes[best - 1]) else expected


def _strongest_cycle(y: np.ndarray) -> int:
    """The first clear peak in the autocorrelation of the changes or of the detrended values, or else 1."""
    longest = min(len(y) // 3, LONGEST_CYCLE)
    if longest < 4:
        return 1
    trend = pd.Series(y).rolling(longest, center=True, min_periods=1).mean().to_numpy()
    for rest, clear in ((np.diff(y), 0.25), (y - trend, 0.5)):  # Noise hides a slow cycle in the changes.
        rest = np.nan_to_num(rest - np.nanmean(rest)) if np.isfinite(rest).any() else np.zeros(len(y))
        covariance = np.fft.irfft(abs(np.fft.rfft(rest, 2 * len(rest))) ** 2)[: longest + 1]
        correlation = covariance / max(covariance[0], 1e-300)
        rise = correlation - np.maximum(np.minimum.accumulate(correlation), 0)
        peaks = np.flatnonzero((correlation[1:-1] > correlation[:-2]) & (correlation[1:-1] >= correlation[2:])) + 1
        if len(peaks) and rise[peaks].max() > max(clear, 3.5 / len(y) ** 0.5):
            first = peaks[rise[peaks] >= 0.7 * rise[peaks].max()][0]
            near = peaks[(peaks >= first) & (peaks < 1.5 * first)]
            return _sharpened(y, int(near[rise[near].argmax()]))
    return 1


def _sharpened(y: np.ndarray, cycle: int) -> int:
    """A long cycle's peak is broad, but an error of a step adds up over its repeats."""
    slack, repeats = cycle // 20, range(1, min(len(y) // (2 * cycle), 10) + 1)
    candidates = range(cycle - slack, cycle + slack + 1)
    return min(candidates, key=lambda lag: sum(mean_change(y, lag * repeat) for repeat in repeats))


def mean_change(y: np.ndarray, lag: int) -> float:
    """The mean absolute change over `lag` steps or, where no such pair was observed, between observations."""
    changes = abs(y[lag:] - y[:-lag])
    changes = changes[np.isfinite(changes)] if np.isfinite(changes).any() else abs(np.diff(y[np.isfinite(y)]))
    return float(changes.mean()) if len(changes) else 0.0
