"""Numbers as people write them: with either decimal mark, thousands marks, currencies and units."""

import numpy as np
import pandas as pd

from recurra.errors import InputError

DASH = r"[$€£¥]?\s*[-–—]\s*[$€£¥]?"  # How accounts show a zero, and statistics a blank.
BLANK = rf"|{DASH}|[-–—.?*]+|n[./]?a\.?|nan|nat|null|none|missing|<na>|#[\w/]+[!?]?"
NUMBER = (
    r"(?P<open>\()?(?P<sign>[-+])?(?P<before>[A-Z]{0,2}[$€£¥₹₩₽₺]|[A-Z]{3} |(?:kr|Fr)\.? )? ?(?P<inner>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.])?(?:[eE][-+]?\d+)?)(?P<trailing>-)?"
    r" ?(?P<after>[^\d\s()+:,.-][^\s\d()]{0,7}\d?)?\)?"
)
PLAIN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_GROUPS = r"([1-9]\d{{0,2}}([{0}' ]\d{{2,3}})*[{0}' ]\d{{3}}|\d*)({1}\d*)?([eE][-+]?\d+)?"
SPELLINGS = {".": _GROUPS.format(",", r"\."), ",": _GROUPS.format(".", ",")}
TRUTHS = {"true": "1", "false": "0"}
SENTINELS = (-99, -99.9, -99.99, -200, -999, -999.9, -9999, -99999)


def normalise(cells: pd.Series) -> pd.Series:
    """Fold wide digits, odd spaces, and typographic minus signs and apostrophes into their plain forms."""
    odd = cells.str.contains(r"[^ -~]")
    if not odd.any():
        return cells
    return cells.mask(odd, cells[odd].str.normalize("NFKC").str.translate(str.maketrans("−–’\t\n", "--'  ")))


def is_blank(cells: pd.Series) -> pd.Series:
    return cells.str.fullmatch(BLANK, case=False) if pd.api.types.is_string_dtype(cells) else cells.isna()


def parse_numbers(table: pd.DataFrame, decimal: str | None, usual_decimal: str | None) -> tuple[pd.DataFrame, str]:
    """Read columns of text as numbers, and say which decimal mark they have.

    Args:
        usual_decimal: The mark to assume if the cells allow both; with None that is an error.
    """
    textual = [name for name in table if pd.api.types.is_string_dtype(table[name])]
    split = {name: _split(table[name]) for name in textual}
    fits = {
        name: [mark for mark, pattern in SPELLINGS.items() if digits.str.fullmatch(pattern).all()]
        for name, (digits, _) in split.items()
    }
    shown = {mark for name, (digits, _) in split.items() if (mark := _shown_mark(digits, fits[name]))}
    assumed = usual_decimal if not shown else min(shown) if len(shown) == 1 else None
    numbers, used = {name: table[name] for name in table}, "."
    for name, (digits, negative) in split.items():
        mark = decimal or _mark_of(digits, fits[name], assumed)
        if not (valid := digits.str.fullmatch(SPELLINGS[mark])).all():
            raise _bad_cell(table[name], valid.idxmin(), f"is no number with the decimal mark {mark!r} (decimal=...)")
        plain = digits.str.replace("[,' ]" if mark == "." else "[.' ]", "", regex=True).str.replace(",", ".")
        numbers[name] = plain.astype(float) * np.where(negative, -1, 1)
        used = mark if mark == "," and digits.str.contains("[.,]").any() else used
    return pd.DataFrame(numbers, index=table.index, dtype=float), used


def sentinel(column: pd.Series) -> float | None:
    """A customary code for "missing", such as -999, if it recurs far below all other values."""
    lowest = column.min()
    if lowest in SENTINELS and (column == lowest).sum() >= 2:
        others = column[column > lowest]
        if others.nunique() > 5 and others.min() > lowest / 2:
            return lowest
    return None


def _split(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The digits of each filled cell, and whether it is negative."""
    text = normalise(cells)
    text = text[~is_blank(text)]
    if text.str.fullmatch(PLAIN.replace(r"\.", "[.,]")).all():
        return text.str.lstrip("+-"), text.str.startswith("-")
    parts = text.str.lower().map(TRUTHS).fillna(text).str.extract(f"^{NUMBER}$")
    if parts["digits"].isna().any():
        raise _bad_cell(
            cells, parts["digits"].isna().idxmax(), "is no number; if it means a blank, pass it to missing=..."
        )
    units = parts["before"].fillna("").str.strip() + parts["after"].fillna("")
    if (odd := (units != units.mode()[0]) & ~parts["digits"].str.fullmatch(r"[0.,]+")).any():
        raise _bad_cell(cells, odd.idxmax(), "has another unit than the rest of its column")
    return parts["digits"].rename(cells.name), parts[["open", "inner", "trailing"]].notna().any(axis=1) | (
        parts["sign"] == "-"
    )


def _shown_mark(digits: pd.Series, fits: list[str]) -> str | None:
    """The decimal mark that a column gives evidence of."""
    if len(fits) < 2:
        return fits[0] if fits else None
    marked = digits.str.contains("[.,]")
    if marked.sum() >= 5 and (digits[~marked].str.len() == 3).any():
        return "," if "." in digits[marked].iloc[0] else "."  # 987 beside 1.012: fixed decimals would show on both.
    return None


def _mark_of(digits: pd.Series, fits: list[str], assumed: str | None) -> str:
    if len(fits) < 2:  # With none, the caller names the first cell that disagrees with the majority.
        return fits[0] if fits else max(SPELLINGS, key=lambda mark: digits.str.fullmatch(SPELLINGS[mark]).sum())
    marked = digits.str.contains("[.,]")
    if assumed is None and marked.any():
        problem = 'may have a decimal or a thousands mark; give the decimal one: decimal="." or decimal=","'
        raise _bad_cell(digits, marked.idxmax(), problem)
    return assumed or "."


def _bad_cell(cells: pd.Series, line: int, problem: str) -> InputError:
    return InputError(f"line {line}, column {cells.name!r}: {cells[line]!r} {problem}")
