"""A file as a grid of cells, whatever holds them: delimited text, a workbook or Parquet."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from recurra import text
from recurra.errors import InputError, require
from recurra.tables.frames import MAX_VALUES

MAX_BYTES = 200_000_000
SAMPLE_LINES = 300
NUMBER_WITH_COMMAS = re.compile(r"[-+]?([\d. ]+(,\d+)?|\d{1,3}(,\d{3})+(\.\d+)?)")


class Cells(NamedTuple):
    grid: pd.DataFrame  # Text, indexed by line number. Parquet's keeps its types and has its column names.
    separator: str | None = None
    named: bool = False


def read_cells(path: Path, sheet: str | None, encoding: str | None, decimal: str | None) -> Cells:
    data = _read_bytes(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return Cells(_tidy(_workbook(data, sheet)))
    if sheet is not None:
        raise InputError("sheet=... is for workbooks, and this file is none")
    if data.startswith(b"PAR1"):
        return Cells(_parquet(data), named=True)
    content = re.sub(r"\r+\n?", "\n", text.decode(data, "the file", encoding)).rstrip("\x1a")
    lines = content.split("\n")
    separator = _separator([line for line in lines[:SAMPLE_LINES] if line.strip()], decimal)
    if separator == " ":
        content = re.sub(r"(?m)^ +", "", content)
    width = 1 + max(line.count(separator) for line in lines)
    _check_cells(width * len(lines))
    try:
        grid = pd.read_csv(
            io.StringIO(content),
            sep=separator,
            names=range(width),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"a quotation mark is never closed ({str(error).strip()})") from error
    return Cells(_tidy(grid), separator)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = stream.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error
    _check_bytes(len(data))
    if not data.strip():
        raise InputError("the file is empty")
    return data


def _check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(f"the file is over the limit of {MAX_BYTES // 10**6} MB, unpacked")


def _check_cells(count: int) -> None:
    if count > MAX_VALUES:
        raise InputError(f"the table has {count:,} cells, over the limit of {MAX_VALUES:,}")


def _separator(lines: list[str], decimal: str | None) -> str:
    """The separator that splits most lines alike. The comma comes late, as it is also a decimal mark."""
    body = lines[len(lines) // 2 :] if len(lines) > 10 else lines[1:] or lines
    for separator in "\t;|, ":
        try:
            rows = list(csv.reader((line.strip(" ") for line in body), delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"the file is no table: {error}") from error
        width = Counter(min(len(row), 2) for row in rows).most_common(1)[0][0] if rows else 0
        if width > 1 and not (separator in ", " and _is_one_number(lines, body, separator, decimal)):
            return separator
    return "\t"


def _is_one_number(lines: list[str], body: list[str], separator: str, decimal: str | None) -> bool:
    """Whether lines such as 12,5 or 1 250 are a column of numbers and not two columns."""
    if separator == " ":
        return all(re.fullmatch(r"-?\d{1,3}( \d{3})*(,\d+)?", line.strip()) for line in body)
    if not all(NUMBER_WITH_COMMAS.fullmatch(line.strip()) for line in body):
        return False
    headings = [line for line in lines[: len(lines) - len(body)] if not NUMBER_WITH_COMMAS.fullmatch(line.strip())]
    if headings:
        return "," not in headings[-1]
    firsts = pd.to_numeric(pd.Series([line.split(",")[0] for line in body]), errors="coerce")
    if decimal is None and not (firsts.diff()[1:] == 1).all():
        raise InputError(f'{body[0]!r} may be one number or two columns; say which with decimal="," or decimal="."')
    return decimal == ","


def _workbook(data: bytes, sheet: str | None) -> pd.DataFrame:
    calamine = require("python_calamine", "forecast")
    try:
        if data.startswith(b"PK"):
            _check_bytes(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(f"there is no sheet {sheet!r}; the sheets are {', '.join(book.sheet_names)}")
        visible = [meta.name for meta in book.sheets_metadata if meta.visible == calamine.SheetVisibleEnum.Visible]
        names = visible if sheet is None else [sheet]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except (zipfile.BadZipFile, calamine.CalamineError) as error:
        raise InputError(f"the file is damaged, locked or no workbook: {error}") from error
    _check_cells(sum(page.height * page.width for page in sheets.values()))
    grids = {name: pd.DataFrame(page.to_python(), dtype=object) for name, page in sheets.items() if page.height}
    numeric = [name for name, grid in grids.items() if grid[:200].map(type).isin([int, float]).sum().sum() >= 5]
    choices = numeric or list(grids)
    if len(choices) != 1:
        raise InputError(
            f"choose one of the sheets with sheet=...: {', '.join(choices)}" if choices else "no cell is filled"
        )
    grid = grids[choices[0]].map(lambda cell: str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell))
    return grid.set_axis(grid.index + sheets[choices[0]].start[0]).astype(str)


def _parquet(data: bytes) -> pd.DataFrame:
    arrow, parquet = require("pyarrow", "forecast"), require("pyarrow.parquet", "forecast")
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        _check_cells(file.metadata.num_rows * file.metadata.num_columns)
        grid = file.read().to_pandas()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"the Parquet file is damaged: {error}") from error
    grid = grid.reset_index(drop=grid.index.names == [None] and not isinstance(grid.index, pd.DatetimeIndex))
    for name, column in grid.items():
        if not (pd.api.types.is_float_dtype(column) or pd.api.types.is_datetime64_any_dtype(column)):
            grid[name] = column.astype(str).where(column.notna(), "")
    return grid.set_axis(grid.index + 1).rename(columns=str)


def _tidy(grid: pd.DataFrame) -> pd.DataFrame:
    """Number the lines from 1, trim the cells, and drop columns that hold nothing."""
    grid = grid.fillna("").apply(lambda column: column.str.strip())
    return grid.loc[:, (grid != "").any()].set_axis(grid.index + 1)
