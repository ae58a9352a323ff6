"""ETTh1 and ETTh2 by the standard protocol: 12, 4 and 4 months, all channels, every test window.

python benchmarks/forecast/ett.py DATA [--split test]

Nothing learns from the validation months but early stopping and the blend, so this stops short of `Forecaster.fit`,
which would go on to solve the linear part on them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from recurra.forecast.blend import MEMBERS
from recurra.forecast.model import Model
from recurra.forecast.panel import Schema
from recurra.forecast.plan import make_plan, training_settings
from recurra.tables import Roles

TRAIN, VALIDATION, TEST = 8640, 11520, 14400  # Where each part ends.


def score(file: Path, horizon: int, split: str) -> dict[str, float]:
    frame = pd.read_csv(file, parse_dates=["date"]).rename(columns={"date": "ds"})[:TEST]
    channels = list(frame.columns[1:])
    frame[channels] = (frame[channels] - frame[channels][:TRAIN].mean()) / frame[channels][:TRAIN].std(ddof=0)
    start = time.perf_counter()
    schema = Schema.infer(frame, horizon, Roles(targets=channels, past=[], future=[], static=[]))
    panel = schema.panel(frame[:VALIDATION])
    model = Model(make_plan(panel, schema.timeline, horizon), panel, seed=0)
    model.fit(panel, np.array([TRAIN]), training_settings(panel, None, None, seed=0, device="cpu"))
    seconds = time.perf_counter() - start

    first, end = (VALIDATION, TEST) if split == "test" else (TRAIN, VALIDATION)
    panel, origins = schema.panel(frame[:end]), np.arange(first, end - horizon + 1)
    (point,), members = model.predict(panel, origins, (0.5,))
    truth = panel.targets[origins[:, None] + np.arange(horizon)].transpose(0, 2, 1)
    row = {"MSE": np.mean((point - truth) ** 2), "MAE": np.mean(abs(point - truth))}
    for name in ("linear", "xLSTM"):
        row[f"MSE of {name}"] = np.mean((members.forecasts[MEMBERS.index(name)] - truth) ** 2)
    return row | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    args = parser.parse_args()
    for name in ("ETTh1", "ETTh2"):
        table = pd.DataFrame({h: score(args.data / f"{name}.csv", h, args.split) for h in (96, 192, 336, 720)})
        print(name, table.assign(mean=table.mean(axis=1)).round(4).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
