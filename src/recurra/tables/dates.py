"""Dates as people write them. A column is read as a whole, so that one order of day, month and year holds for all."""

import re
import unicodedata
from functools import cache

import numpy as np
import pandas as pd

from recurra.errors import InputError, require
from recurra.tables import periods
from recurra.tables.numbers import PLAIN, normalise
from recurra.tables.zones import zone_with_offsets

ORDERS = ("ymd", "dmy", "mdy")
LANGUAGES = "en de de_AT fr es it pt nl sv da nb fi pl cs sk hu ro tr ru uk el id"
FILLERS = {*"st nd rd th of at de del er um den feira m r г р 年 月 日 년 월 일".split()}  # noqa: SIM905
CLOCK = (
    r"(?P<hour>\d{1,2})(?:[:.h](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?|(?= ?[AaPp]\.? ?[Mm]))"
    r" ?(?:(?P<half>[AaPp])\.? ?[Mm]\.?)? ?(?:Z|Uhr|[A-Z]{2,4})? ?(?P<offset>[-+]\d\d(?::?\d\d)?)?"
)
DATE = (
    r"\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{2,4}.*|\d{4}[-/.] ?\d{1,2}[-/.] ?\d.*|\d\d? \d\d? \d{4}|\d{8}[T ]\d.*"
    r"|\d{4} ?[-/_年년MWQ][ WQ]?\d.*|(\d\d?[-/]|(Q|K?W ?)\d\d?[-/ ]*)\d{4}"
)
LEAD = r"(?i)^(?:w/?[ec]\.?|as of|(?:week|month|period|quarter) (?:of|(?:end|start|begin|commenc)\w*)):? "
WORD = r"[^\W\d_]+"


def looks_like_date(cell: str) -> bool:
    cell = re.sub(LEAD, "", cell)
    if re.fullmatch(r"\d{1,3}([. ]\d{3})+([.,]\d+)?", cell):
        return False
    if re.fullmatch(DATE, cell) or periods.is_label(cell):
        return True
    words = set(re.findall(WORD, _fold(re.sub(f"[T ]{CLOCK}$", "", cell)))) - FILLERS
    return bool(re.search(r"\d\d", cell)) and 0 < len(words) <= 2 and any((month_numbers(words) or {}).values())


def parse_times(cells: pd.Series, order: str | None = None, zoned: bool = False) -> pd.Series:
    """Dates, or plain numbers where the cells only count. Errors cite the index as the line.

    Args:
        zoned: Give Unix time and times that end in Z or UTC their zone, so that they are not taken for local ones.
    """
    if not pd.api.types.is_string_dtype(cells):
        return cells
    codes, text = _distinct(cells)
    if found := periods.read(text, str(cells.name)):
        times = found.starts
    elif text.str.fullmatch(PLAIN).all():
        times = _numbered(text, str(cells.name), zoned)
    else:
        times = _written(text, order)
        if zoned and times.dt.tz is None and text.str.contains(r"\d ?(?:Z|UTC|GMT)$").all():
            times = times.dt.tz_localize("UTC")
    return times.iloc[codes].set_axis(cells.index)


def fiscal_pattern(cells: pd.Series) -> str | None:
    """How to write further labels, if the cells name fiscal periods."""
    found = periods.read(_distinct(cells)[1], str(cells.name)) if pd.api.types.is_string_dtype(cells) else None
    return found.pattern if found else None


