"""Steps that have no row. An export of sales leaves out the days with no sale; a sensor leaves out what it missed."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables.combining import amounts_of
from recurra.tables.frames import LEFT_OUT, MAX_VALUES, Roles, covariates_of, listing, moment
from recurra.tables.timeline import Timeline

SMALL_COUNT = 2  # A series that often sells this few also has days with none.
MANY_ABSENT = 0.2  # Below this share of a series' steps, what they are taken for matters little.
STEADY_CHANGE = 0.2  # A series that moves by less than this share of its level does not drop to 0 and back.
CHANCE = 0.001  # A silence less likely than this shows that a series had not begun, or has stopped.


class Rows(NamedTuple):
    """A frame in the order of series and time, on its timeline."""

    frame: pd.DataFrame
    ids: pd.Index
    series: np.ndarray
    steps: np.ndarray
    timeline: Timeline

    def select(self, keep: np.ndarray) -> "Rows":
        present, series = np.unique(self.series[keep], return_inverse=True)
        return Rows(self.frame[keep].reset_index(drop=True), self.ids[present], series, self.steps[keep], self.timeline)

    def extent(self, among: np.ndarray) -> pd.DataFrame:
        """The "min" and "max" step and the "count" of the rows `among`, for every series."""
        steps = pd.Series(self.steps[among]).groupby(self.series[among])
        return steps.agg(["min", "max", "count"]).reindex(range(len(self.ids)))


def check_one_frequency(rows: Rows) -> None:
    """Refuse a series that keeps to a longer step than the rest, as each of its values covers several of theirs."""
    within = np.diff(rows.series) == 0
    gaps = pd.Series(np.diff(rows.steps)[within])
    owner = rows.series[1:][within]
    usual, count = gaps.groupby(owner).median(), gaps.groupby(owner).size()
    even = (gaps / usual[owner].to_numpy()).between(0.75, 1.3).groupby(owner).mean() >= 0.9
    coarse = even & (usual >= 3)
    # Among slow movers a few even gaps come by chance.
    coarse &= count >= (4 if (even | coarse).all() else 12)
    if coarse.any() and not coarse.all():
        raise InputError(
            f"the series have different frequencies: {rows.ids[coarse.idxmax()]!r} has a row every "
            f"{usual[coarse.idxmax()]:g} steps of the others ({rows.timeline}); forecast it apart, or bring all to "
            'one step with freq=... and duplicates=...; if its values are of single steps, give absent="zero" or "gap"'
        )


def targets_with_zeros_left_out(rows: Rows, roles: Roles) -> list[str]:
    """The targets whose values show that an absent step means 0. Where it well might, the user is asked."""
    verdicts = {name: _verdict(rows, name) for name in amounts_of(roles)}
    zeros = [name for name, verdict in verdicts.items() if verdict == "zero"]
    if not zeros and (doubtful := [name for name, verdict in verdicts.items() if verdict == "doubt"]):
        raise InputError(
            f"many steps ({rows.timeline}) have no value of {doubtful[0]!r}, and hardly any has a 0; give "
            'absent="zero" if they are steps with no sale, or absent="gap" if their values are unknown'
        )
    return zeros


def fill_zeros(rows: Rows, roles: Roles, origin: int, cells: list[str], notes: list[str]) -> pd.DataFrame:
    """Give every series a 0 at each absent step up to `origin`, and the targets in `cells` one where LEFT_OUT.

    The zeros begin with the table, except in a series that sells too often for so long a silence: that one is new.
    """
    amounts, first = amounts_of(roles), rows.steps.min()
    begins, stopped = {}, np.zeros(len(rows.ids), bool)
    for name in amounts:
        extent = rows.extent(np.isfinite(rows.frame[name].to_numpy()))
        new = ((origin - extent["min"] + 1) / (origin - first + 1)) ** extent["count"] < CHANCE
        begins[name] = begin = extent["min"].where(new, first).to_numpy(np.int64)
        stopped |= (((extent["max"] - begin + 1) / (origin - begin + 1)) ** extent["count"] < CHANCE).to_numpy()
    full, added = _with_rows(rows, np.min(list(begins.values()), 0), np.full(len(rows.ids), origin))
    frame, count = full.frame, 0
    for name, begin in begins.items():
        empty = added | ((frame[name] == LEFT_OUT).to_numpy() & (name in cells))
        empty &= (full.steps >= begin[full.series]) & (full.steps <= origin)
        frame[name] = frame[name].mask(empty, 0.0)
        count += int(empty.sum())
    for name in (*covariates_of(roles), *(name for name in roles["targets"] if name not in amounts)):
        frame[name] = _carried(frame[name], full.series, added)
    if count:
        notes.append(f'took {count:,} absent values to be 0 (absent="gap" takes them to be unknown)')
    if stopped.any() and len(rows.ids) > 1:
        notes.append(f"seem to have stopped, and are 0 since: {listing(rows.ids[stopped])}")
    return frame


def fill_blanks(rows: Rows, origin: int | None, inside: bool) -> pd.DataFrame:
    """Add blank rows from the end of each series up to `origin`, and with `inside` in its gaps too."""
    extent = rows.extent(np.ones(len(rows.steps), bool) if origin is None else rows.steps <= origin)
    last = extent["max"].to_numpy(np.int64)
    first = extent["min"].to_numpy(np.int64) if inside else last
    return _with_rows(rows, first, last if origin is None else np.full(len(last), origin))[0].frame


def _verdict(rows: Rows, name: str) -> str:
    """What the absent steps of one target are: "zero", "gap", or in "doubt"."""
    values = rows.frame[name].to_numpy()
    seen = np.isfinite(values)
    written = values != LEFT_OUT
    series, values = rows.series[written], pd.Series(values[written])
    same = np.r_[False, np.diff(series) == 0]
    skipped = pd.Series(np.where(same, np.diff(rows.steps[written], prepend=0) - 1, 0))
    absent = skipped.groupby(series).sum()
    # An export that writes its zeros does not leave them out, and what is often negative is no sale.
    if not absent.any() or (values == 0).sum() > 0.1 * absent.sum() or (values < 0).sum() > 0.1 * seen.sum():
        return "gap"

    def share(condition: pd.Series) -> pd.Series:
        return condition.groupby(series).sum() / values.groupby(series).count()

    runs, count = (skipped > 0).groupby(series).sum(), values.groupby(series).size()
    scattered = runs >= 0.05 * count  # An outage is one long run.
    small = (share(values % 1 == 0) == 1) & (share(values <= SMALL_COUNT) >= 0.1) & (share(values == 1) > 0)
    if absent[small & scattered].sum() > 0.5 * absent.sum() and runs.sum() >= 3:
        return "zero"
    change = values.diff().abs().where(same).groupby(series).median() / values.groupby(series).median()
    steady = (change < STEADY_CHANGE) & (values.groupby(series).nunique() > np.minimum(count / 2, 10))
    in_cents = share((values * 100 - (values * 100).round()).abs() < 1e-6) == 1
    doubtful = (absent >= MANY_ABSENT * (absent + count)) & scattered & in_cents & ~steady
    return "doubt" if absent[doubtful].sum() > 0.25 * absent.sum() and runs[doubtful].sum() >= 3 else "gap"


def _with_rows(rows: Rows, first: np.ndarray, last: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Add blank rows, so that each series has all steps from its `first` to its `last`. Also says which are new."""
    sizes = last - first + 1
    _check_size(rows, int(sizes.sum()))
    series = np.repeat(np.arange(len(sizes)), sizes)
    steps = np.arange(len(series)) - (np.cumsum(sizes) - sizes - first)[series]
    span, base = max(steps.max(), rows.steps.max()) - rows.steps.min() + 1, rows.steps.min()
    new = ~np.isin(series * span + steps - base, rows.series * span + rows.steps - base)
    series, steps = series[new], steps[new]
    latest = np.flatnonzero(np.diff(rows.series, append=-1))[series]
    blanks = pd.DataFrame({"ds": rows.timeline.shift(pd.Index(rows.frame["ds"])[latest], steps - rows.steps[latest])})
    blanks = blanks.assign(unique_id=rows.ids[series]) if "unique_id" in rows.frame else blanks
    frame = pd.concat([rows.frame, blanks], ignore_index=True) if len(blanks) else rows.frame
    series, steps = np.r_[rows.series, series], np.r_[rows.steps, steps]
    order = np.lexsort((steps, series))
    full = Rows(frame.iloc[order].reset_index(drop=True), rows.ids, series[order], steps[order], rows.timeline)
    return full, order >= len(rows.frame)


