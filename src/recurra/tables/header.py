"""Finding the table among a file's cells: its header and its body."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables import dates, numbers

HEAD_ROWS = 60
SAMPLE_CELLS = 40
TIME_NAME = (
    r"(?i)ds|t|index|step|.*(date|datum|data|fecha|time|zeit|period|дата|日期|日付).*"
    r"|(day|week|month|quarter|year|yr|jahr|monat|tag|année|mois|jour|año|mes)"
)
TOTAL = (
    r"(?i)\W*(grand |sub-?)?(totale?s?|totaal|totalt|sum|summe|summa|suma|somme|gesamt\w*|insgesamt|average|mean|razem"
    r"|итого|всего|合计|合計|总计)\b.*"
)
SUBTOTAL = r".+ (?:[Tt]otal|TOTAL|Ergebnis|Summe)"  # As pivot tables write it, after the name of the group.


def kind_of_cell(cell: str) -> str:
    """One of "blank", "date", "number", "clock" and "text"."""
    if re.fullmatch(numbers.BLANK, cell, re.IGNORECASE):
        return "blank"
    if re.fullmatch(numbers.PLAIN, cell) or cell.lower() in numbers.TRUTHS:
        return "number"
    if re.fullmatch(r"\d\d?\.(00|1[3-9]|[2-5]\d)\.00", cell):  # 18.00.00 has no month.
        return "clock"
    if dates.looks_like_date(cell):
        return "date"
    if re.fullmatch(dates.CLOCK, cell) and not re.fullmatch(r"\d+\.\d+ ?\D*", cell):
        return "clock"
    return "number" if re.fullmatch(numbers.NUMBER, cell) else "text"


def kind_of_column(column: pd.Series) -> str:
    """The commonest kind among its filled cells."""
    if not pd.api.types.is_string_dtype(column):
        return "blank" if column.isna().all() else "number" if pd.api.types.is_numeric_dtype(column) else "date"
    filled = column[~numbers.is_blank(column)]
    sample = filled.iloc[np.unique(np.linspace(0, len(filled) - 1, min(len(filled), SAMPLE_CELLS)).astype(int))]
    return Counter(kinds_of_cells(sample)[::-1]).most_common(1)[0][0] if len(sample) else "blank"


def find_table(grid: pd.DataFrame, named: list[str], notes: list[str]) -> pd.DataFrame:
    """The body of a table whose time runs down the rows, with a name for each column.

    Args:
        named: Columns that the user named. A row that has them all is the header.
    """
    filled = (grid != "").any(axis=1)
    rows = grid[filled]
    kinds = [kind_of_column(column) for _, column in rows.iloc[min(len(rows) // 2, HEAD_ROWS) :].items()]
    head = rows.iloc[: min(len(rows) - 1, HEAD_ROWS)]
    cells = np.array([kinds_of_cells(row) for _, row in head.iterrows()])
    typed = np.isin(kinds, ["date", "number", "clock"])
    matching = (cells == kinds) & typed
    if not typed.any():
        raise InputError("no column holds numbers")
    # Names of series may be numbers, so where there are dates, they alone tell a header from data.
    telling = np.equal(kinds, "date") if "date" in kinds else typed
    is_data = matching[:, telling].any(1)
    if "date" not in kinds:
        is_data &= ~np.array([_counts_columns(row) for _, row in head.iterrows()])
        is_data[0] &= not (typed & (cells[0] == "text") & head.iloc[0].str.fullmatch(TIME_NAME).to_numpy(bool)).any()
        is_data[0] &= (typed & (cells[0] == "text")).sum() <= matching[0].sum()
    runs = np.flatnonzero(np.convolve(np.r_[is_data, [True] * 5], np.ones(6), "valid") == 6)
    widths = (head != "").sum(axis=1).to_numpy()
    candidates = [row for row in range(runs[0] if len(runs) else len(head)) if not is_data[row]]

    def rank(row: int) -> tuple[bool, bool, int, int]:
        cells = head.iloc[row]
        wide = widths[row] >= max(typed.sum() - 1, min(2, typed.sum()) - (cells.iloc[0] == ""))
        return (
            wide,
            not matching[row].any() or _names_time(cells[typed]),
            _names_time(cells[typed]) * 10**6 + cells[cells != ""].nunique(),
            row,
        )

    top = max(candidates, key=rank, default=None)
    if top is not None and not rank(top)[0] and len(kinds) > 1:
        top = None
    # Rows about the series, such as their units or lengths, may stand between the header and the first date.
    about = [row for row in candidates if "date" in kinds and head.iloc[row][telling].str.fullmatch(r"\D+").all()]
    about = about if len(about) > 2 else []
    if about and about[0] > 0 and _names_series(head.iloc[about[0] - 1], telling):
        top = about[0] - 1
    wanted = {name.casefold() for name in named if not (name.isdigit() and int(name) <= len(kinds))}
    holding = [row for row in range(len(head)) if wanted and wanted <= set(head.iloc[row].str.casefold())]
    top = holding[0] if holding and top not in holding else top
    below = range(0 if top is None else top + 1, len(head))
    start = next((row for row in below if matching[row].any() and row not in about), len(head))
    if skipped := start - (top is not None):
        notes.append(f"skipped {skipped} line{'s' * (skipped > 1)} above the data")
    if top is None:
        notes.append("no header")
    # In a lone column an empty line is a blank value, unless the file is simply double-spaced.
    keep_empty = len(kinds) == 1 and filled.mean() > 0.6
    body = (grid if keep_empty else rows).loc[rows.index[start] : rows.index[-1]]
    if top is None:
        return body.set_axis([f"column {position + 1}" for position in body.columns], axis=1)
    names = head.iloc[top]
    body = body[(body != names).any(axis=1)]  # Files that were joined repeat their header.
    _check_width(body, names)
    return body.set_axis(_distinct([name or f"column {position + 1}" for position, name in names.items()]), axis=1)


def kinds_of_cells(cells: pd.Series) -> list[str]:
    return [kind_of_cell(cell) for cell in numbers.normalise(cells.astype(str))]


def _names_series(row: pd.Series, dated: np.ndarray) -> bool:
    """Whether a row has a name of its own over each column but that of the dates."""
    return bool((row[dated] == "").all() and (row[~dated] != "").all() and row[~dated].is_unique)


def _names_time(cells: pd.Series) -> bool:
    return bool(cells.str.fullmatch(TIME_NAME).any())


def _counts_columns(row: pd.Series) -> bool:
    """Whether a row is a header that only numbers the columns, as 0, 1, 2."""
    cells = row.tolist()
    counts = [str(number) for number in range(len(cells))]
    return len(cells) > 1 and (cells == ["", *counts[:-1]] or (len(cells) > 2 and cells == counts))


def _distinct(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def _check_width(body: pd.DataFrame, names: pd.Series) -> None:
    beyond = body.loc[:, body.columns > names.index[names != ""][-1]]
    for _, column in beyond.items():
        if kind_of_column(column) == "number":
            raise InputError(
                f"line {(column != '').idxmax()} has more fields than the header: name every column, and put "
                "quotation marks around numbers that contain the separator"
            )
