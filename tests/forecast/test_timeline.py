"""Future dates, against pandas' own ranges."""

import numpy as np
import pandas as pd
import pytest

from recurra.errors import InputError
from recurra.forecast.panel import Schema
from recurra.tables import Roles

OFFSETS = [
    *("100ms", "s", "15min", "h", "5h", "D", "3D", "B", "W-WED", "2W", "4W", "30D", "bh"),
    *("SMS", "SME", "MS", "ME", "BMS", "BME", "2MS", "QS", "QE", "QS-DEC", "6MS", "YS", "YE", "5YS"),
    *("WOM-1FRI", "WOM-3MON", "LWOM-SAT"),
    pd.DateOffset(months=1),
    pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"),
    pd.offsets.CustomBusinessDay(weekmask="Mon Thu"),
]


def lay_out(times, horizon=20, **columns):
    frame = pd.DataFrame({"ds": times, "y": np.arange(len(times)), **columns})
    return Schema.infer(frame, horizon, Roles(targets=["y"], past=[], future=[], static=[])).panel(frame)


@pytest.mark.parametrize("offset", OFFSETS, ids=str)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_gaps_stay_gaps_and_the_future_continues_the_range(offset, zone):
    times = pd.date_range("1985-03-15", periods=100 - 50 * (offset == "5YS"), freq=offset, tz=zone)
    kept = np.delete(np.arange(len(times) - 20), [3, 17, 18])
    panel = lay_out(times[kept][::-1])
    assert list(panel.times) == list(times)
    np.testing.assert_array_equal(np.flatnonzero(np.isfinite(panel.targets)), kept)


def test_hours_run_through_a_change_of_clocks():
    times = pd.date_range("2024-10-24", periods=100, freq="h", tz="Europe/Berlin")
    assert list(lay_out(times[:60], 40).times) == list(times)


def test_each_weekly_series_keeps_its_weekday():
    mondays, fridays = (pd.date_range("2024-01-01", periods=32, freq=day) for day in ("W-MON", "W-FRI"))
    panel = lay_out(mondays[:30].append(fridays[:30]), 2, unique_id=np.repeat(["a", "b"], 30))
    assert list(panel.times) == [*mondays, *fridays]


def test_a_jittery_clock_is_read_as_its_interval():
    exact = pd.date_range("2024-01-01", periods=200, freq="10min")
    panel = lay_out(exact + pd.to_timedelta(np.random.default_rng(0).integers(-9, 9, 200), unit="s"))
    np.testing.assert_array_equal(panel.targets[:200, 0], np.arange(200))
    assert abs(panel.times[-1] - (exact[-1] + pd.Timedelta("200min"))) < pd.Timedelta("10s")


@pytest.mark.parametrize("times", [np.arange(1900, 2000, 2), np.arange(50) / 10])
def test_numbers_count_on(times):
    np.testing.assert_array_equal(lay_out(times[:30]).times, times)


def test_unusable_times_name_the_option_that_helps():
    days = pd.date_range("2024-01-01", periods=50)
    with pytest.raises(InputError, match=r"duplicate timestamps.*2024-01-06.*duplicates="):
        lay_out(days.append(days[5:6]))
    with pytest.raises(InputError, match=r"irregular.*freq="):
        lay_out(days[0] + pd.to_timedelta(np.random.default_rng(0).uniform(0, 1e7, 200).round(), unit="s"))
    with pytest.raises(InputError, match=r"longest gap runs from 2024-02-19.* to 2204"):
        lay_out(days.append(pd.DatetimeIndex(["2204-02-20"])))


@pytest.mark.parametrize("quarter", [(4, 4, 5), (4, 5, 4), (5, 4, 4)])
@pytest.mark.parametrize("count", [34, 35, 36])
def test_retail_months_keep_their_weeks(quarter, count):
    weeks = np.resize(quarter, count + 8)
    weeks[11] += 1  # A year of 53 weeks.
    times = pd.Timestamp("2020-02-01") + pd.to_timedelta(7 * weeks.cumsum(), unit="D")
    panel = lay_out(times[:count], 8)
    np.testing.assert_array_equal(panel.targets[:count, 0], np.arange(count))
    assert list(panel.times[count:]) == list(times[count:])
