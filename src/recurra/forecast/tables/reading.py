"""A file as a frame for the forecaster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pandas as pd

from recurra.errors import InputError
from recurra.forecast.panel import as_list
from recurra.forecast.tables.dates import ORDERS, parse_times
from recurra.forecast.tables.table import Spelling, Table, listing
from recurra.forecast.tables.time_columns import find_time
from recurra.forecast.timeline import regular
from recurra.storage import PathLike

MAX_CHANNELS = 32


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
) -> pd.DataFrame:
    """Read a CSV, TSV, gzip, Excel or Parquet file. The arguments are the options of `recurra forecast`.

    The frame has `unique_id` if the table names its series, `ds`, the targets and the covariates; the rows of a
    `future` table follow with blank targets. `attrs["roles"]` holds the matching arguments of `Forecaster`, and
    `attrs["notes"]` says what was understood.
    """
    _check_choice("--decimal", decimal, (".", ","))
    _check_choice("--date-order", date_order, ORDERS)
    _check_choice("--duplicates", duplicates, ("sum", "mean", "last"))
    spelling = Spelling(list(map(str, as_list(missing))), decimal, encoding)
    with _naming(future):
        ahead = None if future is None else Table(future, spelling)
    with _naming(path):
        table = Table(path, spelling, sheet)
        time, target, id, past, static = map(table.columns, (time, target, id, past, static))
        taken = [*target, *id, *past, *static]
        time = time or find_time(table.cells.drop(columns=taken), table.kinds)
        table.drop_summaries(time)
        spelled = table.spelled_times(time) if time else None
        times = None if spelled is None else parse_times(spelled, date_order)
        id = id or table.find_ids(times, exclude=[*time, *taken])
        others = [name for name in table.kinds if name not in (*time, *taken, *id) and table.kinds[name] != "blank"]
        known = [name for name in others if ahead and ahead.kinds.get(ahead.find(name) or "", "blank") != "blank"]
        target = target or table.find_targets([name for name in others if name not in known])
        covariates = [*past, *known, *static]
        if clash := {"ds", "unique_id"} & {*target, *covariates}:
            raise InputError(f"the column {clash.pop()!r} cannot hold values: that name is kept for times or series")
        labels = [name for name in covariates if table.kinds[name] != "number"]
        frame = table.values([name for name in (*target, *covariates) if name not in labels], labels)
        frame = frame.assign(unique_id=table.series_names(id)) if id else frame
        frame = frame if times is None else frame.assign(ds=times.array)
    if ahead is not None:
        with _naming(future):
            rows = _future_rows(ahead, time, id, known, labels)
            if spelled is not None:  # Read with the history, a few dates are no longer ambiguous.
                both = pd.concat([spelled.astype(str), rows["ds"].astype(str)], keys=["of the history,", ""])
                both.index = [f"{line} {source}".strip(", ") for source, line in both.index]
                rows["ds"] = parse_times(both, date_order).array[len(spelled) :]
            shared = id and "unique_id" not in rows
            frame = pd.concat([frame, frame[["unique_id"]].drop_duplicates().merge(rows, "cross") if shared else rows])
    frame = frame.reset_index(drop=True)
    if not time:
        frame["ds"] = 1 + (frame.groupby("unique_id").cumcount() if id else frame.index)
    frame = _combine(frame[["unique_id"] * bool(id) + ["ds", *target, *covariates]], freq, duplicates, table.notes)

    said = {"time": time or ["the order of the rows"], "series": id, "values": target, "covariates": covariates}
    said["not used"] = [name for name in others if name not in (*target, *known)]
    notes = [f"{role}: {listing(names)}" for role, names in said.items() if names] + table.notes
    if len(target) > MAX_CHANNELS:
        frame, target = _one_series_a_column(frame, target), ["y"]
    frame.attrs = {"notes": notes, "roles": {"targets": target, "past": past, "future": known, "static": static}}
    return frame


def _check_choice(option: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{option} must be {' or '.join(map(repr, choices))}, got {value!r}")


@contextmanager
def _naming(path: PathLike | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _future_rows(table: Table, time: list[str], id: list[str], known: list[str], labels: list[str]) -> pd.DataFrame:
    """The covariates in a table of the future, under the history's names, with times still as they are spelled."""
    if not known:
        raise InputError("it shares no covariate with the history: a covariate needs a column in both tables")
    own_time = table.columns(time)
    table.drop_summaries(own_time)
    names = dict(zip(table.columns(known), known, strict=True))
    text = [own for own, name in names.items() if name in labels]
    rows = table.values([own for own in names if own not in text], text).rename(columns=names)
    if id and all(map(table.find, id)):
        rows["unique_id"] = table.series_names(table.columns(id))
    rows = rows.set_axis(table.cells.index)
    return rows.assign(ds=table.spelled_times(own_time)) if time else rows


def _combine(frame: pd.DataFrame, frequency: str | None, duplicates: str | None, notes: list[str]) -> pd.DataFrame:
    if frequency is not None:
        if not pd.api.types.is_datetime64_any_dtype(frame["ds"]):
            raise InputError("--freq needs a column of dates")
        frame = frame.sort_values("ds", kind="stable")
        frame = frame.assign(ds=regular(pd.DatetimeIndex(frame["ds"]), frequency))
    keys = [name for name in ("unique_id", "ds") if name in frame]
    if duplicates is None or not frame.duplicated(keys).any():
        return frame
    groups = frame.groupby(keys, sort=False)
    combined = groups.last()
    numeric = combined.select_dtypes("number").columns
    combined[numeric] = groups[numeric].agg(duplicates).where(groups[numeric].count() > 0)
    notes.append(f"combined {len(frame):,} rows into {len(combined):,} by their {duplicates}")
    return combined.reset_index()


def _one_series_a_column(frame: pd.DataFrame, target: list[str]) -> pd.DataFrame:
    """Too many channels to forecast jointly become series that share the model."""
    rest = frame.drop(columns=target)
    prefix = rest["unique_id"] + "/" if "unique_id" in rest else ""
    return pd.concat([rest.assign(unique_id=prefix + name, y=frame[name]) for name in target], ignore_index=True)
