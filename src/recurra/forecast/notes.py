"""What a forecaster tells its user about the data."""

import numpy as np
import pandas as pd

from recurra.forecast.features import Seasons
from recurra.forecast.panel import Panel, Schema
from recurra.tables.frames import listing, moment


def summary(panel: Panel, schema: Schema, seasons: Seasons) -> str:
    channels, cells = len(schema.targets), int((panel.ends - panel.starts).sum()) * len(schema.targets)
    gaps = cells - int(np.isfinite(panel.targets).sum())
    first, last = pd.Series([panel.times[panel.starts].min(), panel.times[panel.ends - 1].max()]).astype(str)
    trailing = bool(np.isnan(panel.targets[panel.ends - 1]).all())
    cycles = [f"{cycle} steps" for cycle in dict.fromkeys(seasons) if cycle > 1]
    return (
        f"{len(panel.ids) * channels:,} series, {schema.timeline}, from {first} to {last}\n"
        f"gaps: {f'{gaps:,} of {cells:,} values are blank or absent, and are masked' if gaps else 'none'}\n"
        + "the series end in blanks: the forecast starts after their last row\n" * trailing
        + f"seasons looked for: {', '.join(cycles) or 'none'}"
    )


def doubts(panel: Panel, schema: Schema, typos: np.ndarray) -> list[str]:
    """The values that were ignored as typos, and the known covariates that are planned outside their history."""
    notes = []
    if typos.any():
        found = (
            f"{panel.targets[row, channel]:,.10g} at {moment(panel.times[row])} in "
            + "/".join([str(panel.ids[panel.series[row]])] * panel.named + [schema.targets[channel]])
            for row, channel in np.argwhere(typos)
        )
        notes.append(f"ignored as typos, being far beyond all other values: {listing(found, 5)}")
    names = [name for name, code in schema.future.items() for _ in code.get("labels", [name])]
    planned = np.arange(len(panel.series)) >= panel.ends[panel.series]
    history = pd.DataFrame(panel.future[~planned])
    low, high = history.min().to_numpy(), history.max().to_numpy()
    margin = (high - low) / 10
    outside = ((panel.future[planned] < low - margin) | (panel.future[planned] > high + margin)).any(0)
    if outside.any():
        listed = listing(dict.fromkeys(np.array(names)[outside]))
        notes.append(f"planned outside the range of the history, so the effect is a guess and is held back: {listed}")
    return notes
