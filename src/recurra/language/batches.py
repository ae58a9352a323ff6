"""Training batches that carry the model's state from one window of text to the next."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from recurra.language.models import device_of, inference
from recurra.nn import LanguageModel, detach_state, move_state
from recurra.nn.state import map_state, state_tensors
from recurra.training.hardware import rank, world_size

PASSAGE_TOKENS = 2048  # A row reads about this far before it starts afresh somewhere else.


class Batch(NamedTuple):
    ids: Tensor  # (B, T + 1)
    resets: Tensor  # (B, T)
    slot: int  # Which of a step's accumulated batches this is; each has its own rows, and so its own state.


class Batches:
    """Each row reads a passage window by window, then jumps to another; an epoch visits every passage once.

    What a row reads depends on the seed and the step alone. So the step is all there is to resume, and a step's
    `batch_size` rows are the same however they are divided among processes and accumulated batches.
    """

    def __init__(
        self, model: LanguageModel, tokens: np.ndarray, *, batch_size: int, context: int, accumulate: int, seed: int
    ) -> None:
        self.model, self.tokens, self.batch_size, self.context = model, tokens, batch_size, context
        self.rows = np.arange(batch_size).reshape(world_size(), accumulate, -1)[rank()]
        self.windows = max(1, min(PASSAGE_TOKENS, len(tokens) // batch_size) // context)  # In one passage.
        self.passages = max(1, len(tokens) // (self.windows * context))
        self.states: list[Any] = [None] * accumulate
        self.served = 0
        # A cached method would be a cycle that keeps the corpus mapped, and Windows cannot delete a mapped file.
        self._epoch = lru_cache(maxsize=4)(partial(_shuffle, seed, self.passages, self.windows * context, len(tokens)))

    def __iter__(self) -> Iterator[Batch]:
        while True:
            step, slot = divmod(self.served, len(self.rows))
            self.served += 1
            rows = self.rows[slot]
            # Rows jump in turn, so that every step sees both fresh and long-carried states.
            jumps, window = np.divmod(step + rows * self.windows // self.batch_size, self.windows)
            visits = (divmod(visit, self.passages) for visit in (jumps * self.batch_size + rows).tolist())
            starts = np.array([self._epoch(epoch)[place] for epoch, place in visits]) + window * self.context
            ids = self.tokens.take(starts[:, None] + np.arange(self.context + 1), mode="wrap")
            resets = np.zeros((len(rows), self.context), bool)
            resets[:, 0] = window == 0
            yield Batch(torch.from_numpy(ids.astype(np.int64)), torch.from_numpy(resets), slot)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """Nats a token. The gradient stops at the start of the window."""
        if self.windows == 1:  # Nothing to carry, and a large model's state is large.
            logits, _ = model(batch.ids[:, :-1])
        else:
            state = move_state(self.states[batch.slot], batch.ids.device)  # A checkpoint's is on the CPU.
            logits, state = model(batch.ids[:, :-1], state, resets=batch.resets)
            self.states[batch.slot] = detach_state(state)
        return cross_entropy(logits.flatten(0, 1).float(), batch.ids[:, 1:].flatten())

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
