"""Each generated task's answers, worked out again in plain Python."""

import random
import statistics
from collections import Counter
from itertools import pairwise

import pytest
import torch

from experiments import associative_recall, formal_languages, listops, nearest_neighbour, scaling
from experiments.answers import UNSCORED


def arithmetic(ids):
    symbols = {formal_languages.PLUS: "+", formal_languages.MINUS: "-", formal_languages.TIMES: "*"}
    return eval("".join(symbols.get(token, str(token)) for token in ids)) % 5 if len(ids) % 2 else UNSCORED


ANSWERS = {
    "parity": lambda bits: sum(bits) % 2,
    "even_pairs": lambda bits: sum(a != b for a, b in pairwise(bits)) % 2,
    "cycle_navigation": lambda moves: (moves.count(2) - moves.count(0)) % 5,
    "modular_arithmetic": arithmetic,
    "majority": lambda digits: min(statistics.multimode(digits)),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_language_answers_for_every_prefix(name):
    ids, answers = formal_languages.TASKS[name].draw(20, 5, 30)
    for row, found in zip(ids.tolist(), answers.tolist(), strict=True):
        assert found == [UNSCORED] * 4 + [ANSWERS[name](row[:length]) for length in range(5, 31)]


def test_bucket_sort_asks_for_the_digits_in_order():
    ids, answers = formal_languages.bucket_sort(20, 6, 30)
    for row, found in zip(ids, answers, strict=True):
        digits = sorted(row[row != formal_languages.BLANK].tolist())
        assert found.tolist() == ([UNSCORED] * len(digits) + digits + [UNSCORED] * 30)[:30]


def test_recall_asks_for_each_value_once():
    ids, answers = associative_recall.recall(20, 64, 4)
    for row, found in zip(ids, answers, strict=True):
        asked = zip(row[found != UNSCORED].tolist(), found[found != UNSCORED].tolist(), strict=True)
        assert Counter(asked) == Counter(map(tuple, row[:8].view(4, 2).tolist()))
        assert (found[:8] == UNSCORED).all() and row[8:].count_nonzero() == 4


def test_the_nearest_neighbour_is_the_nearest_so_far():
    x, answers = nearest_neighbour.searches(3)
    for row, found in zip(x, answers, strict=True):
        distances = (row[1:, :2] - row[0, :2]).norm(dim=1)
        assert found.tolist() == [row[1 + distances[:end].argmin(), 2].item() for end in range(1, len(row))]


def test_a_listops_expression_has_its_value():
    draw = random.Random(0)
    for _ in range(50):
        ids, stack = [], [[]]
        value = listops.grow(ids, draw)
        for token in ids:
            if token == listops.CLOSE:
                operator, *values = stack.pop()
                results = [min(values), max(values), int(torch.tensor(values).double().quantile(0.5)), sum(values) % 10]
                stack[-1].append(results[operator - listops.OPEN])
            elif token >= listops.OPEN:
                stack.append([token])
            else:
                stack[-1].append(token)
        assert stack == [[value]]


def test_a_power_law_is_recovered():
    assert scaling.power_law([10, 100, 1000], [3 * n**-0.2 for n in (10, 100, 1000)]) == pytest.approx((3, 0.2))
