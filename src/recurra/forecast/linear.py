"""The linear forecast, solved in closed form: one map from history to horizon, shared by all series and channels."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from recurra.forecast.plan import Plan
from recurra.forecast.windows import Batch, Windows
from recurra.ops import linear

FOLDS = 4
TOLERANCE = 0.005  # Choices within about this share of the best error are averaged.
PENALTIES = torch.logspace(-1, 7, 17, dtype=torch.float64)
MAX_CROSS_FEATURES = 384
MAX_ROWS, MAX_VALUES = 30_000, 30_000_000  # Windows in one regression, and the numbers that they hold.

Moments = tuple[Tensor, Tensor, Tensor]  # X'X, X'Y and the diagonal of Y'Y.


class LinearForecast(nn.Module):
    """A channel's own history gives the forecast; other channels and past covariates then correct it."""

    own: Tensor
    cross: Tensor
    error: Tensor

    def __init__(self, plan: Plan, channels: int, past: int) -> None:
        super().__init__()
        self.plan, self.channels = plan, channels
        drivers = past + channels
        self.lags = min(plan.lookback, 2 * plan.horizon, MAX_CROSS_FEATURES // drivers) if drivers > 1 else 0
        self.register_buffer("own", torch.zeros(plan.horizon, plan.lookback + 3))
        self.register_buffer("cross", torch.zeros(channels * plan.horizon, drivers * self.lags))
        self.register_buffer("error", torch.ones(plan.horizon))  # The mean absolute error at each lead.

    def forward(self, batch: Batch) -> Tensor:
        forecast = linear(self._own_features(batch), self.own)
        if self.lags:
            forecast = forecast + linear(self._cross_features(batch), self.cross).view_as(forecast) / batch.weight
        return forecast

    def solve(self, windows: Windows, until: np.ndarray) -> None:
        """Fit to the rows before `until`, with priors and penalties chosen by cross-validation over spans of time."""
        panel, plan = windows.panel, self.plan
        limit = min(MAX_ROWS, MAX_VALUES // (plan.lookback + plan.horizon))
        origins = windows.training_origins(until, plan.lookback, max(limit // self.channels, 2000))
        if not len(origins):
            return
        series = panel.series[origins]
        position = (origins - panel.starts[series]) / (until - panel.starts)[series]
        folds = [np.sort(fold) for fold in np.array_split(origins[position.argsort()], min(FOLDS, len(origins)))]

        def regression(rows: Callable[[Batch], tuple[Tensor, Tensor]]) -> list[Moments]:
            return [_moments(rows(windows.batch(chunk, until)) for chunk in windows.chunks(fold)) for fold in folds]

        def own_rows(batch: Batch) -> tuple[Tensor, Tensor]:
            # A blank target adds no news: it keeps to the smoothers' forecast. Large misses count less.
            guess = batch.drafts.mean(2)
            misses = batch.target - guess
            root = (batch.weight / (1 + misses.abs().nanmean(-1, keepdim=True))).sqrt().nan_to_num()
            features, targets = self._own_features(batch) * root, (guess + misses.nan_to_num()) * root
            return features.flatten(0, 1), targets.flatten(0, 1)

        def cross_rows(batch: Batch) -> tuple[Tensor, Tensor]:
            return self._cross_features(batch), ((batch.target - self(batch)) * batch.weight).nan_to_num().flatten(1)

        self.cross.zero_()
        self.own.copy_(_ridge(regression(own_rows), self._priors()))
        if self.lags:
            self.cross.copy_(_ridge(regression(cross_rows), [torch.ones(self.cross.shape[1])], self.channels))
        self._measure_error(windows.batch(origins[:: max(1, len(origins) * self.channels // 2048)], until))

    def _measure_error(self, batch: Batch) -> None:
        """Leads that no window reaches are given errors that grow as a random walk's."""
        error = (batch.target - self(batch)).abs().nanmean((0, 1))
        known = int(error.isfinite().cumprod(0).sum())
        growth = (torch.arange(known + 1, self.plan.horizon + 1) / max(known, 1)).sqrt()
        self.error.copy_(torch.cat([error[:known], growth * (error[known - 1] if known else 1)]).clamp(min=1e-3))

    def _own_features(self, batch: Batch) -> Tensor:
        """The history, then what allows a return to the mean, a steady drift and a drift that grows with the swings."""
        extras = [batch.normal, 1 / batch.weight, torch.ones_like(batch.scale)]
        return torch.cat([batch.history[..., -self.plan.lookback :], *extras], -1)

    def _cross_features(self, batch: Batch) -> Tensor:
        history, past = batch.history[..., -self.lags :], batch.past[..., -self.lags :]
        return torch.cat([history * batch.weight, past.nan_to_num()], 1).flatten(1)

    def _priors(self) -> list[Tensor]:
        """How large each weight is expected to be. The choices differ in how fast that falls with the lag."""
        lag = torch.arange(self.plan.lookback, 0, -1, dtype=torch.float64)
        return [torch.cat([lag**-decay, lag.new_full((3,), 0.3)]) for decay in (0.35, 0.9)]


def _moments(rows: Iterable[tuple[Tensor, Tensor]]) -> Moments:
    gram, moment, squares = torch.zeros(3, dtype=torch.float64)
    for x, y in rows:
        gram, moment, squares = (
            gram + (x.T @ x).double(),
            moment + (x.T @ y).double(),
            squares + y.square().sum(0).double(),
        )
    return gram, moment, squares


def _ridge(folds: list[Moments], priors: list[Tensor], groups: int = 1) -> Tensor:
    """Ridge weights (outputs, features), averaged over the priors and penalties that do best on unseen folds.

    The outputs fall into `groups`, each of which makes its own choice.
    """
    grams, moments, squares = map(torch.stack, zip(*folds, strict=True))
    total = squares.sum(0)
    losses, solutions = [], []
    for prior in priors:
        gram, moment = grams * prior * prior[:, None], moments * prior[:, None]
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
