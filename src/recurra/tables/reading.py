"""A file as a frame for the forecaster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pandas as pd

from recurra.errors import InputError
from recurra.storage import PathLike
from recurra.tables.dates import ORDERS, fiscal_pattern, parse_times
from recurra.tables.frames import Roles, as_list, check_choice, covariates_of, is_observed, listing
from recurra.tables.identifiers import find_ids, series_names
from recurra.tables.layouts import Named
from recurra.tables.preparing import Rules, prepare
from recurra.tables.row_order import check_no_new_year, check_row_order
from recurra.tables.table import Spelling, Table
from recurra.tables.time_columns import find_time

MAX_CHANNELS = 32


class Columns(NamedTuple):
    """What each column of a table is used for."""

    time: list[str]
    id: list[str]
    roles: Roles


def read_table(
    path: PathLike,
    *,
    time: Sequence[str] = (),
    target: Sequence[str] = (),
    id: Sequence[str] = (),
    past: Sequence[str] = (),
    static: Sequence[str] = (),
    future: PathLike | None = None,
    sheet: str | None = None,
    missing: Sequence[str | float] = (),
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    freq: str | None = None,
    duplicates: str | None = None,
    absent: str | None = None,
    tz: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, gzip, Excel or Parquet file. The arguments are the options of `recurra forecast`.

    The frame has `unique_id` if the table names its series, `ds`, the targets and the covariates; the rows of a
    plan or a `future` table follow with blank targets. `attrs["roles"]` holds the matching arguments of `Forecaster`,
    and `attrs["notes"]` says what was understood. For fiscal periods, `attrs["fiscal_labels"]` is their pattern.
    """
    check_choice("decimal", decimal, (".", ","))
    check_choice("date_order", date_order, ORDERS)
    rules = Rules(freq, duplicates, absent, tz)
    missing, time, target, id, past, static = (
        list(map(str, as_list(x))) for x in (missing, time, target, id, past, static)
    )
    spelling = Spelling(missing, decimal, encoding)
    with _naming(future):
        ahead = None if future is None else Table(future, spelling, Named(time, [], []))
    with _naming(path):
        table = Table(path, spelling, Named(time, [*target, *past], [*id, *static]), sheet)
        time = [] if table.melted else time
        time, target, id, past, static = map(table.columns, (time, target, id, past, static))
        time = time or find_time(table.cells.drop(columns=[*target, *id, *past, *static]), table.kinds)
        table.drop_summaries(time)
        spelled = table.spelled_times(time) if time else None
        times = None if spelled is None else parse_times(spelled, date_order, zoned=tz is not None)
        given = Columns(time, id, Roles(targets=target, past=past, future=[], static=static))
        columns = _complete(given, table, times, ahead)
        frame = _values(table, columns, times)
    roles, notes = columns.roles, _describe(table, columns) + table.notes
    if ahead is not None:
        with _naming(future):
            rows = _future_rows(ahead, columns, table)
            if spelled is not None:  # Read with the history, a few dates are no longer ambiguous.
                both = pd.concat([spelled.astype(str), rows["ds"].astype(str)], keys=["of the history,", ""])
                both.index = [f"{line} {source}".strip(", ") for source, line in both.index]
                parsed = parse_times(both.rename(spelled.name), date_order, zoned=tz is not None)
                frame["ds"], rows["ds"] = parsed.array[: len(spelled)], parsed.array[len(spelled) :]
            frame = _with_future(frame, rows, roles)
    if not time:
        frame["ds"] = 1 + (frame.groupby("unique_id").cumcount() if columns.id else frame.index)
    frame = frame[["unique_id"] * bool(columns.id) + ["ds", *roles["targets"], *covariates_of(roles)]]
    if len(roles["targets"]) > MAX_CHANNELS:
        frame, roles["targets"] = _one_series_a_column(frame, roles["targets"]), ["y"]
    with _naming(path):
        frame = prepare(frame, roles, rules, notes, exported=True)
    frame.attrs = {"notes": notes, "roles": roles}
    if spelled is not None and freq is None and (pattern := fiscal_pattern(spelled)):
        frame.attrs["fiscal_labels"] = pattern
        notes.append("the periods are fiscal: their dates are unknown, and they stand at those of the calendar year")
    if tz is None and str(getattr(frame["ds"].dtype, "tz", "")).startswith(("UTC+", "UTC-")):
        notes.append(
            f"times keep the offset {frame['ds'].dtype.tz}; if the clocks change there, name the zone with tz=..."
        )
    return frame


