"""Covariates as people type them, made into numbers: 1 or blank, Yes and yes, prices, the names of events."""

from typing import TypedDict

import numpy as np
import pandas as pd

from recurra.errors import InputError
from recurra.tables.frames import listing, numbers_of

MAX_LABELS = 32  # Rarer labels of a text covariate share one code.
SYNONYMS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0", "x", "ja", "oui", "sí"), "yes"),
    **dict.fromkeys(("no", "n", "false", "0", "0.0", "", "-", "nein", "non", "none"), "no"),
}


class Code(TypedDict, total=False):
    """How a covariate is encoded: by the labels that it takes, or by its mean and spread."""

    labels: list[str]
    mean: float
    spread: float
    blank: float  # What a blank stands for, unless it is unknown.


def code_of(column: pd.Series, planned: bool) -> Code:
    """`planned` says that the covariate is known in advance, so that a blank may well mean that nothing is on."""
    if column.isna().all():
        raise InputError(f"the covariate {column.name!r} has no value at all")
    if not pd.api.types.is_numeric_dtype(column.dropna().infer_objects()):
        labels = _meanings(column if planned else column.dropna())
        return {"labels": labels.value_counts().index[:MAX_LABELS].tolist()}
    values = numbers_of(column)
    levels, blank = set(np.unique(values[np.isfinite(values)])), np.isnan(values).mean()
    marks = levels == {1} or (planned and (levels <= {0, 1} or (blank > 0.5 and 0 not in levels)))
    values = np.nan_to_num(values) if marks else values
    code: Code = {"mean": float(np.nanmean(values)), "spread": float(np.nanstd(values)) or 1.0}
    return code | {"blank": 0.0} if marks else code


def encode(frame: pd.DataFrame, codes: dict[str, Code]) -> np.ndarray:
    """A standardised column for each number and a flag for each label, with NaN where the value is unknown."""
    columns = [np.empty((len(frame), 0))]
    for name, code in codes.items():
        if "labels" in code:
            found = _places(frame[name], code["labels"])
            flags = found[:, None] == np.arange(len(code["labels"]))
            columns.append(np.where((frame[name].isna().to_numpy() & (found < 0))[:, None], np.nan, flags))
        else:
            values = np.nan_to_num(numbers_of(frame[name]), nan=code.get("blank", np.nan))
            columns.append((values[:, None] - code["mean"]) / code["spread"])
    return np.hstack(columns)


def check_labels(plan: pd.DataFrame, codes: dict[str, Code]) -> None:
    """Refuse a label that the history never had, since nothing is known of its effect."""
    for name, code in codes.items():
        if 0 < len(code.get("labels", ())) < MAX_LABELS:
            unknown = plan[name][_places(plan[name], code["labels"]) < 0].dropna()
            if len(unknown := unknown[unknown != ""]):
                raise InputError(
                    f"the covariate {name!r} has the label {unknown.iloc[0]!r} in the future, but never in the "
                    f"history, where its labels are {listing(code['labels'])}"
                )


def constant_ones(frame: pd.DataFrame, codes: dict[str, Code]) -> list[str]:
    """The covariates that never change in `frame`."""
    return [name for name, code in codes.items() if (pd.DataFrame(encode(frame, {name: code})).nunique() <= 1).all()]


def _meanings(column: pd.Series) -> pd.Series:
    """Labels without their differences of case, spacing and wording. A blank says no."""
    text = column.astype(object).where(column.notna(), "").astype(str)
    folded = {label: " ".join(label.casefold().split()) for label in text.unique()}
    return text.map({label: SYNONYMS.get(plain, plain) for label, plain in folded.items()})


def _places(column: pd.Series, labels: list[str]) -> np.ndarray:
    """Each cell's place among `labels`, or -1. The very same spelling goes first."""
    exact = pd.Index(labels).get_indexer(column.astype(str))
    places = {meaning: place for place, meaning in reversed(list(enumerate(_meanings(pd.Series(labels)))))}
    return np.where(exact >= 0, exact, _meanings(column).map(places).fillna(-1).to_numpy(int))
