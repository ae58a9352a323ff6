"""Users' sequences and targets, checked and brought into one form."""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from recurra.errors import InputError

LAYOUT = "a list of (steps, channels) arrays, or one array of shape (sequences, steps) or (sequences, steps, channels)"


def read_sequences(X: Any, channels: int | None = None) -> list[np.ndarray]:
    """Each sequence as float64 (T, C), without its trailing steps of NaN, and with its other gaps interpolated."""
    items = _as_array(X) if hasattr(X, "shape") else X
    if not _is_ordered(items):
        raise InputError(f"X must be {LAYOUT}; got a {type(X).__name__}")
    sequences = [_read_sequence(item, f"sequence {index}") for index, item in enumerate(items)]
    for index, sequence in enumerate(sequences):
        channels = channels or sequence.shape[1]
        if sequence.shape[1] != channels:
            raise InputError(
                f"sequence {index} has {sequence.shape[1]} channels, where {channels} were expected; "
                "each must be (steps, channels), so transpose it if it is (channels, steps)"
            )
    return sequences


def refuse_token_ids(X: Any) -> None:
    """Refuse one channel of integers that could be ids, whose sizes and order mean nothing.

    They could not if they go below zero, other than as padding. Two values alone read the same either way.
    """
    arrays = [_as_array(item) for item in (_as_array(X) if hasattr(X, "shape") else X)]
    if all(array.dtype.kind in "iu" and array.size == len(array) for array in arrays):
        values = np.unique(np.concatenate([np.ma.compressed(array) for array in arrays]))
        if len(values) > 2 and values[1] >= 0:
            raise InputError(
                "X holds integers, which may be token ids or measurements. Pass measurements as floats, as in "
                "[np.asarray(x, float) for x in X], and ids with a channel each, as in [np.eye(count)[x] for x in X]"
            )


def channel_names(X: Any, expected: list[str] | None = None) -> list[str] | None:
    """The columns that the data frames among the sequences share, if there are any."""
    for index, item in enumerate(X if isinstance(X, list | tuple) else ()):
        if hasattr(item, "columns"):
            names = [str(name) for name in item.columns]
            expected = expected or names
            if names != expected:
                raise InputError(f"sequence {index} has the columns {names}, where {expected} were expected")
    return expected


def read_labels(y: Any, count: int) -> np.ndarray:
    """One label for each of `count` sequences. Labels of mixed types keep their types."""
    if hasattr(y, "shape"):
        labels = _as_array(y)
    elif _is_ordered(y):
        items = [item.item() if isinstance(item, Tensor) and item.numel() == 1 else item for item in y]
        plain = len({type(item) for item in items}) == 1 and isinstance(
            items[0], str | bytes | int | float | np.generic
        )
        labels = np.array(items) if plain else np.fromiter(items, object)
    else:
        raise InputError(f"y must be a list or an array of labels, got a {type(y).__name__}")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != (count,):
        raise InputError(f"y must hold one label for each of the {count} sequences, got shape {labels.shape}")
    for index, label in enumerate(labels):
        if type(label).__hash__ is None:
            raise InputError(
                f"label {index} is a {type(label).__name__}; a label is one value, such as a word or number"
            )
        if _is_missing(label):
            raise InputError(f"label {index} is missing ({label}); leave that sequence out")
    return labels


def encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, sorted if they can be, and the index of each label among them."""
    distinct = list(dict.fromkeys(labels))
    with suppress(TypeError):
        distinct = sorted(distinct)
    if len(distinct) < 2:
        raise InputError(f"a classifier needs at least 2 classes, but every label is {distinct[0]}")
    if 2 * len(distinct) > len(labels) and any(isinstance(x, float | np.floating) and x % 1 for x in distinct):
        raise InputError("these labels look like continuous values; use SequenceRegressor to predict numbers")
    position = {label: index for index, label in enumerate(distinct)}
    classes = np.fromiter(distinct, object).astype(labels.dtype)
    if labels.dtype == object and all(isinstance(label, int | float) for label in distinct):
        classes = np.array(distinct)  # scikit-learn's metrics refuse numbers held as objects.
    return classes, np.array([position[label] for label in labels])


def read_values(y: Any, count: int) -> np.ndarray:
    """A regressor's targets as float64, (count,) or (count, outputs)."""
    values = _numbers(y, "y")
    if values.ndim not in (1, 2) or len(values) != count or not values.size:
        raise InputError(f"y must hold a number, or a row of them, for each of {count} sequences; got {values.shape}")
    if not np.isfinite(values).all():
        raise InputError(f"target {np.argwhere(~np.isfinite(values))[0, 0]} is not finite; leave that sequence out")
    return values


def _read_sequence(item: Any, name: str) -> np.ndarray:
    values = _numbers(item, name)
    if values.ndim not in (1, 2):
        raise InputError(f"{name} has shape {values.shape}, but X must be {LAYOUT}")
    values = values[:, None] if values.ndim == 1 else values
    if np.isinf(values).any():
        raise InputError(f"{name} is infinite at step {np.argwhere(np.isinf(values))[0, 0]}; mark gaps with NaN")
    known = ~np.isnan(values)
    if not known.any():
        raise InputError(f"{name} has no values: it is empty, or all NaN")
    values = values[: np.flatnonzero(known.any(1))[-1] + 1]
    for channel in np.flatnonzero(known.any(0) & ~known[: len(values)].all(0)):
        steps = np.flatnonzero(known[:, channel])
        values[:, channel] = np.interp(np.arange(len(values)), steps, values[steps, channel])
    return values


def _numbers(item: Any, name: str) -> np.ndarray:
    """A float64 copy, with NaN for whatever is masked or missing."""
    try:
        values = _as_array(item)
        if values.dtype.kind in "cmM":
            raise TypeError(f"got {values.dtype}")
        if values.dtype == object:
            values = np.where(np.vectorize(_is_missing, [bool])(values), np.nan, values)
        return np.ma.filled(values.astype(np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from error


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.double() if values.is_floating_point() else values).numpy(force=True)
    return values if np.ma.isMaskedArray(values) else np.asarray(values)


def _is_ordered(items: Any) -> bool:
    scalar = getattr(items, "ndim", None) == 0
    return isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping | Set) and not scalar


def _is_missing(value: Any) -> bool:
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA is neither equal nor unequal to itself.
        return True
