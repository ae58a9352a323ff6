"""What a table means: which columns give the time, the series and the values."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.forecast.panel import as_list
from recurra.forecast.tables import dates, numbers
from recurra.forecast.tables.cells import read_cells
from recurra.forecast.tables.header import TOTAL, find_table, kind_of_cell, kind_of_column
from recurra.forecast.tables.time_columns import find_time, join_time
from recurra.forecast.timeline import regular

MAX_CHANNELS = 32
ID_NAME = r"(?i)(.*[\W_])?(id|series|symbol|ticker|sku|item|store|product|station|sensor|site|region|country|code)"
COMBINATIONS = ("sum", "mean", "last")


def read_table(
    path: str | os.PathLike[str],
    *,
    time: Sequence[str] = (),
    target: Sequence[str] = (),
    id: Sequence[str] = (),
    covariates: Sequence[str] = (),
    sheet: str | None = None,
    missing: Sequence[str | float] = (),
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    frequency: str | None = None,
    duplicates: str | None = None,
    keep_text: bool = False,
) -> pd.DataFrame:
    """Read a CSV, TSV, gzip, Excel or Parquet file as a frame for `Forecaster`.

    The frame has `ds`, `unique_id` if the table names its series, the targets and the covariates.
    `frame.attrs["notes"]` says what was understood. The arguments are the options of `recurra forecast`;
    `keep_text` keeps every column of labels too, as a table of future covariates needs.
    """
    for option, value, choices in (
        ("--decimal", decimal, (".", ",")),
        ("--date-order", date_order, dates.ORDERS),
        ("--duplicates", duplicates, COMBINATIONS),
    ):
        if value is not None and value not in choices:
            raise InputError(f"{option} must be {' or '.join(map(repr, choices))}, got {value!r}")
    notes: list[str] = []
    try:
        cells = read_cells(Path(path).expanduser(), sheet, encoding, decimal)
        table = cells.grid if cells.named else find_table(cells.grid, notes)
        table = Table(table, [str(marker) for marker in as_list(missing)], notes)
        time, target, id, covariates = (table.columns(names) for names in (time, target, id, covariates))
        taken = [*target, *id, *covariates]
        time = time or find_time(table.cells.drop(columns=taken), table.kinds)
        table.drop_summaries(time)
        times = table.times(time, date_order)
        id = id or table.find_ids(times, exclude=[*time, *taken])
        others = [name for name in table.kinds if name not in (*time, *taken, *id)]
        if keep_text:
            covariates = [*covariates, *(name for name in others if table.kinds[name] == "text")]
        target = target or table.find_targets(others, required=not keep_text)
        numeric = [*target, *(name for name in covariates if table.kinds[name] == "number")]
        # A semicolon or a date such as 31.12.2024 hints at a decimal comma, but does not prove it.
        dotted = any(re.match(r"\d\d?\.\d\d?\.\d", str(table.cells[name].iloc[0])) for name in time)
        doubtful = cells.separator == ";" or (cells.separator is not None and dotted)
        frame = table.frame(times, id, numeric, covariates, decimal, None if doubtful else ".", cells.separator)
        frame = _combine(frame, frequency, duplicates, notes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    roles = {"time": time or ["the order of the rows"], "series": id, "values": target, "covariates": covariates}
    roles["not used"] = [name for name in others if name not in (*target, *covariates) and table.kinds[name] != "blank"]
    notes[:0] = [f"{role}: {_listing(names)}" for role, names in roles.items() if names]
    if len(target) > MAX_CHANNELS and not keep_text:
        frame = _one_series_a_column(frame, target)
    frame.attrs = {"notes": notes, "covariates": covariates}
    return frame


class Table:
    """Named columns of cells, indexed by their lines in the file."""

    def __init__(self, cells: pd.DataFrame, markers: list[str], notes: list[str]) -> None:
        if cells.empty:
            raise InputError("there are no rows of data")
        self.cells, self.markers, self.notes = cells.mask(cells.isin(markers), "NA"), markers, notes
        self.kinds = {name: kind_of_column(column) for name, column in self.cells.items()}

    def columns(self, wanted: Sequence[str]) -> list[str]:
        """The columns that a user means, by name in any letter case, or by position from 1."""
        found = []
        for name in map(str, as_list(wanted)):
            folded = {column.casefold(): column for column in self.kinds}
            by_position = {str(position + 1): column for position, column in enumerate(self.kinds)}
            column = name if name in self.kinds else folded.get(name.strip().casefold()) or by_position.get(name)
            if column is None:
                raise InputError(f"there is no column {name!r}; the columns are {_listing(list(self.kinds), 30)}")
            found.append(column)
        return list(dict.fromkeys(found))

    def drop_summaries(self, time: list[str]) -> None:
        """Leave out totals and footnotes: rows that have no time of their own."""
        cells = self.cells
        text = [name for name in cells if pd.api.types.is_string_dtype(cells[name])]
        values = [name for name in text if self.kinds[name] == "number" and name not in time]
        if not text or (time and time[0] not in text):
            return
        drop = np.zeros(len(cells), bool)
        if time:
            untimed = ~cells[time[0]].str.contains(r"\d") if self.kinds[time[0]] != "text" else cells[time[0]] == ""
            rows = cells.loc[(untimed | cells[time[0]].str.fullmatch(TOTAL)).to_numpy(), text]
            totals = rows.apply(lambda column: column.str.fullmatch(TOTAL)).any(axis=1).to_numpy(bool)
            empty = rows[values].apply(numbers.is_blank).all(axis=1).to_numpy(bool) & (len(values) > 0)
            drop[(untimed | cells[time[0]].str.fullmatch(TOTAL)).to_numpy()] = totals | empty
        for position in range(len(cells) - 1, max(len(cells) - 30, 0), -1):
            row = cells.iloc[position]
            if time and kind_of_cell(row[time[0]]) == self.kinds[time[0]] and not drop[position]:
                break
            kinds = {kind_of_cell(row[name]) for name in values}
            footnote = bool(values) and "number" not in kinds and (bool(time) or len(row[values[0]]) > 12)
            if not (
                drop[position] or footnote or row[text].str.fullmatch(TOTAL).any() or self._is_sum(position, values)
            ):
                break
            drop[position] = True
        if drop.any():
            self.notes.append(
                f"left out as totals or notes: line {_listing([str(line) for line in cells.index[drop].unique()])}"
            )
            self.cells = cells[~drop]
        if self.cells.empty:
            raise InputError("there are no rows of data")

    def _is_sum(self, position: int, values: list[str]) -> bool:
        if position < 5 or not values:
            return False
        try:
            column = numbers.parse_numbers(self.cells[values[:1]].iloc[: position + 1], None, ".")[0].iloc[:, 0]
        except InputError:
            return False
        above = column.iloc[:-1]
        return bool(np.isclose(column.iloc[-1], above.sum(), rtol=1e-4) and abs(above.sum()) > 2 * above.abs().max())

    def times(self, time: list[str], order: str | None) -> pd.Series | None:
        if not time:
            return None
        text = join_time(self.cells[time], self.kinds)
        if numbers.is_blank(text).any():
            raise InputError(f"line {numbers.is_blank(text).idxmax()} has no time in column {time[0]!r}")
        return dates.parse_times(text, order) if pd.api.types.is_string_dtype(text) else text

    def find_ids(self, times: pd.Series | None, exclude: list[str]) -> list[str]:
        """The columns that tell series apart, which are those that explain why times repeat."""
        cells = self.cells.drop(columns=exclude).reset_index(drop=True)
        if "unique_id" in cells:
            return ["unique_id"]
        filled = [name for name in cells if self.kinds[name] == "text" or re.fullmatch(ID_NAME, name)]
        labels = [
            name for name in filled if (cells[name] != "").mean() > 0.9 and cells[name].nunique() <= len(cells) / 2
        ]
        named = [name for name in labels if re.fullmatch(ID_NAME, name)]
        if times is None:
            return (
                named
                or [name for name in labels if (cells[name] != cells[name].shift()).sum() == cells[name].nunique()][:1]
            )
        when = times.reset_index(drop=True)
        if when.duplicated().mean() < 0.1:
            return [name for name in named if (cells[name] != cells[name].shift()).sum() == cells[name].nunique()][:1]
        most = when.value_counts().max()
        codes = [name for name in cells if name not in labels and 1 < cells[name].nunique() <= most]
        choices = [*([name] for name in (*named, *labels)), named, labels, *([name] for name in codes[:20])]
        for choice in filter(None, choices):
            if pd.concat([cells[choice], when.rename(0)], axis=1).duplicated().mean() < 0.02:
                return choice
        return named or labels[:1]

    def find_targets(self, names: list[str], required: bool) -> list[str]:
        numeric = [name for name in names if self.kinds[name] == "number"]
        if "y" in numeric and required and ("ds" in self.kinds or len(numeric) == 1):
            return ["y"]
        values = [name for name in numeric if not self._is_bookkeeping(name)] or numeric
        if required and not values:
            raise InputError(
                f"no column of numbers is left to forecast; the columns are {_listing(list(self.kinds), 30)}"
            )
        return values if required else numeric

    def _is_bookkeeping(self, name: str) -> bool:
        """Whether a column only numbers the rows or repeats a part of the date."""
        if name.lower() in ("year", "quarter", "month", "week", "day", "weekday", "hour"):
            return True
        column = self.cells[name]
        return (pd.to_numeric(column[:50], errors="coerce").diff()[1:].abs() == 1).all() and column.is_unique

    def frame(
        self,
        times: pd.Series | None,
        ids: list[str],
        numeric: list[str],
        covariates: list[str],
        decimal: str | None,
        usual_decimal: str | None,
        separator: str | None,
    ) -> pd.DataFrame:
        cells = self.cells
        if clash := {"ds", "unique_id"} & {*numeric, *covariates}:
            raise InputError(f"the column {clash.pop()!r} cannot hold values: that name is kept for times or series")
        tabbed = separator == "\t" and any(cells[name].str.contains(",").any() for name in numeric)
        frame, mark = numbers.parse_numbers(cells[numeric], decimal, None if tabbed else usual_decimal)
        if mark == ",":
            self.notes.append("decimal comma")
        codes = (
            pd.to_numeric(pd.Series(self.markers, dtype=str).str.replace(",", "."), errors="coerce").dropna().tolist()
        )
        if not self.markers and (codes := sorted({code for name in frame if (code := numbers.sentinel(frame[name]))})):
            self.notes.append(
                f"took {_listing([f'{code:g}' for code in codes])} to mean missing (--missing overrides this)"
            )
        frame = frame.mask(frame.isin(codes))
        for name in covariates:
            if name not in numeric:
                frame[name] = cells[name].mask(numbers.is_blank(cells[name]) & (cells[name] != ""))
        if ids:
            frame.insert(0, "unique_id", self._series_names(ids))
        if times is None:
            times = (frame.groupby("unique_id").cumcount() if ids else pd.Series(range(len(frame)))) + 1
        frame.insert(len(ids[:1]), "ds", times.array)
        return frame.reset_index(drop=True)

    def _series_names(self, ids: list[str]) -> pd.Series:
        columns = [self.cells[name].astype(str).str.normalize("NFC") for name in ids]
        for column in columns:
            if (column == "").any():
                raise InputError(f"line {(column == '').idxmax()} has no name in column {column.name!r}")
        names = columns[0].str.cat(columns[1:], sep="/") if len(ids) > 1 else columns[0]
        counts = names.value_counts()
        folded = counts.index.str.normalize("NFKC").str.casefold().str.strip(". ")
        if (slips := folded.duplicated() & (counts < counts.max() / 4)).any():
            slip = counts.index[slips][0]
            usual = counts.index[folded == folded[slips][0]][0]
            raise InputError(
                f"line {(names == slip).idxmax()}: {slip!r} looks like another spelling of the series {usual!r}"
            )
        return names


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


def _listing(names: list[str], most: int = 14) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
