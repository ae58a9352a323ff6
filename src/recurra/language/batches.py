"""Training batches that carry the model's state from one window of text to the next."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from recurra.language.corpus import Part
from recurra.language.models import device_of, inference
from recurra.language.packing import SCORED, STARTS, text_start
from recurra.nn import LanguageModel, detach_state, move_state
from recurra.nn.state import map_state, state_tensors
from recurra.training.hardware import rank, world_size

PASSAGE_TOKENS = 2048  # A row reads about this far before it starts afresh somewhere else.


class Batch(NamedTuple):
    ids: Tensor  # (B, T + 1)
    resets: Tensor  # (B, T)
    slot: int  # Which of a step's accumulated batches this is; each has its own rows, and so its own state.
    weights: Tensor | None = None  # (B, T): each token's share of the loss, where not all are scored.


class Batches:
    """Each row reads a passage window by window, then jumps to another; an epoch visits every passage once.

    What a row reads depends on the seed and the step alone. So the step is all there is to resume, and a step's
    `batch_size` rows are the same however they are divided among processes and accumulated batches.

    A completion is never scored without its prompt: passages begin where a record does, and can hold the longest.
    """

    def __init__(
        self, model: LanguageModel, corpus: Part, *, batch_size: int, context: int, accumulate: int, seed: int
    ) -> None:
        self.model, self.batch_size, self.context = model, batch_size, context
        self.tokens, self.marks, tokens = corpus.ids, corpus.marks, len(corpus.ids)
        self.reach = corpus.longest_prompted()
        self.rows = np.arange(batch_size).reshape(world_size(), accumulate, -1)[rank()]
        passage = min(PASSAGE_TOKENS, tokens // batch_size)
        self.windows = max(1, passage // context, math.ceil(2 * self.reach / context))  # In one passage.
        self.passages = max(1, tokens // (self.windows * context))
        self.states: list[Any] = [None] * accumulate
        self.served = 0
        # A cached method would be a cycle that keeps the corpus mapped, and Windows cannot delete a mapped file.
        self._epoch = lru_cache(maxsize=4)(partial(_shuffle, seed, self.passages, self.windows * context, tokens))

    def __iter__(self) -> Iterator[Batch]:
        while True:
            step, slot = divmod(self.served, len(self.rows))
            self.served += 1
            yield self._batch(step, slot)

    def _batch(self, step: int, slot: int) -> Batch:
        rows = self.rows[slot]
        positions, window = self._positions(step, rows)
        ids = torch.from_numpy(self.tokens.take(positions, mode="wrap").astype(np.int64))
        resets = np.zeros((len(rows), self.context), bool)
        resets[:, 0] = window == 0
        if self.marks is None:
            return Batch(ids, torch.from_numpy(resets), slot)
        marks = self.marks.take(self._positions(step, np.arange(self.batch_size))[0], mode="wrap")
        resets |= marks[rows, :-1] == STARTS
        scored = marks[:, 1:] == SCORED
        # Every scored token of the step weighs the same, whichever process and accumulated batch it falls to.
        weights = scored[rows] * np.float32(self.batch_size / len(rows) / max(scored.sum(), 1))
        return Batch(ids, torch.from_numpy(resets), slot, torch.from_numpy(weights))

    def _positions(self, step: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places in the corpus that each row reads (B, T + 1), and which window of its passage that is."""
        # Rows jump in turn, so that every step sees both fresh and long-carried states.
        head_start = rows * self.windows // self.batch_size
        jumps, window = np.divmod(step + head_start, self.windows)
        visits = (divmod(visit, self.passages) for visit in (jumps * self.batch_size + rows).tolist())
        skipped = head_start * (jumps == 0)  # A row joins its first passage part of the way through.
        starts = np.array([self._epoch(epoch)[place] for epoch, place in visits]) + skipped * self.context
        if self.marks is not None and self.reach:
            starts = np.array([text_start(self.marks, start, self.reach) for start in starts.tolist()])
        return (starts + (window - skipped) * self.context)[:, None] + np.arange(self.context + 1), window

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """Nats a scored token. The gradient stops at the start of the window."""
        if self.windows == 1:  # Nothing to carry, and a large model's state is large.
            logits, _ = model(batch.ids[:, :-1], resets=None if self.marks is None else batch.resets)
        else:
            state = move_state(self.states[batch.slot], batch.ids.device)  # A checkpoint's is on the CPU.
            logits, state = model(batch.ids[:, :-1], state, resets=batch.resets)
            self.states[batch.slot] = detach_state(state)
        logits, targets = logits.flatten(0, 1).float(), batch.ids[:, 1:].flatten()
        if batch.weights is None:
            return cross_entropy(logits, targets)
        return (cross_entropy(logits, targets, reduction="none") * batch.weights.flatten()).sum()

    def state_dict(self) -> dict[str, Tensor]:
        carried = {f"state.{i}": leaf for i, leaf in enumerate(state_tensors(self.states))}
        return {"served": torch.tensor(self.served), **carried}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.served = int(state["served"])
        if self.windows > 1:
            with inference(self.model):  # Only a real state shows how the saved tensors nest.
                _, example = self.model(torch.zeros(1, 1, dtype=torch.long, device=device_of(self.model)))
            saved = (state[f"state.{i}"] for i in count())
            self.states = map_state(lambda _: next(saved), [example] * len(self.states))


def _shuffle(seed: int, passages: int, length: int, tokens: int, epoch: int) -> np.ndarray:
    """Where an epoch's passages start, in the order they are read. Each epoch cuts the text at new places."""
    random = np.random.default_rng([seed, epoch])
    return random.permutation(passages) * length + random.integers(tokens)
