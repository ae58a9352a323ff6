"""Every release must open the models that earlier ones saved, and get the same outputs from them.

A forecaster of format 1 is the exception: it is fitted again.
"""

import shutil
import warnings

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


def fixtures_with(name, but=None):
    folders = [path.parent for path in sorted(FOLDER.parent.glob(f"*/*/{name}")) if path.parts[-3] != but]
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


@fixtures_with("expected.csv", but="format1")
def test_forecasters(folder, tmp_path):
    recurra.save(recurra.load(folder), tmp_path)
    expected = pd.read_csv(folder / "expected.csv", parse_dates=["ds"])
    for source in (folder, tmp_path):
        pd.testing.assert_frame_equal(recurra.load(source).predict(), expected, check_dtype=False, rtol=1e-4)


def test_a_forecaster_of_format_1_is_fitted_again_and_its_folder_is_left_alone(tmp_path):
    old = shutil.copytree(FOLDER.parent / "format1" / "forecaster", tmp_path / "old")
    before = {path: path.read_bytes() for path in old.iterdir()}
    with pytest.warns(UserWarning, match="saved in format 1, so it is being fitted again"):
        forecaster = recurra.load(old)
    assert {path: path.read_bytes() for path in old.iterdir()} == before
    assert (forecaster.horizon, forecaster.quantiles, forecaster.steps) == (3, (0.1, 0.9), 30)
    history = pd.read_parquet(old / "history.parquet")
    pd.testing.assert_frame_equal(forecaster.history(), history, check_dtype=False)
    forecast, earlier = forecaster.predict(), pd.read_csv(old / "expected.csv", parse_dates=["ds"])
    pd.testing.assert_frame_equal(forecast.iloc[:, :2], earlier.iloc[:, :2], check_dtype=False)
    assert forecast["forecast"].between(earlier["q0.1"], earlier["q0.9"]).all()
    recurra.save(forecaster, tmp_path / "new")
    with warnings.catch_warnings(action="error"):
        pd.testing.assert_frame_equal(recurra.load(tmp_path / "new").predict(), forecast, check_exact=True)


def test_a_forecaster_of_format_1_keeps_its_columns_and_its_plan():
    old = FOLDER.parent / "format1" / "forecaster_covariates"
    with pytest.warns(UserWarning, match="format 1"):
        forecaster = recurra.load(old)
    roles = forecaster.targets, forecaster.past, forecaster.future, forecaster.static
    assert roles == (["sales", "visits"], ["rain"], ["offer"], ["region"])
    assert (forecaster.cap, forecaster.rules.tz, forecaster.season) == (500, "Europe/Berlin", 7)
    assert len(forecaster.history()) == 2 * 2 * 60
    forecast, earlier = forecaster.predict(), pd.read_csv(old / "expected.csv")
    assert forecast["unique_id"].tolist() == earlier["unique_id"].tolist()
    np.testing.assert_allclose(forecast["forecast"], earlier["forecast"], rtol=0.05)


@fixtures_with("expected.npz")
def test_estimators(folder):
    estimator, expected = recurra.load(folder), np.load(folder / "expected.npz")
    numbers = getattr(estimator, "predict_proba", estimator.predict)(expected["x"])
    np.testing.assert_allclose(numbers, expected["numbers"], atol=1e-4)
    assert estimator.score(expected["x"], expected["predicted"]) == pytest.approx(1, abs=1e-4)
