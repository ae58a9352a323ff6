"""Frames as arrays: every series laid on one timeline, end to end, with NaN where nothing was observed."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.forecast.covariates import Code, check_labels, code_of, encode
from recurra.tables import zones
from recurra.tables.combining import offset_of
from recurra.tables.frames import MAX_VALUES, Roles, checked, covariates_of, in_order, is_observed, numbers_of
from recurra.tables.frequency import infer, of_frequency
from recurra.tables.timeline import Timeline


class SeriesWarning(UserWarning):
    """Says what a forecaster made of a frame: rows that it filled or left out, and series that are new or stopped."""


@dataclass
class Panel:
    """S series in N rows. Each series is followed by `horizon` rows that hold only what is known in advance."""

    ids: pd.Index  # (S,)
    named: bool  # Whether the frame gave those ids.
    starts: np.ndarray  # (S,) first row
    ends: np.ndarray  # (S,) first row of the future
    series: np.ndarray  # (N,) which series a row belongs to
    times: pd.Index  # (N,)
    steps: np.ndarray  # (N,)
    wall_steps: np.ndarray  # (N,) the same as the wall clock counts them, for finding a row's place in a cycle
    targets: np.ndarray  # (N, C)
    past: np.ndarray  # (N, P) covariates, standardised like the next two
    future: np.ndarray  # (N, F)
    static: np.ndarray  # (S, K)

    def history(self, series: int) -> np.ndarray:
        return self.targets[self.starts[series] : self.ends[series]]

    def before(self, ends: np.ndarray) -> "Panel":
        """The panel as it was known before each series' row in `ends`."""
        later = (np.arange(len(self.series)) >= ends[self.series])[:, None]
        targets, past = (np.where(later, np.nan, table) for table in (self.targets, self.past))
        return replace(self, ends=ends, targets=targets, past=past)