def _distinct(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's place among the distinct ones, and those, indexed by the line where each first stands."""
    codes, distinct = pd.factorize(cells)
    lines = cells.index[np.unique(codes, return_index=True)[1]]
    return codes, normalise(pd.Series(distinct, index=lines, dtype=str)).str.strip().str.replace(LEAD, "", regex=True)


def month_numbers(words: set[str]) -> dict[str, int] | None:
    """Each word's month, or 0 for a weekday, in the first language that knows them all."""
    for language in LANGUAGES.split():
        names = _calendar_names(language)
        found = {word: names.get(_fold(word).strip(".")) for word in words}
        if None not in found.values():
            return {word: number or 0 for word, number in found.items()}
    return None


@cache
def _calendar_names(language: str) -> dict[str, int]:
    locale = require("babel", "forecast").Locale.parse(language)
    names = {"sept": 9, "mrz": 3}
    for table, is_month in ((locale.days, False), (locale.months, True)):
        for context in ("format", "stand-alone"):
            for number, name in (*table[context]["abbreviated"].items(), *table[context]["wide"].items()):
                word = re.findall(WORD, _fold(name))[0]
                names |= {word[:3]: number * is_month} if word[:3] not in names else {}
                names[word] = number * is_month
    return names


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text.lower())))


def _numbered(text: pd.Series, name: str, zoned: bool) -> pd.Series:
    """20240131, Unix time, a spreadsheet's serial days, months as parts of a year, or else just numbers."""
    numbers = pd.to_numeric(text)
    for digits, layout in ((8, "%Y%m%d"), (10, "%Y%m%d%H"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")):
        if text.str.fullmatch(rf"(1[789]|20)\d{{{digits - 2}}}").all():
            dates = pd.to_datetime(text, format=layout, errors="coerce")
            if dates.notna().all():
                return dates
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)):
        if numbers.between(3e8 * scale, 4e9 * scale).all():
            return pd.to_datetime(numbers, unit=unit, utc=zoned)
    if re.search("dat|month|day", name, re.I) and numbers.between(10_000, 80_000).all():
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s")
    if (numbers % 1 == 0).all():
        return numbers.astype(np.int64)
    months = (numbers * 12).round()
    if numbers.between(1600, 2200).all() and (abs(numbers * 12 - months) < 0.07).all():
        return periods.assemble(*divmod(months, 12))
    return numbers


def _written(text: pd.Series, order: str | None) -> pd.Series:
    if text.str.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?)?").all():
        dates = pd.to_datetime(text, format="ISO8601", errors="coerce")
        if dates.notna().all():
            return dates
    parts = text.str.extract(rf"^(?P<day>.*\d{{2}}.*?)(?:,? +|T|_){CLOCK}$")
    codes, days = _distinct(parts["day"].fillna(text))
    dates = _days(days, order).iloc[codes].set_axis(text.index)
    hour, minute, second = (
        parts[name].str.replace(",", ".").astype(float).fillna(0) for name in ("hour", "minute", "second")
    )
    hour = hour.where(parts["half"].isna(), hour % 12 + 12 * parts["half"].isin(["p", "P"]))
    clock = pd.to_timedelta((hour * 3600 + minute * 60 + second) * 1e6, unit="us").dt.round("us")
    times = _complete((dates + clock).where((hour <= 24) & (minute < 60) & (second < 61)), text)
    if parts["offset"].isna().any() or clock.nunique() == 1:  # Daily rows follow the wall clock.
        return times
    offsets = parts["offset"].str.replace(":", "").str.ljust(5, "0")
    minutes = (offsets.str[1:3].astype(int) * 60 + offsets.str[3:].astype(int)) * np.where(offsets.str[0] == "-", -1, 1)
    instants = (times - pd.to_timedelta(minutes, unit="min")).dt.tz_localize("UTC")
    latest = offsets[instants.idxmax()]
    return instants.dt.tz_convert(zone_with_offsets(instants, minutes) or f"{latest[:3]}:{latest[3:]}")


def _complete(times: pd.Series, text: pd.Series) -> pd.Series:
    if times.isna().any():
        raise _no_date(text, times.isna().idxmax())
    return times


def _no_date(text: pd.Series, line: int) -> InputError:
    return InputError(f"line {line}: {text[line]!r} is no date, or is not written like the other dates")


