"""Sales lines, order lines and local times, against the whole series that they were cut from."""

import numpy as np
import pandas as pd
import pytest

from recurra.errors import InputError

DAYS = pd.date_range("2024-01-01", periods=182)
MONTHS = pd.date_range("2022-01-01", periods=36, freq="MS")


def panel(times, **series):
    parts = (pd.DataFrame({"sku": name, "date": times, "qty": values}) for name, values in series.items())
    return pd.concat(parts, ignore_index=True)


def counts(rate, size, seed=0):
    return np.random.default_rng(seed).poisson(rate, size)


def slow_movers(times, rate=0.3):
    ends = np.isin(np.arange(len(times)), (0, len(times) - 1))
    return panel(times, a=counts(rate, len(times)) + ends, b=counts(rate, len(times), 1), c=counts(rate, len(times), 2))


def check(frame, expected):
    frame = frame.sort_values(["unique_id", "ds"])
    assert list(zip(frame["unique_id"], frame["ds"], strict=True)) == list(expected[["sku", "date"]].itertuples(False))
    np.testing.assert_array_equal(frame.iloc[:, 2], expected["qty"])


def said(frame):
    return "\n".join(frame.attrs["notes"])


@pytest.mark.parametrize(
    ("times", "rate"), [(DAYS, 0.3), (DAYS, 0.05), (DAYS, 2), (MONTHS, 0.3), (DAYS[::7], 0.5), (range(1, 90), 0.4)]
)
def test_small_counts_with_no_zero_have_left_their_zeros_out(read, times, rate):
    whole = slow_movers(times, rate)
    lines = whole[whole["qty"] > 0].rename(columns={"date": "period"})
    for content in (lines, lines.sort_values("period")):
        check(frame := read(content), whole)
    assert 'absent="gap"' in said(frame)
    assert read(lines, absent="gap")["qty"].dropna().tolist() == lines["qty"].tolist()


@pytest.mark.parametrize("mark", ["-", "", " $ -   "])
def test_cells_of_a_pivot_table_that_mean_no_sale(read, mark):
    whole = slow_movers(MONTHS, 0.6)
    cells = whole.pivot(index="sku", columns="date", values="qty").astype(object).replace(0, mark)
    check(read(cells.to_csv()), whole)
    np.testing.assert_array_equal(read(cells.T.to_csv())[["a", "b", "c"]].T.to_numpy().ravel(), whole["qty"])
    assert read(cells.to_csv(), absent="gap")["y"].min() == 1


@pytest.mark.parametrize("unit", [12, 19.99])
def test_absent_rows_among_larger_amounts_are_asked_about(read, unit):
    whole = slow_movers(DAYS).assign(qty=lambda rows: (rows["qty"] * unit).round(2))
    with pytest.raises(InputError, match=r'absent="zero".*absent="gap"'):
        read(whole[whole["qty"] > 0])
    check(read(whole[whole["qty"] > 0], absent="zero"), whole)


def test_absent_rows_are_gaps_where_a_zero_is_implausible(read):
    some = counts(1, 182) > 0
    for qty, kept in (
        (counts(500, 182), some),  # Steady, and far from zero.
        (counts(1, 182, 1), some),  # Its zeros are written.
        (counts(3, 182) + 1, ~np.isin(np.arange(182), range(50, 120))),  # One outage.
    ):
        assert read(panel(DAYS, a=qty)[kept])["qty"].tolist() == qty[kept].tolist()


def test_new_stopped_and_empty_items_are_named(read):
    step = np.arange(36)
    whole = panel(MONTHS, a=counts(40, 36), empty=np.nan, new=30 * (step > 31), old=20 * (step < 20), rare=step == 30)
    whole["qty"] = whole["qty"].astype(float)
    frame = read(whole[whole["qty"] != 0], absent="zero")
    check(frame, whole.query("sku != 'empty' and (sku != 'new' or qty > 0)"))
    for note in ("no value of 'qty': empty", "to go by: new", "are 0 since: old"):
        assert note in said(frame)


