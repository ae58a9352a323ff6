"""`recurra forecast`, from file to file."""

import io

import numpy as np
import pandas as pd
import pytest

from recurra.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days = pd.bdate_range("2024-01-01", periods=125)
    offer = np.random.default_rng(0).integers(2, size=125)
    table = pd.DataFrame({"Day": days.strftime("%d.%m.%Y"), "Shop": "=A$1$", "Sales": 20.5 + 8 * offer, "Offer": offer})
    table[:120].drop(index=[30, 31]).to_csv("sales.csv", sep=";", decimal=",", index=False)
    table[120:].drop(columns=["Sales", "Shop"]).to_csv("plan.csv", index=False)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(["forecast", *line.split()])
        return exit.value.code, *capsys.readouterr()

    run.table = table
    return run


def test_fit_save_and_reuse(run, tmp_path):
    status, out, err = run("sales.csv --horizon 5 --id shop --future plan.csv --save m --plot f.png --out f.csv")
    assert (status, out) == (0, "")
    for said in (
        "time: Day",
        "values: Sales",
        "business days",
        "2 of 120",
        "seasonal naive",
        "blend:",
        "decimal comma",
    ):
        assert said in err
    forecast = pd.read_csv("f.csv")
    assert list(forecast) == ["unique_id", "ds", "forecast", "q0.1", "q0.9"]
    assert set(forecast["unique_id"]) == {"'=A$1$"}
    assert forecast["ds"].tolist() == [f"2024-06-{day}" for day in range(17, 22)]
    np.testing.assert_allclose(forecast["forecast"], run.table["Sales"][120:], atol=0.2)
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")

    status, out, err = run("sales.csv --model m --id shop --future plan.csv --horizon 3 --quantiles 0.25,0.75 --quiet")
    assert (status, err) == (0, "")
    again = pd.read_csv(io.StringIO(out))
    assert list(again)[3:] == ["q0.25", "q0.75"]
    pd.testing.assert_series_equal(again["forecast"], forecast["forecast"][:3])


def test_no_fit_uses_the_plan_and_draws(run, tmp_path):
    status, out, err = run("sales.csv --horizon 5 --id shop --future plan.csv --no-fit --plot f.svg")
    assert status == 0
    assert "business days" in err
    assert "backtest" not in err
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out))["forecast"], run.table["Sales"][120:], atol=0.2)
    assert "<svg" in (tmp_path / "f.svg").read_text()


def test_every_column_of_numbers_is_forecast_by_default(run):
    status, out, _ = run("sales.csv --horizon 2")
    assert status == 0
    assert pd.read_csv(io.StringIO(out))["unique_id"].tolist() == ["Sales", "Sales", "Offer", "Offer"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sales.csv", "--horizon"),
        ("absent.csv --horizon 3", "absent.csv: cannot be read"),
        ("sales.csv --horizon 3 --target Profit", "no column 'Profit'; the columns are Day, Shop"),
        ("sales.csv --horizon 3 --out sales.csv", "is an input"),
        ("sales.csv --horizon 3 --plot f.txt", "must end in"),
        ("sales.csv --horizon 3 --quantiles high", "--quantiles takes numbers"),
        ("sales.csv --horizon 9 --future plan.csv", "must cover the 9 steps"),
        ("sales.csv --model m --save n", "--model fits nothing"),
        ("sales.csv --horizon 3 --no-fit --save n", "--no-fit takes none of"),
    ],
)
def test_errors_are_one_line(run, line, message):
    status, out, err = run(line + " --quiet")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_options_are_named_as_flags_and_fiscal_labels_go_on(run, tmp_path):
    quarters = [f"Q{quarter} FY{year}" for year in range(19, 25) for quarter in range(1, 5)]
    lines = pd.DataFrame({"Quarter": quarters, "Sales": np.resize([120, 0, 360, 0, 0, 240], 24)}).query("Sales > 0")
    lines.to_csv("lines.csv", index=False)
    status, _, err = run("lines.csv --horizon 2")
    assert status == 1
    assert "give --absent zero if" in err
    status, out, err = run("lines.csv --horizon 2 --absent zero --floor 130 --cap 140")
    assert (status, err.count("took 12 absent values to be 0 (--absent gap")) == (0, 1)
    forecast = pd.read_csv(io.StringIO(out))
    assert forecast["ds"].tolist() == ["Q1 FY25", "Q2 FY25"]
    assert forecast.iloc[:, 2:].stack().between(130, 140).all()
