"""Which columns tell series apart, and the names that they give."""

import re
from itertools import combinations

import pandas as pd

from recurra.errors import InputError

ID_NAME = (
    r"(?i)(.*[\W_])?(id|series|symbol|ticker|sku|item|store|shop|product|station|sensor|site|region|country|dept"
    r"|department|branch|warehouse|plant|material|article|artikel|part|account)([\W_]*(id|no\.?|nr|nbr|num|number|code))?"
)
DOCUMENT_NUMBER = r"(?i)(order|invoice|receipt|document|transaction|line)[\W_]*(id|no\.?|nr|num|number|#)"
MAX_CANDIDATES = 8


def find_ids(cells: pd.DataFrame, kinds: dict[str, str], times: pd.Series | None) -> list[str]:
    """The fewest columns that explain why times repeat."""
    if "unique_id" in cells:
        return ["unique_id"]
    cells = cells[[name for name in cells if not re.fullmatch(DOCUMENT_NUMBER, name)]].reset_index(drop=True)
    filled = [name for name in cells if kinds[name] == "text" or re.fullmatch(ID_NAME, name)]
    # Slow movers may have hardly more than a row each, which only a telling name makes believable.
    rows_each = {name: 1.1 if re.fullmatch(ID_NAME, name) else 2 for name in filled if (cells[name] != "").mean() > 0.9}
    labels = [name for name, least in rows_each.items() if len(cells) >= least * cells[name].nunique()]
    named = [name for name in labels if re.fullmatch(ID_NAME, name)]

    def in_blocks(names: list[str]) -> list[str]:
        return [name for name in names if (cells[name] != cells[name].shift()).sum() == cells[name].nunique()][:1]

    if times is None:
        return named or in_blocks(labels)
    when = times.reset_index(drop=True).rename(0)

    def repeats(names: list[str]) -> float:
        return pd.concat([cells[names], when], axis=1).duplicated().mean()

    # The number of an order belongs to one time, and so to no series.
    labels = [name for name in labels if (1 - repeats([name])) * len(cells) >= 1.1 * cells[name].nunique()]
    named = [name for name in named if name in labels]
    if when.duplicated().mean() < 0.1:
        # Sales of slow movers seldom share a day, but neither do they keep to a step.
        gaps = when.drop_duplicates().sort_values().diff().dropna()
        uneven = len(gaps) > 1 and (gaps <= 1.2 * gaps.min()).mean() < 0.7
        return [name for name in named if cells[name].nunique() > 1] if uneven else in_blocks(named)
    most = when.value_counts().max()
    codes = [name for name in cells if name not in labels and 1 < cells[name].nunique() <= most]
    candidates = list(dict.fromkeys([*named, *labels, *codes]))[:MAX_CANDIDATES]
    choices = [*([name] for name in (*named, *labels)), named, labels]
    for size in (1, 2, 3):
        # Quantities in order lines can tell rows apart by chance. Real codes recur at most times.
        choices += [
            list(names)
            for names in combinations(candidates, size)
            if not set(names) & set(codes) or _recur(cells[list(names)], when)
        ]
    shares = []
    for choice in filter(None, choices):
        if (share := repeats(choice)) == 0:
            return choice
        shares.append((share, choice))
    return next((choice for share, choice in shares if share < 0.02), named or labels[:1])


def series_names(cells: pd.DataFrame) -> pd.Series:
    """One name from the columns of `cells`. Tabs, line breaks and runs of spaces count as one space."""
    columns = []
    for name, column in cells.astype(str).items():
        if (column == "").any():
            raise InputError(f"line {(column == '').idxmax()} has no name in column {name!r}")
        distinct = pd.Series(column.unique())
        tidy = distinct.str.normalize("NFC").map(lambda text: " ".join(text.replace("\u200b", "").split()))
        columns.append(column.map(dict(zip(distinct, tidy, strict=True))))
    names = columns[0].str.cat(columns[1:], sep="/") if len(columns) > 1 else columns[0]
    counts = names.value_counts()
    folded = counts.index.str.normalize("NFKC").str.casefold().str.strip(". ")
    if (slips := folded.duplicated() & (counts < counts.max() / 4)).any():
        slip = counts.index[slips][0]
        usual = counts.index[folded == folded[slips][0]][0]
        raise InputError(
            f"line {(names == slip).idxmax()}: {slip!r} looks like another spelling of the series {usual!r}"
        )
    return names.reset_index(drop=True)


def _recur(keys: pd.DataFrame, times: pd.Series) -> bool:
    return len(keys) >= 0.5 * len(keys.drop_duplicates()) * times.nunique()
