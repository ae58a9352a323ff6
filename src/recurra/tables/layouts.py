"""Tables with time across their columns, and the habits of pivot tables.

The header holds either whole times, with a series in each row, or one part of the time, with the other part in a
column: years down and months across, or the reverse. Either way the cells are melted into `unique_id`, `ds` and `y`.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables import numbers
from recurra.tables.frames import listing
from recurra.tables.header import SUBTOTAL, TIME_NAME, TOTAL, kind_of_column
from recurra.tables.headings import Headings, find_headings, headings_in, numbered
from recurra.tables.identifiers import ID_NAME
from recurra.tables.time_columns import PART_BY_COUNT, WITHIN_YEAR, join_year, part_held, part_named, part_shown


class Named(NamedTuple):
    """The columns that the user named. They overrule any guess at the layout."""

    time: list[str]
    values: list[str]
    labels: list[str]


def melt(rows: pd.DataFrame, named: Named, notes: list[str]) -> pd.DataFrame | None:
    """The long form of a table with time across its columns; None for any other table."""
    if (found := find_headings(rows)) is None:
        return None
    header, body, headings = found
    columns = headings.cells.index
    body = body[(body != header).any(axis=1)]
    filled = (body[columns] != "").any(axis=1)
    sample = pd.Series(body[columns].iloc[:200].to_numpy().ravel(), dtype=str)
    if not filled.any() or kind_of_column(sample) != "number":
        return None
    body = body.loc[: filled[::-1].idxmax()]  # Footnotes follow.
    between = [column for column in body if columns[0] < column < columns[-1] and header[column] == ""]
    if any(kind_of_column(body[column]) == "number" for column in between) and len(between) >= len(columns) - 1:
        raise InputError(f"the heading {header[columns[0]]!r} stands over several columns; keep one for each period")
    labels = _labels(header, body, columns)
    void = (labels == "").all(axis=1) & body[columns].apply(numbers.is_blank).all(axis=1)
    totals, own_notes = _are_totals(labels), list[str]()
    labels = fill_down(labels[~(void | totals)], own_notes)
    crossing = _crossing(labels, header, headings)
    if crossing is None and headings.part in WITHIN_YEAR and headings.cells.str.contains(r"\d").all():
        headings = numbered(headings.cells.index)
    wanted = {name.casefold() for name in named.labels}
    kinds = {name: "text" if name.casefold() in wanted else kind_of_column(column) for name, column in labels.items()}
    if _overruled(named, header, crossing) or (crossing is None and not _rows_are_series(labels, kinds, headings)):
        return None
    if crossing is not None:
        labels = labels[(labels[crossing] != "") & filled[labels.index]]
    notes.append("each row is a series" if crossing is None else f"time runs across the columns and down {crossing!r}")
    notes += own_notes
    if totals.any():
        notes.append(f"left out as totals: line {listing(totals.index[totals])}")
    if others := [name for name in header.drop(columns) if name and name not in labels]:
        notes.append(f"left out as no periods: column {listing(others)}")
    kept = [name for name in labels if name.casefold() in wanted]
    return _long_form(body.loc[labels.index, columns], headings, labels, crossing, kept)


def _long_form(
    cells: pd.DataFrame, headings: Headings, labels: pd.DataFrame, crossing: str | None, kept: list[str]
) -> pd.DataFrame:
    """A row for each of `cells`, with its time, the name of its series, and the labels that are `kept`."""
    columns, values = cells.columns, cells.to_numpy(object)
    ids = _series_names(labels.drop(columns=crossing or []), lone=crossing is not None)
    lines = [f"{line} (field {field + 1})" for line in labels.index for field in columns]

    def down(column: pd.Series) -> pd.Series:
        return pd.Series(np.repeat(column.to_numpy(), len(columns)), lines, str, column.name)

    times = pd.Series(np.tile(headings.cells, len(labels)), lines, str)
    if crossing is not None and headings.part == "year":
        times = join_year(times, down(labels[crossing]), _part_of(labels[crossing]) or "")
    elif crossing is not None:
        part = PART_BY_COUNT[len(columns)] if headings.part == "step" else headings.part
        times = join_year(down(labels[crossing]), times, part)
    names = {} if ids is None else {"unique_id": down(ids)}
    long = pd.DataFrame({**names, "ds": times, "y": pd.Series(values.ravel(), lines, str)})
    long = long.assign(**{name: down(labels[name]) for name in kept})
    if headings.part != "step" or crossing is not None:
        return long
    blank = numbers.is_blank(long["y"]).to_numpy().reshape(values.shape)
    return long[~np.logical_and.accumulate(blank[:, ::-1], 1)[:, ::-1].ravel()]  # Padding after a shorter series.


def header_as_row(cells: pd.DataFrame) -> pd.DataFrame | None:
    """Named columns as a grid of text, if their names are times, so that they can be melted."""
    header = pd.Series(list(cells), dtype=str)
    if (headings := headings_in(header)) is None or headings.part == "step":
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


def _are_totals(labels: pd.DataFrame) -> pd.Series:
    """A last row of totals, and subtotals, which leave an inner label blank. A product may be called Total too."""
    totals = labels.apply(lambda column: column.str.fullmatch(TOTAL)).any(axis=1)
    subtotals = labels.apply(lambda column: column.str.fullmatch(SUBTOTAL)).any(axis=1)
    last = (np.arange(len(labels)) == len(labels) - 1) & (len(labels) > 2)
    return (totals & last) | ((totals | subtotals) & (labels.iloc[:, -1:] == "").any(axis=1))


def _part_of(column: pd.Series) -> str | None:
    """The part of a time that a column of labels holds."""
    column = column[column != ""]
    if part := part_held(column) or (kind_of_column(column) != "date" and part_named(str(column.name))):
        return part
    counts = column.drop_duplicates().tolist()
    unnamed = str(column.name).startswith("column ")
    return PART_BY_COUNT.get(len(counts)) if unnamed and counts == [str(n + 1) for n in range(len(counts))] else None


def _crossing(labels: pd.DataFrame, header: pd.Series, headings: Headings) -> str | None:
    """The column that holds the part of the time that the header lacks."""
    if headings.part == "time":
        return None
    if headings.part == "step":  # Bare numbers from 1 to 4, 12 or 52 divide a year, unless a column does so already.
        counted = header[headings.cells.index].str.lstrip("0").equals(headings.cells)
        if (
            not counted
            or len(headings.cells) not in PART_BY_COUNT
            or any(part_named(name) in WITHIN_YEAR for name in labels)
        ):
            return None
    wanted = WITHIN_YEAR if headings.part == "year" else ("year",)
    return next((name for name in reversed(list(labels)) if _part_of(labels[name]) in wanted), None)


def _overruled(named: Named, header: pd.Series, crossing: str | None) -> bool:
    cells = {cell.casefold() for cell in header} - {(crossing or "").casefold()}
    other_time = any(name.casefold() not in ("ds", (crossing or "").casefold()) for name in named.time)
    return other_time or any(name.isdigit() or name.casefold() in cells for name in named.values)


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
