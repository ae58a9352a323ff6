"""M4 Hourly with Forecaster's defaults, scored as in the competition.

python benchmarks/forecast/m4.py DATA [--split test]

The validation split forecasts the last 48 values of the training file instead.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from recurra import Forecaster, read_table
from recurra.forecast.blend import MEMBERS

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

    start = time.perf_counter()
    forecaster = Forecaster(HORIZON).fit(train)
    forecast = forecaster.predict()
    print(f"fit and forecast: {time.perf_counter() - start:.0f} s\n{forecaster.report}")
    print(f"80% band covers {test['y'].reset_index(drop=True).between(forecast['q0.1'], forecast['q0.9']).mean():.1%}")
    schema, model, _ = forecaster._state()
    panel = schema.panel(train)
    members = model.predict(panel, panel.ends, (0.5,))[1].forecasts
    for name, values in {
        "Forecaster": forecast["forecast"].to_numpy(),
        **dict(zip(MEMBERS, members, strict=True)),
    }.items():
        values = values.reshape(truth.shape)
        misses = abs(values - truth)
        print(
            f"{name:15} sMAPE {np.mean(200 * misses / (abs(values) + truth)):6.2f}  MASE {np.mean(misses / scale):.3f}"
        )


if __name__ == "__main__":
    main()
