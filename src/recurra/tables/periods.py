"""Labels that number the periods of a year, such as 202551, 2024-37, 1Q24, FY24 P3 and 2012/13.

Each is a year and a number, in either order. The unit comes from a word in the label, or else from the column's
name and from how far the numbers run.
"""

import re
from datetime import date
from typing import NamedTuple

import numpy as np
import pandas as pd

from recurra.errors import InputError

UNIT_WORDS = {
    "half": "h|hy|hj|s|half|semester",
    "quarter": "q|qtr|quarter|quartal|t|trim|trimestre|k|kv",
    "month": "m|month",
    "period": "p|per|period|periode",
    "week": "w|wk|ww|week|kw|cw|woche|semaine|semana",
}
PER_YEAR = {"year": 1, "half": 2, "quarter": 4, "month": 12, "week": 53}
FISCAL_WORDS = {"fy", "fiscal", "gj"}
OTHER_WORDS = {"cy", "y", "yr", "year", "of", "st", "nd", "rd", "th"}
FULL_YEAR = r"(?:1[6-9]|2[01])\d\d"
YEAR_LABEL = rf"(?i){FULL_YEAR}|(?:FY|CY|GJ) ?'?(?:\d\d){{1,2}}(?:[-/](?:\d\d){{1,2}})?"


class Periods(NamedTuple):
    """A fiscal year's dates are unknown, so its periods stand at those of the calendar year of the same number."""

    starts: pd.Series
    pattern: str | None  # For fiscal periods, how `spell` writes their labels.


def unit_named(word: str) -> str | None:
    return next((unit for unit, words in UNIT_WORDS.items() if re.fullmatch(words, word, re.I)), None)


def is_label(cell: str) -> bool:
    """Whether its words show a cell to be a period. Codes such as P10-23 could as well name products."""
    if not re.fullmatch(r"[-/._ ',A-Za-z\d]{3,24}", cell):
        return False
    words, numbers = set(re.findall("[a-z]+", cell.lower())), re.findall(r"\d+", cell)
    units = words - FISCAL_WORDS - OTHER_WORDS
    if not units:
        return bool(words and re.fullmatch(YEAR_LABEL, cell))
    if len(units) > 1 or not unit_named(min(units)) or len(numbers) not in (2, 3):
        return False
    plain = words & {*FISCAL_WORDS, "q", "w", "h"} or len(min(units)) > 1
    return any(re.fullmatch(FULL_YEAR + r"|\d\d" * bool(plain), number) for number in numbers)


def are_spans(cells: pd.Series) -> bool:
    """Whether the cells are years that straddle two calendar years. One alone, as 2011-12, may be a month."""
    parts = cells.str.extract(r"^\D*(\d\d|\d{4}) ?[-/] ?(\d\d|\d{4})$").drop_duplicates()
    return (
        bool(parts.notna().all(axis=None)) and _follows(parts[0], parts[1]) and (len(parts) > 1 or _past_12(parts[1]))
    )


def read(text: pd.Series, name: str = "") -> Periods | None:
    """The periods that distinct labels stand for, or None if they are no such labels. The index gives the lines."""
    if not re.fullmatch(r"[-/._ ',A-Za-z\d]{3,24}", text.iloc[0]) or len(re.findall(r"\d+", text.iloc[0])) > 3:
        return None
    text = _separated(text, name)
    words = set(re.findall("[a-z]+", text.iloc[0].lower()))
    units = [unit_named(word) for word in words - FISCAL_WORDS - OTHER_WORDS]
    if len(units) > 1 or None in units or (not words and len(re.findall(r"\d+", text.iloc[0])) != 2):
        return None
    shapes = text.str.lower().str.replace(r"\d+", "#", regex=True).str.replace(r"[-/._ ',]|st|nd|rd|th", "", regex=True)
    if (odd := shapes != shapes.mode()[0]).any():
        if is_label(text[~odd].iloc[0]):
            raise InputError(f"line {odd.idxmax()}: {text[odd].iloc[0]!r} is not written like the other periods")
        return None
    fields = pd.DataFrame(text.str.findall(r"\d+").tolist(), index=text.index)
    unit = units[0] if units else None
    if (places := _places(fields, unit, bool(words), are_spans(text))) is None:
        return None
    year = with_century(fields[places["year"]].astype(int))
    number = fields[places["number"]].astype(int) if "number" in places else pd.Series(1, index=text.index)
    fiscal = bool(words & FISCAL_WORDS) or "next" in places or unit == "period" or bool(re.search("(?i)fisc", name))
    if "number" not in places:
        unit = "year"
    elif unit in (None, "period"):
        if unit is None and not _counts_periods(number, name):
            return None
        unit = _unit_by_count(year, number, text, name)
    assert unit is not None
    return Periods(_starts(year, number, unit, text), _pattern(text, fields, places, unit) if fiscal else None)


