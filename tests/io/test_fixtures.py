"""Every release must open the models that earlier ones saved, and get the same outputs from them."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import recurra
from recurra import storage
from recurra.classify.estimators import ESTIMATORS
from recurra.nn.description import KINDS
from tests.fixtures.add_missing import FOLDER, TEXT
from tests.io.models import Leaky, run


def fixtures_with(name):
    folders = [path.parent for path in sorted(FOLDER.parent.glob(f"*/*/{name}"))]
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


def test_every_kind_has_a_fixture_in_the_current_format():
    assert {storage.read(folder).kind for folder in FOLDER.iterdir()} == {*KINDS, *ESTIMATORS, "Forecaster"}


@fixtures_with("expected.safetensors")
def test_modules(folder):
    model, expected = recurra.load(folder, cell=Leaky), load_file(folder / "expected.safetensors")
    torch.testing.assert_close(run(model, expected["x"]), expected["y"], rtol=1e-5, atol=1e-5)


@fixtures_with("expected.txt")
def test_tokenizers(folder):
    expected = [int(token) for token in (folder / "expected.txt").read_text().split()]
    assert recurra.load(folder).tokenizer.encode(TEXT) == expected


@fixtures_with("expected.csv")
def test_forecasters(folder, tmp_path):
    recurra.save(recurra.load(folder), tmp_path)
    expected = pd.read_csv(folder / "expected.csv", parse_dates=["ds"])
    for source in (folder, tmp_path):
        pd.testing.assert_frame_equal(recurra.load(source).predict(), expected, check_dtype=False, rtol=1e-4)


@fixtures_with("expected.npz")
def test_estimators(folder):
    estimator, expected = recurra.load(folder), np.load(folder / "expected.npz")
    numbers = getattr(estimator, "predict_proba", estimator.predict)(expected["x"])
    np.testing.assert_allclose(numbers, expected["numbers"], atol=1e-4)
    assert estimator.score(expected["x"], expected["predicted"]) == pytest.approx(1, abs=1e-4)
