"""ListOps from the Long Range Arena: the value of a nested expression of 500 to 2,000 tokens."""

import random
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import recurra
from experiments.models import backbone
from experiments.study import Job, Study, command_line, draw_bars

# Ids 0 to 9 are digits, the next four open a list with these operators, and the last closes it.
OPERATORS = (min, max, lambda values: int(statistics.median(values)), lambda values: sum(values) % 10)
OPEN, CLOSE = 10, 14
LENGTHS, MAX_DEPTH, MAX_ARGUMENTS, LIST_CHANCE = range(501, 2000), 10, 10, 0.25  # The Arena's rules.
STEPS, STEP_TOKENS = 600, 8192
RATES = (1e-2, 3e-3)

Batch = tuple[Tensor, Tensor, Tensor]  # Ids, lengths and values.


def grow(ids: list[int], draw: random.Random, depth: int = 1) -> int:
    """Append a random expression to `ids`, and return its value."""
    if depth == MAX_DEPTH or draw.random() > LIST_CHANCE:
        ids.append(int(draw.random() * 10))
        return ids[-1]
    operator = draw.randrange(len(OPERATORS))
    ids.append(OPEN + operator)
    values = [grow(ids, draw, depth + 1) for _ in range(draw.randint(2, MAX_ARGUMENTS))]
    ids.append(CLOSE)
    return OPERATORS[operator](values)


def expressions(count: int, seed: str, lengths: range = LENGTHS) -> list[Batch]:
    """`count` expressions, in batches of like lengths."""
    draw, found = random.Random(seed), []
    while len(found) < count:
        ids: list[int] = []
        value = grow(ids, draw)
        if len(ids) in lengths:
            found.append((torch.tensor(ids), value))
    groups = recurra.group_by_length([len(ids) for ids, _ in found], STEP_TOKENS)
    draw.shuffle(groups)
    return [(*recurra.pad(found[i][0] for i in group), torch.tensor([found[i][1] for i in group])) for group in groups]


class Evaluator(nn.Module):
    def __init__(self, name: str, dim: int) -> None:
        super().__init__()
        self.embedding, self.backbone = nn.Embedding(CLOSE + 1, dim), backbone(name, dim, heads=2)
        self.head = nn.Linear(2 * dim, 10)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        y, _ = self.backbone(self.embedding(ids), lengths=lengths)
        return self.head(torch.cat([recurra.pool(y, lengths, mode) for mode in ("mean", "max")], 1))


def loss(model: Evaluator, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(*batch[:2]), batch[2])


def outermost_only(training: list[Batch]) -> Tensor:
    """For each first token, the commonest value: the best guess that reads nothing else."""
    pairs = torch.cat([ids[:, 0] * 10 + values for ids, _, values in training])
    return pairs.bincount(minlength=10 * CLOSE).view(-1, 10).argmax(1)


def accuracy(guesses: Iterator[Tensor], batches: list[Batch]) -> float:
    return (torch.cat(list(guesses)) == torch.cat([values for *_, values in batches])).double().mean().item()


def main(arguments: Sequence[str] | None = None) -> None:
    study = Study(command_line(__doc__).parse_args(arguments))
    settings = study.settings(STEPS, validations=1)
    counts = {"training": 8 * settings.steps, "validation": 200, "test": 2000}
    training, validation, test = (
        expressions(study.size(count, 4), f"{part} {study.seed}", study.size(LENGTHS, range(10, 50)))
        for part, count in counts.items()
    )
    job = Job(lambda: training, loss, lambda model: statistics.mean(loss(model, batch).item() for batch in validation))
    guess = outermost_only(training)
    baseline = accuracy((guess[ids[:, 0]] for ids, *_ in test), test)
    for name in study.models:
        run = study.tune(partial(Evaluator, name, study.size(32, 16)), job, settings, RATES)
        with torch.no_grad():
            figures = {"accuracy": accuracy((run.model(*batch[:2]).argmax(1) for batch in test), test)}
        table = study.record("listops", {"model": name}, figures | {"outermost_only": baseline} | run.cost())
    with study.plot("listops", ylabel="accuracy") as axes:
        draw_bars(axes, table.assign(task="ListOps"), "task", "accuracy")
        axes.axhline(baseline, color="grey", linestyle=":", label="outermost operator only")


if __name__ == "__main__":
    main()
