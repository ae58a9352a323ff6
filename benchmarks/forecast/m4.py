"""M4 Hourly with no fit and with the default one, scored as in the competition.

python benchmarks/forecast/m4.py DATA [--split test]

The validation split forecasts the last 48 values of the training file instead.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from recurra import Forecaster, read_table

HORIZON, SEASON = 48, 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    args = parser.parse_args()
    train = read_table(args.data / "m4" / "Hourly-train.csv")
    if args.split == "test":
        test = read_table(args.data / "m4" / "Hourly-test.csv")
    else:
        test = train.groupby("unique_id").tail(HORIZON)
        train = train.drop(test.index)
    truth = test["y"].to_numpy().reshape(-1, HORIZON)
    changes = train.groupby("unique_id")["y"].diff(SEASON).abs()
    scale = changes.groupby(train["unique_id"], sort=False).mean().to_numpy()[:, None]

    for name in ("no fit", "fit"):
        start, forecaster = time.process_time(), Forecaster(HORIZON)
        forecast = forecaster.fit(train).predict() if name == "fit" else forecaster.predict(train)
        seconds, values = time.process_time() - start, forecast["forecast"].to_numpy().reshape(truth.shape)
        covered = test["y"].reset_index(drop=True).between(forecast["q0.1"], forecast["q0.9"]).mean()
        misses = abs(values - truth)
        print(
            f"{name:6} sMAPE {np.mean(200 * misses / (abs(values) + truth)):.2f}, MASE {np.mean(misses / scale):.3f}, "
            f"the 80% band covers {covered:.1%}, {seconds:.0f} s of CPU"
        )
    print(forecaster.report)


if __name__ == "__main__":
    main()
