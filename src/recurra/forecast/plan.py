"""The choices that follow from the data: seasons, look-back, the size of the network and the length of training."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from recurra.errors import InputError
from recurra.forecast.effects import Calendar, strongest_cycle
from recurra.forecast.panel import Panel
from recurra.tables.timeline import Timeline
from recurra.training import Settings

MIN_VALUES = 6
MAX_TOKENS = 16  # Patches of history that the network reads.


@dataclass(frozen=True)
class Plan:
    """Lengths are in steps. The linear part reads `lookback` of them, and the network `context`, in patches."""

    horizon: int
    season: int
    calendar: Calendar
    lookback: int
    context: int
    patch: int
    width: int
    blocks: int


def make_plan(
    panel: Panel, timeline: Timeline, horizon: int, season: int | None = None, lookback: int | None = None
) -> Plan:
    lengths = panel.ends - panel.starts
    length = int(np.quantile(lengths, 0.75))
    cycles = timeline.cycles()
    if season is None and timeline.unit == "count":
        longest = np.argsort(-lengths, kind="stable")[:25]
        votes = Counter(strongest_cycle(y[-20_000:]) for s in longest for y in panel.history(s).T[:8])
        season = votes.most_common(1)[0][0]
        cycles = [season, 168] if season == 24 else []  # Undated hours are taken to have weeks too.
    if season is not None:
        cycles = [cycle for cycle in dict.fromkeys([season, *cycles]) if cycle > 1 and cycle % season == 0]
    elif cycles:
        season = cycles[0]
    else:
        year = timeline.steps_a_year()
        season = round(year) if year < 100 and year else 1
    season = season if length > season else 1

    values = int(np.isfinite(panel.targets).sum())
    room = length // 5 if len(lengths) < 20 else length // 2
    if lookback is None:
        lookback = max(2, min(max(8 * horizon, 4 * max(cycles, default=season), 200), 720, room))
    patch = season if 4 <= season <= 32 else 16
    patch = min(patch, max(1, lookback // 3)) * -(-horizon // (8 * patch))
    context = min(MAX_TOKENS, -(-lookback // patch)) * patch
    width, blocks = (32, 1) if values < 3000 else (64, 1) if values < 100_000 else (96, 2)
    calendar = Calendar.infer(timeline, cycles, int(lengths.max()))
    return Plan(horizon, season, calendar, lookback, context, patch, width, blocks)


def first_held_out(panel: Panel, horizon: int) -> np.ndarray:
    """The row from which each series is kept from training: less of it where many series share the burden."""
    observed = np.flatnonzero(np.isfinite(panel.targets).any(1))
    counts = np.bincount(panel.series[observed], minlength=len(panel.ids))
    if counts.max() < MIN_VALUES:
        raise InputError(f"a fit needs a series of at least {MIN_VALUES} values, and the longest has {counts.max()}")
    enough = max(100 * horizon, 2000) // len(counts)
    held = np.minimum(np.maximum(np.minimum(counts // 5, enough), horizon * 3 // 2), counts // 3)
    return observed[np.cumsum(counts) - held - 1] + 1


def training_settings(panel: Panel, steps: int | None, minutes: float | None, seed: int, device: str) -> Settings:
    """More observed values earn more steps."""
    if steps is None and minutes is None:
        steps = int(np.clip(4 * np.isfinite(panel.targets).sum() ** 0.5, 60, 2500))
    return Settings(
        steps=steps,
        minutes=minutes,
        average=0.1,
        validations=8,
        patience=4,
        seed=seed,
        device=device,
        precision="float32",
    )
