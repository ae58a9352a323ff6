"""However the same series are laid out, they read alike."""

import numpy as np
import pandas as pd
import pytest

from recurra.errors import InputError

MONTHS = pd.date_range("2021-01-01", periods=36, freq="MS")
LONG = pd.DataFrame(
    {
        "region": np.repeat(["North", "South"], 72),
        "item": np.tile(np.repeat(["Tea", "Colgate Total"], 36), 2),
        "date": np.tile(MONTHS, 4),
        "sales": np.random.default_rng(0).integers(50, 900, 144).astype(float),
    }
).assign(year=lambda rows: rows["date"].dt.year, month=lambda rows: rows["date"].dt.strftime("%b"))
ONE = LONG[:36]


def pivot(rows, index, columns):
    return rows.pivot_table("sales", index, columns, sort=False).reset_index()


def once(frame, column):
    return frame.assign(**{column: frame[column].astype(str).mask(frame[column] == frame[column].shift(), "")})


def check(frame, expected=LONG):
    assert list(frame["ds"]) == list(expected["date"])
    np.testing.assert_array_equal(frame[frame.attrs["roles"]["targets"]], expected[["sales"]])
    if expected is LONG:
        assert list(frame["unique_id"]) == list(LONG["region"] + "/" + LONG["item"])


ACROSS = pivot(LONG, ["region", "item"], "date")
PANELS = {
    "dates across": ACROSS,
    "newest first": ACROSS[[*ACROSS.columns[:2], *ACROSS.columns[:1:-1]]],
    "codes across": ACROSS.set_axis(["region", "item", *MONTHS.strftime("%Y%m")], axis=1),
    "days across": ACROSS.set_axis(["region", "item", *MONTHS.strftime("%Y%m%d")], axis=1),
    "serial days across": ACROSS.set_axis(["region", "item", *(MONTHS - pd.Timestamp("1899-12-30")).days], axis=1),
    "worded dates across": ACROSS.set_axis(["region", "item", *MONTHS.strftime("Qty %b-%y")], axis=1),
    "under the span of the report": "Period,2021-01-01,2023-12-31\n" + ACROSS.to_csv(index=False),
    "parquet": ACROSS.rename(columns=str).to_parquet(),
    "names last": ACROSS[[*ACROSS.columns[2:], "region", "item"]],
    "units": ACROSS.to_csv(index=False).replace("\n", "\n," + ",kg" * 36 + "\n", 1),
    "more columns": ACROSS.assign(Total=1, FY23=2, Budget=3, Remark=""),
    "named once": once(ACROSS, "region"),
    "long, named once": once(once(LONG[["region", "item", "date", "sales"]], "region"), "item"),
    "months across": pivot(LONG, ["region", "item", "year"], "month"),
    "years across": pivot(LONG, ["region", "item", "month"], "year"),
    "years across, named once": once(once(pivot(LONG, ["region", "item", "month"], "year"), "region"), "item"),
}
SINGLES = {
    "months down": pivot(ONE, "month", "year"),
    "months down, with totals": pivot(ONE, "month", "year").assign(Total=9).to_csv(index=False) + "Total,1,2,3,4",
    "months down, last": pivot(ONE, "month", "year").iloc[:, ::-1],
    "months down, unheaded": pivot(ONE, "month", "year").rename(columns={"month": ""}),
    "months down, as numbers": pivot(ONE.assign(month=ONE["date"].dt.month), "month", "year"),
    "months down, newest year first": pivot(ONE, "month", "year")[["month", 2023, 2022, 2021]],
    "months down, worded years": pivot(ONE.assign(year="Sales " + ONE["year"].astype(str)), "month", "year"),
    "months across, as numbers": pivot(ONE.assign(month=ONE["date"].dt.month), "year", "month"),
    "year named once": once(ONE[["year", "month", "sales"]], "year"),
    "under a title": "Sales by month\nExported,2024-01-05\n\n" + pivot(ONE, "month", "year").to_csv(index=False),
}


@pytest.mark.parametrize("name", PANELS)
def test_layouts_of_several_series(read, name):
    check(read(PANELS[name]))


@pytest.mark.parametrize("name", SINGLES)
def test_layouts_of_one_series(read, name):
    check(read(SINGLES[name]), ONE)


def test_years_over_months_in_a_header_of_two_rows(read):
    years = ",".join(str(month.year) * (month.month == 1) for month in MONTHS)
    body = ACROSS.set_axis(["region", "item", *MONTHS.strftime("%b")], axis=1).to_csv(index=False)
    check(read(f",,{years}\n{body}"))


def test_subtotals_are_no_series(read):
    for name, last in (("named once", 3), ("long, named once", 73)):
        lines = PANELS[name].to_csv(index=False).splitlines()
        numbers = ",999" * 36 if name == "named once" else ",,999"
        check(read("\n".join([*lines[:last], f"North Total,{numbers}", *lines[last:], f"Grand Total,{numbers}"])))


def test_a_year_that_is_not_over_ends_with_its_last_value(read):
    open_year = ONE.assign(sales=ONE["sales"].where(ONE.index < 33))
    for index, columns in (("month", "year"), ("year", "month")):
        check(read(pivot(open_year, index, columns)), ONE[:33])


