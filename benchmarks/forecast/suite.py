"""Many real data sets, with no fit and with the default one, scored relative to seasonal naive.

python benchmarks/forecast/suite.py SUITE [--split test] [--no-fit]

SUITE holds a Parquet file of `unique_id`, `ds` and `y` for each set, and an index.json that lists each one's `name`,
`season`, `horizon` and number of test `windows`, which lie back to back at the end of each series. A scores.csv there
gives other models' losses. The validation split cuts the test windows off, and scores as many from before them.
"""

import argparse
import copy
import json
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recurra.forecast import Forecaster, SeriesWarning

LEVELS = np.arange(1, 10) / 10


def without_last(frame: pd.DataFrame, steps: int) -> pd.DataFrame:
    return frame[frame.groupby("unique_id").cumcount(ascending=False) >= steps]


def errors(frame: pd.DataFrame, history: pd.DataFrame, forecast: pd.DataFrame, season: int) -> Iterator[np.ndarray]:
    """For each series: the MASE of seasonal naive and of the median, the scaled quantile loss, and the coverage."""
    columns = [f"q{level}" for level in LEVELS]
    for (_, whole), (_, past), (_, ahead) in zip(
        *(x.groupby("unique_id") for x in (frame, history, forecast)), strict=True
    ):
        truth, scale = whole["y"].to_numpy()[len(past) :][: len(ahead)], past["y"].diff(season).abs().mean()
        known = np.isfinite(truth)
        if known.any() and scale > 0:
            naive = np.resize(past["y"].ffill().bfill().to_numpy()[-season:], len(ahead))
            misses = (truth[:, None] - ahead[columns].to_numpy())[known] / scale
            loss = 2 * np.maximum(LEVELS * misses, (LEVELS - 1) * misses).mean()
            covered = ((misses[:, 0] >= 0) & (misses[:, -1] <= 0)).mean()
            yield np.array([abs(truth - naive)[known].mean() / scale, abs(misses[:, 4]).mean(), loss, covered])


def score(forecaster: Forecaster, frame: pd.DataFrame, histories: list[pd.DataFrame], season: int) -> dict[str, float]:
    start = time.process_time()
    forecasts = [forecaster.predict(history) for history in histories]
    seconds = time.process_time() - start
    rows = [row for pair in zip(histories, forecasts, strict=True) for row in errors(frame, *pair, season)]
    naive, mase, loss, coverage = np.mean(rows, 0)
    return {"MASE": mase / naive, "loss": loss / naive, "coverage": coverage, "forecast CPU s": seconds}


def variants(folder: Path, entry: dict[str, Any], split: str, fit: bool) -> Iterator[tuple[str, dict[str, float]]]:
    horizon, windows = entry["horizon"], entry["windows"]
    frame = pd.read_parquet(folder / f"{entry['name']}.parquet").sort_values(["unique_id", "ds"])
    frame = frame if split == "test" else without_last(frame, windows * horizon)
    frame = frame[frame.groupby("unique_id")["y"].transform("size") > windows * horizon]
    task = frame, [without_last(frame, back * horizon) for back in range(windows, 0, -1)], entry["season"]
    forecaster = Forecaster(horizon, LEVELS)
    yield "no fit", score(forecaster, *task)
    if fit:
        start = time.process_time()
        forecaster.fit(task[1][0])
        yield "fit", {"fit CPU s": time.process_time() - start} | score(forecaster, *task)
        model, history = forecaster._state()
        alone = copy.copy(forecaster)
        alone._fitted = replace(model, linear=None), history
        yield "fit, less the linear map", score(alone, *task)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--no-fit", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", SeriesWarning)
    Forecaster(1).predict(pd.DataFrame({"ds": range(30), "y": range(30)}))  # Loads what is compiled.
    rows = {
        (variant, entry["name"]): row
        for entry in json.loads((args.suite / "index.json").read_text())
        for variant, row in variants(args.suite, entry, args.split, not args.no_fit)
    }
    table = pd.DataFrame.from_dict(rows, orient="index").sort_index(level=0, sort_remaining=False)
    table["coverage error"] = abs(table["coverage"] - 0.8)
    if args.split == "test" and (args.suite / "scores.csv").exists():
        theirs = pd.read_csv(args.suite / "scores.csv").query("model == 'chronos-2'").set_index("set")
        table["loss over Chronos-2"] = table["loss"].div(theirs["quantile_loss"], level=1)
    how = {name: "sum" if "CPU" in name else "mean" if "coverage" in name else _geometric_mean for name in table}
    print(table.round(3).to_string(), table.groupby(level=0).agg(how).round(3).to_string(), sep="\n\n")


def _geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))


if __name__ == "__main__":
    main()