@dataclass(frozen=True)
class Schema:
    """How a forecaster reads frames."""

    timeline: Timeline
    horizon: int
    targets: list[str]
    past: dict[str, Code]
    future: dict[str, Code]
    static: dict[str, Code]

    @classmethod
    def infer(cls, frame: pd.DataFrame, horizon: int, roles: Roles, freq: str | None = None) -> "Schema":
        """`freq` gives the step where every series is a single row."""
        frame, _, series = _sorted(frame, [*roles["targets"], *covariates_of(roles)])
        history = frame[is_observed(frame, roles["targets"])]
        past, static = (
            {name: code_of(frame[name], False) for name in names} for names in (roles["past"], roles["static"])
        )
        future = {name: code_of(history[name], True) for name in roles["future"]}
        times = pd.Index(frame["ds"])
        single = len(times) == series[-1] + 1
        timeline = of_frequency(offset_of(freq), times.max()) if freq and single else infer(times, series)
        return cls(timeline, horizon, roles["targets"], past, future, static)

    @property
    def roles(self) -> Roles:
        return Roles(targets=self.targets, past=list(self.past), future=list(self.future), static=list(self.static))

    @property
    def columns(self) -> list[str]:
        return [*self.targets, *self.past, *self.future, *self.static]

    def columns_of(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A copy of what is read from `frame`, in types that can be saved."""
        frame = _sorted(frame, self.columns)[0]
        codes = self.past | self.future | self.static
        kept = {name: frame[name] for name in ("unique_id", "ds") if name in frame}
        for name in self.columns:
            labelled = "labels" in codes.get(name, ())
            kept[name] = frame[name].astype(str).where(frame[name].notna()) if labelled else numbers_of(frame[name])
        return pd.DataFrame({name: pd.Series(column).array for name, column in kept.items()}, copy=True)

    def rows_before(self, frame: pd.DataFrame, steps: np.ndarray) -> pd.DataFrame:
        """The rows of each series that come before its step in `steps`."""
        frame, _, series = _sorted(frame, self.columns)
        return frame[self.timeline.steps(pd.Index(frame["ds"])) < steps[series]]

    def long_frame(
        self, panel: Panel, rows: np.ndarray, cutoffs: np.ndarray | None = None, **columns: np.ndarray
    ) -> pd.DataFrame:
        """Values (B, C, T) for the rows (B, T) as a frame. Several targets become series named `id/target`."""
        window, channel, step = np.indices((len(rows), len(self.targets), rows.shape[1])).reshape(3, -1)
        track = panel.series[rows[window, 0]] * len(self.targets) + channel
        if not panel.named or (len(panel.ids) == 1 and len(self.targets) > 1):
            names = pd.Index(self.targets)
        elif len(self.targets) > 1:
            names = pd.Index([f"{name}/{target}" for name in panel.ids for target in self.targets])
        else:
            names = panel.ids
        table = {"unique_id": names[track], "ds": panel.times[rows[window, step]]}
        table |= {} if cutoffs is None else {"cutoff": panel.times[cutoffs[window]]}
        table |= {name: values.ravel() for name, values in columns.items()}
        return pd.DataFrame(table).iloc[np.argsort(track, kind="stable")].reset_index(drop=True)

    def panel(self, frame: pd.DataFrame, future: pd.DataFrame | None = None, needs_future: bool = False) -> Panel:
        """Lay out `frame`. Known-future covariates come from `future`, or else from rows after the last targets."""
        frame, ids, series = _sorted(frame, self.columns)
        targets = np.column_stack([numbers_of(frame[name]) for name in self.targets])
        if self.future:
            ahead = _rows_ahead(frame["ds"], series, np.isfinite(targets).any(1))
            future = frame[ahead] if future is None and ahead.any() else future
            frame, series, targets = frame[~ahead], series[~ahead], targets[~ahead]
        elif future is not None:
            raise InputError("this forecaster has no known-future covariates; name them in Forecaster(future=[...])")
        times = pd.Index(frame["ds"])
        steps = self._steps(times, series, ids)
        last = np.flatnonzero(np.diff(series, append=-1))
        first_step, last_step = steps[np.r_[0, last[:-1] + 1]], steps[last]
        sizes = last_step - first_step + 1 + self.horizon
        self._check_size(sizes, times, steps, series)
        starts = np.cumsum(sizes) - sizes
        owner = np.repeat(np.arange(len(ids)), sizes)
        all_steps = np.arange(len(owner)) - (starts - first_step)[owner]

        def spread(values: np.ndarray) -> np.ndarray:
            table = np.full((len(owner), values.shape[1]), np.nan)
            table[(starts - first_step)[series] + steps] = values
            return table

        all_times = self.timeline.shift(times[last][owner], all_steps - last_step[owner])
        panel = Panel(
            ids=ids,
            named="unique_id" in frame,
            starts=starts,
            ends=starts + sizes - self.horizon,
            series=owner,
            times=all_times,
            steps=all_steps,
            wall_steps=self.timeline.wall_steps(all_times, all_steps),
            targets=spread(targets),
            past=spread(encode(frame, self.past)),
            future=spread(encode(frame, self.future)),
            static=np.nan_to_num(encode(_static(frame[list(self.static)], series), self.static)),
        )
        if needs_future and self.future:
            if future is None:
                raise InputError(f"give {', '.join(self.future)} for the next {self.horizon} steps with future=...")
            self._add_future(panel, future)
        return panel

    def _steps(self, times: pd.Index, series: np.ndarray, ids: pd.Index) -> np.ndarray:
        steps = self.timeline.distinct_steps(times, series, ids)
        gaps = np.where(series[1:] == series[:-1], np.diff(steps), -1)
        if (gaps > 0).sum() >= 5 and not (gaps == 1).any():
            raise InputError(f"these times are further apart than the forecaster's, which are {self.timeline}")
        return steps

    def _check_size(self, sizes: np.ndarray, times: pd.Index, steps: np.ndarray, series: np.ndarray) -> None:
        if sizes.sum() - self.horizon * len(sizes) > 20 * len(steps):
            row = int(np.where(series[1:] == series[:-1], np.diff(steps), 0).argmax())
            raise InputError(
                f"over 95% of the steps ({self.timeline}) have no row; the longest gap runs from {times[row]} to "
                f"{times[row + 1]}: mend that date, or choose a longer step with freq=..."
            )
        if (count := sizes.sum() * (len(self.targets) + len(self.past) + len(self.future))) > MAX_VALUES:
            raise InputError(f"history and horizon hold {count:,} values, over the limit of {MAX_VALUES:,}")

    def _add_future(self, panel: Panel, future: pd.DataFrame) -> None:
        """Rows without a unique_id hold for every series."""
        shared = not panel.named or "unique_id" not in future
        future, ids, series = _sorted(future, list(self.future))
        steps = self._steps(pd.Index(future["ds"]), series, ids)
        rows = (panel.ends[:, None] + np.arange(self.horizon)).ravel()
        owners = (
            np.zeros_like(rows) if shared else ids.astype(str).get_indexer(panel.ids.astype(str))[panel.series[rows]]
        )
        found = pd.MultiIndex.from_arrays([series, steps]).get_indexer(
            pd.MultiIndex.from_arrays([owners, panel.steps[rows]])
        )
        absent = found < 0
        lacking = absent.copy()
        if absent.any() and zones.are_skipped(panel.times[rows[absent]].unique()):
            lacking[:] = False
            note = f"the future lacks {panel.times[rows[absent][0]]}, as if the clocks skip it; tz=... leaves it out"
            warnings.warn(note, SeriesWarning, stacklevel=4)
        # Nobody plans for a series that has stopped.
        stopped = ~(abs(panel.targets[panel.ends - 1]) > 0).any(1) & absent.reshape(-1, self.horizon).all(1)
        lacking &= ~np.repeat(stopped, self.horizon) | stopped.all()
        # On business days an absent row may be a holiday, so there a few are masked like any other blank.
        allowed = 0.4 if self.timeline.unit == "clock" and self.timeline.slots else 0
        if (short := lacking.reshape(-1, self.horizon).mean(1) > allowed).any():
            row = rows[lacking & np.repeat(short, self.horizon)][0]
            raise InputError(
                f"the future covariates have no row for series {panel.ids[panel.series[row]]!r} at {panel.times[row]}; "
                f"{', '.join(self.future)} must cover the {self.horizon} steps after its history"
            )
        check_labels(future.iloc[found[~absent]], self.future)
        panel.future[rows[~absent]] = encode(future, self.future)[found[~absent]]


def _sorted(frame: pd.DataFrame, columns: list[str]) -> tuple[pd.DataFrame, pd.Index, np.ndarray]:
    return in_order(checked(frame, columns))


def _rows_ahead(times: pd.Series, series: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The rows that are a plan: those after the last value of all, if the series end together, or else of their own."""
    present, ends = times[observed].max(), times.groupby(series).max()
    if ((ends == present) | (ends == ends.max())).all():
        return (times > present).to_numpy()
    return pd.Series(~observed)[::-1].groupby(series[::-1]).cummin()[::-1].to_numpy()


def _static(columns: pd.DataFrame, series: np.ndarray) -> pd.DataFrame:
    groups = columns.groupby(series)
    for name in columns:
        if groups[name].nunique().max() > 1:
            raise InputError(f"the static covariate {name!r} changes within a series; make it a past or future one")
    return groups.first()
