"""The xLSTM as a member: forecasting tracks with it, and fine-tuning it on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from recurra import training
from recurra.forecast.examples import CONTEXT, Batch, Example, batch, example, quantile_loss, spread_leads
from recurra.forecast.features import PATCH, Features, features_of, origins_up_to
from recurra.forecast.network import LEVELS, REACH, Inputs, Network, blank
from recurra.forecast.tracks import Tracks

MEMORY, MEMORY_SEASONS = 2048, 8  # The running statistics start this many steps or long seasons back, if that is more.
CHUNK_STEPS = 8192  # Tracks times their tokens and leads, in one call of the network.
TUNING_ROWS, TUNING_LEADS = 12, 24
MAX_COVARIATE = 4.0


class Question(NamedTuple):
    """What the network needs to forecast some tracks, and to put its answer in their units."""

    inputs: Inputs
    level: np.ndarray  # (B, 1, 1), NaN for a track with no value yet
    scale: np.ndarray


class NeuralMember:
    def __init__(self, network: Network) -> None:
        self.network = network

    def forecast(self, tracks: Tracks, origins: np.ndarray) -> np.ndarray:
        return _answer(self.network, self._questions(tracks, origins), len(origins))

    def tuned(
        self, tracks: Tracks, held_out: np.ndarray, units: np.ndarray, settings: training.Settings, progress: bool
    ) -> tuple["NeuralMember", int]:
        """A copy that has learned from the rows before `tracks.until`, and the steps that the held-out origins kept.

        Errors there count in (B, C, 1) `units`. If no step lowers them, this member is returned.
        """
        member = NeuralMember(_with_covariates(self.network, tracks, settings.seed))
        questions, truth = list(member._questions(tracks, held_out)), tracks.ahead(tracks.values, held_out)
        levels = np.array(LEVELS)[:, None, None, None]
        floor = np.where((tracks.values < 0).any(), -np.inf, 0)

        def validate(network: Network) -> float:
            errors = (truth - np.maximum(_answer(network, questions, len(held_out)), floor)) / units
            return float(np.nansum(np.maximum(levels * errors, (levels - 1) * errors)) / errors.size)

        batches = member._batches(tracks, np.random.default_rng(settings.seed))
        history = training.fit(member.network, batches, quantile_loss, settings, validate=validate, progress=progress)
        member.network.cpu().half().float()  # As it will be saved.
        return member if history.best_step else self, history.best_step

    def _features(
        self, tracks: Tracks, rows: slice, channel: int, origins: np.ndarray, leads: np.ndarray, ahead: int
    ) -> Features:
        """Of the track that starts at `rows.start`, from where `origins` count."""
        features = features_of(tracks.values[rows, channel], tracks.seasons, origins, leads, ahead)
        if not self.network.config["token_covariates"]:
            return features
        static, origins = tracks.static[tracks.series[rows.start]], origins + rows.start
        patches = np.maximum(origins[:, None] + np.arange(-PATCH, 0), rows.start)
        recent = np.nan_to_num(np.concatenate([tracks.past[patches], tracks.future[patches]], -1))
        planned = np.nan_to_num(tracks.future[origins[-ahead:, None] + leads - 1])

        def joined(own: np.ndarray, *covariates: np.ndarray) -> np.ndarray:
            extra = np.concatenate([*covariates, np.broadcast_to(static, (*own.shape[:-1], len(static)))], -1)
            return np.concatenate([own, extra.clip(-MAX_COVARIATE, MAX_COVARIATE)], -1, dtype=np.float32)

        tokens = joined(features.tokens, recent[:, -1], recent.mean(1))
        return features._replace(tokens=tokens, steps=joined(features.steps, planned))

    def _questions(self, tracks: Tracks, origins: np.ndarray) -> Iterator[Question]:
        leads, size = np.arange(1, tracks.horizon + 1), max(1, CHUNK_STEPS // (tracks.horizon + 4 * CONTEXT))
        wanted = [(origin, channel) for origin in origins for channel in range(tracks.values.shape[1])]
        for start in range(0, len(wanted), size):
            described = []
            for origin, channel in wanted[start : start + size]:
                rows = _history(tracks, origin, channel)
                ends = origins_up_to(origin - rows.start, CONTEXT)
                described.append(self._features(tracks, rows, channel, ends, leads, ahead=1))
            yield _question(described, leads)

    def _batches(self, tracks: Tracks, random: np.random.Generator) -> Iterator[Batch]:
        rows, channels = np.nonzero(np.isfinite(tracks.values))
        usable = rows + 1 < tracks.until[tracks.series[rows]]
        rows, channels = rows[usable], channels[usable]
        # Long series do not crowd out short ones, and the recent past is the most like the future.
        age, length = (tracks.until[tracks.series[rows]] - x for x in (rows, tracks.starts[tracks.series[rows]]))
        odds = np.cumsum(1 / (age + length / 8))
        while True:
            examples: list[Example] = []
            room = TUNING_ROWS * CONTEXT
            while room:
                pick = np.searchsorted(odds, random.random() * odds[-1])
                start = _history(tracks, rows[pick] + 1, channels[pick]).start
                known = slice(start, tracks.until[tracks.series[start]])
                origins = origins_up_to(rows[pick] + 1 - start, room % CONTEXT or CONTEXT)
                leads = spread_leads(random, tracks.horizon, min(tracks.horizon, TUNING_LEADS))
                features = self._features(tracks, known, channels[pick], origins, leads, len(origins))
                examples.append(example(tracks.values[known, channels[pick]], tracks.seasons, origins, leads, features))
                room -= len(origins)
            yield batch(examples)


def _history(tracks: Tracks, origin: int, channel: int) -> slice:
    """The rows that a forecast from `origin` reads. They begin with a value, if the track has had any."""
    first = tracks.starts[tracks.series[origin - 1]]
    seen = np.flatnonzero(np.isfinite(tracks.values[first:origin, channel]))
    if not len(seen):
        return slice(origin - 1, origin)
    earliest = seen[-1] - max(MEMORY, MEMORY_SEASONS * tracks.seasons.long)
    return slice(first + seen[np.searchsorted(seen, earliest)], origin)


def _question(described: list[Features], leads: np.ndarray) -> Question:
    longest = max(len(features.tokens) for features in described)
    tokens = np.zeros((len(described), longest, described[0].tokens.shape[1]), np.float32)
    resets = np.zeros(tokens.shape[:2], bool)
    for row, features in enumerate(described):
        tokens[row, -len(features.tokens) :], resets[row, -len(features.tokens)] = features.tokens, True
    steps, hints, level, scale = (np.stack(part) for part in list(zip(*described, strict=True))[1:5])
    scale = np.where(scale > 2e-6 * abs(level) + 2e-100, scale, 0)  # What has long been constant stays exactly so.
    parts = (tokens, resets, steps, hints, np.tile(leads.astype(np.float32), (len(described), 1, 1)))
    return Question(Inputs(*(torch.from_numpy(np.nan_to_num(part)) for part in parts)), level, scale)


@torch.no_grad()
def _answer(network: Network, questions: Iterator[Question] | list[Question], windows: int) -> np.ndarray:
    """The (levels, B, C, H) quantiles."""
    device, parts = network.embed.weight.device, []
    for inputs, level, scale in questions:
        quantiles = network(Inputs(*(part.to(device) for part in inputs)))[:, 0].cpu()
        # Past the leads of pretraining the network's bands stop growing, so they go on as a random walk's.
        median, growth = quantiles.median(-1, keepdim=True).values, (inputs.leads.mT / REACH).clamp(min=1).sqrt()
        parts.append((median + (quantiles - median) * growth).numpy() * scale + level)
    return np.moveaxis(np.concatenate(parts), -1, 0).reshape(len(LEVELS), windows, -1, parts[0].shape[1])


def _with_covariates(network: Network, tracks: Tracks, seed: int) -> Network:
    """A copy that can read the tracks' covariates, and forecasts as before."""
    past, future, static = (table.shape[1] for table in (tracks.past, tracks.future, tracks.static))
    sizes = {"token_covariates": 2 * (past + future) + static, "step_covariates": future + static}
    copy = blank(network.config | sizes, seed)
    copy.load_state_dict(copy.state_dict() | network.state_dict())
    return copy
