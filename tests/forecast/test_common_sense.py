"""What anyone would forecast by eye, at many seeds and sizes, with no fit and after one."""

import numpy as np
import pandas as pd
import pytest

from recurra.forecast import Forecaster, SeriesWarning
from recurra.forecast.typos import find_typos

SCALES = (1, 30, 1000, 0.01)
WEEK = np.array([1.0, 0.95, 0.9, 1.0, 1.1, 1.4, 1.2])
YEAR = np.array([80, 75, 90, 95, 100, 100, 95, 95, 105, 110, 150, 300.0])


def noisy(signal, share, seed):
    return signal * (1 + share * np.random.default_rng(seed).normal(size=len(signal)))


def frame_of(y, freq, name="a"):
    return pd.DataFrame({"unique_id": name, "ds": pd.date_range(end="2025-06-01", periods=len(y), freq=freq), "y": y})


@pytest.fixture(params=["no fit", "fit"])
def forecasts(request):
    """Gives (the signal ahead, the (3, H) median, q0.1 and q0.9) for noisy copies of signals.

    With no fit every signal is forecast at every seed and scale. A fit is made for each signal on its own.
    """

    def run(signals, share, freq, horizon):
        if request.param == "fit":
            for seed, signal in enumerate(signals):
                frame = frame_of(noisy(signal[:-horizon], share, seed), freq)
                yield signal[-horizon:], Forecaster(horizon).fit(frame).predict().iloc[:, 2:].to_numpy().T
            return
        cases = [(signal, scale) for signal in signals for scale in SCALES]
        frame = pd.concat(
            frame_of(noisy(signal[:-horizon], share, seed) * scale, freq, seed)
            for seed, (signal, scale) in enumerate(cases)
        )
        result = Forecaster(horizon).predict(frame).iloc[:, 2:].to_numpy().reshape(len(cases), horizon, 3)
        for (signal, scale), quantiles in zip(cases, result, strict=True):
            yield signal[-horizon:], quantiles.T / scale

    return run


def test_steady_growth_goes_on(forecasts):
    signals = [1000 * 1.05 ** np.arange(months + 12) for months in (20, 30, 60)]
    for truth, (median, _, _) in forecasts(signals, 0.01, "MS", 12):
        assert (median[3:] > median[:-3]).all()
        np.testing.assert_allclose(median, truth, rtol=0.15)


def test_a_line_goes_on(forecasts):
    signals = [100 + 10.0 * np.arange(months + 12) for months in (14, 24, 70)]
    for truth, (median, _, _) in forecasts(signals, 0.001, "MS", 12):
        np.testing.assert_allclose(median, truth, rtol=0.05)


def test_a_launch_neither_explodes_nor_collapses(forecasts):
    signals = [1 + 3000 / (1 + np.exp(0.6 * (15 - np.arange(weeks + 52)))) for weeks in (12, 15, 22)]
    for truth, (median, _, high) in forecasts(signals, 0.05, "W", 52):
        assert truth[0] / 2 < median.min() <= median.max() < 10 * truth[0]
        assert high.max() < 50 * truth[0]


def test_a_level_shift_is_followed(forecasts):
    shifts = ((100, 10, 3), (286, 14, 3), (500, 20, 3), (286, 14, 0.4))
    signals = [100 * np.r_[np.ones(before), np.full(age + 14, factor)] for before, age, factor in shifts]
    for truth, (median, _, _) in forecasts(signals, 0.04, "D", 14):
        np.testing.assert_allclose(median, truth, rtol=0.12)


def test_last_years_peak_comes_again(forecasts):
    signals = [np.resize(np.roll(YEAR, months - 9), months + 6) for months in (13, 18, 24, 40)]
    for truth, (median, _, _) in forecasts(signals, 0.03, "MS", 6):
        assert median.argmax() == truth.argmax()
        np.testing.assert_allclose(median, truth, rtol=0.25)


def test_last_years_summer_dip_comes_again(forecasts):
    days = np.arange(546 + 62)
    signal = 1000 * WEEK[days % 7] * np.where((days % 365 >= 212) & (days % 365 < 243), 0.6, 1)
    for truth, (median, _, _) in forecasts([signal], 0.02, "D", 62):
        np.testing.assert_allclose(
            [median[:28].mean(), median[-28:].mean()], [truth[:28].mean(), truth[-28:].mean()], rtol=0.15
        )


