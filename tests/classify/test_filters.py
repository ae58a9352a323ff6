import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeCV

from recurra.classify import filters


@pytest.mark.parametrize("features", [5, 40])
@pytest.mark.parametrize("rarity", [1, 9])
def test_ridge_agrees_with_scikit_learn_and_with_refitting(features, rarity):
    random = np.random.default_rng(0)
    x = random.normal(size=(20, features)) / features**0.5
    y = x @ random.normal(size=(features, 2)) + 0.3 * random.normal(size=(20, 2))
    shares = np.r_[[rarity] * 2, [1] * 18] / (2 * rarity + 18)
    weight, errors = filters.ridge(*map(torch.tensor, (x - shares @ x, y - shares @ y, shares)))
    oracle = RidgeCV(filters.PENALTIES).fit(x, y, 20 * shares)
    np.testing.assert_allclose(weight, oracle.coef_.T, atol=1e-5)
    refitted = [
        Ridge(oracle.alpha_).fit(*(np.delete(array, i, 0) for array in (x, y, 20 * shares))).predict(x)[i]
        for i in range(20)
    ]
    np.testing.assert_allclose(errors, y - refitted, atol=1e-5)


def test_sequences_beyond_the_limit_are_predicted_by_the_rest(monkeypatch):
    monkeypatch.setattr(filters, "MOST_ROWS", 40)
    torch.manual_seed(0)
    levels = torch.randn(60, 1)
    sequences = [level + 0.1 * torch.randn(10 + index % 7, 2) for index, level in enumerate(levels)]
    held_out = filters.FilterRidge(2, 1, 64, 12).fit(sequences, levels, torch.ones(60))
    assert (held_out - levels).square().mean() < 0.1


def test_a_rare_class_keeps_its_share_when_sequences_are_left_out(monkeypatch):
    monkeypatch.setattr(filters, "MOST_ROWS", 20)
    rare, model = (torch.arange(200) < 2).float(), filters.FilterRidge(2, 1, 16, 5)
    model.fit(list(torch.randn(200, 5, 2)), rare[:, None], 1 + 98 * rare)
    assert model.bias.item() == pytest.approx(0.5)
