"""A picture of recent history, the forecast and its bands."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from recurra.errors import require
from recurra.forecast.typos import find_typos

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 12
INK, ACCENT = "#30343b", "#1668b8"


def plot(history: pd.DataFrame, forecast: pd.DataFrame) -> "Figure":
    """Draw the first few series from `Forecaster.history` and `Forecaster.predict`, each in its own panel."""
    names = forecast["unique_id"].unique()
    shown = names[:MAX_PANELS]
    columns = 1 if len(shown) < 4 else 2 if len(shown) < 9 else 3
    rows = -(-len(shown) // columns)
    size = (4 + 5 * columns**0.8, 1.5 + 2.5 * rows)
    figure = require("matplotlib.figure", "forecast").Figure(figsize=size, dpi=110, layout="constrained")
    for position, name in enumerate(shown):
        axes = figure.add_subplot(rows, columns, position + 1)
        _draw(axes, history[history["unique_id"] == name], forecast[forecast["unique_id"] == name])
        axes.set_title(str(name)[:70], loc="left", fontsize=11, parse_math=False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    if len(shown) < len(names):
        figure.suptitle(f"The first {len(shown)} of {len(names):,} series")
    return figure


def _draw(axes: "Axes", history: pd.DataFrame, forecast: pd.DataFrame) -> None:
    from matplotlib import dates, ticker

    history = history.tail(max(5 * len(forecast), 100))
    dated = pd.api.types.is_datetime64_any_dtype(forecast["ds"])
    past, future = (part["ds"].dt.tz_localize(None) if dated else part["ds"] for part in (history, forecast))
    y = history["y"]
    alone = (y.notna() & y.shift().isna() & y.shift(-1).isna()).to_numpy()  # No line reaches these.
    axes.plot(past, y, color=INK, linewidth=1, marker=".", markevery=alone, label="history")
    axes.plot(future, forecast["forecast"], color=ACCENT, marker="." if len(forecast) < 15 else "", label="forecast")
    levels = sorted((name for name in forecast if name.startswith("q")), key=lambda name: float(name[1:]))
    pairs = list(zip(levels[: len(levels) // 2], levels[::-1], strict=False))
    for low, high in pairs or [(level, "forecast") for level in levels]:
        label = f"{low} to {high}"
        if len(forecast) == 1:
            axes.vlines(future, forecast[low], forecast[high], color=ACCENT, alpha=0.3, linewidth=6, label=label)
        else:
            axes.fill_between(future, forecast[low], forecast[high], color=ACCENT, alpha=0.2, linewidth=0, label=label)
    if len(typos := find_typos(y.to_numpy(float), season=1)):
        # They run off the panel, which they would otherwise flatten.
        sound = np.append(np.delete(y.to_numpy(float), typos), forecast[["forecast", *levels]])
        least, most = np.nanmin(sound), np.nanmax(sound)
        margin = 0.1 * (most - least or abs(most))
        axes.set_ylim(least - margin, most + margin)
    if dated:
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
