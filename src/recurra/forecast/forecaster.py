"""The forecaster: frames in, frames out."""

import copy
import io
import math
import numbers
import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from recurra import storage
from recurra.errors import InputError
from recurra.forecast.blend import MEMBERS, Blend
from recurra.forecast.bounds import natural_cap, natural_floor
from recurra.forecast.covariates import constant_ones
from recurra.forecast.effects import Calendar
from recurra.forecast.model import Model, Report
from recurra.forecast.panel import Panel, Schema, SeriesWarning
from recurra.forecast.plan import Plan, first_held_out, make_plan, training_settings
from recurra.forecast.traits import Traits
from recurra.tables.frames import Roles, as_list, checked, covariates_of, is_observed, listing, numbers_of
from recurra.tables.preparing import Rules, one_row_a_step, prepare
from recurra.tables.timeline import Timeline

KIND = "Forecaster"
MAX_HORIZON = 5000
MAX_LOOKBACK = 2048


class Forecaster:
    """Forecasts one series or many, `horizon` steps ahead.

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
        lookback: Steps of history that the learned parts read.
        steps: Training steps of the xLSTM, which may stop early; `minutes` gives a time instead.
        device: Where the xLSTM trains. Forecasts are made on the CPU.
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
        self._fitted: tuple[Schema, Model, pd.DataFrame] | None = None

    @property
    def quantiles(self) -> Sequence[float]:
        return self._quantiles

    @quantiles.setter
    def quantiles(self, levels: Sequence[float]) -> None:
        if not all(isinstance(level, numbers.Real) and 0 < float(level) < 1 for level in as_list(levels)):
            raise InputError(f"quantiles must lie between 0 and 1, such as 0.1 and 0.9, got {levels}")
        self._quantiles = tuple(sorted(set(map(float, as_list(levels)))))

    def fit(self, frame: pd.DataFrame, *, resume: bool = False) -> Self:
        """Learn from `frame`. With `resume`, train the fitted xLSTM further instead of starting anew."""
        if resume:
            schema, model, _ = self._state()
            # A failed or interrupted fit leaves the forecaster as it was.
            return self._fit(schema, self._prepared(frame, schema.roles, schema.timeline), copy.deepcopy(model))
        roles = self._roles(frame)
        frame = self._prepared(frame, roles)
        return self._fit(Schema.infer(frame, self.horizon, roles), frame)

    def predict(self, frame: pd.DataFrame | None = None, future: pd.DataFrame | None = None) -> pd.DataFrame:
        """Forecast what follows `frame`, by default the frame that was fitted. Nothing is refitted.

        Known-future covariates come from `future`, or else from rows at the end of `frame` whose targets are blank.
        The result has `unique_id`, `ds`, `forecast` (the median), and a column such as `q0.9` for each quantile.
        """
        schema, model, fitted = self._state()
        frame = fitted if frame is None else self._prepared(frame, schema.roles, schema.timeline)
        if future is not None and schema.future:
            plan = Roles(targets=[], past=[], future=list(schema.future), static=[])
            future = one_row_a_step(checked(future, plan["future"]), plan, self.rules, [])
        panel = schema.panel(frame, future, needs_future=True)
        result = self._forecast(schema, model, panel, panel.ends, _strangers(frame, fitted, schema.targets))
        return result.drop(columns=["cutoff", "y", "seasonal_naive"])

    def backtest(self, frame: pd.DataFrame | None = None, windows: int = 3, step: int | None = None) -> pd.DataFrame:
        """Forecast the last `windows` windows of each series, `step` apart, as if they were still to come.

        A fresh forecaster with these settings is fitted on the rows before the first window; this one is unchanged.
        The result has `predict`'s columns, `cutoff` (the last time seen), the actual `y`, and `seasonal_naive`.
        Series that are too short are left out, with a warning.
        """
        back = self.horizon + _whole("step", step or self.horizon, 10**9) * np.arange(_whole("windows", windows, 10**4))
        roles = self._state()[0].roles if frame is None else self._roles(frame)
        frame = self._state()[2] if frame is None else self._prepared(frame, roles)
        whole = Schema.infer(frame, self.horizon, roles)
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
        schema, model, _ = copy.copy(self)._fit(Schema.infer(before, self.horizon, roles), before)._state()
        return self._forecast(schema, model, schema.panel(frame), (panel.ends[:, None] - back[::-1]).ravel())

    def history(self, frame: pd.DataFrame | None = None) -> pd.DataFrame:
        """The targets as they were understood: `unique_id`, `ds` and `y` for every step, with NaN in the gaps."""
        schema, _, fitted = self._state()
        panel = schema.panel(fitted if frame is None else self._prepared(frame, schema.roles, schema.timeline))
        rows = np.flatnonzero(np.arange(len(panel.series)) < panel.ends[panel.series])
        return schema.long_frame(panel, rows[:, None], y=panel.targets[rows, :, None])

    def save(self, folder: storage.PathLike) -> None:
        """Save into `folder`, together with the history that was fitted."""
        schema, model, history = self._state()
        names = ("horizon", "quantiles", "targets", "past", "future", "static", "floor", "cap", "season", "lookback")
        config = {
            "arguments": {name: getattr(self, name) for name in (*names, "steps", "minutes", "seed")}
            | asdict(self.rules),
            "schema": asdict(schema),
            "plan": asdict(model.plan),
            "report": self.report and asdict(self.report),
            "series": list(model.traits),
        }
        traits = Traits(*map(np.stack, zip(*model.traits.values(), strict=True)))
        tensors = {f"network.{name}": tensor for name, tensor in model.network.state_dict().items()}
        for group, arrays in (("traits", traits._asdict()), ("blend", model.blend._asdict())):
            tensors |= {f"{group}.{name}": torch.tensor(array) for name, array in arrays.items()}
        storage.write(folder, KIND, config, tensors, {"history.parquet": history.to_parquet(index=False)})

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        return cls.from_saved(storage.read(folder, KIND))

    @classmethod
    def from_saved(cls, saved: storage.Saved) -> Self:
        def group(prefix: str) -> dict[str, Any]:
            return {name.removeprefix(prefix): x for name, x in saved.tensors.items() if name.startswith(prefix)}

        try:
            config = saved.config
            self = cls(**config["arguments"])
            schema = Schema(**config["schema"] | {"timeline": Timeline(**config["schema"]["timeline"])})
            plan = Plan(**config["plan"] | {"calendar": Calendar(**config["plan"]["calendar"])})
            history = pd.read_parquet(io.BytesIO(saved.files["history.parquet"]))
            model = Model(plan, schema.panel(history), self.seed)
            model.network.load_state_dict(group("network."))
            model.blend = Blend(**{name: x.numpy() for name, x in group("blend.").items()})
            traits = Traits(**{name: x.numpy() for name, x in group("traits.").items()})
            model.traits = {name: traits.of_series(index) for index, name in enumerate(config["series"])}
            self.report, self._fitted = Report(**config["report"]), (schema, model, history)
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError, OSError) as error:
            raise InputError(f"the saved forecaster is damaged: {error!r}") from error
        return self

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

    def _prepared(self, frame: pd.DataFrame, roles: Roles, timeline: Timeline | None = None) -> pd.DataFrame:
        frame = checked(frame, [*roles["targets"], *covariates_of(roles)])
        frame = frame.assign(**{name: numbers_of(frame[name]) for name in roles["targets"]})
        notes: list[str] = []
        frame = prepare(frame, roles, self.rules, notes, timeline=timeline)
        for note in notes:
            _warn(note)
        return frame

    def _fit(self, schema: Schema, frame: pd.DataFrame, model: Model | None = None) -> Self:
        panel = schema.panel(frame)
        if constant := constant_ones(frame[is_observed(frame, schema.targets)], schema.past | schema.future):
            _warn(f"never change in the history, so their effect is unknown: {listing(constant)}")
        until = first_held_out(panel, self.horizon)
        if model is None:
            plan = make_plan(panel, schema.timeline, self.horizon, self.season, self.lookback)
            model = Model(plan, panel, self.seed)
        settings = training_settings(panel, self.steps, self.minutes, self.seed, self.device)
        self._say(_describe(panel, schema, model.plan))
        report = model.fit(panel, until, settings, self.progress)
        model.fit_closed_form(panel, panel.ends)  # The held-out rows have done their work, and are the most recent.
        self.report, self._fitted = report, (schema, model, schema.columns_of(frame))
        self._say(str(report))
        return self

    def _forecast(
        self, schema: Schema, model: Model, panel: Panel, origins: np.ndarray, strangers: Collection[str] = ()
    ) -> pd.DataFrame:
        floor, cap = _bounds(self.floor, self.cap)
        forecasts, members = model.predict(panel, origins, (0.5, *self.quantiles), strangers)
        forecasts = forecasts if floor is not None else np.maximum(forecasts, natural_floor(panel, origins))
        forecasts = forecasts if cap is not None else np.minimum(forecasts, natural_cap(panel, origins, schema.targets))
        forecasts = forecasts.clip(-np.inf if floor is None else floor, cap)
        rows = origins[:, None] + np.arange(self.horizon)
        columns = dict(zip(["forecast", *(f"q{level}" for level in self.quantiles)], forecasts, strict=True))
        columns["y"] = panel.targets[rows].transpose(0, 2, 1)
        columns["seasonal_naive"] = members.forecasts[MEMBERS.index("seasonal naive")]
        return schema.long_frame(panel, rows, cutoffs=origins - 1, **columns)

    def _state(self) -> tuple[Schema, Model, pd.DataFrame]:
        if self._fitted is None:
            raise InputError("the forecaster has not been fitted: call fit(frame) first")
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


def _strangers(frame: pd.DataFrame, fitted: pd.DataFrame, targets: list[str]) -> set[str]:
    """The series whose values are mostly not those fitted under the same name and times.

    They are other series, or undated ones whose rows are now counted from another start.
    """
    if frame is fitted:
        return set()

    def values(rows: pd.DataFrame) -> pd.DataFrame:
        ids = rows["unique_id"].astype(str) if "unique_id" in rows else "y"
        return pd.DataFrame({"unique_id": ids, "ds": rows["ds"], "y": rows[targets[0]]}).dropna()

    both = values(frame).merge(values(fitted), on=["unique_id", "ds"])
    agreement = pd.Series(np.isclose(both["y_x"], both["y_y"], rtol=1e-3, atol=0)).groupby(both["unique_id"]).mean()
    return set(agreement.index[agreement < 0.5])


def _warn(note: str, stacklevel: int = 4) -> None:
    warnings.warn(note, SeriesWarning, stacklevel=stacklevel)


def _describe(panel: Panel, schema: Schema, plan: Plan) -> str:
    channels, cells = len(schema.targets), int((panel.ends - panel.starts).sum()) * len(schema.targets)
    gaps = cells - int(np.isfinite(panel.targets).sum())
    first, last = pd.Series([panel.times[panel.starts].min(), panel.times[panel.ends - 1].max()]).astype(str)
    trailing = bool(np.isnan(panel.targets[panel.ends - 1]).all())
    cycles = [f"{cycle} steps" for cycle in plan.calendar.cycles] + ["a year"] * bool(plan.calendar.year)
    return (
        f"{len(panel.ids) * channels:,} series, {schema.timeline}, from {first} to {last}\n"
        f"gaps: {f'{gaps:,} of {cells:,} values are blank or absent, and are masked' if gaps else 'none'}\n"
        + "the series end in blanks: the forecast starts after their last row\n" * trailing
        + f"seasons looked for: {', '.join(cycles) or 'none'}; look-back: {plan.lookback} steps"
    )