def test_series_of_a_file_end_together_unless_they_are_unrelated(read):
    whole = panel(MONTHS, a=counts(90, 36), b=counts(90, 36), c=counts(90, 36))
    frame = read(whole[:-10])
    check(frame, whole.assign(qty=whole["qty"][:-10]))
    assert "c (2024-02-01)" in said(frame)
    unrelated = whole[:-10].drop(index=range(60, 72))
    check(read(unrelated), unrelated)
    assert read(unrelated, absent="gap").groupby("unique_id")["ds"].max().nunique() == 1


def test_freq_sets_the_step(read):
    frame = read(panel(DAYS[::2], a=counts(500, 91)), freq="D", absent="zero")
    assert list(frame["ds"]) == list(DAYS[:-1])
    assert (frame["qty"][1::2] == 0).all()


@pytest.mark.parametrize(
    ("times", "freq", "first", "last"),
    [
        (pd.date_range("2024-01-20", "2024-06-04"), "MS", "2024-02-01", "2024-05-01"),
        (pd.date_range("2024-01-01", "2024-06-30"), "MS", "2024-01-01", "2024-06-01"),
        (pd.date_range("2024-01-01", "2024-06-29"), "ME", "2024-01-31", "2024-05-31"),
        (pd.bdate_range("2024-01-01", "2024-06-28"), "MS", "2024-01-01", "2024-06-01"),
        (pd.bdate_range("2024-01-03", "2024-06-28"), "W", "2024-01-14", "2024-06-30"),
        (pd.date_range("2022-02-01", "2024-07-01", freq="MS"), "QS", "2022-04-01", "2024-04-01"),
        (pd.date_range("2024-01-01", "2024-01-09 13:00", freq="h"), "D", "2024-01-01", "2024-01-08"),
    ],
)
def test_unfinished_periods_are_left_out_of_sums(read, times, freq, first, last):
    frame = read(pd.DataFrame({"date": times, "qty": 5}), freq=freq, duplicates="sum")
    assert frame.set_index("ds")["qty"].to_dict() == pd.Series(5, times).resample(freq).sum()[first:last].to_dict()


def test_an_unfinished_week_shows_among_days_with_no_sale(read):
    days = DAYS[:120][(counts(1.2, 120) > 0) | (np.arange(120) % 119 == 0)]  # The last is a Monday.
    frame = read(panel(days, a=2), freq="W", duplicates="sum")
    assert (frame["ds"].max(), frame["qty"].sum()) == (pd.Timestamp("2024-04-28"), 2 * (len(days) - 1))


def test_a_month_to_date_is_no_month(read):
    ends = pd.date_range("2022-01-01", periods=30, freq="ME")
    assert list(read(panel(ends.append(pd.DatetimeIndex(["2024-07-04"])), a=counts(90, 31)))["ds"]) == list(ends)


