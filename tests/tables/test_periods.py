"""Labels of weeks, quarters and fiscal periods, against the dates that they were made from."""

import numpy as np
import pandas as pd
import pytest

from recurra.errors import InputError
from recurra.tables import to_csv

WEEKS = pd.date_range("2019-11-04", periods=70, freq="7D")  # 2020 has a week 53.
MONTHS = pd.date_range("2018-07-01", periods=36, freq="MS")
QUARTERS = pd.date_range("1998-07-01", periods=18, freq="QS")
HALVES = pd.date_range("2012-07-01", periods=14, freq="6MS")
YEARS = pd.date_range("2000-01-01", periods=12, freq="YS")


def values(count):
    return 100.5 + np.arange(count) ** 2


def label(time, pattern):
    weekly = "{w" in pattern
    year = time.isocalendar().year if weekly else time.year
    parts = {"w": time.week, "m": time.month, "q": time.quarter, "h": (time.month + 5) // 6}
    return pattern.format(Y=year, y=f"{year % 100:02}", N=year + 1, n=f"{(year + 1) % 100:02}", **parts)


def table(header, times, pattern, newest_first=False):
    rows = [f"{label(time, pattern)},{value}" for time, value in zip(times, values(len(times)), strict=True)]
    return "\n".join([header, *(rows[::-1] if newest_first else rows)])


CALENDAR = [
    *((WEEKS, pattern) for pattern in ("{Y}{w:02}", "{Y}-{w:02}", "{w:02}.{Y}", "{w}/{Y}", "{Y}.{w:02}", "{Y}_{w}")),
    *((WEEKS, pattern) for pattern in ("Week {w} {Y}", "KW {w:02}/{y}", "{Y} Wk{w}", "W{w:02}-{y}", "{y}W{w:02}")),
    *((QUARTERS, pattern) for pattern in ("{q}Q{y}", "Q{q}-{y}", "Q{q}'{y}", "{y}Q{q}", "{Y} Qtr {q}", "{q}T{Y}")),
    *((QUARTERS, pattern) for pattern in ("{Y}-{q}", "{Y}.{q}", "{Y}{q}", "{q}. Quartal {Y}", "CY{y} Q{q}")),
    *((MONTHS, pattern) for pattern in ("{Y}{m:03}", "{m:03}.{Y}", "{m:02}.{Y}", "{Y}-{m}")),
    *((HALVES, pattern) for pattern in ("H{h} {Y}", "{h}H{y}", "{Y}-S{h}")),
]
FISCAL = [
    *((YEARS, pattern) for pattern in ("{Y}-{n}", "{Y}/{n}", "{Y}-{N}", "FY{y}", "FY {Y}", "FY{y}/{n}")),
    *((QUARTERS, pattern) for pattern in ("FY{y} Q{q}", "Q{q} FY{y}", "Q{q}FY{Y}", "{Y}/{n} Q{q}", "Q{q} {Y}-{n}")),
    *((MONTHS, pattern) for pattern in ("FY{y} P{m}", "P{m:02} {Y}", "{Y}-P{m:02}", "Period {m} FY{y}")),
]


def names(cases):
    return [pattern for _, pattern in cases]


@pytest.mark.parametrize(("times", "pattern"), CALENDAR, ids=names(CALENDAR))
def test_calendar_periods_get_their_dates(read, times, pattern):
    for header, newest_first in (("period,sales", False), (",sales", True)):
        frame = read(table(header, times, pattern, newest_first))
        assert list(frame["ds"]) == list(times)
        np.testing.assert_array_equal(frame["sales"], values(len(times)))
        assert "fiscal_labels" not in frame.attrs


@pytest.mark.parametrize(("times", "pattern"), FISCAL, ids=names(FISCAL))
def test_fiscal_periods_go_on_in_their_own_spelling(read, times, pattern):
    frame = read(table(",sales", times, pattern, newest_first=True))
    assert list(frame["ds"]) == list(times)
    np.testing.assert_array_equal(frame["sales"], values(len(times)))
    later = pd.date_range(times[-1], periods=14, freq=times.freq)
    written = to_csv(pd.DataFrame({"unique_id": "a", "ds": later}), frame.attrs["fiscal_labels"])
    assert written.splitlines()[1:] == [f"a,{label(time, pattern)}" for time in later]


def test_week_codes_that_a_spreadsheet_took_for_decimals(read):
    for pattern in ("{Y}.{w:02}", "{w:02}.{Y}"):
        codes = [float(label(week, pattern)) for week in WEEKS]  # 2020.1 is week 10, and 1.202 is in 2020.
        assert list(read(pd.DataFrame({"week": codes, "sales": values(70)}))["ds"]) == list(WEEKS)


@pytest.mark.parametrize("style", ["{:.1f}", "{:,}"])
def test_week_codes_that_were_formatted_as_numbers(read, style):
    codes = [style.format(int(label(week, "{Y}{w:02}"))) for week in WEEKS]
    assert list(read(pd.DataFrame({"week": codes, "sales": values(70)}))["ds"]) == list(WEEKS)


def test_a_name_tells_the_first_weeks_of_a_year_from_its_months(read):
    assert list(read(table("Calendar week,x", WEEKS[8:19], "{Y}{w:02}"))["ds"]) == list(WEEKS[8:19])
    assert list(read(table("month,x", MONTHS[6:17], "{Y}{m:02}"))["ds"]) == list(MONTHS[6:17])


def test_week_codes_are_found_in_any_column(read):
    codes = [label(week, "{Y}{w:02}") for week in WEEKS]
    frame = read(pd.DataFrame({"Material": np.repeat([4711, 4712], 70), "Qty": values(140), "0CALWEEK": codes * 2}))
    assert list(frame) == ["unique_id", "ds", "Qty"]
    assert list(frame["ds"]) == [*WEEKS] * 2


@pytest.mark.parametrize(
    ("header", "times", "pattern"),
    [
        ("Year,Period", MONTHS, "{Y},{m}"),
        ("Year,Period", MONTHS, "{Y},M{m:02}"),
        ("Year,Period", QUARTERS, "{Y},{q}"),
        ("Fiscal Year,Fiscal Quarter", QUARTERS, "{Y},{q}"),
        ("FY,Qtr", QUARTERS, "FY{y},Q{q}"),
        ("ISO Year,Week No.", WEEKS, "{Y},{w}"),
        ("Year,Quarter,Week", WEEKS, "{Y},{q},{w}"),
        ("A,B", QUARTERS, "{Y},Q{q}"),
    ],
)
def test_year_and_period_in_two_columns(read, header, times, pattern):
    for newest_first in (False, True):
        frame = read(table(f"{header},sales", times, pattern, newest_first))
        assert list(frame) == ["ds", "sales"]
        assert list(frame["ds"]) == list(times)


def test_months_of_a_fiscal_year_are_dated_only_if_the_year_says_how(read):
    first = MONTHS.year - (MONTHS.month < 7)
    frame = pd.DataFrame({"Year": first + 1, "Month": MONTHS.strftime("%b"), "sales": values(36)})
    for content in (frame, frame[::-1], frame[6:], frame.assign(Month=MONTHS.month)):
        with pytest.raises(InputError, match=r"fiscal years that begin with (Jul|7)"):
            read(content)
    assert list(read(frame.assign(Year=[f"{year}/{year % 100 + 1}" for year in first]))["ds"]) == list(MONTHS)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([f"{year} P{period}" for year in (2022, 2023) for period in range(1, 14)], "a year of 13 periods"),
        ([f"{year}{week:02}" for year in (2022, 2023) for week in range(1, 54)], "2022 has no week 53"),
        ([f"{quarter}Q{year}" for year in (22, 23) for quarter in range(1, 6)], "no quarter 5"),
        ([*MONTHS[:20].strftime("%Y-%m"), "2020-30"], "line 22: '2020-30' is no date"),
        (["Q1-20", "Q2-20", "Q3-20", "Q4", "Q1-21", "Q2-21"], "line 5: 'Q4'"),
        ([f"{season} {year}" for year in (2024, 2023, 2022, 2021) for season in ("Fall", "Spring")], "backwards"),
        (list(pd.date_range("2024-01-01", "2024-12-31").strftime("%d-%b")), "no year"),
        ([f"Sprint {number}" for number in range(20, 0, -1)], "backwards"),
        (list(MONTHS[:12].strftime("%B"))[::-1], "backwards"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_cannot_be_dated_name_the_cause(read, labels, message):
    with pytest.raises(InputError, match=message):
        read(pd.DataFrame({"label": labels, "sales": values(len(labels))}))


def test_words_before_a_date_do_not_hide_it(read):
    for lead in ("W/E ", "Week of "):
        content = pd.DataFrame({"label": lead + WEEKS.strftime("%d %b %Y"), "sales": values(70)})
        assert list(read(content[::-1])["ds"]) == list(WEEKS)


def test_weeks_with_no_year_are_not_sorted_across_new_year(read):
    with pytest.raises(InputError, match="line 25: the numbers in column 'week' start again"):
        read(pd.DataFrame({"week": [*range(30, 53), *range(1, 30)], "sales": values(52)}))


@pytest.mark.parametrize("letter", "QMWP")
def test_names_that_resemble_periods_stay_names(read, letter):
    machines = [f"{letter}{number}" for number in (1, 2, 3)]
    long = pd.DataFrame({"machine": np.repeat(machines, 12), "year": [*YEARS.year] * 3, "y": values(36)})
    for content in (long, long.pivot(index="machine", columns="year", values="y").to_csv()):
        assert read(content).to_numpy().tolist() == long.to_numpy().tolist()
