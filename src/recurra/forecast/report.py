"""How a fit did, and the naive forecasts that it is measured against."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Report:
    """How a fit did on the end of each series, which was held out from training.

    Errors are mean absolute errors, in the units of the data for one series. For several, each counts in units of
    its own usual change over a season (MASE). Each half of the windows is scored with a blend fitted to the other.
    """

    windows: int
    error: float
    seasonal_naive_error: float
    last_value_error: float
    coverage: float  # Of the 80% band.
    scaled: bool
    weights: dict[str, float]
    tuning_steps: int  # Those that the held-out windows approved.

    def __str__(self) -> str:
        places = int(np.clip(3 - np.floor(np.log10(self.error or 1)), 0, 12))  # About four digits.
        blend = sorted(((weight, name) for name, weight in self.weights.items() if weight >= 0.005), reverse=True)
        errors = [f"{x:,.{places}f}" for x in (self.error, self.seasonal_naive_error, self.last_value_error)]
        tuning = f"fine-tuned for {self.tuning_steps:,} steps" if self.tuning_steps else "left as it was"
        return (
            f"backtest on {self.windows:,} held-out windows: {'MASE' if self.scaled else 'mean absolute error'} "
            f"{errors[0]}, against {errors[1]} for seasonal naive and {errors[2]} for the last value\n"
            f"the 80% band covered {self.coverage:.0%} of those values\n"
            f"blend: {', '.join(f'{name} {weight:.0%}' for weight, name in blend)}; the xLSTM was {tuning}"
        )


def naive(values: np.ndarray, starts: np.ndarray, origins: np.ndarray, horizon: int, season: int) -> np.ndarray:
    """The (B, C, H) latest of the (N, C) values at the same point of the season, or else the latest of all.

    Each origin looks back no further than its row in `starts`.
    """
    first = starts[:, None, None]
    rows = np.where(np.isfinite(values), np.arange(len(values))[:, None], -1)
    latest = np.maximum.accumulate(rows)[origins - 1, :, None]
    rows = np.pad(rows, ((0, -len(rows) % season), (0, 0)), constant_values=-1)
    rows = np.maximum.accumulate(rows.reshape(-1, season, rows.shape[1])).reshape(rows.shape)
    wanted = origins[:, None] - season + np.arange(horizon) % season
    found = np.where(wanted[:, None] >= 0, rows[np.maximum(wanted, 0)].transpose(0, 2, 1), -1)
    found = np.where(found >= first, found, latest)
    return np.where(found >= first, values[found, np.arange(values.shape[1])[:, None]], np.nan)