def _days(text: pd.Series, order: str | None) -> pd.Series:
    """Read dates without a time of day. Those that begin with a four-digit year may stand among others."""
    folded = text.map(_fold).str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", regex=True)
    words = folded.map(lambda cell: [word for word in re.findall(WORD, cell) if word not in FILLERS])
    months = month_numbers({word for found in words for word in found})
    if months is None:
        strange = words.map(lambda found: month_numbers(set(found)) is None)
        raise _no_date(text, strange.idxmax())
    named = words.map(lambda found: next((months[word] for word in reversed(found) if months[word]), 0))
    numbers = folded.str.findall(r"\d+")
    count = numbers.str.len() + (named > 0)
    if (odd := (count != count.mode()[0]) | ~count.isin([2, 3]) | folded.str.contains(r"\d{5}")).any():
        raise _no_date(text, odd.idxmax())
    fields = pd.DataFrame([[*found, "0", "0"][:3] for found in numbers], index=text.index)
    long = fields.apply(lambda field: field.str.len() == 4)
    if count.iloc[0] == 2 and not long.any(axis=None) and (not (named > 0).all() or _are_days(fields[0], named)):
        raise InputError(f"line {text.index[0]}: the date {text.iloc[0]!r} has no year of four digits")
    readings = {
        name: _reading(fields.astype(int), long, named, name, count.iloc[0] == 3)
        for name in ([order] if order else ORDERS)
    }
    valid = {name: dates for name, dates in readings.items() if dates.notna().all()}
    if not valid:
        raise _no_date(text, min(readings.values(), key=lambda dates: dates.isna().sum()).isna().idxmax())
    best, *others = sorted(valid, key=lambda name: -_coverage(valid[name]))
    for other in others:
        differs = valid[other] != valid[best]
        if differs.any() and _coverage(valid[other]) > 0.5 * _coverage(valid[best]):
            line = differs.idxmax()
            raise InputError(
                f"line {line}: the date {text[line]!r} is ambiguous (day or month first?): it is "
                f'{valid[best][line]:%d %B %Y} with date_order="{best}", '
                f'{valid[other][line]:%d %B %Y} with date_order="{other}"'
            )
    return valid[best]


def _are_days(numbers: pd.Series, months: pd.Series) -> bool:
    """Whether the numbers in dates such as 07-Jan are days and not years: they change while the months run on."""
    changes = months.diff().dropna() % 12
    return (
        months.nunique() > 1
        and (changes == 0).mean() > 0.5
        and changes.isin([0, 1, 11]).all()
        and numbers.astype(int).max() <= 31
    )


def _reading(fields: pd.DataFrame, long: pd.DataFrame, named: pd.Series, order: str, has_day: bool) -> pd.Series:
    """The dates if their fields come in `order`, with NaT where that cannot be."""
    first, second, third = (fields[column] for column in range(3))
    year_first = long[0] | ((order == "ymd") & ~long.any(axis=1))
    if not has_day:
        year = first.where((named > 0) | year_first, second)
        month, day = named.where(named > 0, second.where(year_first, first)), pd.Series(1, index=fields.index)
    else:
        year = first.where(year_first, second.where(named > 0, third))
        month = named.where(named > 0, second.where(year_first | (order == "dmy"), first))
        day = third.where(year_first, first if order == "dmy" else second)
        day = day.where(named == 0, second.where(year_first, first))
        month = month.where(year_first | (named > 0) | (order != "ymd"), 0)
    return periods.assemble(periods.with_century(year), month - 1, day)


def _coverage(dates: pd.Series) -> float:
    """The share of the steps between the first and last date that have one, at the step that fits them all."""
    days = np.unique(dates.to_numpy().astype("datetime64[D]"))
    months = np.unique(days.astype("datetime64[M]"))
    steps = (months if len(months) == len(days) else days).astype(np.int64)
    return len(steps) / (np.ptp(steps) / max(np.gcd.reduce(np.diff(steps), initial=0), 1) + 1)
