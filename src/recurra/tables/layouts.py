"""Tables with time across their columns, and the habits of pivot tables.

The header holds either whole times, with a series in each row, or one part of the time, with the other part in a
column: years down and months across, or the reverse. Either way the cells are melted into `unique_id`, `ds` and `y`.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables import dates, numbers, periods
from recurra.tables.frames import listing
from recurra.tables.header import HEAD_ROWS, SUBTOTAL, TIME_NAME, TOTAL, kind_of_column, kinds_of_cells
from recurra.tables.identifiers import ID_NAME
from recurra.tables.time_columns import PART_BY_COUNT, WITHIN_YEAR, join_year, part_held, part_named, part_shown


class Named(NamedTuple):
    """The columns that the user named. They overrule any guess at the layout."""

    time: list[str]
    values: list[str]
    labels: list[str]


class Headings(NamedTuple):
    cells: pd.Series  # By column.
    part: str  # "time" for whole times, "step" for mere numbers, or a part such as "year" or "month".


def melt(rows: pd.DataFrame, named: Named, notes: list[str]) -> pd.DataFrame | None:
    """The long form of a table with time across its columns; None for any other table."""
    if (found := _find_header(rows)) is None:
        return None
    header, body, headings = found
    columns = headings.cells.index
    body = body[(body != header).any(axis=1)]
    filled = (body[columns] != "").any(axis=1)
    if (
        not filled.any()
        or kind_of_column(pd.Series(body[columns].iloc[:200].to_numpy().ravel(), dtype=str)) != "number"
    ):
        return None
    body = body.loc[: filled[::-1].idxmax()]  # Footnotes follow.
    between = [column for column in body if columns[0] < column < columns[-1] and header[column] == ""]
    if any(kind_of_column(body[column]) == "number" for column in between) and len(between) >= len(columns) - 1:
        raise InputError(f"the heading {header[columns[0]]!r} stands over several columns; keep one for each period")
    labels = _labels(header, body, columns)
    labels = fill_down(labels[~_are_totals(labels)], notes)
    crossing = _crossing(labels, headings)
    if crossing is None and headings.part in WITHIN_YEAR and headings.cells.str.contains(r"\d").all():
        headings = _steps(headings.cells.index)
    wanted = {name.casefold() for name in named.labels}
    kinds = {name: "text" if name.casefold() in wanted else kind_of_column(column) for name, column in labels.items()}
    if _overruled(named, header, crossing) or (crossing is None and not _rows_are_series(labels, kinds, headings)):
        return None
    if crossing is not None:
        labels = labels[(labels[crossing] != "") & filled[labels.index]]
    ids = _series_names(labels.drop(columns=crossing or []), lone=crossing is not None)
    values = body.loc[labels.index, columns].to_numpy(object)
    lines = [f"{line} (field {field + 1})" for line in labels.index for field in columns]

    def down(column: pd.Series) -> pd.Series:
        return pd.Series(np.repeat(column.to_numpy(), len(columns)), lines, str, column.name)

    times = pd.Series(np.tile(headings.cells, len(labels)), lines, str)
    if crossing is not None and headings.part == "year":
        times = join_year(times, down(labels[crossing]), _part_of(labels[crossing]) or "")
    elif crossing is not None:
        part = PART_BY_COUNT[len(columns)] if headings.part == "step" else headings.part
        times = join_year(down(labels[crossing]), times, part)
    long = pd.DataFrame({"ds": times, "y": pd.Series(values.ravel(), lines, str)})
    long = long if ids is None else long.assign(unique_id=down(ids))
    long = long.assign(**{name: down(column) for name, column in labels.items() if name.casefold() in wanted})
    notes.append("each row is a series" if crossing is None else f"time runs across the columns and down {crossing!r}")
    if others := [name for name in header.drop(columns) if name and name not in labels]:
        notes.append(f"left out as no periods: column {listing(others)}")
    if headings.part != "step" or crossing is not None:
        return long
    blank = numbers.is_blank(long["y"]).to_numpy().reshape(values.shape)
    return long[~np.logical_and.accumulate(blank[:, ::-1], 1)[:, ::-1].ravel()]  # Padding after a shorter series.


def header_as_row(cells: pd.DataFrame) -> pd.DataFrame | None:
    """Named columns as a grid of text, if their names are times, so that they can be melted."""
    header = pd.Series(list(cells), dtype=str)
    if (headings := _headings(header)) is None or headings.part == "step":
        return None
    body = cells.astype(str).where(cells.notna(), "").set_axis(header.index, axis=1)
    return pd.concat([header.to_frame(0).T, body])


def fill_down(cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Repeat the labels that a pivot table gives only in the first row of their group."""
    textual = [name for name, column in cells.items() if pd.api.types.is_string_dtype(column)]
    sparse = [name for name in textual if len(cells) and (cells[name] == "").mean() >= 0.3]
    inner = next((name for name in cells if name not in sparse), None)
    if inner is None or not cells[inner].duplicated().any():  # Under each outer label the inner ones start again.
        return cells
    leading = list(cells)[: list(cells).index(inner)]
    outer = [
        name
        for name in sparse
        if cells[name].iloc[0] != ""
        and (re.fullmatch(ID_NAME, name) or (name in leading and not _holds_values(cells[name])))
    ]
    if outer:
        notes.append(f"a blank in {listing(outer)} repeats the label above it")
    return cells.assign(**{name: cells[name].mask(cells[name] == "").ffill() for name in outer})


