import enum
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score, recall_score
from sklearn.model_selection import GridSearchCV

import recurra
from recurra import SequenceClassifier, SequenceRegressor
from recurra.errors import InputError

TINY = {"hidden_size": 8, "networks": 2, "filters": 32, "steps": 2}
Side = enum.Enum("Side", "LEFT RIGHT")


def bumps(count, seed=0):
    """Noise of unequal lengths in which two channels each have one bump; the label is which comes first."""
    random = np.random.default_rng(seed)
    sequences, first = [], np.arange(count) % 2
    for label in first:
        x = random.normal(0, 0.3, (random.integers(12, 50), 2))
        x[np.sort(random.choice(len(x) // 3, 2, replace=False)) * 3, [label, 1 - label]] += 4
        sequences.append(x)
    return sequences, first


def waves(count, seed=0):
    random = np.random.default_rng(seed)
    rates, heights = random.uniform(0.2, 1, count), random.uniform(1, 3, count)
    sequences = [
        h * np.sin(r * np.arange(random.integers(30, 90)) + 9 * h) for r, h in zip(rates, heights, strict=True)
    ]
    return sequences, np.stack([rates, 1e9 + heights], 1)


@pytest.fixture(scope="module")
def classifier():
    return SequenceClassifier(**TINY).fit(*bumps(20))


@pytest.mark.parametrize("filters", [0, 128])
def test_the_classifier_learns_the_order_of_events(filters):
    model = SequenceClassifier(hidden_size=16, networks=2, filters=filters, steps=120).fit(*bumps(200))
    X, y = bumps(100, seed=1)
    assert model.score(X, y) == accuracy_score(y, model.predict(X)) > 0.9
    assert model.held_out_score_ > 0.9
    np.testing.assert_allclose(model.predict_proba(X).sum(1), 1)


def faults(count, share, seed=0):
    """Noise, of which a share is raised for a few steps. The best possible recall of both classes is 0.89."""
    X, y = np.random.default_rng(seed).normal(size=(count, 20)), np.arange(count) < share * count
    X[y, 8:14] += 1
    return X, y.astype(int)


@pytest.mark.parametrize("filters", [0, 128])
def test_a_rare_class_is_found(filters):
    model = SequenceClassifier(hidden_size=16, networks=2, filters=filters, steps=60).fit(*faults(400, 0.05))
    X, y = faults(600, 0.5, seed=1)
    recall = recall_score(y, model.predict(X), average=None)
    assert recall.min() > 0.6
    assert model.held_out_score_ == pytest.approx(recall.mean(), abs=0.12)


def test_the_score_shows_a_class_that_is_never_found():
    X, y = faults(200, 0.05)
    model = SequenceClassifier(**TINY, class_weight=None).fit(np.random.default_rng(0).permutation(X), y)
    assert (model.held_out_recall_.tolist(), model.held_out_score_) == ([1, 0], 0.5)


def test_one_stray_label_does_not_take_over():
    X, y = faults(200, 0.5)
    y[0] = 2
    model = SequenceClassifier(**TINY | {"filters": 128, "steps": 30}).fit(X, y)
    assert np.mean(model.predict(faults(200, 0.5, seed=1)[0]) == 2) < 0.02


@pytest.mark.parametrize("estimator", [SequenceClassifier, SequenceRegressor])
def test_integers_that_may_be_token_ids_are_refused_until_their_meaning_is_given(estimator):
    ids = np.random.default_rng(0).integers(6, size=(80, 5))
    y = (ids == 3).any(1).astype(int)
    padded = np.c_[ids, np.full(80, -100)]
    for X in (ids, ids.tolist(), torch.tensor(ids)[..., None], iter(ids), pd.DataFrame(ids), padded):
        with pytest.raises(InputError, match="token ids or measurements"):
            estimator(**TINY).fit(X, y)
    assert estimator(**TINY | {"filters": 128}).fit([np.eye(6)[x] for x in ids], y).held_out_score_ > 0.7
    for X in (ids - 3, ids % 2, np.stack([ids, ids], 2)):
        found, expected = (estimator(**TINY).fit(each, y)._outputs(X) for each in (X, X.astype(float)))
        assert torch.equal(found, expected)


def test_random_labels_get_no_confidence():
    X, y = bumps(100)
    model = SequenceClassifier(**TINY | {"steps": 100}).fit(X, np.random.default_rng(1).permutation(y))
    assert model.held_out_score_ < 0.65
    assert model.predict_proba(bumps(100, seed=2)[0]).max(1).mean() < 0.65


@pytest.mark.parametrize("filters", [0, 128])
def test_the_regressor_learns_outputs_of_any_scale(filters):
    model = SequenceRegressor(hidden_size=16, networks=2, filters=filters, steps=120).fit(*waves(100))
    X, y = waves(50, seed=1)
    assert model.score(X, y) == pytest.approx(r2_score(y, model.predict(X)))
    assert model.score(X, y) > 0.9


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 3)])
def test_predictions_have_the_shape_of_the_targets(shape):
    X, y = waves(6)[0], np.full(shape, 2.5)
    model = SequenceRegressor(**TINY).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), y, strict=True)
    assert model.predict([]).shape == (0, *shape[1:])