def test_quarters_and_weeks_cross_with_years(read):
    quarters = ONE[::3].assign(quarter=lambda rows: "Q" + rows["date"].dt.quarter.astype(str))
    weeks = LONG[:104].assign(date=pd.date_range("2021-01-04", periods=104, freq="7D"))
    weeks = weeks.assign(**weeks["date"].dt.isocalendar())
    for rows, part in ((quarters, "quarter"), (weeks, "week")):
        check(read(pivot(rows, part, "year")), rows)
        check(read(pivot(rows, "year", part)), rows)


@pytest.mark.parametrize("headings", [["2021", "2022", "2023"], ["2021 [YR2021]", "2022 [YR2022]", "2023 [YR2023]"]])
def test_few_years_across_many_rows(read, headings):
    numbers = LONG["sales"].to_numpy()[:60].reshape(20, 3)
    wide = pd.DataFrame(numbers, [f"Account {chr(65 + row)}" for row in range(20)], headings).assign(Notes="")
    frame = read(wide.to_csv())
    assert frame["ds"].tolist() == [2021, 2022, 2023] * 20
    np.testing.assert_array_equal(frame["y"], numbers.ravel())


def test_a_header_of_unknown_periods_is_not_read_downwards(read):
    numbers = LONG["sales"].to_numpy().reshape(12, 12)
    seasons = [f"{season} {year}" for year in range(2018, 2024) for season in ("Spring", "Fall")]
    for headings, message in ((seasons, "header seems to hold periods"), (MONTHS[:12].strftime("%b"), "no year")):
        with pytest.raises(InputError, match=message):
            read(pd.DataFrame(numbers, list("ABCDEFGHIJKL"), headings).to_csv())


def test_several_measures_under_each_period_are_refused(read):
    with pytest.raises(InputError, match="'2021' stands over several columns"):
        read("item,2021,,2022,,2023,\n,Qty,EUR,Qty,EUR,Qty,EUR\nTea,1,2,3,4,5,6\nRum,2,4,6,8,10,12\n")


def test_shops_numbered_like_years_stay_columns(read):
    wide = pd.DataFrame(LONG["sales"].to_numpy().reshape(36, 4), columns=["2001", "2002", "2003", "2004"])
    assert list(read(wide.set_axis(MONTHS).to_csv())) == ["ds", *wide]
    labelled = wide.assign(n=range(10, 46))[["n", *wide]]
    for options in ({"time": "n"}, {"time": 1, "target": ["2001", "2002", "2003", "2004"]}):
        frame = read(labelled, **options)
        assert frame["ds"].tolist() == list(range(10, 46))
        pd.testing.assert_frame_equal(frame[list(wide)], wide)


@pytest.mark.parametrize("word", ["Store ", "W"])
def test_four_numbered_series_beside_years_are_no_quarters(read, word):
    names = [f"{word}{number}" for number in range(1, 5)]
    wide = pd.DataFrame(LONG["sales"].to_numpy().reshape(36, 4), pd.RangeIndex(1980, 2016, name="Year"), names)
    np.testing.assert_array_equal(read(wide.to_csv())[["ds", *names]], wide.reset_index())


def test_rows_with_no_names_are_named_by_their_lines(read):
    frame = read(ACROSS.iloc[:, 2:])
    assert frame["unique_id"].unique().tolist() == ["line 2", "line 3", "line 4", "line 5"]
    np.testing.assert_array_equal(frame["y"], LONG["sales"])


def test_named_labels_choose_the_series_of_a_table_with_time_across(read):
    frame = read(ACROSS, id="region", duplicates="sum")
    np.testing.assert_array_equal(frame["y"], LONG.groupby(["region", "date"])["sales"].sum())


def test_rows_about_the_series_under_the_header(read):
    about = "Unit,Number,Number\nFrequency,Month,Month\nStart,2021-01-01,2021-01-01\nCount,36,36\nID,A1X,A2X\n"
    rows = ONE[["date", "sales"]].assign(other=7.5).to_csv(index=False, header=False)
    frame = read(",Cars,Vans\n" + about + rows)
    assert list(frame) == ["ds", "Cars", "Vans"]
    np.testing.assert_array_equal(frame["Cars"], ONE["sales"])


@pytest.mark.parametrize("names", [("Store", "Dept"), ("store_nbr", "class"), ("a", "b")])
def test_numbers_that_name_series_are_never_forecast(read, names):
    codes = dict(zip(names, (np.repeat([1, 2], 72), np.tile(np.repeat([7, 9], 36), 2)), strict=True))
    content = pd.DataFrame(codes).assign(date=LONG["date"], sales=LONG["sales"], holiday=LONG.index % 9 == 0)
    for options in ({}, {"duplicates": "sum"}):
        frame = read(content, **options)
        assert list(frame) == ["unique_id", "ds", "sales"]
        assert frame["unique_id"].unique().tolist() == ["1/7", "1/9", "2/7", "2/9"]


@pytest.mark.parametrize("slip", ["Colgate\tTotal", "Colgate\nTotal", "Colgate  Total", "Colgate\xa0Total"])
def test_white_space_in_a_name_makes_no_second_series(read, slip):
    check(read(LONG[["region", "item", "date", "sales"]].assign(item=LONG["item"].mask(LONG.index == 40, slip))))
