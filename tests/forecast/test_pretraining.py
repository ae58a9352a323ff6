"""The features that the weights depend on, and the command that makes those weights."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from pretraining import drills, mixture, synthetic
from pretraining.__main__ import main
from recurra import storage
from recurra.forecast.examples import CONTEXT
from recurra.forecast.features import Seasons, features_of
from recurra.forecast.network import PRETRAINED, build


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Compiling the generator takes far longer than drawing a few series in plain Python."""
    for module in (synthetic, drills):
        for name, function in vars(module).items():
            if hasattr(function, "py_func"):
                monkeypatch.setattr(module, name, function.py_func)
    plain = [
        replace(frequency, families={family.py_func: odds for family, odds in frequency.families.items()})
        for frequency in mixture.FREQUENCIES
    ]
    monkeypatch.setattr(mixture, "FREQUENCIES", plain)


@pytest.mark.parametrize("seasons", [(1, 1), (12, 12), (7, 364), (24, 168)])
def test_features_come_from_the_past_alone(seasons):
    y = np.random.default_rng(0).gamma(3, size=800)
    y[[5, 100, 101, 360]] = np.nan
    origins, leads = np.array([1, 3, 12, 13, 25, 170, 365, 370, 800]), np.array([1, 2, 30, 500])
    whole = features_of(y, Seasons(*seasons), origins, leads, len(origins))
    for count in range(1, len(origins)):
        early = features_of(y[: origins[count - 1]], Seasons(*seasons), origins[:count], leads, count)
        for mine, theirs in zip(early, whole, strict=True):
            np.testing.assert_allclose(mine, theirs[:count], rtol=1e-5, atol=1e-6)


def test_batches_follow_from_the_seed_and_resume():
    first = mixture.Batches(3, rows=1)
    next(iter(first))
    resumed = mixture.Batches(3, rows=1)
    resumed.load_state_dict(first.state_dict())
    (expected,), (found,), (other,) = (islice(batches, 1) for batches in (first, resumed, mixture.Batches(4, rows=1)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not torch.equal(other.targets, expected.targets)


@pytest.mark.parametrize("drill", mixture.DRILLS)
def test_drills_give_finite_examples(drill):
    plain = replace(drill, families={getattr(family, "py_func", family): 1 for family in drill.families})
    examples = mixture.row(np.random.default_rng(0), plain)
    assert sum(len(example.tokens) for example in examples) == CONTEXT
    assert all(np.isfinite(part).all() for example in examples for part in example)


def test_the_command_trains_a_network_that_loads(tmp_path, set_threads):
    main([str(tmp_path), "--steps", "2", "--rows", "1", "--width", "8", "--blocks", "1"])
    saved = storage.read(tmp_path)
    network = build(saved.config, saved.tensors)
    assert all(weights.isfinite().all() and weights.any() for weights in network.head.parameters())


def test_the_shipped_weights_are_small():
    assert sum(path.stat().st_size for path in PRETRAINED.iterdir()) < 8e6
