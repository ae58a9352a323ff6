"""The linear member: fixed cycles, and one map from history to horizon that all series share, by ridge regression."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from recurra.forecast.cycles import cycle
from recurra.forecast.ridge import moments, ridge
from recurra.forecast.seasons import mean_change
from recurra.forecast.tracks import Tracks
from recurra.ops import linear

FOLDS = 4
MIN_WINDOWS = 150
MAX_ROWS, MAX_VALUES = 12_000, 8_000_000  # Windows in one regression, and the numbers that they hold.
MAX_LOOKBACK = 512  # By default.
MAX_CROSS_FEATURES = 256
NORMAL_LOOKBACKS = 10  # The span of the mean that a series may return to.
STRANGENESS = 2.0  # The map abstains from a history that swings this much more than nearly all that it learned from.


class Window(NamedTuple):
    """B windows of C channels, less their cycles and their level, in units of each track's usual change."""

    history: Tensor  # (B, C, lookback + 2), ending in the mean of a much longer history and a constant
    target: Tensor  # (B, C, H), NaN where unknown
    past: Tensor  # (B, P, lookback)
    base: np.ndarray  # (B, C, H) the cycles and the level, in the units of the track
    unit: np.ndarray  # (B, C, 1)


class LinearMember(nn.Module):
    """A channel's own history gives the forecast; other channels and past covariates then correct it."""

    own: Tensor
    cross: Tensor
    usual_swing: Tensor

    def __init__(self, lookback: int, horizon: int, channels: int, past: int) -> None:
        super().__init__()
        self.config = {"lookback": lookback, "horizon": horizon, "channels": channels, "past": past}
        self.lookback, drivers = lookback, past + channels
        self.lags = min(lookback, 2 * horizon, MAX_CROSS_FEATURES // drivers) if drivers > 1 else 0
        shapes = {"own": (horizon, lookback + 2), "cross": (channels * horizon, drivers * self.lags), "usual_swing": ()}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32, device="cpu"))

    @classmethod
    def fit(cls, tracks: Tracks, lookback: int | None) -> "LinearMember | None":
        """Solve on the rows before `tracks.until`, unless they are too few. Cross-validation chooses the penalties."""
        lengths, channels = tracks.until - tracks.starts, tracks.values.shape[1]
        if lookback is None:
            room = int(np.quantile(lengths, 0.75)) // (5 if len(lengths) < 20 else 2)
            lookback = max(2, min(max(8 * tracks.horizon, 2 * tracks.seasons.long, 200), MAX_LOOKBACK, room))
        limit = max(min(MAX_ROWS, MAX_VALUES // (lookback + tracks.horizon)) // channels, 1500)
        first = tracks.starts + np.clip(lengths // 3, 1, lookback)
        origins = tracks.origins(first, tracks.until - tracks.horizon, limit)
        if len(origins) < MIN_WINDOWS:
            return None
        member = cls(lookback, tracks.horizon, channels, tracks.past.shape[1])
        position = (origins - tracks.starts[tracks.series[origins]]) / lengths[tracks.series[origins]]
        member._solve(_Windows(tracks, lookback), np.array_split(origins[position.argsort()], FOLDS))
        return member

    def forecast(self, tracks: Tracks, origins: np.ndarray) -> np.ndarray:
        parts = []
        for window in _Windows(tracks, self.lookback).cut(origins):
            strange = self._swing(window) > STRANGENESS * self.usual_swing
            parts.append(self(window).masked_fill(strange, torch.nan).numpy() * window.unit + window.base)
        return np.concatenate(parts)[None]

    def forward(self, window: Window) -> Tensor:
        forecast = linear(window.history, self.own)
        return forecast + linear(self._drivers(window), self.cross).view_as(forecast) if self.lags else forecast

    def _solve(self, windows: "_Windows", folds: list[np.ndarray]) -> None:
        def regression(rows: Callable[[Window], tuple[Tensor, Tensor]], priors: list[Tensor], groups: int) -> Tensor:
            return ridge([moments(map(rows, windows.cut(fold))) for fold in folds], priors, groups)

        def own_rows(window: Window) -> tuple[Tensor, Tensor]:
            # Wild windows count less, which brings the squared error nearer to the absolute one.
            size = window.target.abs().nanmean(-1, keepdim=True) + self._swing(window)
            root = (1 + size).rsqrt().nan_to_num()
            return (window.history * root).flatten(0, 1), (window.target.nan_to_num() * root).flatten(0, 1)

        def cross_rows(window: Window) -> tuple[Tensor, Tensor]:
            return self._drivers(window), (window.target - self(window)).nan_to_num().flatten(1)

        # How large each weight is expected to be. The choices differ in how fast that falls with the lag.
        lag = torch.arange(self.lookback, 0, -1, dtype=torch.float64)
        self.own.copy_(regression(own_rows, [torch.cat([lag**-x, lag.new_full((2,), 0.3)]) for x in (0.35, 0.9)], 1))
        if self.lags:
            self.cross.copy_(regression(cross_rows, [lag.new_ones(self.cross.shape[1])], self.config["channels"]))
        sample = windows.cut(np.concatenate(folds)[::4])
        self.usual_swing.copy_(torch.cat([self._swing(window) for window in sample]).quantile(0.9))

    def _swing(self, window: Window) -> Tensor:
        return window.history[..., : self.lookback].abs().mean(-1, keepdim=True)

    def _drivers(self, window: Window) -> Tensor:
        """Each channel is measured from its long mean, since its level is news to the others."""
        lags, normal = slice(self.lookback - self.lags, self.lookback), window.history[..., self.lookback, None]
        return torch.cat([window.history[..., lags] - normal, window.past[..., lags]], 1).flatten(1)


class _Windows:
    def __init__(self, tracks: Tracks, lookback: int) -> None:
        self.tracks, self.lookback = tracks, lookback
        self.cycles = np.zeros_like(tracks.values)
        self.units = np.ones((len(tracks.starts), tracks.values.shape[1]))
        filled = np.zeros_like(tracks.values)
        for series, channel in np.ndindex(self.units.shape):
            rows = slice(tracks.starts[series], tracks.ends[series] + tracks.horizon)
            y, known = tracks.values[rows, channel], tracks.until[series] - rows.start
            for period in dict.fromkeys(tracks.seasons):
                rest = (y - self.cycles[rows, channel])[:known]
                self.cycles[rows, channel] += np.resize(cycle(rest, period), len(y))
            rest = pd.Series(y - self.cycles[rows, channel])
            filled[rows, channel] = rest.fillna(rest.ewm(alpha=0.3, ignore_na=True).mean()).bfill().fillna(0)
            self.units[series, channel] = mean_change(rest.to_numpy()[:known], tracks.seasons.short) or np.inf
        self.filled, self.sums = filled, np.pad(filled.cumsum(0), ((1, 0), (0, 0)))

    def cut(self, origins: np.ndarray) -> Iterator[Window]:
        """In batches of a few megabytes."""
        tracks, lookback = self.tracks, self.lookback
        size = max(1, 2**19 // ((self.filled.shape[1] + tracks.past.shape[1]) * (lookback + tracks.horizon)))
        for chunk in np.split(origins, range(size, len(origins), size)):
            first, unit = tracks.starts[tracks.series[chunk]], self.units[tracks.series[chunk], :, None]
            rows = np.maximum(chunk[:, None] + np.arange(-lookback, 0), first[:, None])
            history = self.filled[rows].transpose(0, 2, 1)
            level = history[..., -max(1, tracks.seasons.short // 4) :].mean(-1, keepdims=True)
            long_ago = np.maximum(chunk - NORMAL_LOOKBACKS * lookback, first)
            normal = (self.sums[chunk] - self.sums[long_ago]) / (chunk - long_ago)[:, None]
            history = (np.concatenate([history, normal[..., None]], -1) - level) / unit
            history = np.pad(history, ((0, 0), (0, 0), (0, 1)), constant_values=1)
            base = tracks.ahead(self.cycles, chunk) + level
            target = (tracks.ahead(tracks.values, chunk) - base) / unit
            past = np.nan_to_num(tracks.past[rows].transpose(0, 2, 1))
            parts = (
                torch.from_numpy(np.ascontiguousarray(x.clip(-1e6, 1e6), np.float32)) for x in (history, target, past)
            )
            yield Window(next(parts), next(parts), next(parts), base, np.where(unit < np.inf, unit, np.nan))
