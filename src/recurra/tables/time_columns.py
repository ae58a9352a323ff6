"""Which columns hold the time, and how several of them make one."""

import re

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables import dates, periods
from recurra.tables.header import TIME_NAME
from recurra.tables.identifiers import ID_NAME
from recurra.tables.numbers import PLAIN, normalise

PARTS = {
    "year": "year|yr|yyyy|fy|jahr|geschäftsjahr|année|annee|año|ano|anno|jaar|år|rok|год|年",
    "half": "half|semester",
    "quarter": "quarter|qtr|quartal|trimestre",
    "month": "month|mon|mo|mm|mnth|monat|mois|mes|mês|mese|maand|месяц|月",
    "period": "period|per|periode|période",
    "week": "week|wk|kw|woche|semaine|semana",
    "day": "day|dd|dy|tag|jour|día|dia|giorno|dag|день|日",
    "hour": "hour|hr|hh|stunde|heure|hora|ora|uur|hour.ending",
    "minute": "minutes?|minuto",
    "second": "seconds?|sec",
}
PART_NAME = (
    r"(?i)(?:(?:fiscal|financial|fin|calendar|cal|iso|posting)[\W_]*)?(?:{})(?:[\W_]*(?:no\.?|nr|num|number|name))?"
)
PART_BY_COUNT = {4: "quarter", 12: "month", 52: "week", 53: "week"}
WITHIN_YEAR = {
    "week": "W",
    "month": "M",
    "period": "P",
    "quarter": "Q",
    "half": "H",
}  # Finest first, with their letters.


def part_named(name: str) -> str | None:
    return next((part for part, words in PARTS.items() if re.fullmatch(PART_NAME.format(words), name)), None)


def part_shown(cells: pd.Series) -> str | None:
    """The part of a date that cells such as 2024, FY24, March or Q3 hold, whatever they are headed."""
    text = normalise(cells.drop_duplicates().iloc[:200].astype(str))
    text = text[text != ""]
    if text.empty:
        return None
    if text.str.fullmatch(periods.YEAR_LABEL).all() or periods.are_spans(text):
        return "year"
    if text.str.fullmatch(r"\D+").all():
        return "month" if len(text) <= 24 and all((dates.month_numbers(set(text)) or {"": 0}).values()) else None
    words = text.str.extract(r"^(?:\d(?:st|nd|rd|th|\.)? ?([A-Za-z]+)|([A-Za-z]+)\.? ?\d\d?)$").fillna("").sum(axis=1)
    return periods.unit_named(words.iloc[0]) if words.nunique() == 1 else None


def part_held(column: pd.Series) -> str | None:
    """The part of a date that a column of text holds. Codes such as W1 and M2 may also name things, so those count
    only under a fitting name, or if they make a whole year."""
    part, count = part_shown(column), column[column != ""].nunique()
    if part in (None, "year") or part_named(str(column.name)) or not column.iloc[:200].str.contains(r"\d").any():
        return part
    return part if part == PART_BY_COUNT.get(count) and not re.fullmatch(ID_NAME, str(column.name)) else None


def find_time(cells: pd.DataFrame, kinds: dict[str, str]) -> list[str]:
    """The columns that make up the time; none if only the order of the rows does."""
    if "ds" in cells:
        return ["ds"]
    parts = _parts(cells, kinds)
    dated = sorted(
        (name for name in cells if kinds[name] == "date" and name != parts.get("year")),
        key=lambda name: (periods.is_label(str(cells[name].iloc[0])), not re.fullmatch(TIME_NAME, name)),
    )
    if dated:
        day = dated[:1]
    elif coded := [name for name in cells if kinds[name] == "number" and _holds_periods(cells[name], len(kinds))]:
        return coded[:1]
    elif "year" in parts:
        choices = (["month", "day"], *([part] for part in WITHIN_YEAR))
        within = next((choice for choice in choices if set(choice) <= set(parts)), [])
        day = [parts[part] for part in ("year", *within)]
        if within == ["week"] and "month" in parts and cells.groupby(day)[parts["month"]].nunique().max() > 2:
            raise InputError(f"column {parts['week']!r} numbers the weeks of a month, which have no dates; give dates")
        if "day" not in within:
            return day
    else:
        return _counter(cells, kinds)
    sample = cells[day[0]].iloc[:500].astype(str)
    if sample.str.contains(r"\d:\d\d").any() and not sample.str.endswith("00:00:00").all():
        return day
    clocks = [name for name in cells if kinds[name] == "clock" or (kinds[name] == "number" and _is_clock_name(name))]
    if not cells.duplicated(day).any():
        return day
    return day + (clocks[:1] or [parts[part] for part in ("hour", "minute", "second") if part in parts])