def _labels(header: pd.Series, body: pd.DataFrame, times: pd.Index) -> pd.DataFrame:
    """The columns that say what a row is. They stand before the times or, if nothing there says it, after them."""
    table = body.drop(columns=times)
    before = table.columns < times[0]
    table = table.set_axis([header[column] or f"column {column + 1}" for column in table], axis=1)
    telling = np.array(
        [not _holds_values(column) or bool(re.fullmatch(ID_NAME, name)) for name, column in table.items()], bool
    )
    after = telling & ~before & (table != "").mean().ge(0.9).to_numpy()
    table = table.loc[:, after if after.any() and not telling[before].any() else before]
    return table.loc[:, ~table.columns.duplicated()]


def _holds_values(column: pd.Series) -> bool:
    return kind_of_column(column) == "number" and part_shown(column) != "year" and not part_named(str(column.name))


def _find_header(rows: pd.DataFrame) -> tuple[pd.Series, pd.DataFrame, Headings] | None:
    """The first row above the data that holds times, the rows below it, and those times."""
    for position in range(min(len(rows) - 1, HEAD_ROWS) if rows.shape[1] > 2 else 0):
        row, body = rows.iloc[position], rows.iloc[position + 1 :]
        if len(body) > 1 and (stacked := _under_years(row, body.iloc[0])) is not None:
            return body.iloc[0], body.iloc[1:], stacked
        if (headings := _headings(row)) is not None:
            below = body.iloc[0][headings.cells.index]
            kinds = set(kinds_of_cells(below))
            wordy = "number" not in kinds and kinds != {"blank"}  # Units, or the real header under a report's span.
            if not wordy or len(below) > 2:
                return row, body.iloc[int(wordy) :], headings
        if position == 0 and rows.shape[1] > 30 and kind_of_column(row.iloc[1:]) == "number":
            return pd.Series("", index=row.index), rows, _steps(row.index[1:])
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


def _headings(row: pd.Series) -> Headings | None:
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
    if (part := part_shown(alike)) in WITHIN_YEAR and digits.iloc[0].lstrip("0") == "1" and len(alike) in PART_BY_COUNT:
        return Headings(alike, part)
    if len(alike) < max(4, len(cells) - 6) or changes.nunique() > 1 or abs(changes.iloc[0]) != 1:
        return None
    if alike.index[0] == row.index[0] and not alike.iloc[0].isdigit():  # V1 heads the names.
        alike = alike[1:]
    return _steps(alike.index, descending=changes.iloc[0] < 0)


def _steps(columns: pd.Index, descending: bool = False) -> Headings:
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


def _are_totals(labels: pd.DataFrame) -> pd.Series:
    """A last row of totals, and subtotals, which leave an inner label blank. A product may be called Total too."""
    totals = labels.apply(lambda column: column.str.fullmatch(TOTAL)).any(axis=1)
    subtotals = labels.apply(lambda column: column.str.fullmatch(SUBTOTAL)).any(axis=1)
    last = (np.arange(len(labels)) == len(labels) - 1) & (len(labels) > 2)
    return (totals & last) | ((totals | subtotals) & (labels.iloc[:, -1:] == "").any(axis=1))


def _part_of(column: pd.Series) -> str | None:
    """The part of a time that a column of labels holds."""
    column = column[column != ""]
    if part := part_held(column) or part_named(str(column.name)):
        return part
    counts = column.drop_duplicates().tolist()
    unnamed = str(column.name).startswith("column ")
    return PART_BY_COUNT.get(len(counts)) if unnamed and counts == [str(n + 1) for n in range(len(counts))] else None


def _crossing(labels: pd.DataFrame, headings: Headings) -> str | None:
    """The column that holds the part of the time that the header lacks."""
    if headings.part == "time" or (headings.part == "step" and len(headings.cells) not in PART_BY_COUNT):
        return None
    wanted = WITHIN_YEAR if headings.part == "year" else ("year",)
    return next((name for name in reversed(list(labels)) if _part_of(labels[name]) in wanted), None)


def _overruled(named: Named, header: pd.Series, crossing: str | None) -> bool:
    cells = {cell.casefold() for cell in header} - {(crossing or "").casefold()}
    return any(name.isdigit() or name.casefold() in cells for name in (*named.time, *named.values))


def _rows_are_series(labels: pd.DataFrame, kinds_by_name: dict[str, str], headings: Headings) -> bool:
    """They are not if time runs down them as well, or if all that speaks for it is a few numbered columns."""
    kinds = list(kinds_by_name.values())
    if kinds[:1] == ["date"] or (headings.part != "time" and "date" in kinds[:2]):
        return False
    if headings.part == "time":
        return True
    counters = [name for name, kind in kinds_by_name.items() if kind == "number"]
    if any(re.fullmatch(TIME_NAME, name) or part_named(name) for name in counters):
        return False
    if headings.part == "year":
        return bool(kinds) or len(headings.cells) > 4
    if headings.part == "month":
        raise InputError(f"the months in the header, from {headings.cells.iloc[0]!r} on, have no year; add it to each")
    return len(headings.cells) > 4 and "text" in kinds and "date" not in kinds and not labels.duplicated().any()


def _series_names(labels: pd.DataFrame, lone: bool) -> pd.Series | None:
    """The first column that tells the rows apart, or else all together. With `lone`, one series needs no name."""
    labels = labels.loc[:, (labels != "").any()]
    if not labels.shape[1]:
        return None if lone else "line " + labels.index.to_series().astype(str)
    unique = [column for _, column in labels.items() if column.is_unique and kind_of_column(column) != "blank"]
    return unique[0] if unique else labels.agg("/".join, axis=1)
