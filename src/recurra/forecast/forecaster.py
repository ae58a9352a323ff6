"""The forecaster: frames in, frames out."""

import copy
import io
import math
import numbers
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import pandas as pd

from recurra import storage
from recurra.errors import InputError
from recurra.forecast import notes, saving
from recurra.forecast.bounds import natural_cap, natural_floor
from recurra.forecast.covariates import constant_ones
from recurra.forecast.model import Model, first_held_out, tuning_settings
from recurra.forecast.panel import Panel, Schema, SeriesWarning
from recurra.forecast.report import Report, naive
from recurra.tables.frames import Roles, as_list, checked, covariates_of, is_observed, listing, numbers_of
from recurra.tables.preparing import Rules, one_row_a_step, prepare
from recurra.tables.timeline import Timeline

KIND = "Forecaster"
MAX_HORIZON = 5000
MAX_LOOKBACK = 2048


class Forecaster:
    """Forecasts one series or many, `horizon` steps ahead, with a pretrained xLSTM that `fit` can adapt to them.

    A frame has the columns `unique_id` (optional for one series), `ds` (dates or numbers) and `y`, in any row order.
    Blank values are masked. Every default follows from the data, and a warning says what was filled or left out.

    Args:
        quantiles: Levels between 0 and 1 to forecast besides the median. They may be changed after fitting.
        targets: Columns to forecast jointly. The default is `y` or, without one, all columns of numbers.
        past: Covariates that are known only up to the present.
        future: Covariates that are known in advance.
        static: Covariates that are constant within a series.
        absent: What a step with no row is: "zero", as in sales lines, or "gap". Either gives all series one origin.
        freq: The step, as a pandas frequency such as "h", "D" or "MS". Each time moves to the step that holds it.
        duplicates: How to combine rows of one step: "sum" (which averages prices and covariates), "mean" or "last".
        tz: The time zone whose wall clock the series follow, such as "Europe/Berlin".
        floor, cap: Bounds on the forecast and its quantiles. They may be changed after fitting.
        season: Steps in the main season.
        lookback: Steps of history that the linear map of a fit reads.
        steps: Steps of fine-tuning, or 0 for none; `minutes` gives a time instead. Held-out windows must approve.
        device: Where the xLSTM is fine-tuned. Forecasts are made on the CPU.
        progress: Say on standard error what was understood, how training goes and how well the fit does.
    """

    def __init__(
        self,
        horizon: int,
        quantiles: Sequence[float] = (0.1, 0.9),
        *,
        targets: Sequence[str] = (),
        past: Sequence[str] = (),
        future: Sequence[str] = (),
        static: Sequence[str] = (),
        absent: str | None = None,
        freq: str | None = None,
        duplicates: str | None = None,
        tz: str | None = None,
        floor: float | None = None,
        cap: float | None = None,
        season: int | None = None,
        lookback: int | None = None,
        steps: int | None = None,
        minutes: float | None = None,
        seed: int = 0,
        device: str = "cpu",
        progress: bool = False,
    ) -> None:
        self.horizon = _whole("horizon", horizon, MAX_HORIZON)
        self.quantiles = quantiles
        self.targets, self.past, self.future, self.static = map(as_list, (targets, past, future, static))
        roles = ["unique_id", "ds", *self.targets, *self.past, *self.future, *self.static]
        if twice := [name for name in roles if roles.count(name) > 1]:
            raise InputError(f"the column {twice[0]!r} has two roles")
        self.rules = Rules(freq, duplicates, absent, tz)
        self.floor, self.cap = _bounds(floor, cap)
        self.season = None if season is None else _whole("season", season, MAX_LOOKBACK)
        self.lookback = None if lookback is None else _whole("lookback", lookback, MAX_LOOKBACK)
        self.steps, self.minutes, self.seed, self.device, self.progress = steps, minutes, seed, device, progress
        self.report: Report | None = None
        self._fitted: tuple[Model, pd.DataFrame] | None = None

    @property
    def quantiles(self) -> Sequence[float]:
        return self._quantiles

    @quantiles.setter
    def quantiles(self, levels: Sequence[float]) -> None:
        if not all(isinstance(level, numbers.Real) and 0 < float(level) < 1 for level in as_list(levels)):
            raise InputError(f"quantiles must lie between 0 and 1, such as 0.1 and 0.9, got {levels}")
        self._quantiles = tuple(sorted(set(map(float, as_list(levels)))))

    def fit(self, frame: pd.DataFrame, *, resume: bool = False) -> Self:
        """Adapt to `frame`. With `resume`, fine-tune the fitted xLSTM further instead of the pretrained one."""
        if resume:
            model = self._state()[0]
            return self._fit(model.schema, self._prepared(frame, model.schema.roles, model.schema.timeline), model)
        return self._fit(*self._read(frame))

    def predict(self, frame: pd.DataFrame | None = None, future: pd.DataFrame | None = None) -> pd.DataFrame:
        """Forecast what follows `frame`, by default the frame that was fitted. Given a frame, it needs no fit.

        Known-future covariates come from `future`, or else from rows at the end of `frame` whose targets are blank.
        The result has `unique_id`, `ds`, `forecast` (the median), and a column such as `q0.9` for each quantile.
        """
        schema, frame = self._read(frame, as_fitted=True)
        if future is not None and schema.future:
            plan = Roles(targets=[], past=[], future=list(schema.future), static=[])
            future = one_row_a_step(checked(future, plan["future"]), plan, self.rules, [])
        panel = schema.panel(frame, future, needs_future=True)
        if self._fitted is not None:
            return self._forecast(self._fitted[0], panel)
        model = Model.unfitted(schema, panel, self.season)
        self._say(notes.summary(panel, schema, model.seasons))
        if unused := [*schema.past, *schema.static]:
            _warn(f"not used without a fit: {listing(unused)}", 3)
        return self._forecast(model, panel)

    def backtest(self, frame: pd.DataFrame | None = None, windows: int = 3, step: int | None = None) -> pd.DataFrame:
        """Forecast the last `windows` windows of each series, `step` apart, as if they were still to come.

        A fresh forecaster with these settings is fitted on the rows before the first window; this one is unchanged.
        The result has `predict`'s columns, `cutoff` (the last time seen), the actual `y`, and `seasonal_naive`.
        Series that are too short are left out, with a warning.
        """
        back = self.horizon + _whole("step", step or self.horizon, 10**9) * np.arange(_whole("windows", windows, 10**4))
        whole, frame = self._read(frame)
        panel = whole.panel(frame)
        short = np.array(
            [not np.isfinite(panel.history(index)[: -back[-1]]).any(0).all() for index in range(len(panel.ids))]
        )
        if short.all():
            raise InputError(f"series {panel.ids[0]!r} is too short for {windows} windows of {self.horizon}")
        if short.any():
            _warn(
                f"not backtested, as too short for {windows} windows of {self.horizon}: {listing(panel.ids[short])}", 3
            )
            frame = frame[~frame["unique_id"].isin(panel.ids[short])]
            panel = whole.panel(frame)
        before = whole.rows_before(frame, panel.steps[panel.ends - back[-1]])
        model = copy.copy(self)._fit(Schema.infer(before, self.horizon, whole.roles), before)._state()[0]
        panel = model.schema.panel(frame)
        origins = panel.ends[:, None] - back[::-1]
        windows_ahead = [self._quantiles_after(model, panel.before(ends))[0] for ends in origins.T]
        quantiles = np.stack(windows_ahead, 2).reshape(-1, origins.size, len(whole.targets), self.horizon)
        origins = origins.ravel()
        rows, starts = origins[:, None] + np.arange(self.horizon), panel.starts[panel.series[origins]]
        columns = self._columns(quantiles) | {"y": panel.targets[rows].transpose(0, 2, 1)}
        columns["seasonal_naive"] = naive(panel.targets, starts, origins, self.horizon, model.seasons.short)
        return model.schema.long_frame(panel, rows, cutoffs=origins - 1, **columns)

    def history(self, frame: pd.DataFrame | None = None) -> pd.DataFrame:
        """The targets as they were understood: `unique_id`, `ds` and `y` for every step, with NaN in the gaps."""
        schema, frame = self._read(frame, as_fitted=True)
        panel = schema.panel(frame)
        rows = np.flatnonzero(np.arange(len(panel.series)) < panel.ends[panel.series])
        return schema.long_frame(panel, rows[:, None], y=panel.targets[rows, :, None])

    def save(self, folder: storage.PathLike) -> None:
        """Save into `folder`, together with the history that was fitted."""
        model, history = self._state()
        names = ("horizon", "quantiles", "targets", "past", "future", "static", "floor", "cap", "season", "lookback")
        arguments = {name: getattr(self, name) for name in (*names, "steps", "minutes", "seed")} | asdict(self.rules)
        config, tensors = saving.pack(model)
        config = {"arguments": arguments, **config, "report": self.report and asdict(self.report)}
        storage.write(folder, KIND, config, tensors, {"history.parquet": history.to_parquet(index=False)})

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        return cls.from_saved(storage.read(folder, KIND))

    @classmethod
    def from_saved(cls, saved: storage.Saved) -> Self:
        try:
            self, schema = cls(**saved.config["arguments"]), saving.unpack_schema(saved.config)
            history = pd.read_parquet(io.BytesIO(saved.files["history.parquet"]))
            schema.panel(history)  # Raises if they do not belong together.
            if saved.version > 1:
                self.report = Report(**saved.config["report"])
                self._fitted = saving.unpack(saved.config, saved.tensors), history
                return self
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError, OSError) as error:
            raise InputError(f"the saved forecaster is damaged: {error!r}") from error
        warnings.warn(
            "this forecaster was saved in format 1, so it is being fitted again from its settings and history, and "
            "its forecasts will differ; its folder is left as it is, so save it anew to spare the next fit",
            stacklevel=3,
        )
        return self._fit(schema, history)

    def _read(self, frame: pd.DataFrame | None, as_fitted: bool = False) -> tuple[Schema, pd.DataFrame]:
        """`frame` made ready, or else the fitted one. With `as_fitted`, a fit settles its columns and its steps."""
        if frame is None:
            model, history = self._state()
            return model.schema, history
        if as_fitted and self._fitted is not None:
            schema = self._fitted[0].schema
            return schema, self._prepared(frame, schema.roles, schema.timeline, stacklevel=5)
        roles = self._roles(frame)
        frame = self._prepared(frame, roles, stacklevel=5)
        return Schema.infer(frame, self.horizon, roles, self.rules.freq), frame

    def _roles(self, frame: pd.DataFrame) -> Roles:
        roles = Roles(targets=self.targets, past=self.past, future=self.future, static=self.static)
        taken = ["unique_id", "ds", *covariates_of(roles)]
        if not self.targets and isinstance(frame, pd.DataFrame) and "y" not in frame:
            roles["targets"] = [name for name in frame.select_dtypes("number") if name not in taken]
        roles["targets"] = targets = roles["targets"] or ["y"]
        if odd := [
            name for name in (*targets, *taken) if not isinstance(name, str) or (name in targets and name in taken)
        ]:
            raise InputError(f"the column {odd[0]!r} needs a name that is text, and only one role")
        return roles

    def _prepared(
        self, frame: pd.DataFrame, roles: Roles, timeline: Timeline | None = None, stacklevel: int = 4
    ) -> pd.DataFrame:
        frame = checked(frame, [*roles["targets"], *covariates_of(roles)])
        frame = frame.assign(**{name: numbers_of(frame[name]) for name in roles["targets"]})
        said: list[str] = []
        frame = prepare(frame, roles, self.rules, said, timeline=timeline)
        for note in said:
            _warn(note, stacklevel)
        return frame

    def _fit(self, schema: Schema, frame: pd.DataFrame, model: Model | None = None) -> Self:
        panel = schema.panel(frame)
        if constant := constant_ones(frame[is_observed(frame, schema.targets)], schema.past | schema.future):
            _warn(f"never change in the history, so their effect is unknown: {listing(constant)}")
        until = first_held_out(panel, self.horizon)
        settings = tuning_settings(panel, self.steps, self.minutes, self.seed, self.device)
        model = model or Model.unfitted(schema, panel, self.season)
        self._say(notes.summary(panel, schema, model.seasons))
        model, report = model.fitted(panel, until, settings, self.lookback, self.progress)
        self.report, self._fitted = report, (model.brought_up_to_date(panel), schema.columns_of(frame))
        self._say(str(report))
        return self

    def _forecast(self, model: Model, panel: Panel) -> pd.DataFrame:
        quantiles, typos = self._quantiles_after(model, panel)
        for note in notes.doubts(panel, model.schema, typos):
            _warn(note)
        return model.schema.long_frame(panel, panel.ends[:, None] + np.arange(self.horizon), **self._columns(quantiles))

    def _quantiles_after(self, model: Model, panel: Panel) -> tuple[np.ndarray, np.ndarray]:
        """The (levels, S, C, H) forecasts within their bounds, the median first, and which targets were typos."""
        floor, cap = _bounds(self.floor, self.cap)
        tracks = model.tracks(panel)
        quantiles = model.predict(panel, tracks, (0.5, *self.quantiles))
        if floor is None:
            quantiles = np.maximum(quantiles, natural_floor(panel, panel.ends))
        if cap is None:
            quantiles = np.minimum(quantiles, natural_cap(panel, panel.ends, model.schema.targets))
        return quantiles.clip(-np.inf if floor is None else floor, cap), tracks.typos

    def _columns(self, quantiles: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(["forecast", *(f"q{level}" for level in self.quantiles)], quantiles, strict=True))

    def _state(self) -> tuple[Model, pd.DataFrame]:
        if self._fitted is None:
            raise InputError("the forecaster has not been fitted: call fit(frame) first, or predict(frame) with no fit")
        return self._fitted

    def _say(self, text: str) -> None:
        if self.progress:
            print(text, file=sys.stderr)


def _whole(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, got {value!r}")
    return int(value)


def _bounds(floor: float | None, cap: float | None) -> tuple[float | None, float | None]:
    for name, bound in (("floor", floor), ("cap", cap)):
        if bound is not None and not (isinstance(bound, numbers.Real) and math.isfinite(bound)):
            raise InputError(f"{name}=... must be a finite number, got {bound!r}")
    if floor is not None and cap is not None and floor > cap:
        raise InputError(f"the floor, {floor:g}, lies above the cap, {cap:g}")
    return None if floor is None else float(floor), None if cap is None else float(cap)


def _warn(note: str, stacklevel: int = 4) -> None:
    warnings.warn(note, SeriesWarning, stacklevel=stacklevel)
