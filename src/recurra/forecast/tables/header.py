"""Finding the table among a file's cells: its header, its body, and which way round it lies."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.forecast.tables import dates, numbers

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
    return Counter(_kinds(sample)[::-1]).most_common(1)[0][0] if len(sample) else "blank"


def find_table(grid: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """The body of the table, with a name for each column, and with time running down the rows."""
    filled = (grid != "").any(axis=1)
    rows = grid[filled]
    if len(rows) < 2:
        raise InputError("there are no rows of data")
    if (across := _series_in_rows(rows)) is not None:
        notes.append("each row is a series")
        return across
    kinds = [kind_of_column(column) for _, column in rows.iloc[min(len(rows) // 2, HEAD_ROWS) :].items()]
    head = rows.iloc[: min(len(rows) - 1, HEAD_ROWS)]
    cells = np.array([_kinds(row) for _, row in head.iterrows()])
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
    start = next((row for row in range(0 if top is None else top + 1, len(head)) if matching[row].any()), len(head))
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


def _kinds(cells: pd.Series) -> list[str]:
    return [kind_of_cell(cell) for cell in numbers.normalise(cells.astype(str))]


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


def _series_in_rows(rows: pd.DataFrame) -> pd.DataFrame | None:
    """A table with time across its columns, in long form; None for any other table."""
    if rows.shape[1] < 6:
        return None
    for position in range(min(len(rows) - 1, HEAD_ROWS)):
        row, body = rows.iloc[position], rows.iloc[position + 1 :]
        steps = _steps_across(row)
        if steps is None and position == 0 and rows.shape[1] > 30 and kind_of_column(row.iloc[1:]) == "number":
            steps, body = pd.Series(np.arange(1, len(row)), index=row.index[1:]).astype(str), rows
        if steps is not None:
            break
    else:
        return None
    body = body[(body[steps.index] != "").any(axis=1)]
    labels = body.loc[:, body.columns < steps.index[0]]
    if (
        steps.str.fullmatch(r"\d{1,2}").all()
        and len(steps) == 12
        and labels.shape[1]
        and _are_years(labels.iloc[:, -1])
    ):
        years = labels.iloc[:, -1][labels.iloc[:, -1].str.fullmatch(r"\d{4}")]
        long = _melt(body.loc[years.index], steps, years)
        return pd.DataFrame({"ds": long["unique_id"] + "-" + long["ds"], "y": long["y"]})
    kinds = {kind_of_column(column) for _, column in labels.items()}
    dated = kind_of_column(steps) == "date" or _are_years(steps)
    if "date" in kinds or kind_of_column(body[steps.index[len(steps) // 2]]) not in ("number", "blank"):
        return None
    varied = [column for _, column in labels.items() if column.is_unique and kind_of_column(column) != "blank"]
    names = (
        varied[0]
        if varied
        else labels.agg("/".join, axis=1)
        if labels.shape[1]
        else "line " + body.index.to_series().astype(str)
    )
    if not dated and not (names.is_unique and "text" in kinds):
        return None
    body = body.iloc[:-1] if len(body) > 2 and re.fullmatch(TOTAL, names.iloc[-1]) else body
    return _melt(body, steps, names[body.index], trim=not dated)


def _steps_across(row: pd.Series) -> pd.Series | None:
    """The times in a header row, by column: dates, years, the twelve months, or numbered names such as V2, V3."""
    cells = row[(row != "") & ~row.str.fullmatch(TOTAL)]
    if len(cells) < 5:
        return None
    if kind_of_column(cells) == "date":
        return cells[np.equal(_kinds(cells), "date")]
    for skip in (1, 2):
        months = cells.iloc[skip : skip + 12]
        found = dates.month_numbers(set(months)) if len(months) == 12 and len(cells) < 24 else None
        if found and [found[month] for month in months] == list(range(1, 13)):
            return months.map(found).astype(str)
    parts = cells.str.extract(r"^(\D*)(\d{1,9})$").dropna()
    parts = parts[parts[0] == parts[0].iloc[-1]] if len(parts) else parts
    if len(parts) < max(5, len(cells) - 6) or not (parts[1].astype(int).diff()[1:] == 1).all():
        return None
    if _are_years(parts[1]):
        return parts[1]
    first = int(parts.index[0] == row.index[0] and parts[0].iloc[0] != "")  # V1 heads the names.
    return pd.Series(np.arange(1, len(parts) + 1 - first), index=parts.index[first:]).astype(str)


def _are_years(cells: pd.Series) -> bool:
    return cells.str.fullmatch(r"(1[6-9]|20)\d\d").mean() > 0.8


def _melt(body: pd.DataFrame, steps: pd.Series, names: pd.Series, trim: bool = False) -> pd.DataFrame:
    values = body[steps.index].to_numpy(object)
    long = pd.DataFrame(
        {"unique_id": np.repeat(names.to_numpy(), len(steps)), "ds": np.tile(steps, len(body)), "y": values.ravel()},
        index=[f"{line} (field {field + 1})" for line in body.index for field in steps.index],
        dtype=str,
    )
    if not trim:
        return long
    blank = numbers.is_blank(long["y"]).to_numpy().reshape(values.shape)
    return long[~np.logical_and.accumulate(blank[:, ::-1], 1)[:, ::-1].ravel()]  # Padding after a shorter series.
