"""Several rows for one step: moving times to a longer step, and making one row of them."""

import re

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from recurra.errors import InputError
from recurra.tables import zones
from recurra.tables.frames import LEFT_OUT, Roles, is_observed, keys_of, listing, moment
from recurra.tables.frequency import infer

RATE_NAME = r"(?i)price|preis|prix|precio|prezzo|%|percent|(?<![a-z])(rate|ratio|pct|avg|average|temp(erature)?)\b"


def is_rate(name: str) -> bool:
    """Whether a column is named like a price or another quantity that does not add up."""
    return bool(re.search(RATE_NAME, name.replace("_", " "))) and not re.search("(?i)total|extended|gesamt", name)


def amounts_of(roles: Roles) -> list[str]:
    """The targets that add up. A lone one does whatever its name, if the user asks for its sum."""
    return [name for name in roles["targets"] if not is_rate(name)] or roles["targets"]


def offset_of(frequency: str) -> offsets.BaseOffset:
    try:
        offset = pd.tseries.frequencies.to_offset(frequency)
    except (TypeError, ValueError):
        offset = None
    if offset is None or offset.n < 1:
        raise InputError(f"{frequency!r} is no frequency; try one such as 15min, h, D, B, W, MS, QS or YS")
    return offset


def merge_doubled_hour(frame: pd.DataFrame, roles: Roles, notes: list[str]) -> pd.DataFrame:
    """Average the hour that local times repeat in autumn, if no other time repeats. A sum would double it."""
    if not pd.api.types.is_datetime64_dtype(frame["ds"]):
        return frame
    twice = pd.DatetimeIndex(frame["ds"][frame.duplicated(keys_of(frame))].unique())
    if twice.empty or not zones.are_doubled(twice):
        return frame
    notes.append(f"averaged the two rows for {twice[0]}, when the clocks went back; tz=... keeps both")
    return combine(frame, roles, "mean", [])


def move_to_steps(
    frame: pd.DataFrame, roles: Roles, offset: offsets.BaseOffset, summed: bool, notes: list[str]
) -> pd.DataFrame:
    """Move each time to the step that holds it. A sum needs the whole step, so an unfinished one is left out."""
    if not pd.api.types.is_datetime64_any_dtype(frame["ds"]):
        raise InputError("freq=... needs a column of dates")
    distinct = pd.DatetimeIndex(frame["ds"].unique()).sort_values()
    steps = pd.Series(_containing(distinct, offset), index=distinct)
    frame = frame.iloc[np.argsort(distinct.get_indexer(frame["ds"]), kind="stable")]
    moved = frame.assign(ds=steps[frame["ds"]].array)
    seen = pd.DatetimeIndex(frame["ds"][is_observed(frame, roles["targets"])].unique()) if summed else distinct[:0]
    if steps[seen].nunique() < 3:
        return moved
    for end, time, unfinished in zip(("first", "last"), seen[[0, -1]], _unfinished(steps[seen], offset), strict=True):
        if unfinished:
            reach = f"the rows {'begin' if end == 'first' else 'end'} at {moment(time)}"
            notes.append(f"left out the {end} period, {moment(steps[time])}, as unfinished: {reach}")
            inside = (moved["ds"] == steps[time]).to_numpy()
            if end == "last" and roles["future"]:  # Its covariates are the beginning of the plan.
                moved.loc[inside, roles["targets"]] = np.nan
            else:
                moved = moved[~inside]
    return moved


def combine(frame: pd.DataFrame, roles: Roles, how: str, notes: list[str]) -> pd.DataFrame:
    """One row for each series and time. "sum" adds amounts, and averages prices and covariates."""
    keys, targets = keys_of(frame), roles["targets"]
    if not frame.duplicated(keys).any():
        return frame
    left_out = frame[targets] == LEFT_OUT
    groups = frame.assign(**frame[targets].mask(left_out)).groupby(keys, sort=False, observed=True)
    combined = groups.last()
    numeric = [name for name in combined.select_dtypes(["number", "bool"]) if name not in roles["static"]]
    summed = amounts_of(roles) if how == "sum" else []
    averaged = [name for name in numeric if name not in summed] if how != "last" else []
    combined = combined.assign(**groups[summed].sum(min_count=1), **groups[averaged].mean())
    left_out = left_out.groupby(groups.ngroup().to_numpy()).any().to_numpy()
    combined = combined.assign(**combined[targets].mask(combined[targets].isna() & left_out, LEFT_OUT))
    exception = f", but {listing(averaged)} by their mean" if summed and averaged else ""
    notes.append(f"combined {len(frame):,} rows into {len(combined):,} by their {how}{exception}")
    return combined.reset_index()


def _containing(times: pd.DatetimeIndex, offset: offsets.BaseOffset) -> pd.DatetimeIndex:
    """The step that holds each of these sorted times."""
    groups = pd.Series(0, index=times).groupby(pd.Grouper(freq=offset))
    return groups.size().index[groups.ngroup().to_numpy()]


def _unfinished(steps: pd.Series, offset: offsets.BaseOffset) -> tuple[bool, bool]:
    """Whether the times in the index begin late in their first step, and whether they end early in their last."""
    times, labels = steps.index, pd.DatetimeIndex(steps.unique())
    # pandas names weeks and month ends by their last day, and all other steps by their beginning.
    by_end = pd.Grouper(freq=offset).closed == "right"
    starts = labels - offset + offsets.Day() if by_end else labels
    ends = labels + offsets.Day() if by_end else labels + offset
    try:
        own = infer(times, np.zeros(len(times)))
        kept = times[~own.strays(times)]
        regular = len(kept) > 0.9 * np.ptp(own.steps(kept))
    except InputError:
        regular = False
    if regular:
        before, after = own.shift(kept[[0, -1]], np.array([-1, 1]))
        return before >= starts[0], after < ends[-1]
    # Times that come at random leave some slack at the ends of every step. An unfinished one has much more.
    reach = pd.Series(times).groupby(steps.array).agg(["min", "max"])
    slacks = (pd.Series(reach["min"].array - starts), pd.Series(ends - reach["max"].array))
    chance = max((ends[0] - starts[0]) / 50, 3 * (times[-1] - times[0]) / len(times))
    late, early = (slack > max(1.25 * slack[1:-1].quantile(0.9), chance) for slack in slacks)
    return late.iloc[0], early.iloc[-1]
