"""From rows as they were recorded to series with one row a step. A frame that has been prepared stays as it is."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from recurra.errors import InputError
from recurra.tables import absent, combining, zones
from recurra.tables.absent import Rows
from recurra.tables.frames import LEFT_OUT, Roles, check_choice, in_order, is_observed, listing, moment
from recurra.tables.frequency import MAX_STRAYS, infer, of_frequency
from recurra.tables.timeline import Timeline

NEW_SERIES_VALUES = 6


@dataclass(frozen=True)
class Rules:
    """What the user said about the rows. The fields are arguments of `read_table` and of `Forecaster`."""

    freq: str | None = None
    duplicates: str | None = None
    absent: str | None = None
    tz: str | None = None

    def __post_init__(self) -> None:
        check_choice("duplicates", self.duplicates, ("sum", "mean", "last"))
        check_choice("absent", self.absent, ("zero", "gap"))
        if self.freq is not None:
            combining.offset_of(self.freq)
        if self.tz is not None:
            zones.check_zone(self.tz)


def prepare(
    frame: pd.DataFrame,
    roles: Roles,
    rules: Rules,
    notes: list[str],
    *,
    timeline: Timeline | None = None,
    exported: bool = False,
) -> pd.DataFrame:
    """Apply `rules`, decide what they leave open, and add to `notes` whatever the user should know.

    Args:
        timeline: The steps, if a fit has settled them.
        exported: The frame is a whole file. Its series then share a present, and blank rows after that are no history.
    """
    frame = _without_empty_series(one_row_a_step(frame, roles, rules, notes), roles, rules, notes)
    try:
        rows = _on_timeline(frame, rules, timeline, notes)
    except InputError:
        if not exported or rules.absent is not None:
            raise
        # The file has been read rightly, and a program may yet mend its times. A forecaster will refuse them.
        return frame.replace({name: {LEFT_OUT: np.nan} for name in roles["targets"]}).reset_index(drop=True)
    if rules.absent is None:
        absent.check_one_frequency(rows)
        zeros = absent.targets_with_zeros_left_out(rows, roles)
    else:
        zeros = roles["targets"] if rules.absent == "zero" else []
    observed = is_observed(rows.frame, roles["targets"])
    origin = int(rows.steps[observed].max())
    if (exported or zeros or rules.absent) and not roles["future"] and (ahead := rows.steps > origin).any():
        notes.append(f"left out the blank rows after {moment(rows.frame['ds'][observed].max())}")
        rows = rows.select(~ahead)
    if zeros:
        frame = absent.fill_zeros(rows, roles, origin, zeros, notes)
    else:
        shared = _shares_origin(
            rows, roles, origin, exported or rules.duplicates == "sum", rules.absent == "gap", notes
        )
        inside = rules.absent == "gap" or rules.freq is not None  # Blank rows keep the choice for the next reader.
        frame = absent.fill_blanks(rows, origin if shared else None, inside) if shared or inside else rows.frame
    frame = frame.assign(**{name: frame[name].replace(LEFT_OUT, np.nan) for name in roles["targets"]})
    _name_new_series(frame, roles, notes)
    return frame


def one_row_a_step(frame: pd.DataFrame, roles: Roles, rules: Rules, notes: list[str]) -> pd.DataFrame:
    """Apply the rules for zones, steps and duplicates. They hold for a plan, which has no targets, as well."""
    offset = None if rules.freq is None else combining.offset_of(rules.freq)
    if rules.tz is not None:
        frame = zones.localise(frame, rules.tz, notes)
    elif offset is None or isinstance(offset, offsets.Hour | offsets.Minute | offsets.Second):
        frame = combining.merge_doubled_hour(frame, roles, notes)
    if offset is not None:
        frame = combining.move_to_steps(frame, roles, offset, rules.duplicates == "sum", notes)
    return frame if rules.duplicates is None else combining.combine(frame, roles, rules.duplicates, notes)


def _without_empty_series(frame: pd.DataFrame, roles: Roles, rules: Rules, notes: list[str]) -> pd.DataFrame:
    ids = frame["unique_id"].to_numpy() if "unique_id" in frame else np.full(len(frame), "y")
    values = frame[roles["targets"]]
    has = (
        (values.notna() if rules.absent == "zero" else np.isfinite(values))
        .groupby(ids, sort=False, observed=True)
        .any()
    )
    usable = has.all(axis=1)
    if not usable.any() or not is_observed(frame, roles["targets"]).any():
        raise InputError(f"series {has.index[0]!r} has no value of {has.iloc[0].idxmin()!r} at all")
    if usable.all():
        return frame
    notes.append(f"not forecast, as they have no value of {has.all().idxmin()!r}: {listing(has.index[~usable])}")
    return frame[frame["unique_id"].isin(has.index[usable])]


def _on_timeline(frame: pd.DataFrame, rules: Rules, timeline: Timeline | None, notes: list[str]) -> Rows:
    frame, ids, series = in_order(frame)
    times = pd.Index(frame["ds"])
    if timeline is None and rules.freq is not None:
        timeline = of_frequency(combining.offset_of(rules.freq), times.max())
    timeline = timeline or infer(times, series)
    timeline.check_type(times)
    if timeline.ends_early(times):
        notes.append(f"left out the last period as unfinished: it is dated {moment(times.max())}")
        frame, ids, series = in_order(frame[times < times.max()])
        times = pd.Index(frame["ds"])
    strays = timeline.strays(times)
    if 0 < strays.mean() <= MAX_STRAYS:
        notes.append(
            f"left out as outside the usual steps ({timeline}): {listing(map(moment, times[strays].unique()), 5)}"
        )
        frame, ids, series = in_order(frame[~strays])
    return Rows(frame, ids, series, timeline.distinct_steps(pd.Index(frame["ds"]), series, ids), timeline)


def _shares_origin(rows: Rows, roles: Roles, origin: int, exported: bool, asked: bool, notes: list[str]) -> bool:
    """Whether series that end early are carried on to `origin`. Either way they are named.

    A collection of unrelated series has no common present: each of those goes on from its own end.
    """
    times, observed = rows.frame["ds"], is_observed(rows.frame, roles["targets"])
    counted = rows.timeline.unit == "count" and times.min() <= 1
    if counted and not asked:
        return False
    ends = times[observed].groupby(rows.series[observed]).max()
    present = ends.max()
    early = rows.timeline.shift(pd.Index(ends), np.ones(len(ends), int)) <= present
    if not early.any():
        return False
    shared = asked or (exported and early.mean() <= 0.5) or rows.extent(rows.steps >= origin)["count"].notna().all()
    names = listing(f"{name} ({moment(end)})" for name, end in zip(rows.ids[early], ends[early], strict=True))
    outcome = "forecast from there like the rest" if shared else 'forecast from their own ends, unless absent="gap"'
    notes.append(f"stopped before {moment(present)}, and are {outcome}: {names}")
    return bool(shared)


def _name_new_series(frame: pd.DataFrame, roles: Roles, notes: list[str]) -> None:
    if "unique_id" in frame:
        observed = pd.Series(is_observed(frame, roles["targets"]))
        counts = observed.groupby(frame["unique_id"].to_numpy(), sort=False, observed=True).sum()
        if (new := (counts <= NEW_SERIES_VALUES) & (counts < counts.max() / 2)).any():
            notes.append(f"new, with {NEW_SERIES_VALUES} values or fewer to go by: {listing(counts.index[new])}")
