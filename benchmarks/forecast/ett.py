"""ETTh1 and ETTh2 by the standard protocol: 12, 4 and 4 months, all channels, every test window.

python benchmarks/forecast/ett.py DATA [--split test] [--stride 1]

Nothing learns from the validation months but the approval of fine-tuning and the blend, so this stops short of
`Forecaster.fit`, which would go on to solve the linear map on them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from recurra.forecast.model import Model, tuning_settings
from recurra.forecast.panel import Schema
from recurra.tables import Roles

TRAIN, VALIDATION, TEST = 8640, 11520, 14400  # Where each part ends.


def score(file: Path, horizon: int, split: str, stride: int) -> dict[str, float]:
    frame = pd.read_csv(file, parse_dates=["date"]).rename(columns={"date": "ds"})[:TEST]
    channels = list(frame.columns[1:])
    frame[channels] = (frame[channels] - frame[channels][:TRAIN].mean()) / frame[channels][:TRAIN].std(ddof=0)
    start = time.process_time()
    schema = Schema.infer(frame, horizon, Roles(targets=channels, past=[], future=[], static=[]))
    panel = schema.panel(frame[:VALIDATION])
    settings = tuning_settings(panel, None, None, seed=0, device="cpu")
    model, _ = Model.unfitted(schema, panel, None).fitted(panel, np.array([TRAIN]), settings, None, progress=False)
    seconds = time.process_time() - start

    first, end = (VALIDATION, TEST) if split == "test" else (TRAIN, VALIDATION)
    tracks, origins = (
        model.tracks(schema.panel(frame[:end]), np.array([first])),
        np.arange(first, end - horizon + 1, stride),
    )
    points = [
        model.blend.quantiles(model.forecasts(tracks, part), [0.5])[0]
        for part in np.array_split(origins, -(-len(origins) // 256))
    ]
    misses = np.concatenate(points) - frame[channels].to_numpy()[origins[:, None] + np.arange(horizon)].transpose(
        0, 2, 1
    )
    row = {"MSE": np.mean(misses**2), "MAE": np.mean(abs(misses))}
    return row | {"linear share": model.blend.linear_share, "fit CPU s": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--stride", type=int, default=1, help="score only every so many windows")
    args = parser.parse_args()
    for name in ("ETTh1", "ETTh2"):
        table = pd.DataFrame(
            {h: score(args.data / f"{name}.csv", h, args.split, args.stride) for h in (96, 192, 336, 720)}
        )
        print(name, table.assign(mean=table.mean(axis=1)).round(4).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
