"""A table of named columns, and what can be told about them from their cells."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype as is_text

from recurra.errors import InputError
from recurra.forecast.panel import as_list
from recurra.forecast.tables import numbers
from recurra.forecast.tables.cells import read_cells
from recurra.forecast.tables.header import TOTAL, find_table, kind_of_cell, kind_of_column
from recurra.forecast.tables.time_columns import join_time
from recurra.storage import PathLike

ID_NAME = r"(?i)(.*[\W_])?(id|series|symbol|ticker|sku|item|store|shop|product|station|sensor|site|region|country)"


class Spelling(NamedTuple):
    """What the user said about how cells are written."""

    missing: list[str]
    decimal: str | None
    encoding: str | None


class Table:
    """Named columns of cells, indexed by their lines in the file."""

    def __init__(self, path: PathLike, spelling: Spelling, sheet: str | None = None) -> None:
        self.spelling = spelling
        self.notes: list[str] = []
        grid, self.separator, named = read_cells(Path(path).expanduser(), sheet, spelling.encoding, spelling.decimal)
        cells = grid if named else find_table(grid, self.notes)
        if cells.empty:
            raise InputError("there are no rows of data")
        self.cells = cells.apply(
            lambda column: column.mask(column.isin(spelling.missing), "NA") if is_text(column) else column
        )
        self.kinds = {name: kind_of_column(column) for name, column in self.cells.items()}

    def find(self, name: str) -> str | None:
        """The column of that name, in any letter case."""
        folded = {column.casefold(): column for column in self.kinds}
        return name if name in self.kinds else folded.get(name.strip().casefold())

    def columns(self, wanted: Sequence[str]) -> list[str]:
        """The columns that a user means, by name or by position from 1."""
        by_position = {str(position + 1): column for position, column in enumerate(self.kinds)}
        found = []
        for name in map(str, as_list(wanted)):
            if (column := self.find(name) or by_position.get(name)) is None:
                raise InputError(f"there is no column {name!r}; the columns are {listing(list(self.kinds), 30)}")
            found.append(column)
        return list(dict.fromkeys(found))

    def drop_summaries(self, time: list[str]) -> None:
        """Leave out totals and footnotes: rows that have no time of their own."""
        cells = self.cells.loc[:, [is_text(column) for _, column in self.cells.items()]]
        values = [name for name in cells if self.kinds[name] == "number" and name not in time]
        if not values or (time and time[0] not in cells):
            return
        drop = np.zeros(len(cells), bool)
        if time:
            when = cells[time[0]]
            untimed = (~when.str.contains(r"\d") | when.str.fullmatch(TOTAL)).to_numpy()
            totals = cells[untimed].apply(lambda column: column.str.fullmatch(TOTAL)).any(axis=1)
            drop[untimed] = totals | cells.loc[untimed, values].apply(numbers.is_blank).all(axis=1)
        for position in range(len(cells) - 1, max(len(cells) - 30, 0), -1):
            row = cells.iloc[position]
            if time and kind_of_cell(row[time[0]]) == self.kinds[time[0]]:
                break
            prose = bool(time) or len(row.iloc[0]) > 12
            footnote = prose and all(kind_of_cell(cell) != "number" for cell in row[values])
            if not (drop[position] or footnote or row.str.fullmatch(TOTAL).any() or self._is_sum(position, values[0])):
                break
            drop[position] = True
        if drop.all():
            raise InputError("there are no rows of data")
        if drop.any():
            self.notes.append(f"left out as totals or notes: line {listing(list(map(str, cells.index[drop])))}")
            self.cells = self.cells[~drop]

    def _is_sum(self, position: int, name: str) -> bool:
        if position < 5:
            return False
        try:
            column = numbers.parse_numbers(self.cells[[name]].iloc[: position + 1], None, ".")[0].iloc[:, 0]
        except InputError:
            return False
        above = column.iloc[:-1]
        return bool(np.isclose(column.iloc[-1], above.sum(), rtol=1e-4) and abs(above.sum()) > 2 * above.abs().max())

    def spelled_times(self, time: list[str]) -> pd.Series:
        text = join_time(self.cells[time], self.kinds)
        if (blank := numbers.is_blank(text)).any():
            raise InputError(f"line {blank.idxmax()} has no time in column {time[0]!r}")
        return text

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

    def find_targets(self, names: list[str]) -> list[str]:
        numeric = [name for name in names if self.kinds[name] == "number"]
        if not numeric:
            raise InputError(
                f"no column of numbers is left to forecast; the columns are {listing(list(self.kinds), 30)}"
            )
        if "y" in numeric and "ds" in self.kinds:
            return ["y"]
        return [name for name in numeric if not self._is_bookkeeping(name)] or numeric

    def _is_bookkeeping(self, name: str) -> bool:
        """Whether a column only numbers the rows or repeats a part of the date."""
        if name.lower() in ("year", "quarter", "month", "week", "day", "weekday", "hour"):
            return True
        column = self.cells[name]
        return (pd.to_numeric(column[:50], errors="coerce").diff()[1:].abs() == 1).all() and column.is_unique

    def values(self, numeric: list[str], labels: list[str]) -> pd.DataFrame:
        """Those columns as numbers and as text, with NaN for whatever is missing."""
        frame, mark = numbers.parse_numbers(self.cells[numeric], self.spelling.decimal, self._usual_decimal(numeric))
        if mark == ",":
            self.notes.append("decimal comma")
        markers = pd.Series(self.spelling.missing, dtype=str)
        codes = pd.to_numeric(markers.str.replace(",", "."), errors="coerce").dropna().tolist()
        if markers.empty and (codes := sorted({code for name in frame if (code := numbers.sentinel(frame[name]))})):
            self.notes.append(
                f"took {listing([f'{code:g}' for code in codes])} to mean missing (--missing overrides this)"
            )
        return frame.mask(frame.isin(codes)).join(self.cells[labels]).reset_index(drop=True)

    def _usual_decimal(self, numeric: list[str]) -> str | None:
        """A point, unless something hints at a decimal comma: semicolons, dates like 31.12.2024, unquoted commas."""
        if self.separator in (None, ";"):
            return None if self.separator else "."
        dotted = self.cells.iloc[0].str.match(r"\d\d?\.\d\d?\.\d").any()
        commas = self.separator != "," and any(self.cells[name].str.contains(",").any() for name in numeric)
        return None if dotted or commas else "."

    def series_names(self, ids: list[str]) -> pd.Series:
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
        return names.reset_index(drop=True)


def listing(names: list[str], most: int = 14) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
