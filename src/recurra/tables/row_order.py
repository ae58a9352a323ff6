"""Checks on tables with no full dates, where time could otherwise be transposed, reversed or shuffled unnoticed."""

import pandas as pd

from recurra.errors import InputError
from recurra.tables import dates, periods
from recurra.tables.time_columns import PART_BY_COUNT, WITHIN_YEAR, part_named, part_shown


def check_row_order(cells: pd.DataFrame, kinds: dict[str, str], values: list[str]) -> None:
    """Refuse to take the order of the rows for time where labels that were not understood speak against it."""
    headings = pd.Series(values, dtype=str)
    numbered = headings.str.contains(r"\d\d" if len(values) > 5 else periods.FULL_YEAR).all()
    periodic = len(values) > 2 and (numbered or part_shown(headings) in PART_BY_COUNT.values())
    for name, column in cells.items():
        if kinds[name] != "text":
            continue
        if periodic and column.is_unique and not column.str.contains(r"\d\d:|\d{4}").any():
            raise InputError(
                f"the header seems to hold periods, but {values[0]!r} is no date with a year; write it like 2024-03 or "
                "2024 Q1, or if time does run down the rows, name the columns with target=..."
            )
        years = column.str.extract(rf"\b({periods.FULL_YEAR})\b")[0]
        if part_shown(column) == "month":
            positions = column.map(dates.month_numbers(set(column) - {""}))
        else:
            positions = pd.to_numeric(years.fillna(column.str.extract(r"(\d+)\D*$")[0]))
        changes = positions.diff()
        falls = (changes < 0).sum() >= max(1 if years.notna().all() else 2, 2.5 * (changes > 0).sum())
        if falls and positions.notna().mean() > 0.9:
            raise InputError(
                f"the labels in column {name!r}, such as {column.iloc[0]!r}, are no dates and seem to run backwards; "
                "give dates, or put the oldest row first"
            )


def check_no_new_year(times: pd.Series, ids: pd.DataFrame) -> None:
    """Refuse numbers of weeks or months that start again, since sorting by them would shuffle the years."""
    if part_named(str(times.name)) not in WITHIN_YEAR or not pd.api.types.is_numeric_dtype(times) or times.max() > 53:
        return
    changes = times.groupby([ids[name] for name in ids]).diff() if ids.shape[1] else times.diff()
    changes = changes[changes.abs() > 0]
    for step in (1, -1):
        if (changes == step).mean() > 0.7 and (turns := changes * step < -2).any():
            raise InputError(
                f"line {turns.idxmax()}: the numbers in column {times.name!r} start again; add a column with the year, "
                "or name the one that tells series apart (id=...)"
            )
