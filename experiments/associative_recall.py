"""Multi-query associative recall: read key-value pairs, then give each key's value when the key comes again."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from experiments.answers import UNSCORED, Questions, accuracy, answering
from experiments.models import backbone, token_model
from experiments.study import Study, command_line, draw_bars

VOCABULARY = 8192  # Id 0 fills the gaps, the rest of the first half are keys, and the second half are values.
DIM, STEP_TOKENS = 64, 1024
RATES, LATER_RATES = (1e-2, 3e-3), (2e-3,)
SOLVED = 0.01  # Nats an answer.


class Stage(NamedTuple):
    context: int
    pairs: int
    steps: int


# Each stage goes on from the one before. The first is a lesson with no gaps; the others are the paper's.
STAGES = (Stage(16, 4, 1000), Stage(64, 4, 300), Stage(128, 8, 300), Stage(256, 16, 300))


def recall(rows: int, context: int, pairs: int) -> Questions:
    """Pairs with distinct keys, and after them each key once more, at random even places."""
    half = VOCABULARY // 2
    keys = 1 + _distinct(rows, pairs, half - 1)
    values = half + torch.randint(half, (rows, pairs))
    places = 2 * (pairs + _distinct(rows, pairs, context // 2 - pairs))
    ids, answers = torch.zeros(rows, context, dtype=torch.long), torch.full((rows, context), UNSCORED)
    ids[:, : 2 * pairs] = torch.stack([keys, values], 2).flatten(1)
    return Questions(ids.scatter(1, places, keys), answers.scatter(1, places, values))


def _distinct(rows: int, count: int, limit: int) -> torch.Tensor:
    return torch.rand(rows, limit).topk(count).indices


def main(arguments: Sequence[str] | None = None) -> None:
    study = Study(command_line(__doc__).parse_args(arguments))

    def build(name: str) -> nn.Module:
        return token_model(VOCABULARY, backbone(name, study.size(DIM, 16), heads=1), tie_weights=True)

    for name in study.models:
        start, rates = partial(build, name), RATES
        for context, pairs, steps in STAGES:
            draw = partial(recall, context=context, pairs=pairs)
            with study.drawing("validation"):
                job = answering(lambda _, draw=draw, rows=STEP_TOKENS // context: draw(rows), draw(study.size(64, 2)))
            with study.drawing("test"):
                test = draw(study.size(512, 2))
            run = study.tune(start, job, study.settings(steps, target=SOLVED), rates)
            start, rates = partial(deepcopy, run.model), LATER_RATES
            figures = {"accuracy": accuracy(run.model, test)} | run.cost()
            table = study.record("associative_recall", {"task": f"({context}, {pairs})", "model": name}, figures)
    with study.plot("associative_recall", ylabel="accuracy", xlabel="(context, pairs)") as axes:
        draw_bars(axes, table, "task", "accuracy")


if __name__ == "__main__":
    main()