@contextmanager
def _naming(path: PathLike | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _unused(table: Table, columns: Columns) -> list[str]:
    used = {*columns.time, *columns.id, *columns.roles["targets"], *covariates_of(columns.roles)}
    return [name for name in table.kinds if name not in used]


def _complete(given: Columns, table: Table, times: pd.Series | None, ahead: Table | None) -> Columns:
    """Find the columns for the uses that the user left open."""
    columns = given._replace(id=given.id or find_ids(table.cells[_unused(table, given)], table.kinds, times))
    others = [name for name in _unused(table, columns) if table.kinds[name] != "blank"]
    named = given.roles["targets"]
    if ahead is not None:
        # A flag that is blank throughout the future says that nothing is planned.
        shared = {name: ahead.kinds[own] for name in others if (own := ahead.find(name))}
        known = [name for name, kind in shared.items() if kind != "blank" or table.is_flag(name)]
    else:
        known = [] if times is None else table.find_plan(times, named, others, columns.id)
        if known:
            table.notes.append(f"the last rows have no values, and are taken as the plan for {listing(known)}")
    targets = named or table.find_targets([name for name in others if name not in known])
    columns = columns._replace(roles=given.roles | {"targets": targets, "future": known})
    if clash := {"ds", "unique_id"} & {*targets, *covariates_of(columns.roles)}:
        raise InputError(f"the column {clash.pop()!r} cannot hold values: that name is kept for times or series")
    if times is None:
        check_row_order(table.cells[_unused(table, columns)], table.kinds, [] if named else targets)
    else:
        check_no_new_year(times.rename(columns.time[0]), table.cells[columns.id])
    return columns


def _describe(table: Table, columns: Columns) -> list[str]:
    said = {
        "time": columns.time or ["the order of the rows"],
        "series": columns.id,
        "values": columns.roles["targets"],
        "covariates": covariates_of(columns.roles),
        "not used": _unused(table, columns),
    }
    return [f"{use}: {listing(names)}" for use, names in said.items() if names]


def _values(table: Table, columns: Columns, times: pd.Series | None) -> pd.DataFrame:
    targets, covariates = columns.roles["targets"], covariates_of(columns.roles)
    labels = [name for name in covariates if table.kinds[name] != "number"]
    frame = table.values([name for name in (*targets, *covariates) if name not in labels], labels)
    frame = table.mark_left_out(frame, targets)
    frame = frame.assign(unique_id=series_names(table.cells[columns.id])) if columns.id else frame
    return frame if times is None else frame.assign(ds=times.array)


def _future_rows(table: Table, columns: Columns, history: Table) -> pd.DataFrame:
    """The covariates in a table of the future, under the history's names, with times still as they are spelled."""
    known = columns.roles["future"]
    if not known:
        raise InputError("it shares no covariate with the history: a covariate needs a column in both tables")
    time = table.columns(columns.time)
    table.drop_summaries(time)
    names = dict(zip(table.columns(known), known, strict=True))
    labels = [own for own, name in names.items() if history.kinds[name] != "number"]
    rows = table.values([own for own in names if own not in labels], labels).rename(columns=names)
    if columns.id and all(map(table.find, columns.id)):
        rows["unique_id"] = series_names(table.cells[table.columns(columns.id)])
    rows = rows.set_axis(table.cells.index)
    return rows.assign(ds=table.spelled_times(time)) if time else rows


def _with_future(frame: pd.DataFrame, rows: pd.DataFrame, roles: Roles) -> pd.DataFrame:
    """The history, then the future. Where both have a time, the history holds up to its last value."""
    if "unique_id" in frame and "unique_id" not in rows:
        rows = frame[["unique_id"]].drop_duplicates().merge(rows, "cross")
    if "ds" in frame:
        times = frame["ds"].where(is_observed(frame, roles["targets"]))
        frame = frame[~(frame["ds"] > times.max())]
        ends = rows["unique_id"].map(times.groupby(frame["unique_id"]).max()) if "unique_id" in rows else times.max()
        rows = rows[~(rows["ds"] <= ends)]
    return pd.concat([frame, rows], ignore_index=True)


def _one_series_a_column(frame: pd.DataFrame, target: list[str]) -> pd.DataFrame:
    """Too many channels to forecast jointly become series that share the model."""
    rest = frame.drop(columns=target)
    prefix = rest["unique_id"] + "/" if "unique_id" in rest else ""
    return pd.concat([rest.assign(unique_id=prefix + name, y=frame[name]) for name in target], ignore_index=True)
