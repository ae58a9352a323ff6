"""Training and scoring on token tasks, where only some positions have an answer."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import recurra
from experiments.study import Job

UNSCORED = -1
TOKENS_AT_ONCE = 4096


class Questions(NamedTuple):
    ids: Tensor  # (B, T)
    answers: Tensor  # (B, T), or UNSCORED


def answering(draw: Callable[[int], Questions], held_out: Questions) -> Job:
    """Train on `draw(step)` and validate on `held_out`."""

    def batches() -> Iterator[Questions]:
        return map(draw, count())

    return Job(batches, loss, lambda model: loss(model, held_out))


def loss(model: recurra.LanguageModel, questions: Questions) -> Tensor:
    return cross_entropy(*_predict(model, questions))


@torch.no_grad()
def accuracy(model: recurra.LanguageModel, questions: Questions) -> float:
    rows = max(TOKENS_AT_ONCE // questions.ids.shape[1], 1)
    parts = zip(questions.ids.split(rows), questions.answers.split(rows), strict=True)
    predictions = (_predict(model, Questions(*part)) for part in parts)
    return torch.cat([logits.argmax(1) == answers for logits, answers in predictions]).double().mean().item()


def _predict(model: recurra.LanguageModel, questions: Questions) -> tuple[Tensor, Tensor]:
    """Logits (N, V) and answers (N,). The head skips the other positions, as it can cost more than all the rest."""
    scored = questions.answers != UNSCORED
    hidden, _ = model.backbone(model.embedding(questions.ids))
    return model.head(hidden[scored]), questions.answers[scored]
