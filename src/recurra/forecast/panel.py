"""Frames as arrays: every series laid on one timeline, end to end, with NaN where nothing was observed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.forecast.timeline import Timeline, infer

MAX_VALUES = 20_000_000
MAX_LABELS = 32  # Rarer labels of a text covariate share one code.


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
    targets: np.ndarray  # (N, C)
    past: np.ndarray  # (N, P) covariates, standardised like the next two
    future: np.ndarray  # (N, F)
    static: np.ndarray  # (S, K)

    def history(self, series: int) -> np.ndarray:
        return self.targets[self.starts[series] : self.ends[series]]


@dataclass(frozen=True)
class Schema:
    """How a forecaster reads frames. A covariate's code is its mean and spread, or the labels that it takes."""

    timeline: Timeline
    horizon: int
    targets: list[str]
    past: dict[str, Any]
    future: dict[str, Any]
    static: dict[str, Any]

    @classmethod
    def infer(cls, frame: pd.DataFrame, horizon: int, targets: list[str], **covariates: list[str]) -> "Schema":
        taken = ["unique_id", "ds", *(name for names in covariates.values() for name in names)]
        if not targets and isinstance(frame, pd.DataFrame) and "y" not in frame:
            targets = [name for name in frame.select_dtypes("number") if name not in taken]
        targets = targets or ["y"]
        if odd := [
            name for name in (*targets, *taken) if not isinstance(name, str) or (name in targets and name in taken)
        ]:
            raise InputError(f"the column {odd[0]!r} needs a name that is text, and only one role")
        frame, _, series = _sorted(frame, [*targets, *taken[2:]])
        codes = {role: {name: _code(frame[name]) for name in names} for role, names in covariates.items()}
        return cls(infer(pd.Index(frame["ds"]), series), horizon, targets, **codes)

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
            kept[name] = frame[name].astype(str).where(frame[name].notna()) if labelled else _numbers(frame[name])
        return pd.DataFrame({name: pd.Series(column).array for name, column in kept.items()}, copy=True)

    def rows_before(self, frame: pd.DataFrame, steps: np.ndarray) -> pd.DataFrame:
        """The rows of each series that come before its step in `steps`."""
        frame, _, series = _sorted(frame, [])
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
        targets = np.column_stack([_numbers(frame[name]) for name in self.targets])
        for name, seen in zip(self.targets, np.isfinite(targets).T, strict=True):
            if (empty := np.bincount(series[seen], minlength=len(ids)) == 0).any():
                raise InputError(f"series {ids[empty][0]!r} has no value of {name!r} at all")
        if self.future:
            ahead = pd.Series(np.isnan(targets).all(1))[::-1].groupby(series[::-1]).cummin()[::-1].to_numpy()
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

        panel = Panel(
            ids=ids,
            named="unique_id" in frame,
            starts=starts,
            ends=starts + sizes - self.horizon,
            series=owner,
            times=self.timeline.shift(times[last][owner], all_steps - last_step[owner]),
            steps=all_steps,
            targets=spread(targets),
            past=spread(_encode(frame, self.past)),
            future=spread(_encode(frame, self.future)),
            static=np.nan_to_num(_encode(_static(frame[list(self.static)], series), self.static)),
        )
        if needs_future and self.future:
            if future is None:
                raise InputError(
                    f"give {', '.join(self.future)} for the next {self.horizon} steps (future=, or --future)"
                )
            self._add_future(panel, future)
        return panel

    def _steps(self, times: pd.Index, series: np.ndarray, ids: pd.Index) -> np.ndarray:
        dated, zoned = isinstance(times, pd.DatetimeIndex), getattr(times, "tz", None) is not None
        if dated == (self.timeline.unit == "count") or zoned != (self.timeline.zone is not None):
            raise InputError(f"ds is of type {times.dtype}, unlike the times that the forecaster was fitted on")
        steps = self.timeline.steps(times)
        gaps = np.where(series[1:] == series[:-1], np.diff(steps), -1)
        if (gaps == 0).any():
            row = int((gaps == 0).argmax()) + 1
            raise InputError(
                f"duplicate timestamps: series {ids[series[row]]!r} has two rows for {times[row]} ({self.timeline}); "
                "name the column that tells series apart (--id), or combine the rows (--duplicates sum, mean or last)"
            )
        if (gaps > 0).sum() >= 5 and not (gaps == 1).any():
            raise InputError(f"these times are further apart than the forecaster's, which are {self.timeline}")
        return steps

    def _check_size(self, sizes: np.ndarray, times: pd.Index, steps: np.ndarray, series: np.ndarray) -> None:
        if sizes.sum() - self.horizon * len(sizes) > 20 * len(steps):
            row = int(np.where(series[1:] == series[:-1], np.diff(steps), 0).argmax())
            raise InputError(
                f"over 95% of the steps ({self.timeline}) have no row; the longest gap runs from {times[row]} to "
                f"{times[row + 1]}: mend that date, or choose a longer step with --freq"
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
        # On business days an absent row may be a holiday, so there a few are masked like any other blank.
        if (short := absent.reshape(-1, self.horizon).mean(1) > (0.4 if self.timeline.slots else 0)).any():
            row = rows[absent & np.repeat(short, self.horizon)][0]
            raise InputError(
                f"the future covariates have no row for series {panel.ids[panel.series[row]]!r} at {panel.times[row]}; "
                f"they must cover the {self.horizon} steps after its history"
            )
        panel.future[rows[~absent]] = _encode(future, self.future)[found[~absent]]


def as_list(items: Any) -> list[Any]:
    """One name or number may stand for a list of one."""
    return [items] if isinstance(items, str | int | float) else list(items)


def _sorted(frame: pd.DataFrame, columns: list[str]) -> tuple[pd.DataFrame, pd.Index, np.ndarray]:
    """Check a frame and sort it by series and time. Also gives the ids, and each row's index among them."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"expected a pandas DataFrame with the columns unique_id, ds and y, got {type(frame).__name__}"
        )
    if absent := [name for name in ("ds", *columns) if list(frame.columns).count(name) != 1]:
        raise InputError(f"the frame needs exactly one column {absent[0]!r}; it has {list(frame.columns)}")
    if frame.empty:
        raise InputError("the frame has no rows")
    if len(frame) > MAX_VALUES:
        raise InputError(f"the frame has {len(frame):,} rows, over the limit of {MAX_VALUES:,} values")
    series, ids = pd.factorize(frame["unique_id"] if "unique_id" in frame else pd.Series("y", index=frame.index))
    times = _times(frame["ds"])
    if (blank := (series < 0) | times.isna().to_numpy()).any():
        raise InputError(f"row {frame.index[blank][0]} has no ds or no unique_id")
    order = np.lexsort((times.rank(method="dense"), series))
    return frame.assign(ds=times).iloc[order], pd.Index(ids), series[order]


def _times(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if pd.api.types.is_datetime64_any_dtype(column) or pd.api.types.is_numeric_dtype(column):
        return column
    from recurra.forecast.tables.dates import parse_times

    return parse_times(column.map(str, na_action="ignore").fillna(""))


def _numbers(column: pd.Series) -> np.ndarray:
    try:
        values = pd.to_numeric(column).to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"column {column.name!r} must hold numbers: {error}") from error
    if (abs(values) > 1e100).any():
        raise InputError(f"column {column.name!r} holds {values[abs(values) > 1e100][0]}; mark unknown values as NaN")
    return values


def _code(column: pd.Series) -> dict[str, Any]:
    if column.isna().all():
        raise InputError(f"the covariate {column.name!r} has no value at all")
    if not pd.api.types.is_numeric_dtype(column.dropna().infer_objects()):
        return {"labels": column.dropna().astype(str).value_counts().index[:MAX_LABELS].tolist()}
    values = _numbers(column)
    return {"mean": float(np.nanmean(values)), "spread": float(np.nanstd(values)) or 1.0}


def _encode(frame: pd.DataFrame, codes: dict[str, Any]) -> np.ndarray:
    columns = [np.empty((len(frame), 0))]
    for name, code in codes.items():
        if "labels" in code:
            found = pd.Index(code["labels"]).get_indexer(frame[name].astype(str))
            flags = found[:, None] == np.arange(len(code["labels"]))
            columns.append(np.where(frame[name].isna().to_numpy()[:, None], np.nan, flags))
        else:
            columns.append((_numbers(frame[name])[:, None] - code["mean"]) / code["spread"])
    return np.hstack(columns)


def _static(columns: pd.DataFrame, series: np.ndarray) -> pd.DataFrame:
    groups = columns.groupby(series)
    for name in columns:
        if groups[name].nunique().max() > 1:
            raise InputError(f"the static covariate {name!r} changes within a series; make it a past or future one")
    return groups.first()
