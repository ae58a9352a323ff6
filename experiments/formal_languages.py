"""Formal languages: train on strings of up to 40 symbols, and test on strings of 40 to 256."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from experiments.answers import UNSCORED, Questions, accuracy, answering
from experiments.models import backbone, token_model
from experiments.study import Study, command_line, draw_bars

TRAINED, TESTED = 40, 256
VOCABULARY = 16
PLUS, MINUS, TIMES, BLANK = 10, 11, 12, 13
STEP_TOKENS = 1024
RATES = (3e-2, 1e-2)
SOLVED = 1e-3  # Nats an answer, on held-out strings of the training lengths.


def parity(rows: int, length: int) -> Questions:
    """Whether the number of ones is odd."""
    bits = torch.randint(2, (rows, length))
    return Questions(bits, bits.cumsum(1) % 2)


def even_pairs(rows: int, length: int) -> Questions:
    """Whether the number of pairs 01 and 10 is odd, which is so if the first and last bit differ."""
    bits = torch.randint(2, (rows, length))
    return Questions(bits, bits ^ bits[:, :1])


def cycle_navigation(rows: int, length: int) -> Questions:
    """The place on a cycle of five, after moves back (0), nowhere (1) and forward (2)."""
    moves = torch.randint(3, (rows, length))
    return Questions(moves, (moves - 1).cumsum(1) % 5)


def modular_arithmetic(rows: int, length: int) -> Questions:
    """The value modulo 5 of digits joined by +, − and ×, where × binds first."""
    ids, answers = torch.randint(5, (rows, length)), torch.full((rows, length), UNSCORED)
    ids[:, 1::2] = torch.randint(PLUS, TIMES + 1, (rows, length // 2))
    answers[:, 0] = total = term = ids[:, 0]
    for place in range(2, length, 2):
        operator, digit = ids[:, place - 1], ids[:, place]
        total = total - term * (operator == TIMES)
        term = digit * torch.where(operator == TIMES, term, 1 - 2 * (operator == MINUS)) % 5
        answers[:, place] = total = (total + term) % 5
    return Questions(ids, answers)


def majority(rows: int, length: int) -> Questions:
    """The commonest of ten digits, and the smallest of those that tie."""
    digits = torch.randint(10, (rows, length))
    return Questions(digits, one_hot(digits, 10).cumsum(1).argmax(2))


def every_prefix(language: Callable[[int, int], Questions], rows: int, shortest: int, longest: int) -> Questions:
    """The models are causal, so one pass over a string answers for each of its prefixes as for a string of its own."""
    questions = language(rows, longest)
    questions.answers[:, : shortest - 1] = UNSCORED
    return questions


def bucket_sort(rows: int, shortest: int, longest: int) -> Questions:
    """n digits and then n blanks, at which the digits are due in order."""
    ids, answers = torch.full((rows, longest), BLANK), torch.full((rows, longest), UNSCORED)
    counts = torch.randint((shortest + 1) // 2, longest // 2 + 1, (rows, 1))
    places = torch.arange(longest)
    ids = torch.where(places < counts, torch.randint(10, (rows, longest)), ids)
    answers[(places >= counts) & (places < 2 * counts)] = ids.sort(1).values[places < counts]
    return Questions(ids, answers)


class Task(NamedTuple):
    draw: Callable[[int, int, int], Questions]  # Given the rows, and the shortest and longest length.
    classes: int
    steps: int


TASKS = {
    "parity": Task(partial(every_prefix, parity), 2, 1000),
    "even_pairs": Task(partial(every_prefix, even_pairs), 2, 1000),
    "cycle_navigation": Task(partial(every_prefix, cycle_navigation), 5, 1500),
    "modular_arithmetic": Task(partial(every_prefix, modular_arithmetic), 5, 1500),
    "majority": Task(partial(every_prefix, majority), 10, 1000),
    "bucket_sort": Task(bucket_sort, 10, 1000),
}


def training_batch(task: Task, step: int) -> Questions:
    longest = int(torch.randint(4, TRAINED + 1, ()))
    return task.draw(STEP_TOKENS // longest, 1, longest)


def above_chance(accuracy: float | Tensor, classes: int) -> float | Tensor:
    """The paper's scale: 0 for guessing and 1 for no errors."""
    return (accuracy - 1 / classes) / (1 - 1 / classes)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="the languages to learn")
    options = parser.parse_args(arguments)
    study = Study(options)

    def build(name: str) -> torch.nn.Module:
        return token_model(VOCABULARY, backbone(name, study.size(64, 16), heads=1, slstm_conv_width=0))

    for title in options.tasks:
        task = TASKS[title]
        with study.drawing("validation"):
            job = answering(partial(training_batch, task), task.draw(study.size(64, 2), 1, TRAINED))
        with study.drawing("test"):
            short, long = (task.draw(study.size(128, 1), *span) for span in ((1, TRAINED), (TRAINED, TESTED)))
        for name in study.models:
            run = study.tune(partial(build, name), job, study.settings(task.steps, target=SOLVED), RATES)
            scores = {
                "up_to_40": above_chance(accuracy(run.model, short), task.classes),
                "40_to_256": above_chance(accuracy(run.model, long), task.classes),
            }
            table = study.record("formal_languages", {"task": title, "model": name}, scores | run.cost())
    with study.plot("formal_languages", ylabel="accuracy at lengths 40 to 256 (chance is 0)") as axes:
        draw_bars(axes, table.assign(task=table["task"].str.replace("_", "\n")), "task", "40_to_256")


if __name__ == "__main__":
    main()