def test_a_prediction_does_not_depend_on_its_company():
    X, y = waves(10)
    model, X = SequenceRegressor(**TINY).fit(X, y[:, 0]), [*X, np.ones(1), np.zeros(700)]
    np.testing.assert_allclose(model.predict(X), [model.predict([x])[0] for x in X], atol=1e-4)


def test_units_do_not_matter(classifier):
    X, y = bumps(20)
    rescaled = [x * [1e-12, 1e3] + [0, 1e9] for x in X]
    found = SequenceClassifier(**TINY).fit(rescaled, y).predict_proba(rescaled)
    np.testing.assert_allclose(found, classifier.predict_proba(X), atol=0.01)


def test_one_wild_value_does_not_flatten_its_channel():
    X, y = waves(60)
    X[0][3] = 1e12
    model, (X, y) = SequenceRegressor(**TINY | {"filters": 128}).fit(X, y), waves(30, seed=1)
    assert model.score(X, y) > 0.8


def test_constant_and_absent_channels_are_ignored():
    X, y = bumps(10)
    model = SequenceClassifier(**TINY).fit([np.c_[x, np.full((len(x), 2), [0.1, np.nan])] for x in X], y)
    low, high = ([np.c_[x, np.full((len(x), 2), value)] for x in X] for value in (0.1, 1e6))
    assert np.isfinite(model.predict_proba(low)).all()
    np.testing.assert_array_equal(model.predict_proba(low), model.predict_proba(high))


