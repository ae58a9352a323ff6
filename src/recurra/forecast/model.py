"""Forecasting and fitting on arrays: the pretrained xLSTM, then its fine-tuning, the linear map and their blend."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from recurra import training
from recurra.errors import InputError
from recurra.forecast.blend import BAND, Blend, Forecasts
from recurra.forecast.bounds import natural_floor
from recurra.forecast.features import Seasons
from recurra.forecast.linear import LinearMember
from recurra.forecast.network import MEDIAN, pretrained
from recurra.forecast.neural import NeuralMember
from recurra.forecast.panel import Panel, Schema
from recurra.forecast.report import Report, naive
from recurra.forecast.seasons import choose_seasons, mean_change
from recurra.forecast.tracks import Tracks, make_tracks

MIN_VALUES = 6
MIN_TUNING_VALUES = 1000  # With fewer, the held-out windows approve of noise.
HELD_OUT_WINDOWS = 400  # Windows times channels.


class Member(Protocol):
    def forecast(self, tracks: Tracks, origins: np.ndarray) -> np.ndarray:
        """(quantiles, B, C, H) from the rows before each origin, with NaN for none. A point forecast has one."""


@dataclass(frozen=True)
class Model:
    """It knows no series: whatever is particular to one is worked out from its history at each forecast."""

    schema: Schema
    seasons: Seasons
    neural: NeuralMember
    linear: LinearMember | None = None
    blend: Blend = field(default_factory=Blend)

    @classmethod
    def unfitted(cls, schema: Schema, panel: Panel, season: int | None) -> "Model":
        series = [y for index in range(len(panel.ids)) for y in panel.history(index).T]
        return cls(schema, choose_seasons(series, schema.timeline, season), NeuralMember(pretrained()))

    def tracks(self, panel: Panel, until: np.ndarray | None = None) -> Tracks:
        return make_tracks(panel, self.schema.timeline, self.seasons, self.schema.horizon, until)

    def predict(self, panel: Panel, tracks: Tracks, levels: Sequence[float]) -> np.ndarray:
        """The (levels, S, C, H) quantiles for the steps after each series."""
        quantiles = self.blend.quantiles(self.forecasts(tracks, tracks.ends), levels)
        steps = tracks.places[panel.ends[:, None] + np.arange(self.schema.horizon)] - tracks.ends[:, None]
        return np.take_along_axis(quantiles, steps.clip(0, tracks.horizon - 1)[None, :, None], -1)

    def forecasts(self, tracks: Tracks, origins: np.ndarray) -> Forecasts:
        def of(member: Member) -> np.ndarray:
            return tracks.restored(member.forecast(tracks, origins), origins)

        neural = of(self.neural)
        linear = neural[MEDIAN] if self.linear is None else of(self.linear)[0]
        return Forecasts(neural, np.where(np.isfinite(linear + neural[MEDIAN]), linear, neural[MEDIAN]))

    def fitted(
        self, panel: Panel, until: np.ndarray, settings: training.Settings | None, lookback: int | None, progress: bool
    ) -> tuple["Model", Report]:
        """Learn from each series' rows before `until`, and let the later ones judge the tuning and fit the blend."""
        tracks, channels = self.tracks(panel, until), panel.targets.shape[1]
        last = np.maximum(tracks.until, tracks.ends - (tracks.horizon + 1) // 2)
        held_out = tracks.origins(tracks.until, last, max(HELD_OUT_WINDOWS // channels, 8))
        if not len(held_out):
            raise InputError("too few values were observed near each other to learn from")
        units = _units(tracks, self.seasons.short)[tracks.series[held_out], :, None]
        neural, steps = self.neural, 0
        if settings is not None:
            neural, steps = neural.tuned(tracks, held_out, units, settings, progress)
        model = replace(self, neural=neural, linear=LinearMember.fit(tracks, lookback))
        floor = natural_floor(panel, until)[tracks.series[held_out]]
        blend, report = _judge(model.forecasts(tracks, held_out), tracks, held_out, floor, units, steps)
        return replace(model, linear=model.linear if blend.linear_share else None, blend=blend), report

    def brought_up_to_date(self, panel: Panel) -> "Model":
        """Solve the linear map again: the held-out rows have done their work, and are the most recent."""
        return replace(self, linear=self.linear and LinearMember.fit(self.tracks(panel), self.linear.lookback))


def first_held_out(panel: Panel, horizon: int) -> np.ndarray:
    """The row from which each series is kept from training: less of it where many series share the burden."""
    observed = np.flatnonzero(np.isfinite(panel.targets).any(1))
    counts = np.bincount(panel.series[observed], minlength=len(panel.ids))
    if counts.max() < MIN_VALUES:
        raise InputError(
            f"a fit needs a series of at least {MIN_VALUES} values, and the longest has {counts.max()}; "
            "forecast without one, by predict(frame) or --no-fit"
        )
    enough = max(100 * horizon, 2000) // len(counts)
    held = np.minimum(np.maximum(np.minimum(counts // 5, enough), horizon * 3 // 2), counts // 3)
    return observed[np.cumsum(counts) - held - 1] + 1


def tuning_settings(
    panel: Panel, steps: int | None, minutes: float | None, seed: int, device: str
) -> training.Settings | None:
    """More observed values earn more steps, and very few earn none."""
    if steps is None and minutes is None:
        values = int(np.isfinite(panel.targets).sum())
        steps = int(min(values**0.5 / 2, 1000)) if values >= MIN_TUNING_VALUES else 0
    if steps == 0 and minutes is None:
        return None
    return training.Settings(
        steps=steps,
        minutes=minutes,
        learning_rate=6e-4,
        weight_decay=0.0,
        warmup=0.1,
        validations=2 if steps and steps < 150 else 4,
        seed=seed,
        device=device,
        precision="float32",
    )


def _units(tracks: Tracks, season: int) -> np.ndarray:
    """(S, C) each track's usual change, in which its errors count if there are several."""
    spans = zip(tracks.starts, tracks.ends, strict=True)
    changes = np.array([[mean_change(y, season) for y in tracks.values[start:end].T] for start, end in spans])
    return np.where((changes.size > 1) & (changes > 0), changes, 1)


def _judge(
    forecasts: Forecasts, tracks: Tracks, origins: np.ndarray, floor: np.ndarray, units: np.ndarray, steps: int
) -> tuple[Blend, Report]:
    values, series = tracks.effect.applied_to(tracks.values), tracks.series[origins]
    truth = np.where(np.isfinite(forecasts.linear), tracks.ahead(values, origins), np.nan)
    first, last = origins[np.diff(series, prepend=-1) > 0], origins[np.diff(series, append=len(tracks.starts)) > 0]
    independent = float(((last - first) / tracks.horizon + 1).sum()) * values.shape[1] ** 0.5
    blend = Blend.fit(forecasts, truth, floor, units, independent)

    bands = np.empty((3, *truth.shape))
    early = np.arange(len(origins)) < len(origins) / 2
    for half in (early, ~early):
        other = Blend.fit(forecasts.select(~half), truth[~half], floor[~half], units[~half], independent / 2)
        bands[:, half] = other.quantiles(forecasts.select(half), (BAND[0], 0.5, BAND[1]))
    low, point, high = np.maximum(bands, floor)
    known = np.isfinite(truth)
    rivals = (naive(values, tracks.starts[series], origins, tracks.horizon, lag) for lag in (tracks.seasons.short, 1))
    error, seasonal, latest = (float((abs(x - truth) / units)[known].mean()) for x in (point, *rivals))
    coverage = float(((low <= truth) & (truth <= high))[known].mean())
    weights = {"xLSTM": 1 - blend.linear_share, "linear": blend.linear_share}
    scaled = values.shape[1] * len(tracks.starts) > 1
    return blend, Report(len(origins), error, seasonal, latest, coverage, scaled, weights, steps)