def join_time(cells: pd.DataFrame, kinds: dict[str, str]) -> pd.Series:
    """One column that spells out the time."""
    if cells.shape[1] == 1:
        column = cells.iloc[:, 0]
        return column.astype(str).where(column.notna(), "") if pd.api.types.is_float_dtype(column) else column
    parts = _parts(cells, kinds)
    text = {name: column.astype(str).str.removesuffix(".0") for name, column in cells.items()}
    rest = [name for name in cells if name not in parts.values()]
    dated = [name for name in cells if kinds[name] == "date" and name != parts.get("year")]
    within = next((part for part in WITHIN_YEAR if part in parts), None)
    if dated:
        day = text[dated[0]].str.removesuffix(" 00:00:00")
    elif {"year", "month", "day"} <= set(parts):
        day = text[parts["year"]] + "-" + text[parts["month"]] + "-" + text[parts["day"]]
    elif "year" in parts and (within or len(rest) == 1):
        return join_year(text[parts["year"]], text[parts[within] if within else rest[0]], within or "period")
    else:
        return text[cells.columns[0]].str.cat([text[name] for name in cells.columns[1:]], sep=" ")
    clocks = [name for name in cells if name not in dated and (name in rest or kinds[name] == "clock")]
    fields = [
        text[name] for name in clocks[:1] or [parts[part] for part in ("hour", "minute", "second") if part in parts]
    ]
    if len(fields) == 1 and fields[0].str.fullmatch(r"\d{1,4}").all():
        digits = fields[0].str.zfill(4) if fields[0].str.len().max() > 2 else fields[0].str.zfill(2) + "00"
        fields = [digits.str[:2], digits.str[2:]]
    if not fields:
        return day
    return (
        day + " " + fields[0].str.cat([field.str.zfill(2) for field in fields[1:]], sep=":")
        if len(fields) > 1
        else day + " " + fields[0]
    )


def join_year(years: pd.Series, within: pd.Series, part: str) -> pd.Series:
    """Labels from years and the periods within them. Months of a fiscal year get their calendar year, or an error."""
    if (blank := (years == "") | (within == "")).any():
        raise InputError(f"line {blank.idxmax()} has no time: its year or its {part} is blank")
    years, within = normalise(years), normalise(within)
    months = dates.month_numbers(set(within)) if part_shown(within) == "month" else None
    numbers = within.map(months) if months else pd.to_numeric(within.str.extract(r"(\d+)")[0])
    turn, spans = _first_period(years, numbers), periods.are_spans(years)
    fiscal = spans or re.search(r"(?i)fisc|financial|gesch|\b(fy|gj)", f"{years.name} {years.iloc[0]}")
    if spans and turn > 1 and (months or part == "month"):
        first = periods.with_century(years.str.extract(r"(\d+)")[0].astype(int))
        return (first + (numbers < turn)).astype(str) + "-" + numbers.astype(str)
    if turn > 1 or (months and fiscal):
        begins = f" that begin with {within[numbers == turn].iloc[0]}" if turn > 1 else ""
        raise InputError(
            f"the years are fiscal years{begins}, so the calendar year of {within.iloc[0]} {years.iloc[0]} is unknown; "
            "give dates, or write the years as 2023/24 and keep the months in their order"
        )
    if months:
        return years + "-" + within
    prefix = "FY" if fiscal and not spans and years.iloc[0].isdigit() else ""
    return prefix + years + " " + within.mask(within.str.isdigit(), WITHIN_YEAR[part] + within)