def spell(times: pd.Series, pattern: str) -> list[str]:
    """The labels of the fiscal periods that stand at `times`."""

    def label(time: pd.Timestamp) -> str:
        year = time.isocalendar().year if "{week" in pattern else time.year
        years = {"year": year, "short_year": year % 100, "next": year + 1, "short_next": (year + 1) % 100}
        return pattern.format(
            **years, half=(time.month + 5) // 6, quarter=time.quarter, month=time.month, week=time.week
        )

    return times.map({time: label(time) for time in times.unique()}).tolist()


def assemble(year: pd.Series, months_in: pd.Series, day: pd.Series | int = 1) -> pd.Series:
    """Dates from their parts, with NaT where there is no such day."""
    first = ((year - 1970) * 12 + months_in).to_numpy(np.int64).astype("datetime64[M]")
    dates = first.astype("datetime64[D]") + np.asarray(day - 1, np.int64)
    valid = (dates.astype("datetime64[M]") == first) & months_in.between(0, 11) & year.between(1000, 2999)
    return pd.Series(dates.astype("datetime64[us]"), index=year.index).where(valid)


def with_century(year: pd.Series) -> pd.Series:
    """Two-digit years run on from their widest gap, and end at most ten years from now."""
    short = np.unique(year[year < 100])
    if not len(short):
        return year
    last = short[np.diff(short, append=short[0] + 100).argmax()]
    limit = date.today().year + 10
    return year.where(year >= 100, limit - (limit - last) % 100 - (last - year) % 100)


def _separated(text: pd.Series, name: str) -> pd.Series:
    """Undo what storing labels as numbers does to them: 202451 has no separator, and 2024.10 has lost its zero."""
    if text.str.fullmatch(r"(19|20)\d{4}\.0+" + r"|(19|20)\d[,. ]\d{3}" * _is_weekly(name)).all():
        text = text.str.replace(r"^(\d{3})\D?(\d{3}).*", r"\1\2", regex=True)
    if text.str.fullmatch(r"(1[789]|20)\d{3,5}").all() and text.str.len().nunique() == 1:
        return (
            text.str[:4] + "-" + text.str[4:] if len(text.iloc[0]) > 5 or text.str[4].between("1", "4").all() else text
        )
    if text.str.fullmatch(r"\d{4}\.\d\d?").all() and not text.str.fullmatch(r"\d{4}\.([1-9]|\d0)").all():
        # 2024.1 is the tenth beside 2024.09, but the first beside 2024.9.
        return text.str.ljust(7, "0") if not text.str.fullmatch(r"\d{4}\.[6-9]").any() else text
    if text.str.fullmatch(r"\d\d?\.(19|20)\d\d?").all():
        return text.str.replace(r"(\.\d{3})$", r"\g<1>0", regex=True)
    return text


def _follows(year: pd.Series, after: pd.Series) -> bool:
    return bool(((year.astype(int) + 1) % 100 == after.astype(int) % 100).all())


def _past_12(cells: pd.Series) -> bool:
    return bool((cells.astype(int) > 12).all())


