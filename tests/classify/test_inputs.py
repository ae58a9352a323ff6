import numpy as np
import pandas as pd
import pytest
import torch

from recurra.classify.inputs import encode_labels, read_labels, read_sequences, read_values
from recurra.errors import InputError

ROWS = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]


@pytest.mark.parametrize(
    "X",
    [
        ROWS,
        np.array(ROWS, int),
        np.array(ROWS)[..., None],
        torch.tensor(ROWS, dtype=torch.bfloat16, requires_grad=True),
        pd.DataFrame(ROWS),
        pd.Series([np.array(row) for row in ROWS], index=[7, 3]),
        [pd.DataFrame({"x": row}, dtype="Float32") for row in ROWS],
        [[*row, None] for row in ROWS],
    ],
)
def test_layouts(X):
    assert [sequence.tolist() for sequence in read_sequences(X)] == [[[value] for value in row] for row in ROWS]


def test_gaps_are_filled_in_a_copy_and_trailing_ones_are_padding():
    nan = np.nan
    x = np.array([[nan, 1, nan], [2, nan, nan], [nan, nan, nan], [6, 4, nan], [8, nan, nan], [nan, nan, nan]])
    expected = [[2, 1, nan], [2, 2, nan], [4, 3, nan], [6, 4, nan], [8, 4, nan]]
    for gappy in (x, np.ma.masked_equal(np.nan_to_num(x), 0), pd.DataFrame(x).convert_dtypes()):
        np.testing.assert_array_equal(read_sequences([gappy])[0], expected)
    assert np.isnan(x).sum() == 13


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("data.csv", "got a str"),
        ({"a": [1]}, "got a dict"),
        (np.ones(4), r"sequence 0 has shape \(\)"),
        ([np.ones((2, 2, 2))], "sequence 0 has shape"),
        ([[1], []], "sequence 1 has no values"),
        ([[1], [np.nan]], "sequence 1 has no values"),
        ([[1, np.inf]], "infinite at step 1"),
        ([["a"]], "real numbers"),
        ([[1j]], "real numbers"),
        ([[[1, 2], [3]]], "real numbers"),
        ([np.ones((3, 10)), np.ones((3, 12))], "transpose"),
    ],
)
def test_bad_sequences(X, message):
    with pytest.raises(InputError, match=message):
        read_sequences(X)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ("aba", "got a str"),
        ([1, 2], "each of the 3"),
        (np.eye(3), "each of the 3"),
        ([[1, 0], [0, 1], [1, 1]], "label 0 is a list"),
        (["a", None, "b"], "label 1 is missing"),
        (["a", "b", np.nan], "label 2 is missing"),
        (pd.Series(["a", pd.NA, "b"], dtype="string"), "label 1 is missing"),
        ([1, 1, 1], "at least 2 classes"),
        ([0.1, 0.25, 3.0], "SequenceRegressor"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(InputError, match=message):
        encode_labels(read_labels(y, 3))


@pytest.mark.parametrize("y", [torch.tensor([5, 2, 5]), list(torch.tensor([5, 2, 5])), np.array([[5], [2], [5]])])
def test_label_containers(y):
    classes, indices = encode_labels(read_labels(y, 3))
    assert (classes.tolist(), indices.tolist()) == ([2, 5], [1, 0, 1])


@pytest.mark.parametrize(
    ("y", "message"), [([1], "each of 2"), ([1, np.nan], "target 1 is not finite"), (["a", "b"], "real numbers")]
)
def test_bad_values(y, message):
    with pytest.raises(InputError, match=message):
        read_values(y, 2)
