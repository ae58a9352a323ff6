"""How often each frequency and family of series is drawn, and the endless batches that come of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pretraining import synthetic
from pretraining.drills import anniversary, level_shift, steady
from pretraining.synthetic import (
    activity,
    autoregression,
    demand,
    economy,
    epidemic,
    launch,
    machine,
    market,
    sunshine,
    textbook,
)
from recurra.forecast.examples import CONTEXT, Batch, Example, batch, example, spread_leads
from recurra.forecast.features import Seasons, features_of, origins_up_to
from recurra.forecast.network import REACH

LEADS = 16
ECHO = 100

Families = dict[Callable[[int, int, int, float], np.ndarray], float]
YEARS: Families = {economy: 6, demand: 1, autoregression: 1, market: 0.5, textbook: 1.2}
MONTHS: Families = {economy: 5, demand: 3.2, autoregression: 0.8, market: 0.3, epidemic: 0.2, textbook: 1.3}
WEEKS: Families = {economy: 3, demand: 3, epidemic: 1.5, autoregression: 0.8, market: 0.7, textbook: 1}
DAYS: Families = {demand: 7, autoregression: 1, market: 0.6, machine: 0.4, economy: 0.3, textbook: 1.3}
WORKDAYS: Families = {market: 5, demand: 3, autoregression: 1, textbook: 0.7}
HOURS: Families = {activity: 7.5, sunshine: 0.5, autoregression: 0.7, machine: 0.6, market: 0.2, textbook: 0.4}
MINUTES: Families = {activity: 5, machine: 3, sunshine: 1, autoregression: 0.6, market: 0.2, textbook: 0.2}
ANYTHING: Families = {autoregression: 4, demand: 2, machine: 1.5, market: 1.5, textbook: 1.5}
NEW: Families = {launch: 3, demand: 3, economy: 1, textbook: 2}
YOUNG: Families = {textbook: 4, demand: 3, economy: 3}


@dataclass(frozen=True)
class Frequency:
    share: float  # Of the rows of a batch.
    seasons: list[tuple[int, int]]
    year: float  # In steps, like the next two.
    lengths: tuple[int, int]
    horizon: int
    families: Families


FREQUENCIES = (
    Frequency(7, [(1, 1)], 1, (12, 90), 8, YEARS),
    Frequency(6, [(4, 4)], 4, (16, 200), 10, MONTHS),
    Frequency(17, [(12, 12)], 12, (30, 500), 20, MONTHS),
    Frequency(3, [(12, 12)], 12, (14, 48), 14, YOUNG),
    Frequency(3, [(12, 12), (52, 52), (52, 52), (7, 364)], 52.18, (10, 64), 40, NEW),
    Frequency(9, [(52, 52)], 52.18, (30, 1500), 30, WEEKS),
    Frequency(17, [(7, 364)], 365.25, (60, 2200), 50, DAYS),
    Frequency(4, [(5, 260), (5, 260), (6, 312)], 261, (100, 1500), 36, WORKDAYS),
    Frequency(19, [(24, 168)] * 10 + [(8, 56), (12, 84), (10, 50), (30, 30)], 8766, (350, 2400), 60, HOURS),
    Frequency(6, [(48, 336), (96, 672)], 25_000, (600, 3500), 110, MINUTES),
    Frequency(5, [(144, 1008), (288, 2016), (288, 2016), (120, 600), (160, 160)], 70_000, (900, 5000), 170, MINUTES),
    Frequency(3, [(1, 1)], 50, (30, 800), 40, ANYTHING),
    Frequency(4, [(period, period) for period in (2, 3, 5, 6, 7, 9, 13, 17, 26, 37, 64)], 50, (60, 900), 40, ANYTHING),
)
# They join in the second half of the default run, while the learning rate falls.
DRILLS_FROM = 2700  # The number of a batch.
DRILLS = (
    Frequency(4, [(7, 364)] * 3 + [(52, 52), (24, 168), (1, 1)], 365, (50, 450), 30, {level_shift: 1}),
    Frequency(3, [(7, 364)], 365, (480, 900), 70, {anniversary: 1}),
    Frequency(2, [(12, 12)], 12, (13, 40), 12, {anniversary: 1}),
    Frequency(1, [(12, 12), (4, 4)], 12, (6, 32), 12, {textbook: 1}),
    Frequency(3, [(7, 364)] * 3 + [(24, 168), (13, 13), (5, 260)], 365, (100, 900), 30, {steady: 1}),
)


def row(random: np.random.Generator, frequency: Frequency) -> list[Example]:
    """Series of one frequency that fill a row of a batch."""
    seasons = Seasons(*frequency.seasons[random.integers(len(frequency.seasons))])
    horizon = min(REACH, int(frequency.horizon * (1 if random.random() < 0.8 else 12 ** random.random())))
    families, odds = list(frequency.families), np.array(list(frequency.families.values()))
    examples, room = [], CONTEXT
    while room:
        shortest, longest = frequency.lengths
        length = int(shortest * (longest / shortest) ** random.random())
        family = families[np.searchsorted(odds.cumsum(), random.random() * odds.sum())]
        y = synthetic.blemish(family(length + horizon, *seasons, float(frequency.year)))
        origins, leads = origins_up_to(length, room), spread_leads(random, horizon, LEADS)
        examples.append(example(y, seasons, origins, leads, features_of(y, seasons, origins, leads, len(origins))))
        room -= len(origins)
    return examples


class Batches:
    """Each batch follows from the seed and its own number, so a run resumes exactly."""

    def __init__(self, seed: int, rows: int) -> None:
        self.seed, self.rows, self.drawn = seed, rows, 0

    def __iter__(self) -> Iterator[Batch]:
        made = lru_cache(ECHO)(self.make)
        while True:
            # Making a batch costs over half as much as learning from it, so each run of them is used twice.
            run, place = divmod(self.drawn, ECHO)
            self.drawn += 1
            yield made(run // 2 * ECHO + place)

    def make(self, number: int) -> Batch:
        random = np.random.default_rng([self.seed, number])
        synthetic.seed(random.integers(2**32))
        frequencies = FREQUENCIES + DRILLS if number >= DRILLS_FROM else FREQUENCIES
        shares = np.cumsum([frequency.share for frequency in frequencies])
        # Evenly spaced draws give every batch about the same mixture.
        chosen = np.searchsorted(shares, (np.arange(self.rows) + random.random()) / self.rows * shares[-1])
        return batch([part for index in chosen for part in row(random, frequencies[index])])

    def state_dict(self) -> dict[str, Tensor]:
        return {"drawn": torch.tensor(self.drawn)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.drawn = int(state["drawn"])
