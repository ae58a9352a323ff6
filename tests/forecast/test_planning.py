"""What lies between a planner's frame and the model: absent rows, covariates as typed, local time and bounds."""

import numpy as np
import pandas as pd
import pytest

from recurra.errors import InputError
from recurra.forecast import Forecaster, SeriesWarning
from recurra.forecast.covariates import code_of, encode

DAYS = pd.date_range("2024-01-01", periods=147)
NOISE = np.random.default_rng(0).normal(size=2000)
OFFER = NOISE[-147:] > 0.8


def quick(horizon, **options):
    return Forecaster(horizon, steps=0, **options)


def panel(**series):
    parts = (pd.DataFrame({"unique_id": name, "ds": DAYS[: len(y)], "y": y}) for name, y in series.items())
    return pd.concat(parts, ignore_index=True)


def test_order_lines_are_forecast_from_one_origin_and_the_rules_are_saved(tmp_path):
    units = np.random.default_rng(0).poisson(0.4, (2, 147))
    units[0, [0, -1]], units[1, -9:] = 1, 0
    whole = panel(a=units[0], b=units[1])
    lines = whole.loc[whole.index.repeat(whole["y"])].assign(y=12)
    with pytest.raises(InputError, match='absent="zero"'):
        quick(7, duplicates="sum").fit(lines.drop_duplicates())
    with pytest.warns(SeriesWarning):
        quick(7, absent="zero", duplicates="sum", cap=3).fit(lines).save(tmp_path)
    forecaster = Forecaster.load(tmp_path)
    np.testing.assert_array_equal(forecaster.history()["y"], 12 * whole["y"])
    with pytest.warns(SeriesWarning):
        forecast = forecaster.predict(lines)
    pd.testing.assert_frame_equal(forecast, forecaster.predict())
    assert list(forecast["ds"]) == [*pd.date_range("2024-05-27", periods=7)] * 2
    assert forecast["q0.9"].max() == 3


def test_empty_stopped_and_new_series_stop_nothing():
    frame = panel(a=90 + NOISE[:147], empty=np.full(147, np.nan), old=40 + NOISE[:100], new=20 + NOISE[:147])
    frame = frame[(frame["unique_id"] != "new") | (frame["ds"] >= DAYS[-4])]
    with pytest.warns(SeriesWarning) as caught:
        own, shared = (quick(3, absent=absent).fit(frame).predict() for absent in (None, "gap"))
        tested = quick(3).backtest(frame)
    for note in ("'y': empty", "old (2024-04-09)", "go by: new", "3 windows of 3: new"):
        assert any(note in str(warning.message) for warning in caught)
    assert own.groupby("unique_id")["ds"].min().astype(str).tolist() == ["2024-05-27", "2024-05-27", "2024-04-10"]
    assert shared.groupby("unique_id")["ds"].min().astype(str).tolist() == ["2024-05-27"] * 3
    assert tested["unique_id"].unique().tolist() == ["a", "old"]


@pytest.mark.parametrize(
    ("history", "plan"),
    [
        ((1, np.nan), (1, np.nan)),
        ((1, 0), (1, np.nan)),
        ((0.25, np.nan), (0.25, 0)),
        (("Yes", "No"), (" yes", "NO")),
        (("Y", "N"), (True, False)),
        (("x", None), ("X", "no")),
        (("Black Friday", ""), ("black  friday", None)),
    ],
)
def test_a_plan_may_be_typed_unlike_the_history(history, plan):
    past, future = (pd.DataFrame({"offer": [on if offer else off for offer in OFFER]}) for on, off in (history, plan))
    codes = {"offer": code_of(past["offer"], planned=True)}
    np.testing.assert_array_equal(encode(future, codes), encode(past, codes))
    assert abs(np.corrcoef(encode(future, codes)[:, 0], OFFER)[0, 1]) == pytest.approx(1)


def test_a_plan_works_for_the_series_that_go_on_and_its_labels_must_be_known():
    signal = 50 + 100 * OFFER
    frame = panel(a=signal + NOISE[:147], old=signal[:90] + NOISE[:90])
    frame["offer"] = np.where(np.r_[OFFER, OFFER[:90]], "Flyer", None)
    frame.loc[140:146, "y"] = np.nan
    with pytest.warns(SeriesWarning, match="stopped"):
        forecaster = quick(7, future=["offer"], absent="gap").fit(frame)
    forecast = forecaster.predict()
    assert list(forecast["ds"]) == [*DAYS[140:]] * 2
    np.testing.assert_allclose(forecast["forecast"][:7], signal[140:], rtol=0.05)
    with pytest.raises(InputError, match="label 'TV' in the future"):
        forecaster.predict(future=pd.DataFrame({"ds": DAYS[140:], "offer": "TV"}))


@pytest.mark.parametrize("end", ["2025-10-25 23:00", "2025-03-29 23:00", "2025-10-29 23:00"])
def test_the_day_keeps_its_shape_on_the_wall_clock(end):
    times = pd.date_range(end=end, periods=700, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"ds": times.tz_localize(None), "y": 50 + 50 * times.hour.isin(range(8, 18)) + NOISE[:700]})
    forecast = quick(48, tz="Europe/Berlin", lookback=48).fit(frame[-300:]).predict()
    assert list(forecast["ds"]) == list(pd.date_range(times[-1], periods=49, freq="h")[1:])
    np.testing.assert_allclose(forecast["forecast"], 50 + 50 * forecast["ds"].dt.hour.between(8, 17), atol=5)


def test_one_return_does_not_license_negative_sales():
    falling = np.linspace(150, 3, 147) + NOISE[:147]
    frame = panel(returned=np.where(np.arange(147) == 20, -1, falling), signed=falling - 20)
    forecaster = quick(30).fit(frame)
    lowest = forecaster.predict().groupby("unique_id")["q0.1"].min()
    assert lowest["returned"] == 0
    assert lowest["signed"] < -20
    forecaster.floor, forecaster.cap = -2, 1
    assert forecaster.predict().iloc[:30, 2:].stack().agg(["min", "max"]).tolist() == [-2, 1]
    with pytest.raises(InputError, match="lies above the cap"):
        Forecaster(3, floor=2, cap=1)


def test_a_percentage_stops_at_100():
    frame = pd.DataFrame({"ds": DAYS, "occupancy %": np.linspace(40, 99, 147) + NOISE[:147] / 9})
    assert quick(30).fit(frame).predict()["q0.9"].max() == 100


def test_undated_rows_that_are_counted_anew_keep_their_phase():
    signal = np.resize([0.0, 5, 9, 4, 12, 30, -10], 310)
    y = signal + NOISE[:310] / 4
    forecaster = quick(7).fit(pd.DataFrame({"ds": range(300), "y": y[:300]}))
    forecast = forecaster.predict(pd.DataFrame({"ds": range(300), "y": y[3:303]}))
    np.testing.assert_allclose(forecast["forecast"], signal[303:], atol=0.6)
