"""Frames of series: `unique_id`, `ds`, and columns that each have a role."""

from collections.abc import Iterable, Sequence
from typing import TypedDict, cast

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables.dates import parse_times

MAX_VALUES = 20_000_000
# Stands for a dash or an empty cell of a pivot table, until it is known whether that is a zero or a gap.
LEFT_OUT = -np.inf


class Roles(TypedDict):
    """The columns of a frame by their use. The keys are arguments of `Forecaster`."""

    targets: list[str]
    past: list[str]
    future: list[str]
    static: list[str]


def covariates_of(roles: Roles) -> list[str]:
    return [*roles["past"], *roles["future"], *roles["static"]]


def keys_of(frame: pd.DataFrame) -> list[str]:
    return [name for name in ("unique_id", "ds") if name in frame]


def is_observed(frame: pd.DataFrame, targets: list[str]) -> np.ndarray:
    """Which rows have a value of some target."""
    return np.isfinite(frame[targets].to_numpy(float)).any(1)


def checked(frame: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """The keys and `columns` of a frame, with `ds` as dates or numbers."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"expected a pandas DataFrame with the columns unique_id, ds and y, got {type(frame).__name__}"
        )
    if absent := [name for name in ("ds", *columns) if list(frame.columns).count(name) != 1]:
        raise InputError(f"the frame needs exactly one column {absent[0]!r}; it has {list(frame.columns)}")
    if frame.empty:
        raise InputError("the frame has no rows")
    if len(frame) > MAX_VALUES:
        raise InputError(f"the frame has {len(frame):,} rows, over the limit of {MAX_VALUES:,} values")
    frame = frame[[*keys_of(frame), *columns]].assign(ds=_times(frame["ds"]))
    if (blank := frame[keys_of(frame)].isna().any(axis=1).to_numpy()).any():
        raise InputError(f"row {frame.index[blank][0]} has no ds or no unique_id")
    return frame


def in_order(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.Index, np.ndarray]:
    """Sort a frame by series and time. Also gives the ids, and each row's index among them."""
    series, ids = pd.factorize(frame["unique_id"] if "unique_id" in frame else pd.Series("y", index=frame.index))
    order = np.lexsort((frame["ds"].rank(method="dense"), series))
    return frame.iloc[order].reset_index(drop=True), pd.Index(ids), series[order]


def numbers_of(column: pd.Series) -> np.ndarray:
    try:
        values = pd.to_numeric(column).to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"column {column.name!r} must hold numbers: {error}") from error
    if (abs(values) > 1e100).any():
        raise InputError(f"column {column.name!r} holds {values[abs(values) > 1e100][0]}; mark unknown values as NaN")
    return values


def as_list[Item](items: Sequence[Item]) -> list[Item]:
    """One name or number may stand for a list of one."""
    return [cast(Item, items)] if np.isscalar(items) else list(items)


def listing(names: Iterable[object], most: int = 14) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)


def moment(time: object) -> str:
    """A time for a message, without the clock if it is midnight."""
    return str(time).removesuffix(" 00:00:00")


def check_choice(option: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{option}=... must be {' or '.join(map(repr, choices))}, got {value!r}")


def _times(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if pd.api.types.is_datetime64_any_dtype(column) or pd.api.types.is_numeric_dtype(column):
        return column
    return parse_times(column.map(str, na_action="ignore").fillna(""))