def _check_size(rows: Rows, count: int) -> None:
    steps, places = np.unique(rows.steps, return_index=True)
    if len(steps) >= 10 and (gaps := np.diff(steps)).max() > 0.8 * gaps.sum():
        start, end = map(moment, rows.frame["ds"].iloc[places[gaps.argmax() :][:2]])
        raise InputError(f"no series has a row between {start} and {end}, which is most of the table: mend that date")
    if count > MAX_VALUES:
        raise InputError(
            f"with their absent steps ({rows.timeline}) the series have {count:,} values, over the limit of "
            f"{MAX_VALUES:,}; choose a longer step with freq=..."
        )


def _carried(column: pd.Series, series: np.ndarray, added: np.ndarray) -> pd.Series:
    """Fill a covariate in added rows, where a blank would give away that nothing was sold.

    A value that a series has most of the time, such as no promotion, holds there too; any other goes on as it was.
    """
    own = pd.Series(np.where(added, np.nan, np.arange(len(column))))
    nearest = own.groupby(series).ffill().groupby(series).bfill()
    given = pd.DataFrame({"series": series, "code": pd.factorize(column)[0]})[~added]
    share = given.groupby(["series", "code"]).transform("size") / given.groupby("series").transform("size")
    usual = own.where(share.reindex(own.index) > 0.5).groupby(series).transform("first")
    return column.iloc[own.fillna(usual).fillna(nearest).to_numpy(int)].set_axis(column.index)
