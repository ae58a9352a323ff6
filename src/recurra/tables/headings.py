"""Finding a header that holds times, or parts of them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables import dates, numbers, periods
from recurra.tables.header import HEAD_ROWS, SUBTOTAL, TOTAL, kind_of_column, kinds_of_cells
from recurra.tables.time_columns import PART_BY_COUNT, WITHIN_YEAR, join_year, part_shown


class Headings(NamedTuple):
    cells: pd.Series  # By column.
    part: str  # "time" for whole times, "step" for mere numbers, or a part such as "year" or "month".


def find_headings(rows: pd.DataFrame) -> tuple[pd.Series, pd.DataFrame, Headings] | None:
    """The first row above the data that holds times, the rows below it, and those times."""
    for position in range(min(len(rows) - 1, HEAD_ROWS) if rows.shape[1] > 2 else 0):
        row, body = rows.iloc[position], rows.iloc[position + 1 :]
        if len(body) > 1 and (stacked := _under_years(row, body.iloc[0])) is not None:
            return body.iloc[0], body.iloc[1:], stacked
        if (headings := headings_in(row)) is not None:
            below = body.iloc[0][headings.cells.index]
            kinds = pd.Series(kinds_of_cells(below))
            # Words below are units, or else the real header under the first and last day of a report.
            wordy = kinds.isin(["text", "date"]).sum() > (kinds == "number").sum()
            if not wordy or len(below) > 2:
                return row, body.iloc[int(wordy) :], headings
        if position == 0 and rows.shape[1] > 30 and kind_of_column(row.iloc[1:]) == "number":
            return pd.Series("", index=row.index), rows, numbered(row.index[1:])
        own = kinds_of_cells(row)
        mostly_numbers = own.count("number") > max(1, len(row) // 2 - 1) and (row != "").mean() > 0.8
        if mostly_numbers or ("number" in own and own == kinds_of_cells(rows.iloc[len(rows) // 2])):  # Data.
            break
    return None


def _under_years(years: pd.Series, row: pd.Series) -> Headings | None:
    """The times in a header of two rows, where each year stands over the first of its months or quarters."""
    given = years[years.str.fullmatch(periods.YEAR_LABEL + r"|\d{4}[-/]\d\d")]
    if given.empty or part_shown(given) != "year":
        return None
    within = _candidates(row.loc[given.index[0] :])
    part = part_shown(within)
    if part not in WITHIN_YEAR or len(within) < 3:
        return None
    return Headings(join_year(given.reindex(row.index).ffill()[within.index], within, part), "time")


def _candidates(row: pd.Series) -> pd.Series:
    return numbers.normalise(row[(row != "") & ~row.str.fullmatch(f"{TOTAL}|{SUBTOTAL}")])


def headings_in(row: pd.Series) -> Headings | None:
    """The cells of a row that are times of one kind. Others, such as a budget or a total, are passed over."""
    cells = _candidates(row)
    if len(cells) < 2:
        return None
    dated = cells[np.equal(kinds_of_cells(cells), "date")]
    finer = dated[~dated.str.fullmatch(periods.YEAR_LABEL)]
    bare = _without_shared_word(cells)
    for times in (finer, dated, bare[np.equal(kinds_of_cells(bare), "date")] if len(bare) else bare):
        if times.nunique() >= 2:
            return Headings(times, "year" if part_shown(times) == "year" else "time")
    months = cells[[any((dates.month_numbers({cell}) or {}).values()) for cell in cells]]
    if len(months) >= 6 and part_shown(months) == "month":
        return Headings(months, "month")
    # What is left are numbers, bare or all with the same words around them: 2019, Sales 2019, 202451, Q1, V2.
    shapes = cells.str.replace(r"\d+(\.\d+)?", "#", regex=True).str.rstrip("* ")
    shapes = shapes[shapes.str.contains("#")]
    if len(shapes) < 2:
        return None
    alike = cells[shapes.index[shapes == shapes.mode()[0]]]
    digits = alike.str.extract(r"(\d+(?:\.\d+)?)")[0]
    if len(alike) < 2 or not digits.is_unique:
        return None
    changes = digits.astype(float).diff().dropna()
    if digits.str.fullmatch(periods.FULL_YEAR).all():
        even = (changes.abs() == 1).all() or (len(changes) > 3 and (changes > 0).all() and changes.max() <= 10)
        # Beside "Fall 2020" there may be as many like "Spring 2020".
        alone = len(alike) >= 2 / 3 * cells.str.contains(periods.FULL_YEAR).sum()
        return Headings(digits, "year") if even and alone else None
    if len(alike) > 4 and (times := _coded_times(digits)) is not None:
        return Headings(times, "time")
    if (
        (part := part_shown(alike))
        and digits.iloc[0].lstrip("0") == "1"
        and PART_BY_COUNT.get(len(alike)) == part.replace("period", "month")
    ):
        return Headings(alike, part)
    if len(alike) < max(4, len(cells) - 6) or changes.nunique() > 1 or abs(changes.iloc[0]) != 1:
        return None
    if alike.index[0] == row.index[0] and not alike.iloc[0].isdigit():  # V1 heads the names.
        alike = alike[1:]
    return numbered(alike.index, descending=changes.iloc[0] < 0)


def numbered(columns: pd.Index, descending: bool = False) -> Headings:
    steps = np.arange(1, len(columns) + 1)
    return Headings(pd.Series(steps[::-1] if descending else steps, index=columns).astype(str), "step")


def _without_shared_word(cells: pd.Series) -> pd.Series:
    """Jan-24 from "Qty Jan-24" or "Jan-24 Actual", if most headings have that word."""
    for pattern in (r"^(?P<word>\D+?)[ _](?P<rest>.*\d.*)$", r"^(?P<rest>.*\d)[ _](?P<word>\D+)$"):
        parts = cells.str.extract(pattern).dropna()
        if len(parts) > 2 and (shared := parts["word"] == parts["word"].mode()[0]).sum() > 0.6 * len(cells):
            return parts["rest"][shared]
    return cells[:0]


def _coded_times(digits: pd.Series) -> pd.Series | None:
    """The times that numbers such as 202451, 20240131 or a spreadsheet's 45292 stand for, if they keep to a step."""
    try:
        times = dates.parse_times(digits.rename("date"))
    except InputError:
        return None
    if times.dtype.kind != "M" or not (times.is_monotonic_increasing or times.is_monotonic_decreasing):
        return None
    gaps = times.diff().abs().dropna()
    return times.astype(str) if (gaps <= 1.15 * gaps.min()).mean() > 0.7 else None
