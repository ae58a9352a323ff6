"""Ridge regression from the moments of a few folds, with the penalty chosen by cross-validation."""

from collections.abc import Iterable

import torch
from torch import Tensor

TOLERANCE = 0.005  # Choices within about this share of the best error are averaged.
PENALTIES = torch.logspace(-1, 7, 13, dtype=torch.float64)

Moments = tuple[Tensor, Tensor, Tensor]  # X'X, X'Y and the diagonal of Y'Y.


def moments(rows: Iterable[tuple[Tensor, Tensor]]) -> Moments:
    gram, moment, squares = torch.zeros(3, dtype=torch.float64)
    for x, y in rows:
        gram, moment, squares = (
            gram + (x.T @ x).double(),
            moment + (x.T @ y).double(),
            squares + y.square().sum(0).double(),
        )
    return gram, moment, squares


def ridge(folds: list[Moments], priors: list[Tensor], groups: int = 1) -> Tensor:
    """Ridge weights (outputs, features), averaged over the priors and penalties that do best on unseen folds.

    The outputs fall into `groups`, each of which makes its own choice.
    """
    grams, products, squares = map(torch.stack, zip(*folds, strict=True))
    total = squares.sum(0)
    losses, solutions = [], []
    for prior in priors:
        gram, moment = grams * prior * prior[:, None], products * prior[:, None]
        loss = total.repeat(len(PENALTIES), 1)
        for held_gram, held_moment in zip(gram, moment, strict=True):
            spectrum, basis = torch.linalg.eigh(gram.sum(0) - held_gram)
            fitted, held = basis.T @ (moment.sum(0) - held_moment), basis.T @ held_moment
            held_gram = basis.T @ held_gram @ basis
            for index, penalty in enumerate(PENALTIES):
                weights = fitted / (spectrum.clamp(min=0) + penalty)[:, None]
                loss[index] += (weights * (held_gram @ weights - 2 * held)).sum(0)
        spectrum, basis = torch.linalg.eigh(gram.sum(0))
        losses.append(loss)
        solutions.append((prior[:, None] * basis, spectrum.clamp(min=0), basis.T @ moment.sum(0)))
    scores = torch.stack(losses).unflatten(-1, (groups, -1)).sum(-1).clamp(min=1e-12).log()
    shares = (-scores / TOLERANCE).flatten(0, 1).softmax(0).view_as(scores).repeat_interleave(len(total) // groups, -1)
    weights = [
        basis @ ((1 / (spectrum[:, None] + PENALTIES)) @ share * fitted)
        for (basis, spectrum, fitted), share in zip(solutions, shares, strict=True)
    ]
    return torch.stack(weights).sum(0).T
