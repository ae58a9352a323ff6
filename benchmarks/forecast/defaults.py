"""Forecaster with its defaults against the peers that peers.py cached, and against its own linear part.

python benchmarks/forecast/defaults.py DATA CACHE [--split final]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from peers import peers_of
from series import Case, cases

from recurra.forecast import Forecaster
from recurra.forecast.blend import MEMBERS
from recurra.forecast.bounds import natural_floor


def score(case: Case, split: str, cache: Path) -> dict[str, float]:
    """Our mean absolute error over each rival's, the share inside the 80% band, and the seconds of the fit."""
    origins, truth = case.origins(split), case.truth(split)
    start = time.perf_counter()
    forecaster = Forecaster(case.horizon).fit(case.frame[: origins[0]])
    seconds = time.perf_counter() - start
    schema, model, _ = forecaster._state()
    panel = schema.panel(case.frame)
    bands, members = model.predict(panel, origins, (0.1, 0.5, 0.9))
    low, point, high = np.maximum(bands, natural_floor(panel, origins))

    def error(forecast: np.ndarray) -> float:
        return np.nanmean(abs(forecast.reshape(truth.shape) - truth))

    row = {name: error(point) / error(np.load(cache / f"{case.name}.{split}.{name}.npy")) for name in peers_of(case)}
    linear, network = (error(members.forecasts[MEMBERS.index(name)]) for name in ("linear", "xLSTM"))
    inside = ((low[:, 0] <= truth) & (truth <= high[:, 0]))[np.isfinite(truth)].mean()
    ablation = {"xLSTM/linear": network / linear, "blend/linear": error(point) / linear}
    return row | ablation | {"coverage": inside, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--split", choices=["development", "final"], default="final")
    args = parser.parse_args()
    rows = {(case.group, case.name): score(case, args.split, args.cache) for case in cases(args.data)}
    table = pd.DataFrame.from_dict(rows, orient="index")
    summary = np.exp(np.log(table).groupby(level=0).mean())
    summary = summary.assign(**table.groupby(level=0).agg({"coverage": "mean", "seconds": "max"}))
    print(table.round(2).to_string(), "\nGeometric means; mean coverage; longest fit", sep="\n")
    print(summary.round(3).to_string())


if __name__ == "__main__":
    main()
