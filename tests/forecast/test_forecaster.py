"""The forecaster on series whose future is known by construction."""

import numpy as np
import pandas as pd
import pytest
import torch

from recurra.errors import InputError
from recurra.forecast import Forecaster, SeriesWarning
from recurra.forecast.seasons import choose_seasons
from recurra.tables.timeline import Timeline

QUANTILES = ["q0.01", "q0.1", "q0.5", "q0.9", "q0.999"]


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def weekly(count, seed=0):
    """The signal and a noisy frame of it, with noise of spread 1."""
    signal = 100 + np.resize([0.0, 5, 9, 4, 12, 30, -10], count)
    dates = pd.date_range("2021-01-04", periods=count)
    return signal, pd.DataFrame({"unique_id": "a", "ds": dates, "y": signal + noise(count, seed)})


def quick(horizon, **options):
    return Forecaster(horizon, **{"steps": 0, "lookback": 28, **options})


@pytest.fixture(scope="module")
def fitted():
    return quick(7, quantiles=[0.9, 0.1, 0.5, 0.01, 0.999], steps=2).fit(weekly(500)[1])


def test_forecast_finds_the_signal_with_ordered_quantiles(fitted):
    forecast = fitted.predict()
    assert list(forecast) == ["unique_id", "ds", "forecast", *QUANTILES]
    assert list(forecast["ds"]) == list(pd.date_range("2022-05-19", periods=7))
    np.testing.assert_allclose(forecast["forecast"], weekly(507)[0][500:], atol=0.6)
    assert (np.diff(forecast[QUANTILES]) > 0).all()
    np.testing.assert_array_equal(forecast["q0.5"], forecast["forecast"])
    np.testing.assert_allclose(forecast["q0.9"] - forecast["q0.1"], 2 * 1.28, rtol=0.25)
    assert fitted.report.error < 0.85 * fitted.report.seasonal_naive_error


def test_newer_history_and_unseen_series_need_no_refit(fitted):
    signal, frame = weekly(607)
    moved = frame[:600].assign(y=frame["y"] + 50 * (frame.index > 350))
    other = frame[400:600].assign(unique_id="b", y=frame["y"] * 1000)
    forecast = fitted.predict(pd.concat([moved, other]).sample(frac=1, random_state=0)).set_index("unique_id")
    assert forecast["ds"].min() == frame["ds"][600]
    np.testing.assert_allclose(forecast.loc["a", "forecast"], signal[600:] + 50, atol=8)
    np.testing.assert_allclose(forecast.loc["b", "forecast"], signal[600:] * 1000, atol=1500)


def test_saved_forecaster_is_the_same_and_can_train_further(fitted, tmp_path):
    fitted.save(tmp_path)
    loaded = Forecaster.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.predict(), fitted.predict(), check_exact=True)
    assert loaded.report == fitted.report
    signal, frame = weekly(557)
    np.testing.assert_allclose(loaded.fit(frame[:550], resume=True).predict()["forecast"], signal[550:], atol=0.6)


