"""A panel made ready for the learned parts, and the windows that are cut from it. An origin is a window's first
future row."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.forecast import smoothing, traits
from recurra.forecast.panel import Panel
from recurra.forecast.plan import Plan

NORMAL_LOOKBACKS = 10  # The span of the mean that a series may return to.


class Batch(NamedTuple):
    """B windows of C channels, with L steps of history and H of future, measured from a level in units of `scale`."""

    history: Tensor  # (B, C, L); a blank holds the smoother's expectation, and `observed` says so.
    observed: Tensor  # (B, C, L)
    drafts: Tensor  # (B, C, 2, H) the smoothers' forecasts
    target: Tensor  # (B, C, H), NaN where unknown
    effect: Tensor  # (B, C, L + H) what the calendar and covariates add; it has been taken out of all the above
    level: Tensor  # (B, C, 1) in the series' standard units, like `scale`
    scale: Tensor  # (B, C, 1)
    normal: Tensor  # (B, C, 1) the mean of a much longer history
    weight: Tensor  # (B, C, 1) `scale` over the series' usual change
    past: Tensor  # (B, P, L), NaN where unknown, like the next
    future: Tensor  # (B, F, L + H)
    clock: Tensor  # (B, 2 * cycles, L + H) sines and cosines
    static: Tensor  # (B, K)


class Windows:
    def __init__(
        self, panel: Panel, plan: Plan, known: dict[str, traits.Traits], until: np.ndarray | None = None
    ) -> None:
        """Series that are not `known` get their traits from their rows before `until`."""
        self.panel, self.plan, calendar = panel, plan, plan.calendar
        keys = calendar.keys(panel.wall_steps, panel.times)
        self.traits = own = traits.estimate(panel, keys, plan, known, panel.ends if until is None else until)
        series = panel.series
        standard = (traits.compress(panel.targets, own.knee[series]) - own.centre[series]) / own.spread[series]
        self.effect = np.zeros_like(standard)
        for key in (keys + calendar.offsets()).T:
            self.effect += own.tables[series, :, key]
        for index, covariate in enumerate(np.nan_to_num(panel.future).T):
            self.effect += covariate[:, None] * own.slopes[series, :, index]
        values = np.clip(standard - self.effect, -1e12, 1e12)
        self.states = self._smooth(values)
        self.observed = np.isfinite(values)
        expected = self.states[:, :, 1, 0] + self.states[:, :, 1, 2]
        self.values = np.where(self.observed, values, expected).astype(np.float32)
        self.sums = np.pad(self.values.cumsum(0, np.float64), ((1, 0), (0, 0)))
        periods = calendar.sizes()[: len(calendar.cycles) + bool(calendar.year)]
        angles = 2 * np.pi * keys[:, : len(periods)] / periods
        self.clock = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        self.seen = np.r_[0, np.cumsum(self.observed.any(1))]  # Rows with an observation, before each row.

    def origins(self, first: np.ndarray, last: np.ndarray, limit: int | None = None) -> np.ndarray:
        """Origins from `first` to `last` of each series, with something observed on both sides; at most `limit`."""
        rows, series = np.arange(len(self.values)), self.panel.series
        rows = rows[(rows >= first[series]) & (rows <= last[series]) & (rows < self.panel.ends[series])]
        back = np.maximum(rows - self.plan.lookback, self.panel.starts[series[rows]])
        rows = rows[(self.seen[rows] > self.seen[back]) & (self.seen[rows + self.plan.horizon] > self.seen[rows])]
        if limit is None or len(rows) <= limit:
            return rows
        return np.sort(np.random.default_rng(0).choice(rows, limit, replace=False))

    def training_origins(self, until: np.ndarray, history: int, limit: int | None = None) -> np.ndarray:
        """Origins with `history` steps behind them and a horizon before `until`, or what a short series can spare."""
        lengths = until - self.panel.starts
        first = self.panel.starts + np.clip(lengths // 3, 1, max(history, 1))
        return self.origins(first, until - np.clip(lengths // 4, 1, self.plan.horizon), limit)

    def chunks(self, origins: np.ndarray) -> list[np.ndarray]:
        """Split origins into batches of a few megabytes."""
        columns = self.values.shape[1] + self.panel.past.shape[1] + self.panel.future.shape[1]
        size = max(1, 2**19 // (columns * (self.plan.lookback + 4 * self.plan.horizon)))
        return [origins[start : start + size] for start in range(0, len(origins), size)]

    def batch(self, origins: np.ndarray, until: np.ndarray | None = None) -> Batch:
        """Cut windows. Targets at or after each series' row in `until` count as unknown."""
        plan, panel = self.plan, self.panel
        series, length = panel.series[origins], max(plan.lookback, plan.context)
        rows = origins[:, None] + np.arange(-length, plan.horizon)
        inside = rows >= panel.starts[series, None]
        if until is not None:
            inside &= rows < until[series, None]
        rows = np.maximum(rows, panel.starts[series, None])

        def cut(table: np.ndarray, steps: slice = slice(None)) -> Tensor:
            return torch.from_numpy(table.take(rows[:, steps], 0)).transpose(1, 2)

        values, observed = cut(self.values), cut(self.observed) & torch.from_numpy(inside)[:, None]
        recent = np.maximum(origins[:, None] + np.arange(-plan.season, 0), panel.starts[series, None])
        states = np.moveaxis(self.states[recent], 1, -2)
        drafts = smoothing.extrapolate(states, self.traits.smoothers[series].astype(np.float32), plan.horizon)
        level = torch.from_numpy(states[:, :, 1, -1, :1])
        lag, change = min(plan.season, length - 1), torch.from_numpy(self.traits.change[series]).float()[..., None]
        near = values[..., length - min(length, max(plan.context // 2, 2 * lag, 2)) : length]
        scale = torch.lerp((near[..., lag:] - near[..., :-lag]).abs().mean(-1, keepdim=True), change, 0.5)
        first = np.maximum(origins - NORMAL_LOOKBACKS * plan.lookback, panel.starts[series])
        normal = (self.sums[origins] - self.sums[first]) / (origins - first)[:, None]
        values = (values - level) / scale
        return Batch(
            history=values[..., :length],
            observed=observed[..., :length],
            drafts=(torch.from_numpy(drafts) - level[..., None]) / scale[..., None],
            target=values[..., length:].where(observed[..., length:], torch.nan),
            effect=cut(self.effect).float() / scale,
            level=level,
            scale=scale,
            normal=(torch.from_numpy(normal).float()[..., None] - level) / scale,
            weight=scale / change,
            past=cut(panel.past, slice(length)).float(),
            future=cut(panel.future).float(),
            clock=cut(self.clock),
            static=torch.from_numpy(panel.static[series]).float(),
        )

    def restore(self, values: Tensor, batch: Batch, origins: np.ndarray) -> np.ndarray:
        """Put forecasts (..., B, C, H) back into the units of the data."""
        own, series = self.traits, self.panel.series[origins]
        standard = (values * batch.scale + batch.level).numpy() + self.ahead(self.effect, origins)
        compressed = standard * own.spread[series, :, None] + own.centre[series, :, None]
        return traits.expand(compressed, own.knee[series, :, None])

    def ahead(self, table: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """The (B, C, H) future rows of an (N, C) table."""
        return table[origins[:, None] + np.arange(self.plan.horizon)].transpose(0, 2, 1)

    def naive(self, origins: np.ndarray, season: int) -> np.ndarray:
        """The (B, C, H) latest values observed at the same point of the season, or else the latest of all."""
        targets, first = self.panel.targets, self.panel.starts[self.panel.series[origins], None, None]
        rows = np.where(self.observed, np.arange(len(targets))[:, None], -1)
        latest = np.maximum.accumulate(rows)[origins - 1, :, None]
        rows = np.pad(rows, ((0, -len(rows) % season), (0, 0)), constant_values=-1)
        rows = np.maximum.accumulate(rows.reshape(-1, season, rows.shape[1])).reshape(rows.shape)
        wanted = origins[:, None] - season + np.arange(self.plan.horizon) % season
        found = np.where(wanted[:, None] >= 0, rows[np.maximum(wanted, 0)].transpose(0, 2, 1), -1)
        found = np.where(found >= first, found, latest)
        return np.where(found >= first, targets[found, np.arange(targets.shape[1])[:, None]], np.nan)

    def _smooth(self, values: np.ndarray) -> np.ndarray:
        """The (N, C, 2, 3) states of both smoothers after every row."""
        panel = self.panel
        states = np.zeros((*values.shape, 2, 3), np.float32)
        for series, channel, smoother in np.ndindex(*self.traits.smoothers.shape[:3]):
            rows = slice(panel.starts[series], panel.ends[series])
            own = np.empty((rows.stop - rows.start, 3))
            settings = self.traits.smoothers[series, channel, smoother]
            smoothing.smooth(np.ascontiguousarray(values[rows, channel]), self.plan.season, settings, own)
            states[rows, channel, smoother] = own
        return states
