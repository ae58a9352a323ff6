"""Which columns hold the time, and how several of them make one."""

import re

import pandas as pd

from recurra.forecast.tables import dates
from recurra.forecast.tables.header import TIME_NAME
from recurra.forecast.tables.numbers import PLAIN

PARTS = {
    "year": "year|yr|yyyy|jahr|année|annee|año|ano|anno|jaar|år|rok|год|年",
    "quarter": "quarter|qtr|quartal|trimestre",
    "month": "month|mon|mo|mm|mnth|monat|mois|mes|mês|mese|maand|месяц|月",
    "week": "week|wk|kw|woche|semaine|semana",
    "day": "day|dd|dy|tag|jour|día|dia|giorno|dag|день|日",
    "hour": "hour|hr|hh|stunde|heure|hora|ora|uur|hour.ending",
    "minute": "minutes?|minuto",
    "second": "seconds?|sec",
}


def find_time(cells: pd.DataFrame, kinds: dict[str, str]) -> list[str]:
    """The columns that make up the time; none if only the order of the rows does."""
    named = _named_parts(list(cells))
    dated = sorted(
        (name for name in cells if kinds[name] == "date"), key=lambda name: not re.fullmatch(TIME_NAME, name)
    )
    if "ds" in cells:
        return ["ds"]
    if dated:
        day = dated[:1]
    elif "year" in named:
        within = next(
            (parts for parts in (["month", "day"], ["month"], ["week"], ["quarter"]) if set(parts) <= set(named)), []
        )
        day = [named[part] for part in ("year", *within)]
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
    return day + (clocks[:1] or [named[part] for part in ("hour", "minute", "second") if part in named])


def join_time(cells: pd.DataFrame, kinds: dict[str, str]) -> pd.Series:
    """One column that spells out the time."""
    if cells.shape[1] == 1:
        column = cells.iloc[:, 0]
        return column.astype(str).where(column.notna(), "") if pd.api.types.is_float_dtype(column) else column
    parts = _named_parts(list(cells))
    text = {name: column.astype(str).str.removesuffix(".0") for name, column in cells.items()}
    rest = [name for name in cells if name not in parts.values()]
    dated = [name for name in cells if kinds[name] == "date"]
    if dated:
        day = text[dated[0]].str.removesuffix(" 00:00:00")
    elif "year" in parts:
        day = text[parts["year"]]
        for part, joint in (("month", "-"), ("week", "-W"), ("quarter", "-Q")):
            if part in parts:
                day = day + joint + (text[parts[part]] if part == "month" else text[parts[part]].str.lstrip("QWKqw "))
                break
        day = day + "-" + text[parts["day"]] if "day" in parts else day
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


def _named_parts(names: list[str]) -> dict[str, str]:
    return {
        part: name for part, pattern in PARTS.items() for name in reversed(names) if re.fullmatch(pattern, name, re.I)
    }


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
            sample = sample[sample.str.fullmatch(PLAIN)]
            if (named or (position == 0 and steady > 0.9)) and dates.parse_times(sample).dtype.kind == "M":
                return [name]
        elif named and kinds[name] == "text" and column.astype(str).str.contains(r"\d").mean() > 0.5:
            return [name]  # Reading it will name the first cell that is no date.
    return []
