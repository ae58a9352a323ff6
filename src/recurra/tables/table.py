"""A table of named columns, and what can be told about them from their cells."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype as is_text

from recurra.errors import InputError
from recurra.storage import PathLike
from recurra.tables import layouts, numbers
from recurra.tables.cells import read_cells
from recurra.tables.frames import LEFT_OUT, listing
from recurra.tables.header import SUBTOTAL, TOTAL, find_table, kind_of_cell, kind_of_column
from recurra.tables.identifiers import DOCUMENT_NUMBER, ID_NAME
from recurra.tables.time_columns import PART_NAME, join_time

DATE_PART = PART_NAME.format("year|quarter|month|week|day|weekday|hour")
COUNTER_NAME = r"(?i)(column|unnamed:?) \d+|row.*|index|idx|id|no\.?|nr|n|#"
PLANNED_NAME = r"(?i).*(promo|price|preis|prix|precio|discount|offer|campaign|holiday|event|budget|plan\b|temp).*"


class Spelling(NamedTuple):
    """What the user said about how cells are written."""

    missing: list[str]
    decimal: str | None
    encoding: str | None


class Table:
    """Named columns of cells, indexed by their lines in the file."""

    def __init__(self, path: PathLike, spelling: Spelling, named: layouts.Named, sheet: str | None = None) -> None:
        self.spelling = spelling
        self.notes: list[str] = []
        cells, self.separator, headed = read_cells(Path(path).expanduser(), sheet, spelling.encoding, spelling.decimal)
        rows = layouts.header_as_row(cells) if headed else cells[(cells != "").any(axis=1)]
        if rows is not None and len(rows) < 2:
            raise InputError("there are no rows of data")
        long = None if rows is None else layouts.melt(rows, named, self.notes)
        self.melted = long is not None
        if long is not None:
            cells = long
        elif not headed:
            body = find_table(cells, [*named.time, *named.values, *named.labels], self.notes)
            cells = layouts.fill_down(body, self.notes)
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
        for name in wanted:
            if (column := self.find(name) or by_position.get(name)) is None:
                raise InputError(f"there is no column {name!r}; the columns are {listing(self.kinds, 30)}")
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
            untimed = (~when.str.contains(r"\d") | when.str.fullmatch(f"{TOTAL}|{SUBTOTAL}")).to_numpy()
            totals = cells[untimed].apply(lambda column: column.str.fullmatch(f"{TOTAL}|{SUBTOTAL}")).any(axis=1)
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
            self.notes.append(f"left out as totals or notes: line {listing(cells.index[drop])}")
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

    def find_plan(self, times: pd.Series, targets: list[str], others: list[str], ids: list[str]) -> list[str]:
        """The columns that go on after the last of the targets, and so are known in advance.

        With no `targets` named, a column that goes on may as well be a series that is reported sooner. Then only
        labels, flags and columns that are named like a plan count.
        """
        others = [name for name in others if self.kinds[name] in ("number", "text") and not self._is_bookkeeping(name)]
        likely = [
            name
            for name in others
            if self.kinds[name] == "text" or self.is_flag(name) or re.fullmatch(PLANNED_NAME, name)
        ]
        values = targets or [name for name in others if name not in likely]
        if not values or not (likely or targets):
            return []
        observed = ~self.cells[values].apply(numbers.is_blank).all(axis=1).to_numpy()
        ahead = (times > times[observed].max()).to_numpy()
        candidates = others if targets and times[ahead].nunique() > 2 else likely
        going_on = [name for name in candidates if not numbers.is_blank(self.cells[name][ahead]).all()]
        return [name for name in going_on if self._varies(name, ids, observed)]

    def _varies(self, name: str, ids: list[str], rows: np.ndarray) -> bool:
        """Whether a column changes within a series, and if it is text, repeats its labels as remarks do not."""
        cells = self.cells[rows]
        filled = cells[name][~numbers.is_blank(cells[name])]
        remarks = self.kinds[name] == "text" and filled.nunique() > len(filled) / 2
        return not remarks and len(cells[[*ids, name]].drop_duplicates()) > max(
            len(cells[ids].drop_duplicates()) * bool(ids), 1
        )

    def is_flag(self, name: str) -> bool:
        """Whether a column only says yes or no, perhaps by being blank."""
        return self.cells[name].nunique() <= 2

    def find_targets(self, names: list[str]) -> list[str]:
        numeric = [name for name in names if self.kinds[name] == "number"]
        if not numeric:
            raise InputError(f"no column of numbers is left to forecast; the columns are {listing(self.kinds, 30)}")
        if "y" in numeric and "ds" in self.kinds:
            return ["y"]
        return [name for name in numeric if not self._is_bookkeeping(name)] or numeric

    def _is_bookkeeping(self, name: str) -> bool:
        """Whether a column only numbers rows or things, repeats a part of the date, or says true or false."""
        column = self.cells[name]
        if re.fullmatch(DATE_PART, name) or re.fullmatch(DOCUMENT_NUMBER, name):
            return True
        if re.fullmatch(ID_NAME, name) and column.nunique() == 1:
            return True
        if column[:50].astype(str).str.lower().isin(numbers.TRUTHS).all():
            return True
        counts = pd.to_numeric(column, errors="coerce")
        from_one = counts.min() <= 1 or bool(re.fullmatch(COUNTER_NAME, name))
        return from_one and (counts[:50].diff()[1:].abs() == 1).all() and column.is_unique

    def values(self, numeric: list[str], labels: list[str]) -> pd.DataFrame:
        """Those columns as numbers and as text, with NaN for whatever is missing."""
        frame, mark = numbers.parse_numbers(self.cells[numeric], self.spelling.decimal, self._usual_decimal(numeric))
        if mark == ",":
            self.notes.append("decimal comma")
        markers = pd.Series(self.spelling.missing, dtype=str)
        codes = pd.to_numeric(markers.str.replace(",", "."), errors="coerce").dropna().tolist()
        if markers.empty and (codes := sorted({code for name in frame if (code := numbers.sentinel(frame[name]))})):
            self.notes.append(
                f"took {listing([f'{code:g}' for code in codes])} to mean missing (missing=... overrides this)"
            )
        return frame.mask(frame.isin(codes)).join(self.cells[labels]).reset_index(drop=True)

    def mark_left_out(self, frame: pd.DataFrame, targets: list[str]) -> pd.DataFrame:
        """Mark the cells that may stand for no sale: dashes and, where a series has no rows of its own, empty ones."""
        pattern = numbers.DASH + "|" * (self.melted or len(targets) > 1)
        marks = {name: self.cells[name].str.fullmatch(pattern) for name in targets if is_text(self.cells[name])}
        return frame.assign(**{name: frame[name].mask(mark.to_numpy(), LEFT_OUT) for name, mark in marks.items()})

    def _usual_decimal(self, numeric: list[str]) -> str | None:
        """A point, unless something hints at a decimal comma: semicolons, dates like 31.12.2024, unquoted commas."""
        if self.separator in (None, ";"):
            return None if self.separator else "."
        dotted = self.cells.iloc[0].str.match(r"\d\d?\.\d\d?\.\d").any()
        commas = self.separator != "," and any(self.cells[name].str.contains(",").any() for name in numeric)
        return None if dotted or commas else "."