def test_closed_days_are_zero(forecasts):
    signals = [900 * np.resize(WEEK * (np.arange(7) != 6), days + 14) for days in (30, 100, 300)]
    for truth, (median, _, _) in forecasts(signals, 0.07, "D", 14):
        np.testing.assert_array_equal(median[truth == 0], 0)
        np.testing.assert_allclose(median, truth, rtol=0.15)


@pytest.mark.parametrize("fit", [False, True])
@pytest.mark.parametrize(("freq", "length", "back"), [("D", 200, 3), ("D", 40, 17), ("MS", 60, 1), ("MS", 30, 9)])
def test_a_typo_is_ignored_and_named(fit, freq, length, back):
    signal = 100 * np.resize(WEEK if freq == "D" else YEAR**0.3 / 4, length + 14)
    frame = frame_of(noisy(signal[:length], 0.03, length), freq)
    frame.loc[length - back, "y"] = 99999
    forecaster = Forecaster(14).fit(frame) if fit else Forecaster(14)
    with pytest.warns(SeriesWarning, match=f"typos.*99,999 at {frame['ds'][length - back]:%Y-%m-%d} in a/y"):
        np.testing.assert_allclose(forecaster.predict(frame)["forecast"], signal[length:], rtol=0.12)


@pytest.mark.parametrize(
    ("large", "rest", "typos"),
    [([70], 10, [70]), ([20, 70], 10, [20, 70]), ([118, 119], 10, []), ([20, 68], 10, []), ([70], 0, [])],
    ids=["one", "two", "a shift", "a yearly peak", "a rare sale"],
)
def test_only_isolated_slips_are_typos(large, rest, typos):
    y = noisy(np.full(120, rest), 0.1, 0)
    y[large] = 900
    assert find_typos(y, 12).tolist() == typos


@pytest.mark.parametrize("length", [1, 2, 3, 6])
def test_a_new_series_has_a_band_of_real_width(length):
    y = noisy(np.full(50 * (length + 3), 40.0), 0.15, length).reshape(50, -1)
    ds = np.tile(pd.date_range("2025-01-01", periods=length, freq="MS"), 50)
    frame = pd.DataFrame({"unique_id": np.arange(50).repeat(length), "ds": ds, "y": y[:, :length].ravel()})
    forecast = Forecaster(3, freq="MS").predict(frame)
    assert pd.Series(y[:, length:].ravel()).between(forecast["q0.1"], forecast["q0.9"]).mean() > 0.7


@pytest.mark.parametrize("fit", [False, True])
@pytest.mark.parametrize(("freq", "length", "seed"), [("W", 40, 0), ("W", 100, 1), ("D", 200, 2)])
def test_a_price_outside_its_history_neither_explodes_nor_gives_zero(fit, freq, length, seed):
    price = np.random.default_rng(seed).choice([9.79, 9.89, 9.99], length + 3)
    price[-3:] = 6.99, 9.89, 14.99
    sales = noisy(300 * (price / 9.89) ** -20, 0.05, seed)
    frame = frame_of(np.r_[sales[:-3], [np.nan] * 3], freq).assign(price=price)
    forecaster = Forecaster(3, future=["price"])
    with pytest.warns(SeriesWarning, match="outside the range of the history.*price"):
        cheap, usual, dear = (forecaster.fit(frame) if fit else forecaster).predict(frame)["forecast"]
    assert sales[:-3].max() < cheap < 4 * sales[:-3].max()
    assert usual == pytest.approx(300, rel=0.1)
    assert sales[:-3].min() / 4 < dear < sales[:-3].min()


def test_a_fit_imposes_nothing_on_another_shop():
    weekend = np.resize(np.arange(7) >= 5, 407)
    forecaster = Forecaster(7, steps=1, lookback=28).fit(frame_of(noisy(1000 + 400.0 * weekend[:400], 0.02, 0), "D"))
    for seed in range(4):
        other = frame_of(noisy(20 - 10.0 * weekend[seed * 100 : 400], 0.05, seed), "D")
        np.testing.assert_allclose(forecaster.predict(other)["forecast"], 20 - 10 * weekend[400:], rtol=0.1)