def test_the_seed_decides_and_the_callers_generator_is_left_alone(classifier):
    (X, y), before = bumps(20), torch.get_rng_state()
    with torch.no_grad():
        same, other = (SequenceClassifier(**TINY, random_state=seed).fit(X, y).predict_proba(X) for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(same, classifier.predict_proba(X))
    assert not np.allclose(same, other)


@pytest.mark.parametrize(
    "pair",
    [
        ["né", "=oui"],
        [True, False],
        [2**62 + 1, -3],
        [0.5, 2.0],
        [1, "1"],
        [b"a", b"b"],
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
    ],
    ids=str,
)
def test_labels_come_back_as_given_even_after_saving(pair, tmp_path):
    X, y = [np.full(5, float(index % 2)) for index in range(8)], [*pair] * 4
    recurra.save(SequenceClassifier(**TINY).fit(X, y), tmp_path)
    assert list(recurra.load(tmp_path).predict(X)) == y


@pytest.mark.parametrize("pair", [[(1, 2), (3, 4)], list(Side)], ids=str)
def test_labels_that_are_objects_need_pickle(pair, tmp_path):
    X, y = [np.full(5, float(index % 2)) for index in range(8)], pair * 4
    model = SequenceClassifier(**TINY).fit(X, y)
    assert list(model.predict(X)) == y
    with pytest.raises(InputError, match="use pickle"):
        recurra.save(model, tmp_path)


def test_two_sequences_of_one_step_are_enough():
    assert SequenceClassifier(steps=20).fit([[0], [1]], ["a", "b"]).predict([[1], [0]]).tolist() == ["b", "a"]


def test_saved_and_pickled_models_predict_the_same(classifier, tmp_path):
    X, y = bumps(10, seed=3)
    for model in (classifier, SequenceRegressor(**TINY).fit(X, y)):
        recurra.save(model, tmp_path)
        for copy in (recurra.load(tmp_path), type(model).load(tmp_path), pickle.loads(pickle.dumps(model))):
            assert (copy.get_params(), copy.held_out_score_) == (model.get_params(), model.held_out_score_)
            assert torch.equal(copy._outputs(X), model._outputs(X))
            np.testing.assert_array_equal(copy.predict(X), model.predict(X), strict=True)


def test_a_damaged_save_is_named(classifier, tmp_path):
    classifier.save(tmp_path)
    header = json.loads((tmp_path / "config.json").read_text())
    header["config"]["targets"]["labels"].pop()
    (tmp_path / "config.json").write_text(json.dumps(header))
    with pytest.raises(InputError, match="SequenceClassifier is damaged"):
        recurra.load(tmp_path)


@pytest.mark.parametrize("size", ["channels", "outputs", "span", "hidden_size", "networks", "filters"])
def test_a_saved_plan_of_absurd_size_or_type_is_refused(classifier, size, tmp_path):
    classifier.save(tmp_path)
    header = json.loads((tmp_path / "config.json").read_text())
    for header["config"]["plan"][size] in (10**6, 10**12, 10**400, "8", -1):
        (tmp_path / "config.json").write_text(json.dumps(header))
        with pytest.raises(InputError, match="is damaged"):
            recurra.load(tmp_path)


def test_scikit_learn_can_search_over_it():
    X, y = bumps(12)
    search = GridSearchCV(SequenceClassifier(**TINY), {"filters": np.array([0, 16])}, cv=2, scoring="roc_auc")
    assert np.isfinite(search.fit(X, y).cv_results_["mean_test_score"]).all()
    assert clone(search.best_estimator_).get_params() == SequenceClassifier(**TINY | search.best_params_).get_params()
    assert is_classifier(SequenceClassifier())
    assert is_regressor(SequenceRegressor())


def test_data_frames_must_keep_their_columns():
    X, y = bumps(6)
    frames = [pd.DataFrame(x, columns=["a", "b"]) for x in X]
    model = SequenceClassifier(**TINY).fit(frames, pd.Series(y, dtype="category"))
    np.testing.assert_array_equal(model.predict_proba(frames), model.predict_proba(X))
    with pytest.raises(InputError, match=r"columns \['b', 'a'\]"):
        model.predict([frames[0][["b", "a"]]])


def test_misuse_is_explained_and_leaves_the_model_as_it_was(classifier):
    (X, y), model = bumps(6), pickle.loads(pickle.dumps(classifier))
    with pytest.raises(InputError, match="not been fitted"):
        SequenceClassifier().predict(X)
    with pytest.raises(InputError, match="3 channels, where 2"):
        model.predict([np.ones((5, 3))])
    with pytest.raises(InputError, match="unknown parameters"):
        model.set_params(epochs=3)
    with pytest.raises(ValueError, match="networks must be at least 2"):
        model.set_params(networks=1).fit(X, y + 5)
    np.testing.assert_array_equal(model.predict(X), classifier.predict(X))
    with pytest.warns(UserWarning, match="Transpose"):
        SequenceClassifier(**TINY).fit(np.random.default_rng(0).normal(size=(6, 1, 20)), y)
