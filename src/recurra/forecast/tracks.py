"""A panel as the members see it: on the wall clock, and without its typos, holidays and covariates' effects.

A track is one channel of one series. An origin is the row of the first step to forecast.
"""

import math
from dataclasses import dataclass

import numpy as np

from recurra.forecast import effects
from recurra.forecast.effects import Effect
from recurra.forecast.features import Seasons
from recurra.forecast.panel import Panel
from recurra.forecast.typos import find_typos
from recurra.tables.timeline import DAY, HOUR, Timeline

UNUSUAL = 2.5  # A known covariate this many standard deviations out explains any value.


@dataclass
class Tracks:
    """S series in N rows, each followed by at least `horizon` rows that hold only what is known in advance."""

    seasons: Seasons
    horizon: int
    starts: np.ndarray  # (S,) first row
    until: np.ndarray  # (S,) first row that nothing may be learned from
    ends: np.ndarray  # (S,) first row of the future
    series: np.ndarray  # (N,)
    values: np.ndarray  # (N, C)
    effect: Effect  # (N, C) what has been taken out of the values
    past: np.ndarray  # (N, P)
    future: np.ndarray  # (N, F)
    static: np.ndarray  # (S, K)
    places: np.ndarray  # The row here of each row of the panel.
    typos: np.ndarray  # Which of the panel's targets were left out.

    def origins(self, first: np.ndarray, last: np.ndarray, limit: int) -> np.ndarray:
        """At most `limit` origins from `first` to `last` of each series, with something observed on both sides."""
        rows, seen = np.arange(len(self.series)), np.r_[0, np.isfinite(self.values).any(1).cumsum()]
        rows = rows[(rows >= first[self.series]) & (rows <= np.minimum(last, self.ends - 1)[self.series])]
        rows = rows[(seen[rows] > seen[self.starts[self.series[rows]]]) & (seen[rows + self.horizon] > seen[rows])]
        return rows if len(rows) <= limit else np.sort(np.random.default_rng(0).choice(rows, limit, replace=False))

    def ahead(self, table: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """The (B, C, H) future rows of an (N, C) table."""
        return table[origins[:, None] + np.arange(self.horizon)].transpose(0, 2, 1)

    def restored(self, values: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Values (..., B, C, H) with the effects put back."""
        return Effect(*(self.ahead(part, origins) for part in self.effect)).applied_to(values)


def make_tracks(
    panel: Panel, timeline: Timeline, seasons: Seasons, horizon: int, until: np.ndarray | None = None
) -> Tracks:
    """Effects are estimated from the panel's rows before `until`, by default all of its history."""
    until = panel.ends if until is None else until
    typos = _typos(panel, seasons)
    targets = np.where(typos, np.nan, panel.targets)
    effect = _effects(panel, targets, timeline, seasons, until)

    # Where the clocks change, the wall clock skips some rows and passes others twice.
    by_hours = timeline.zone is not None and timeline.unit == "clock" and timeline.stride < DAY
    slack = math.ceil(HOUR / timeline.stride) if by_hours else 0
    walls = np.maximum(panel.wall_steps - panel.wall_steps[panel.starts][panel.series], 0)
    sizes = np.maximum.reduceat(walls, panel.starts) + 1 + 3 * slack
    starts = np.cumsum(sizes) - sizes
    places = starts[panel.series] + walls

    def placed(table: np.ndarray, blank: float = np.nan) -> np.ndarray:
        result = np.full((sizes.sum(), table.shape[1]), blank)
        rows, columns = np.nonzero(np.isfinite(table))
        result[places[rows], columns] = table[rows, columns]
        return result

    return Tracks(
        seasons=seasons,
        horizon=horizon + slack,
        starts=starts,
        until=places[until - 1] + 1,
        ends=places[panel.ends - 1] + 1,
        series=np.repeat(np.arange(len(sizes)), sizes),
        values=placed(effect.removed_from(targets)),
        effect=Effect(placed(effect.factor, 1.0), placed(effect.offset, 0.0)),
        past=placed(panel.past),
        future=placed(panel.future),
        static=panel.static,
        places=places,
        typos=typos,
    )


def _typos(panel: Panel, seasons: Seasons) -> np.ndarray:
    typos = np.zeros(panel.targets.shape, bool)
    for series, channel in np.ndindex(len(panel.ids), typos.shape[1]):
        typos[panel.starts[series] + find_typos(panel.history(series)[:, channel], seasons.long), channel] = True
    return typos & ~(abs(panel.future) > UNUSUAL).any(1, keepdims=True)


def _effects(panel: Panel, targets: np.ndarray, timeline: Timeline, seasons: Seasons, until: np.ndarray) -> Effect:
    factor, offset = np.ones_like(targets), np.zeros_like(targets)
    daily = timeline.unit == "clock" and timeline.stride == DAY
    has_years = daily & (until - panel.starts >= 2 * timeline.steps_a_year())  # A holiday must be seen twice.
    keys = effects.holiday_keys(panel.times) if has_years.any() else None
    stops = np.r_[panel.starts[1:], len(targets)]
    for series, channel in np.ndindex(len(panel.ids), targets.shape[1]):
        rows, known = slice(panel.starts[series], stops[series]), slice(panel.starts[series], until[series])
        if panel.future.shape[1]:
            effect = effects.of_covariates(targets[known, channel], panel.future[rows], seasons.short)
            factor[rows, channel], offset[rows, channel] = effect
        if keys is not None and has_years[series]:
            rest = Effect(factor[known, channel], offset[known, channel]).removed_from(targets[known, channel])
            holidays = effects.of_holidays(rest, keys[:, rows], seasons.short)
            offset[rows, channel] += factor[rows, channel] * holidays.offset
            factor[rows, channel] *= holidays.factor
    return Effect(factor, offset)
