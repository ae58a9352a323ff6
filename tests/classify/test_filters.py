import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeCV

from recurra.classify import filters


@pytest.mark.parametrize("features", [5, 40])
def test_ridge_agrees_with_scikit_learn_and_with_refitting(features):
    random = np.random.default_rng(0)
    x = random.normal(size=(20, features)) / features**0.5
    y = x @ random.normal(size=(features, 2)) + 0.3 * random.normal(size=(20, 2))
    weight, errors = filters.ridge(torch.tensor(x - x.mean(0)), torch.tensor(y - y.mean(0)))
    oracle = RidgeCV(filters.PENALTIES).fit(x, y)
    np.testing.assert_allclose(weight, oracle.coef_.T, atol=1e-5)
    refitted = [Ridge(oracle.alpha_).fit(np.delete(x, i, 0), np.delete(y, i, 0)).predict(x)[i] for i in range(20)]
    np.testing.assert_allclose(errors, y - refitted, atol=1e-5)


def test_sequences_beyond_the_limit_are_predicted_by_the_rest(monkeypatch):
    monkeypatch.setattr(filters, "MOST_ROWS", 40)
    torch.manual_seed(0)
    levels = torch.randn(60, 1)
    sequences = [level + 0.1 * torch.randn(10 + index % 7, 2) for index, level in enumerate(levels)]
    held_out = filters.FilterRidge(2, 1, 64, 12).fit(sequences, levels)
    assert (held_out - levels).square().mean() < 0.1