def test_order_lines_at_any_time_of_day(read):
    random = np.random.default_rng(0)
    times = DAYS[:30].repeat(20) + pd.to_timedelta(random.integers(9 * 60, 17 * 60, 600), unit="min")
    lines = pd.DataFrame({"order_id": np.arange(600) // 2, "time": times, "qty": counts(2, 600) + 1, "unit_price": 2.5})
    frame = read(lines, freq="D", duplicates="sum")
    assert list(frame) == ["ds", "qty", "unit_price"]
    np.testing.assert_array_equal(frame["qty"], lines["qty"].to_numpy().reshape(30, 20).sum(1))
    assert (frame["unit_price"] == 2.5).all()
    cut = read(lines[times < "2024-01-30 12:00"], freq="D", duplicates="sum")
    assert len(cut) == 29
    assert "last period, 2024-01-30, as unfinished" in said(cut)


def test_covariates_are_averaged_and_do_not_give_away_the_days_with_no_sale(read):
    lines = pd.DataFrame({"date": DAYS[[0, 0, 2, 3, 5]], "qty": 3, "cost": [8, 10, 7, 6, 5], "ad": [*"   x "]})
    plan = pd.DataFrame({"date": DAYS[4:8], "cost": 4, "ad": ""})
    frame = read(lines, plan, duplicates="sum", absent="zero")
    np.testing.assert_array_equal(frame["qty"], [6, 0, 3, 3, 0, 3, np.nan, np.nan])
    assert frame["cost"].tolist() == [9, 9, 7, 6, 6, 5, 4, 4]
    assert frame["ad"].tolist() == ["", "", "", "x", "", "", "", ""]


def test_a_plan_in_the_last_rows_is_the_future(read):
    content = pd.DataFrame({"date": DAYS[:40], "sales": counts(90, 40), "other": counts(70, 40), "unit": "kg"})
    content = content.assign(sales=content["sales"][:35], deal=np.where(np.arange(40) % 6 == 0, "1", ""))
    assert read(content, target="sales").attrs["roles"]["future"] == ["other", "deal"]
    roles = read(content.drop(columns="other")).attrs["roles"]
    assert (roles["targets"], roles["future"]) == (["sales"], ["deal"])
    assert read(content.drop(columns="deal")).attrs["roles"]["targets"] == ["sales", "other"]


def test_one_saturday_makes_no_six_day_week(read):
    days = pd.bdate_range("2024-01-01", periods=100)
    frame = read(panel(days.union(pd.DatetimeIndex(["2024-02-10"])), a=counts(90, 101)))
    assert list(frame["ds"]) == list(days)
    assert "2024-02-10" in said(frame)


@pytest.mark.parametrize(("fine", "coarse"), [(DAYS, DAYS[::7]), (DAYS, MONTHS[24:30]), (MONTHS, MONTHS[::3])])
def test_series_of_different_frequencies_are_refused(read, fine, coarse):
    with pytest.raises(InputError, match="different frequencies: 'b'"):
        read(pd.concat([panel(fine, a=counts(9, len(fine))), panel(coarse, b=counts(60, len(coarse)))]))


def test_a_mistyped_year_is_not_filled_with_zeros(read):
    with pytest.raises(InputError, match="between 2024-06-30 and 2204-07-01"):
        read(panel(DAYS.append(pd.DatetimeIndex(["2204-07-01"])), a=1), absent="zero")


@pytest.mark.parametrize(("zone", "start"), [("Europe/Berlin", "2024-10-25"), ("America/Chicago", "2024-03-08")])
def test_local_times_through_a_change_of_clocks(read, zone, start):
    times = pd.date_range(start, periods=200, freq="30min", tz=zone)
    content = pd.DataFrame({"time": times.tz_localize(None), "load": 50.5 + np.arange(200) % 17})
    utc = times.tz_convert("UTC")
    for spelled, options in (
        (content, {"tz": zone}),
        (content[::-1], {"tz": zone}),
        (content.assign(time=utc.strftime("%Y-%m-%dT%H:%MZ")), {"tz": zone}),
        (content.assign(time=utc.as_unit("s").asi8), {"tz": zone}),
        (content.assign(time=times), {}),
    ):
        frame = read(spelled, **options)
        assert (list(frame["ds"]), str(frame["ds"].dt.tz)) == (list(times), zone)
        np.testing.assert_array_equal(frame["load"], content["load"])


def test_the_doubled_hour_is_summed_only_into_its_day(read):
    times = pd.date_range("2024-10-25", "2024-10-28 23:00", freq="h", tz="Europe/Berlin")
    content = pd.DataFrame({"time": times.tz_localize(None), "load": 10})
    for options in ({}, {"duplicates": "sum"}):
        assert read(content, **options)["load"].tolist() == [10] * 96
    for zone in (None, "Europe/Berlin"):
        assert read(content, freq="D", duplicates="sum", tz=zone)["load"].tolist() == [240, 240, 250, 240]


@pytest.mark.parametrize("options", [{"absent": "none"}, {"tz": "Berlin"}, {"tz": "../x"}, {"duplicates": "max"}])
def test_bad_rules_are_named_as_keywords(read, options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}="):
        read(panel(DAYS, a=1), **options)