def _places(fields: pd.DataFrame, unit: str | None, worded: bool, spans: bool) -> dict[str, int] | None:
    """Which field holds the "year", which the "number" of the period, and which the "next" year of a span."""
    if fields.empty or fields.map(len).max(axis=None) > 4:
        return None
    full = [place for place, field in fields.items() if field.str.fullmatch(FULL_YEAR).all()]
    short = [place for place, field in fields.items() if field.str.fullmatch(r"\d\d").all()]
    if unit is None and spans and (len(fields) > 1 or worded):
        return {"year": 0, "next": 1}
    if fields.shape[1] == 1:
        return {"year": 0} if unit is None and (full or short) else None
    if fields.shape[1] == 3:
        spanning = [place for place in (0, 1) if place in full + short and _follows(fields[place], fields[place + 1])]
        return {"year": spanning[0], "next": spanning[0] + 1, "number": 2 - 2 * spanning[0]} if spanning else None
    if not full and unit is not None:
        # Of two short numbers, the year is the one that changes less.
        fitting = [place for place in short if fields[1 - place].astype(int).max() <= PER_YEAR.get(unit, 53)]
        full = sorted(fitting or short, key=lambda place: fields[place].nunique())
    return {"year": full[0], "number": 1 - full[0]} if full else None


def _counts_periods(number: pd.Series, name: str) -> bool:
    """Whether bare numbers are periods, and not parts of a year as in 2020.25, or months with a slip among them."""
    beyond = number[number > 12]
    slip = len(beyond) == 1 and len(number) > 3 and beyond.iloc[0] > 13
    return bool(number.between(0 if _is_weekly(name) else 1, 53).all()) and not slip


def _is_weekly(name: str) -> bool:
    return bool(re.search(r"(?i)week|woche|semaine|semana|ww|\b(wk|kw|cw)\b", name))


def _unit_by_count(year: pd.Series, number: pd.Series, text: pd.Series, name: str) -> str:
    most, turns = number.max(), year.nunique() > 1
    if _is_weekly(name):
        return "week"
    if most <= 4 and re.search("(?i)quart|qtr", name):
        return "quarter"
    if most <= 12:
        whole_years = turns and number.nunique() == most and not re.search("(?i)month", name)
        return {2: "half", 4: "quarter"}.get(most, "month") if whole_years else "month"
    if most <= 17 and (turns or (most == 13 and number.min() == 1)):
        raise InputError(
            f"line {number.idxmax()}: {text[number.idxmax()]!r} makes a year of {most} periods, which are neither "
            "months nor weeks; give each period's date, or leave out the closing periods"
        )
    return "week"


def _starts(year: pd.Series, number: pd.Series, unit: str, text: pd.Series) -> pd.Series:
    if unit == "week":
        fourth = assemble(year, 0 * year, 4)  # 4 January is always in week 1.
        starts = fourth + pd.to_timedelta(7 * (number - 1) - fourth.dt.day_of_week, unit="D")
        starts = starts.where((starts + pd.Timedelta(days=3)).dt.year == year)
    else:
        starts = assemble(year, (number - 1) * (12 // PER_YEAR[unit]))
    if starts.isna().any():
        line = starts.isna().idxmax()
        advice = "; weeks are read as ISO 8601 numbers them, so give dates for any other kind" * (unit == "week")
        raise InputError(f"line {line}: {text[line]!r} is no date: {year[line]} has no {unit} {number[line]}{advice}")
    return starts


def _pattern(text: pd.Series, fields: pd.DataFrame, places: dict[str, int], unit: str) -> str:
    pieces = re.split(r"(\d+)", text.iloc[0])
    for role, place in places.items():
        width = fields[place].str.len().min()
        name = unit if role == "number" else role if width == 4 else f"short_{role}"
        pieces[2 * place + 1] = f"{{{name}:0{width}}}"
    return "".join(pieces).lstrip("-")  # A spreadsheet would run that as a formula.