def test_a_fit_is_quiet_repeatable_and_leaves_its_surroundings_alone(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, state = weekly(100)[1], torch.get_rng_state()
    first = quick(3, steps=2).fit(frame)
    pd.testing.assert_frame_equal(frame, weekly(100)[1])
    frame["y"] = 0.0
    pd.testing.assert_frame_equal(first.predict(), quick(3, steps=2).fit(weekly(100)[1]).predict(), check_exact=True)
    assert torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_blanks_are_masked_and_equal_absent_rows():
    signal, frame = weekly(407)
    frame = frame[:400].copy()
    frame.loc[(noise(400, 1) > 0.5) & (frame.index % 399 > 0) | frame.index.isin(range(385, 399)), "y"] = np.nan
    forecaster = quick(7).fit(frame)
    np.testing.assert_allclose(forecaster.predict()["forecast"], signal[400:], atol=1)
    pd.testing.assert_frame_equal(forecaster.predict(), quick(7).fit(frame.dropna()).predict())
    pd.testing.assert_series_equal(forecaster.history()["y"], frame["y"])


def test_backtest_is_calibrated_and_cannot_see_ahead():
    frame = weekly(900)[1]
    result = quick(7).backtest(frame, windows=40)
    np.testing.assert_array_equal(result["y"], frame["y"][-280:])
    np.testing.assert_array_equal(result["seasonal_naive"], frame["y"][-287:-7])
    assert (result["ds"] - result["cutoff"]).dt.days.tolist() == list(range(1, 8)) * 40
    assert 0.72 < result["y"].between(result["q0.1"], result["q0.9"]).mean() < 0.88
    changed = quick(7).backtest(frame.assign(y=frame["y"] - 500 * (frame.index >= 620))[:634], windows=2)
    pd.testing.assert_series_equal(changed["forecast"][:7], result["forecast"][:7])


def test_holidays_are_learned_without_a_calendar():
    dates = pd.date_range("2015-01-01", "2021-12-31")
    fourth_thursday = (dates.month == 11) & (dates.day_of_week == 3) & (dates.day > 21) & (dates.day < 29)
    signal = 50.0 - 20 * fourth_thursday - 30 * ((dates.month == 12) & (dates.day == 25))
    frame = pd.DataFrame({"ds": dates, "y": signal + noise(len(dates))})
    np.testing.assert_allclose(Forecaster(40).predict(frame[:-40])["forecast"], signal[-40:], atol=3)


def test_the_season_of_an_undated_series_is_found():
    signal = np.resize(noise(13) * 5, 313)
    forecast = quick(13).fit(pd.DataFrame({"ds": range(300), "y": signal[:300] + noise(300, 1) / 2})).predict()
    assert forecast["ds"].tolist() == list(range(300, 313))
    np.testing.assert_allclose(forecast["forecast"], signal[300:], atol=0.6)


def test_known_future_covariates():
    frame = weekly(407)[1].assign(price=noise(407, 1), offer=np.where(noise(407, 2) > 0, "yes", "no"))
    frame["y"] += 15 * (frame["offer"] == "yes") - 6 * frame["price"]
    forecaster = quick(7, future=["price", "offer"]).fit(frame[:400])
    forecast = forecaster.predict(future=frame[400:].drop(columns=["y", "unique_id"]))
    np.testing.assert_allclose(forecast["forecast"], frame["y"][400:], atol=3)
    pd.testing.assert_frame_equal(forecaster.predict(frame.assign(y=frame["y"][:400])), forecast)
    with pytest.raises(InputError, match="give price, offer for the next 7 steps"):
        forecaster.predict()
    with pytest.raises(InputError, match="no row for series 'a' at 2022-02-14"):
        forecaster.predict(future=frame[400:406])


@pytest.mark.parametrize("options", [{"past": ["lead"]}, {"targets": ["y", "lead"]}])
def test_a_leading_series_helps_as_covariate_or_channel(options):
    lead = noise(603)
    frame = pd.DataFrame({"ds": range(600), "lead": lead[3:], "y": lead[:600] + noise(600, 1) / 20})
    forecast = quick(3, **options).fit(frame).predict().query("unique_id == 'y'")
    np.testing.assert_allclose(forecast["forecast"], lead[600:], atol=0.25)


def test_an_effect_may_bend():
    heat = 15 + 8 * noise(407, 1)
    frame = weekly(407)[1].assign(heat=heat)
    frame["y"] += 3 * abs(heat - 15)
    forecast = Forecaster(7, future=["heat"]).predict(frame.assign(y=frame["y"][:400]))
    np.testing.assert_allclose(forecast["forecast"], frame["y"][400:], atol=4)


def test_fine_tuning_learns_what_no_regression_can():
    """The series is the product of two covariates."""
    first, second = np.sign(noise((2, 612), 1))
    frame = pd.DataFrame({"ds": range(612), "y": first * second + noise(612) / 20, "first": first, "second": second})
    forecaster = Forecaster(12, future=["first", "second"], steps=22).fit(frame[:600])
    assert abs(forecaster.predict(future=frame[600:])["forecast"] - frame["y"][600:].array).mean() < 0.2  # Not 1.
    assert forecaster.report.tuning_steps > 0


def test_a_static_covariate_tells_series_apart_that_their_histories_cannot():
    """Each noisy series drifts up or down according to its label, and a new one has only that to go by."""
    ids, steps = np.divmod(np.arange(60 * 9), 9)
    y = 20 + np.where(ids % 2, 0.5, -0.5) * steps + noise(len(ids))
    frame = pd.DataFrame({"unique_id": ids, "ds": steps, "y": y, "kind": np.where(ids % 2, "up", "down")})
    forecaster = Forecaster(2, static=["kind"], steps=4).fit(frame)
    down, up = (forecaster.predict(frame[:3].assign(kind=kind))["forecast"] for kind in ("down", "up"))
    assert (up > down + 0.2).all()


def test_fine_tuning_that_harms_the_held_out_windows_is_undone(monkeypatch):
    monkeypatch.setattr(
        "recurra.forecast.neural.quantile_loss", lambda network, batch: network(batch.inputs).mean().exp()
    )
    frame = weekly(150)[1]
    harmed = quick(7, steps=4).fit(frame)
    assert harmed.report.tuning_steps == 0
    pd.testing.assert_frame_equal(harmed.predict(), quick(7).fit(frame).predict(), check_exact=True)


def test_a_forecast_needs_no_fit_and_depends_on_the_history_alone():
    signal, frame = weekly(207)
    forecaster, alone = Forecaster(7), frame[:200]
    forecast = forecaster.predict(alone)
    np.testing.assert_allclose(forecast["forecast"], signal[200:], atol=1)
    assert forecaster.report is None
    pd.testing.assert_series_equal(forecaster.history(alone)["y"], alone["y"])
    others = [frame[170:200].assign(unique_id="short"), alone.assign(unique_id="scaled", y=alone["y"] * 1e6)]
    together = forecaster.predict(pd.concat([*others, alone])).set_index("unique_id")
    np.testing.assert_allclose(together.loc["a", "q0.9"], forecast["q0.9"], rtol=1e-5)
    np.testing.assert_allclose(together.loc["scaled", "q0.9"], forecast["q0.9"] * 1e6, rtol=1e-5)
    with pytest.warns(SeriesWarning, match="not used without a fit: x"):
        Forecaster(7, past=["x"]).predict(alone.assign(x=noise(200)))


@pytest.mark.parametrize("days", [6, 7])
def test_hours_have_a_week_of_the_length_that_their_values_show(days):
    hours = np.arange(24 * (5 * days + 1))
    signal = 20 + 80 * np.sin(hours * np.pi / 24) ** 2 * np.where(hours // 24 % days >= days - 2, 0.4, 1)
    frame = pd.DataFrame(
        {"ds": pd.date_range("2025-01-06", periods=len(hours), freq="h"), "y": signal + noise(len(hours))}
    )
    np.testing.assert_allclose(Forecaster(96).predict(frame[:-96])["forecast"], signal[-96:], atol=5)


def test_a_trend_is_not_taken_for_a_shorter_week():
    hours = np.arange(700)
    y = hours / 10 + 20 * np.sin(hours * np.pi / 12) + noise(700)
    assert choose_seasons([y], Timeline("count", 1)) == (24, 168)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_channels_stay_constant_beside_one_that_starts_late():
    frame = pd.DataFrame({"ds": range(100), "seven": 7.0, "zero": 0.0, "late": np.r_[[np.nan] * 95, noise(5)]})
    forecast = quick(1).fit(frame).predict().set_index("unique_id").drop(columns="ds")
    assert forecast.loc[["seven", "zero"]].to_numpy().tolist() == [[7, 7, 7], [0, 0, 0]]
    assert np.isfinite(forecast.loc["late"]).all()


def test_one_point_is_enough():
    dated = pd.DataFrame({"ds": ["2025-03-01"], "y": 40})
    assert Forecaster(2, freq="MS").predict(dated)["ds"].dt.month.tolist() == [4, 5]
    np.testing.assert_allclose(Forecaster(2).predict(dated.assign(ds=7))[["ds", "forecast"]], [[8, 40], [9, 40]], 0.1)
    with pytest.raises(InputError, match="give it with freq"):
        Forecaster(2).predict(dated)


def test_the_longest_horizon_keeps_the_season_and_widens_the_band():
    signal, frame = weekly(5300)
    forecast = Forecaster(5000).predict(frame[:300])
    assert np.corrcoef(forecast["forecast"][-700:], signal[-700:])[0, 1] > 0.9
    first, last = (forecast["q0.9"] - forecast["q0.1"]).to_numpy()[[range(7), range(-7, 0)]].mean(1)
    assert last > 2 * first


def test_a_season_that_the_calendar_does_not_name_is_found():
    signal = 50 + np.resize(noise(13) * 5, 413)
    frame = pd.DataFrame(
        {"ds": pd.date_range("2025-01-01", periods=400, freq="h"), "y": signal[:400] + noise(400, 1) / 2}
    )
    np.testing.assert_allclose(Forecaster(13).predict(frame)["forecast"], signal[400:], atol=1)


@pytest.mark.filterwarnings("ignore:new, with")
def test_awkward_series_side_by_side():
    series = {
        "constant": np.full(60, 7.0),
        "zeros": np.zeros(60),
        "single": np.array([3.0]),
        "huge": 1e15 + np.arange(60) * 1e12,
        "tiny": 1e-12 * (5 + noise(60) / 10),
        "late": np.r_[np.full(55, np.nan), 2, 2.1, 2, 2.1, 2],
        "sparse": np.resize([0.0, 0, 0, 0, 0, 0, 0, 0, 0, 4], 51),
    }
    frame = pd.concat(pd.DataFrame({"unique_id": name, "ds": range(len(y)), "y": y}) for name, y in series.items())
    forecast = quick(2).fit(frame).predict().set_index("unique_id")
    assert np.isfinite(forecast).all(axis=None)
    assert (forecast["q0.1"] >= 0).all()
    for name, y in series.items():
        np.testing.assert_allclose(
            forecast.loc[name, "forecast"], y[-1], rtol=0.1, atol=0.5 * (name == "sparse") + 1e-13
        )


@pytest.mark.parametrize(("count", "horizon"), [(6, 1), (7, 12), (10, 1), (10, 30), (25, 400)])
def test_horizon_may_outrun_a_short_history(count, horizon):
    forecast = quick(horizon).fit(weekly(count)[1]).predict()
    assert len(forecast) == horizon
    assert forecast["forecast"].between(0, 300).all()
    assert (forecast["q0.1"] < forecast["q0.9"]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: Forecaster(0), "horizon must be"),
        (lambda frame: Forecaster(3, [10, 90]), "between 0 and 1"),
        (lambda frame: Forecaster(3, past=["x"], future=["x"]), "two roles"),
        (lambda frame: Forecaster(3).predict(), "not been fitted"),
        (lambda frame: Forecaster(3).fit(frame["y"]), "expected a pandas DataFrame"),
        (lambda frame: Forecaster(3).fit(frame.drop(columns="ds")), "column 'ds'"),
        (lambda frame: Forecaster(3).fit(frame[:5]), "at least 6 values"),
        (lambda frame: Forecaster(3).fit(frame.assign(y="x")), "must hold numbers"),
        (lambda frame: Forecaster(3).fit(frame.assign(y=np.inf)), "holds inf"),
        (lambda frame: Forecaster(3).fit(frame.assign(y=np.nan)), "no value of 'y'"),
        (lambda frame: Forecaster(3, static=["x"]).fit(frame.assign(x=frame["y"])), "changes within a series"),
        (lambda frame: Forecaster(30).backtest(frame), "too short"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call(weekly(50)[1])


def test_history_of_another_frequency_is_refused(fitted):
    frame = weekly(200)[1]
    for other, message in ((frame[::7], "further apart"), (frame.assign(ds=range(200)), "unlike the times")):
        with pytest.raises(InputError, match=message):
            fitted.predict(other)


def test_a_sensor_that_died_long_ago_does_not_drift_off_its_scale():
    steps, noise = np.arange(3000), np.random.default_rng(0).normal(0, 0.1, (2, 3000))
    frame = pd.DataFrame({"ds": steps, "alive": noise[0], "dead": np.where(steps < 200, steps / 20 + noise[1], np.nan)})
    forecast = Forecaster(5).predict(frame)
    assert forecast.query("unique_id == 'dead'")["forecast"].between(5, 15).all()
