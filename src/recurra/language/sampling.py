"""Choosing the next token. It is NumPy, since PyTorch's calls would cost as much as a small model's whole step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from recurra.errors import InputError

RECENT_TOKENS = 64  # How far back the repetition penalty looks.


@dataclass(frozen=True)
class Sampler:
    """Penalises repeats, applies `temperature` (0 is greedy), keeps the `top_k` likeliest, then their nucleus."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be at least 0, got {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be at least 1, got {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty must be above 0, and 1 is none; got {self.repetition_penalty}")

    def __call__(self, logits: np.ndarray, draw: float, recent: Iterable[int] = ()) -> int:
        """The token that a uniform `draw` from [0, 1) picks, given logits (V,) and the `recent` tokens."""
        if (penalty := self.repetition_penalty) != 1:
            logits, repeats = logits.copy(), list(recent)
            logits[repeats] *= np.where(logits[repeats] > 0, 1 / penalty, penalty)
        likeliest = logits.argmax()
        peak = float(logits[likeliest])
        if not math.isfinite(peak):
            raise InputError("the model's outputs are not finite: its weights are damaged, or overflow this dtype")
        if self.temperature < 1e-20:
            return int(likeliest)
        tokens = None
        if self.top_k is not None and self.top_k < len(logits):
            tokens = logits.argpartition(-self.top_k)[-self.top_k :]
            logits = logits[tokens]
        weights = np.exp((logits - peak) / self.temperature)
        if self.top_p < 1:
            nucleus = self._nucleus(weights)
            tokens, weights = nucleus if tokens is None else tokens[nucleus], weights[nucleus]
        cumulative = weights.astype(np.float64).cumsum()
        chosen = cumulative.searchsorted(draw * cumulative[-1], side="right")
        return int(chosen if tokens is None else tokens[chosen])

    def _nucleus(self, weights: np.ndarray) -> np.ndarray:
        """The fewest tokens that hold `top_p` of the weight."""
        total = weights.sum()
        # Tokens below this bound hold less than 1 - top_p between them, so they need not be sorted.
        (candidates,) = (weights >= total * (1 - self.top_p) / (2 * len(weights))).nonzero()
        ranked = candidates[weights[candidates].argsort()[::-1]]
        return ranked[: weights[ranked].cumsum().searchsorted(total * self.top_p) + 1]