def _parts(cells: pd.DataFrame, kinds: dict[str, str]) -> dict[str, str]:
    """The column that holds each part of a time. Cells say more than a name does, unless they are bare numbers."""
    named, shown = {}, {}
    for name in reversed(list(cells)):
        textual = kinds[name] in ("text", "date") and pd.api.types.is_string_dtype(cells[name])
        if textual and (content := part_held(cells[name])):
            shown[content] = name
        elif (part := part_named(name)) and kinds[name] != "date":
            named[part] = name
    parts = shown | {part: name for part, name in named.items() if part not in shown or kinds[name] == "number"}
    if "year" not in parts and set(parts) & set(WITHIN_YEAR):
        repeating = (name for name in cells if kinds[name] == "number" and cells[name].nunique() <= len(cells) / 2)
        if years := [name for name in repeating if part_shown(cells[name]) == "year"]:
            parts["year"] = years[0]
    return parts


def _first_period(years: pd.Series, numbers: pd.Series) -> int:
    """The period with which each year begins, as the order of the rows shows it: 7 if July is listed first."""
    pairs = pd.DataFrame({"year": years.array, "number": numbers.array}).dropna().drop_duplicates()
    runs = [run.to_numpy(int) for _, run in pairs.groupby("year")["number"]]
    if sum(np.sign(np.diff(run)).sum() for run in runs) < 0:
        runs = [run[::-1] for run in runs]
    first = next((run[0] for run in runs if (np.diff(run) < 0).any()), 1)
    in_order = all((np.diff((run - first) % 100) > 0).all() for run in runs)
    return int(first) if in_order and all(run[0] == first for run in runs[1:]) else 1


def _holds_periods(column: pd.Series, columns: int) -> bool:
    """Whether a column of numbers beside others holds codes such as 202451."""
    codes = column.drop_duplicates().iloc[:500].astype(str)
    codes = codes[codes.str.fullmatch(PLAIN)]
    coded = codes.str.fullmatch(r"(19|20)\d\d\.?\d{1,3}|\d\d?\.(19|20)\d\d?").all()
    if columns == 1 or len(codes) < 5 or not coded:
        return False
    years = codes.str.extract(r"^(?:\d\d?\.)?(\d{3,4})")[0].str.ljust(4, "0").astype(int)
    in_order = years.is_monotonic_increasing or years.is_monotonic_decreasing or len(codes) < len(column) / 2
    dense = len(codes) > 2 * (years.max() - years.min())
    return in_order and dense and periods.read(codes, str(column.name)) is not None


def _is_clock_name(name: str) -> bool:
    return name.lower() in ("time", "zeit", "uhrzeit")


def _counter(cells: pd.DataFrame, kinds: dict[str, str]) -> list[str]:
    """A column of numbers that is named like a time, or a first column that moves in even steps or spells dates."""
    for position, (name, column) in enumerate(cells.items()):
        named = re.fullmatch(TIME_NAME, name)
        if kinds[name] == "number" and cells.shape[1] > 1:
            changes = pd.to_numeric(column.iloc[:500], errors="coerce").drop_duplicates().diff().dropna().round(6)
            steady = max((changes > 0).mean(), (changes < 0).mean())
            if (named and steady > 0.9) or (
                position == 0 and len(changes) > 4 and changes.nunique() == 1 and steady == 1
            ):
                return [name]
            sample = column.iloc[:500].astype(str)
            plain = sample[sample.str.fullmatch(PLAIN)]
            if named and plain.empty and periods.read(normalise(sample).drop_duplicates(), name):
                return [name]
            if (
                len(plain)
                and (named or (position == 0 and steady > 0.9))
                and dates.parse_times(plain).dtype.kind == "M"
            ):
                return [name]
        elif named and kinds[name] == "text" and column.astype(str).str.contains(r"\d").mean() > 0.5:
            return [name]  # Reading it will name the first cell that is no date.
    return []
