"""However a table is saved, it reads as the frame that it was made from, or is refused with the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recurra.errors import InputError
from recurra.tables import cells, read_table, to_csv

DAYS = pd.date_range("2023-12-20", periods=90)
HOURS = pd.date_range("2024-03-11 18:00", periods=90, freq="h")
MONTHS = pd.date_range("1995-01-01", periods=90, freq="MS")
VALUES = np.round(np.random.default_rng(0).normal(800, 700, 90), 2)
LINES = [f"{day:%Y-%m-%d},{value}" for day, value in zip(DAYS, VALUES, strict=True)]
CLEAN = "\n".join(["date,sales", *LINES, ""])


def table(header, *columns, separator=","):
    return "\n".join([header, *(separator.join(map(str, row)) for row in zip(*columns, strict=True))])


def check(frame, times=DAYS, values=VALUES):
    assert frame.shape[1] == 2
    frame = frame.sort_values("ds")
    assert list(frame["ds"]) == list(times)
    np.testing.assert_allclose(frame.iloc[:, 1], values)


SAVED = {
    "plain": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.replace("sales", "Umsätze in €").encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "pipes": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "   "),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": "Sales report, final\n\n" + CLEAN,
    "metadata": "Exported,2024-05-01\nRows,90\nSource,Head office\n,\n" + CLEAN,
    "units row": "\n".join(["date,sales", ",EUR", *LINES]),
    "group row": "\n".join(["When,What", "date,sales", *LINES]),
    "blank rows": CLEAN.replace("\n", "\n\n") + ",\n,\n",
    "totals": CLEAN + f"Total,{VALUES.sum()}\n",
    "totals in any language": CLEAN + f"Yhteensä,{VALUES.sum()}\n",
    "unlabelled totals": CLEAN + f",{VALUES.sum()}\n",
    "subtotals": "\n".join(["date,sales", *LINES[:12], "Total 2023,5", *LINES[12:]]),
    "footnotes": CLEAN + "\nSource: survey of 2024\n",
    "no header": "\n".join(LINES),
    "newest first": "\n".join(["date,sales", *LINES[::-1]]),
    "joined files": "\n".join(["date,sales", *LINES[:40], "date,sales", *LINES[40:]]),
    "index column": table(",date,sales", range(90), LINES),
    "notes column": table("date,sales,note", LINES, ["", "", "promo"] * 30),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "dates across": table("name," + ",".join(DAYS.strftime("%d/%m/%Y")), ["a"], [",".join(map(str, VALUES))]),
}


@pytest.mark.parametrize("name", SAVED)
def test_ways_of_saving(read, name):
    frame = read(SAVED[name])
    check(frame.drop(columns="unique_id") if name == "dates across" else frame)


@pytest.mark.parametrize(
    "spell",
    [
        lambda x: f'"{x:,.2f}"',
        lambda x: '"' + f"{x:,.2f}".translate(str.maketrans(",.", ".,")) + '"',
        lambda x: '"' + f"{x:,.2f} €".translate(str.maketrans(",.-", "\u202f,−")) + '"',
        lambda x: f"{x:,.2f}".replace(",", "’"),
        lambda x: f'"${x:,.2f}"' if x > 0 else f'"(${-x:,.2f})"',
        lambda x: f"{abs(x)}{'-' * int(x < 0)}",
        lambda x: f"{x:e}",
        lambda x: f"{x} kWh",
        lambda x: f"{x}%",
    ],
)
def test_spellings_of_numbers(read, spell):
    check(read(table("date,sales", DAYS.date, map(spell, VALUES))))


def test_thousands_are_told_from_decimals(read):
    counts = np.arange(90) * 37 + 100
    check(read(table("d;n", DAYS.date, (f"{n:,}".replace(",", ".") for n in counts), separator=";")), values=counts)
    doubtful = table("d;n", DAYS.date, (f"{n / 1000:.3f}" for n in counts + 1000), separator=";")
    with pytest.raises(InputError, match=r"line 2.*'1.100'.*decimal="):
        read(doubtful)
    check(read(doubtful, decimal=","), values=counts + 1000)
    check(read(doubtful, decimal="."), values=counts / 1000 + 1)


def test_one_column_shows_the_thousands_mark_of_the_others(read):
    counts = np.arange(90) * 37 + 100
    small, large = ([f"{n:,}".replace(",", ".") for n in column] for column in (counts, counts + 1000))
    assert read(table("d,a,b", DAYS.date, small, large))["b"].tolist() == list(counts + 1000)
    with pytest.raises(InputError, match="decimal="):
        read(table("d,a,b", DAYS.date, small, VALUES))


@pytest.mark.parametrize(
    ("times", "layout"),
    [
        *((DAYS, layout) for layout in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%Y/%m/%d", "%Y%m%d")),
        *((DAYS, layout) for layout in ("%d-%b-%y", "%b %d %Y", '"%A, %B %d, %Y"', "%Y年%m月%d日")),
        *((HOURS, layout) for layout in ("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%Y-%m-%dT%H:%M:%SZ", "%Y%m%d%H")),
        *((MONTHS, layout) for layout in ("%Y-%m", "%m/%Y", "%b-%y", "%B %Y", "%YM%m", "%Y%m", "%Y %b", "%Y.%m")),
        *((MONTHS, layout) for layout in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y")),
        (pd.date_range("2020-11-02", periods=90, freq="7D"), "%G-W%V"),
    ],
)
def test_spellings_of_dates(read, times, layout):
    check(read(table("when,sales", [time.strftime(layout) for time in times], VALUES)), times)


@pytest.mark.parametrize("language", ["de", "fr", "es", "pt", "ru", "pl", "nl"])
def test_month_names_in_other_languages(read, language):
    from babel.dates import format_date

    for style in ("medium", "long", "full"):
        check(read(table("t;x", [format_date(day, style, language) for day in DAYS], VALUES, separator=";")))


def test_other_ways_to_give_the_time(read):
    quarters = pd.period_range("1999Q3", periods=90, freq="Q")
    check(read(table("q,x", quarters, VALUES)), quarters.to_timestamp())
    check(read(table("q,x", quarters.strftime("Q%q %Y"), VALUES)), quarters.to_timestamp())
    check(read(table("year,quarter,x", quarters.year, quarters.quarter, VALUES)), quarters.to_timestamp())
    check(read(table("timestamp,x", HOURS.as_unit("s").asi8, VALUES)), HOURS)
    check(read(table("Date,x", (DAYS - pd.Timestamp("1899-12-30")).days, VALUES)))
    check(read(table("time,x", np.round(1995 + np.arange(90) / 12, 3), VALUES)), MONTHS)
    check(read(table("Year,x", range(1900, 1990), VALUES)), range(1900, 1990))
    check(read(table("Date,Time,x", HOURS.strftime("%d/%m/%Y"), HOURS.strftime("%H.%M.%S"), VALUES)), HOURS)
    check(read(table("dteday,hr,x", HOURS.date, HOURS.hour, VALUES)), HOURS)
    parts = (range(90), HOURS.year, HOURS.month, HOURS.day, HOURS.hour)
    check(read(table("No,year,month,day,hour,x", *parts, VALUES)), HOURS)
    check(read(table("Year,Month,x", MONTHS.year, MONTHS.month_name(), VALUES)), MONTHS)
    by_year = table(",".join(["Year", *MONTHS[:12].strftime("%b")]), range(1995, 2002), *VALUES[:84].reshape(7, 12).T)
    check(read(by_year), MONTHS[:84], VALUES[:84])


def test_offsets_that_change_with_summer_time(read):
    hours = pd.date_range("2024-03-29", periods=90, freq="h", tz="Europe/Paris")
    check(read(table("t,x", hours, VALUES)), hours)
    days = pd.date_range("2024-02-01", periods=90, tz="America/New_York")
    check(read(table("t,x", days, VALUES)), days.tz_localize(None))


def test_day_or_month_first_is_never_guessed(read):
    content = table("date,x", [f"01/07/{year}" for year in range(1930, 2020)], VALUES)
    with pytest.raises(InputError, match=r"'01/07/1930' is ambiguous.*date_order="):
        read(content)
    assert read(content, date_order="dmy")["ds"][0] == pd.Timestamp("1930-07-01")
    assert read(content, date_order="mdy")["ds"][0] == pd.Timestamp("1930-01-07")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.dates(pd.Timestamp("1950-01-01").date(), pd.Timestamp("2020-01-01").date()),
    st.sampled_from(["D", "B", "7D", "MS", "ME", "QS"]),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%y", "%m/%d/%y"]),
    st.integers(10, 30),
)
def test_dates_are_right_or_called_ambiguous(tmp_path_factory, start, frequency, layout, count):
    times, path = pd.date_range(start, periods=count, freq=frequency), tmp_path_factory.mktemp("dates") / "t.csv"
    path.write_text(table("date,x", times.strftime(layout), VALUES[:count]))
    try:
        check(read_table(path), times, VALUES[:count])
    except InputError as error:
        assert "date_order=" in str(error)


def test_tables_without_dates(read):
    steps = range(1, 91)
    check(read("\n".join(map(str, VALUES))), steps)
    check(read(table("sales", VALUES).replace(".", ",")), steps)
    check(read(table(",0", range(90), VALUES)), range(90))
    check(
        read(table("sales", ["" if step == 5 else x for step, x in enumerate(VALUES)])),
        steps,
        np.r_[VALUES[:5], np.nan, VALUES[6:]],
    )
    rows = read(table("V1,V2,V3,V4,V5,V6,V7", ["a,1,2,3,4,5,6", "b,7,,9,10,,"]))
    assert rows["unique_id"].tolist() == ["a"] * 6 + ["b"] * 4
    np.testing.assert_array_equal(rows["y"], [1, 2, 3, 4, 5, 6, 7, np.nan, 9, 10])


def test_long_and_wide(read):
    long = read(table("shop,item,day,n", ["007"] * 45 + ["NA"] * 45, ["x"] * 90, [*DAYS[:45].date] * 2, VALUES))
    assert long["unique_id"].unique().tolist() == ["007", "NA"]
    assert list(long) == ["unique_id", "ds", "n"]
    pairs = read(table("store,item,day,n", np.arange(90) % 2, np.arange(90) % 3, DAYS[:15].repeat(6).date, VALUES))
    assert pairs["unique_id"].nunique() == 6
    wide = read(table("day,101,102", DAYS.date, VALUES, -VALUES))
    np.testing.assert_array_equal(wide[["101", "102"]], np.c_[VALUES, -VALUES])
    many = read(table("day," + ",".join(f"s{n}" for n in range(40)), DAYS.date, *(VALUES + n for n in range(40))))
    np.testing.assert_allclose(many.query("unique_id == 's39'")["y"], VALUES + 39)


def test_missing_values(read):
    gappy = np.where(np.arange(90) % 9 == 4, np.nan, abs(VALUES))
    for marker, options in (
        ("#N/A", {}),
        ("", {}),
        ("-200,0", {"missing": [-200]}),
        ("-9999", {}),
        ("k.A.", {"missing": "k.A."}),
    ):
        spelled = [marker if np.isnan(x) else str(x).replace(".", ",") for x in gappy]
        check(read(table("d;x", DAYS.date, spelled, separator=";"), **options), values=gappy)


def test_rows_of_one_time_are_combined_on_request(read):
    content = table("t,x", HOURS[6:54], range(48))
    check(read(content, freq="D", duplicates="sum"), pd.date_range("2024-03-12", periods=2), [276, 852])
    check(read(content, freq="D", duplicates="last"), pd.date_range("2024-03-12", periods=2), [23, 47])


def test_workbooks_and_parquet(tmp_path):
    frame, book = pd.DataFrame({"date": DAYS, "sales": VALUES}), tmp_path / "t.xlsx"
    with pd.ExcelWriter(book) as writer:
        pd.DataFrame({"About": ["Our sales"]}).to_excel(writer, sheet_name="Notes", index=False)
        frame.to_excel(writer, sheet_name="Daily", startrow=3, startcol=1, index=False)
    check(read_table(book))
    with pd.ExcelWriter(book, mode="a") as writer:
        frame.assign(date=HOURS).to_excel(writer, sheet_name="Hourly", index=False)
    with pytest.raises(InputError, match=r"sheet=...: Daily, Hourly"):
        read_table(book)
    check(read_table(book, sheet="Hourly"), HOURS)
    for saved in (frame, frame.set_index("date"), frame.assign(date=DAYS.date)):
        saved.to_parquet(tmp_path / "t.parquet")
        check(read_table(tmp_path / "t.parquet"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("date,sales\n", "no rows"),
        (b"\x89PNG\0\0\0\xff\x01\x80" * 9, "binary"),
        (b"PK\x03\x04 cut short", "damaged"),
        (b"PAR1 cut short", "damaged"),
        (gzip.compress(CLEAN.encode())[:99], "cannot be read"),
        ("a,b\nx,y\nz,w\n", "no column holds numbers"),
        (CLEAN.replace(LINES[0], "2023-12-20,about 5"), "line 2, column 'sales': 'about 5'"),
        (CLEAN.replace(LINES[7], "2023-12-27,5k"), "line 9.*another unit"),
        (CLEAN.replace(LINES[7], "2023-12-27,1,250.5"), "line 9 has more fields"),
        (CLEAN.replace(LINES[7], '2023-12-27,"5,5"'), "line 9.*decimal mark"),
        (CLEAN.replace(LINES[7], '2023-12-27,"5'), "quotation mark"),
        (CLEAN.replace("2024-02-10", "2024-02-30"), "'2024-02-30' is no date"),
        (CLEAN.replace("2023-12-20", "soon"), "line 2: 'soon' is no date"),
        (CLEAN.replace("2024-02-10", ""), "line 54 has no time"),
        (table("12,5", [f"{n * 7 % 11},5" for n in range(30)]), "one number or two columns"),
        (table("id,date,x", ["a"] + ["A"] * 44 + ["B"] * 45, [*DAYS[:45].date] * 2, VALUES), "another spelling"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_unusable_files_name_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_size_limit_holds_for_what_a_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(cells, "MAX_BYTES", 10**6)
    with pytest.raises(InputError, match="over the limit of 1 MB"):
        read(gzip.compress(b"1\n" * 10**6))


def test_names_that_look_like_formulas_stay_text():
    frame = pd.DataFrame({"unique_id": ["=1+1", "@a", "-b", "c=d"], "forecast": -1.5})
    assert to_csv(frame).split() == ["unique_id,forecast", "'=1+1,-1.5", "'@a,-1.5", "'-b,-1.5", "c=d,-1.5"]
