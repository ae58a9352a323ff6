"""Ridge regression on fixed random filters (after ROCKET, Dempster et al. 2020), which needs very few examples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recurra.kernels.reference.sequences import real_steps
from recurra.nn import group_by_length, pad

WIDTH = 9
LEVELS = 4  # Thresholds for each filter.
MOST_ROWS = 4096  # The solve is cubic in the sequences, and with more than these the networks lead anyway.
STEPS_AT_ONCE = 4096
PENALTIES = torch.logspace(-3, 3, 19).tolist()


class FilterRidge(nn.Module):
    """A linear map of how often each filter passes its thresholds, how early or late it does so, and its peak.

    Half of the filters read the first half of the channels (the values), and the others the second (their changes).
    """

    filters: Tensor
    thresholds: Tensor
    centre: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, outputs: int, filters: int, span: int) -> None:
        super().__init__()
        widest = max((span - 1) / (WIDTH - 1), 1)
        self.dilations = sorted({int(widest ** (index / 7)) for index in range(8)})
        each = 2 * math.ceil(filters / len(self.dilations) / 2)
        features = len(self.dilations) * each * (2 * LEVELS + 1)
        self.register_buffer("filters", torch.zeros(len(self.dilations), each, channels // 2, WIDTH))
        self.register_buffer("thresholds", torch.zeros(len(self.dilations), LEVELS, each))
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("weight", torch.zeros(features, outputs))
        self.register_buffer("bias", torch.zeros(outputs))

    def fit(self, sequences: Sequence[Tensor], targets: Tensor, importance: Tensor) -> Tensor:
        """Fit `targets` (N, outputs), each with its `importance` (N,), and return each one as predicted without it."""
        order = torch.randperm(len(sequences))
        if len(order) > MOST_ROWS:  # A uniform sample could lose a rare class.
            order = (torch.empty(len(order)).exponential_() / importance).argsort()
        rows, others = order[:MOST_ROWS], order[MOST_ROWS:]
        chosen = [sequences[row] for row in rows]
        self._draw(chosen)
        features = torch.empty(len(rows), len(self.centre))
        for group in group_by_length([len(x) for x in chosen], STEPS_AT_ONCE):
            features[group] = self._features(*pad(chosen[row] for row in group))
        # The rows that were left out hand their weight to those of like importance that were kept.
        levels, level = importance.unique(return_inverse=True)
        shares = (levels * level.bincount() / level[rows].bincount(minlength=len(levels)))[level[rows]]
        shares /= shares.sum()
        self.centre, self.bias = shares @ features, shares @ targets[rows]
        # The floor keeps a feature that hardly varies here from swamping the rest on new sequences.
        scale = (features.std(0) + 0.01) * math.sqrt(len(self.centre))
        weight, errors = ridge((features - self.centre) / scale, targets[rows] - self.bias, shares)
        self.weight = weight / scale[:, None]
        held_out = torch.empty_like(targets)
        held_out[rows], held_out[others] = targets[rows] - errors, self([sequences[row] for row in others])
        return held_out

    def forward(self, sequences: Sequence[Tensor]) -> Tensor:
        outputs = torch.empty(len(sequences), len(self.bias))
        for group in group_by_length([len(x) for x in sequences], STEPS_AT_ONCE):
            outputs[group] = (self._features(*pad(sequences[row] for row in group)) - self.centre) @ self.weight
        return outputs + self.bias

    def _draw(self, sequences: Sequence[Tensor]) -> None:
        """Draw filters that read a few channels each, and as thresholds their responses at random steps."""
        filters = torch.randn_like(self.filters)
        filters -= filters.mean(3, keepdim=True) * (torch.rand(*filters.shape[:2], 1, 1) < 0.75)  # Most ignore level.
        rank = torch.rand(*filters.shape[:3], 1).argsort(2)
        self.filters = filters * (rank < 9 ** torch.rand(*filters.shape[:2], 1, 1) - 1).logical_or(rank == 0)
        for filters, thresholds, dilation in zip(self.filters, self.thresholds, self.dilations, strict=True):
            taps, windows = dilation * (torch.arange(WIDTH) - WIDTH // 2), []
            for row in torch.randint(len(sequences), (64,)).tolist():
                steps = taps + torch.randint(len(sequences[row]), (16, 1))
                inside = steps.clamp(0, len(sequences[row]) - 1)
                windows.append(sequences[row][inside] * (steps == inside)[..., None])
            responses = nn.functional.conv1d(torch.cat(windows).mT, filters, groups=2)[..., 0]
            thresholds.copy_(responses.gather(0, torch.randint(len(responses), thresholds.shape)))
        # A threshold equal to a response would leave it to rounding whether a flat stretch passes.
        self.thresholds += 0.02 * torch.randn_like(self.thresholds)

    def _features(self, x: Tensor, lengths: Tensor) -> Tensor:
        real = real_steps(x, lengths)
        place = (2 * torch.arange(x.shape[1]) + 1) / lengths[:, None] - 1
        averages = torch.stack([real, real * place], 2) / lengths[:, None, None]
        x, padding, features = x.mT.contiguous(), torch.where(real, 0, -torch.inf)[:, None], []
        for filters, thresholds, dilation in zip(self.filters, self.thresholds, self.dilations, strict=True):
            responses = nn.functional.conv1d(x, filters, padding=dilation * (WIDTH // 2), dilation=dilation, groups=2)
            features += [((responses - level[:, None]).sign_() @ averages).flatten(1) for level in thresholds]
            features.append(responses.add_(padding).amax(2))
        return torch.cat(features, 1)


def ridge(x: Tensor, y: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and leave-one-out errors of ridge regression, at the penalty with the least.

    Each row has its share of the loss. The shares sum to 1, and `x` and `y` are centred under them.
    """
    root = (len(x) * shares.double()).sqrt()[:, None]
    x, y = root * x, root * y
    variances, directions = torch.linalg.eigh(x @ x.T)
    projected, squares, fits = directions.T @ y, directions.square(), []
    for penalty in PENALTIES:
        kept = variances / (variances + penalty)
        residuals = y - directions @ (kept[:, None] * projected)
        leverage = shares + squares @ kept  # The first term is the intercept's.
        fits.append((residuals / penalty, residuals / (1 - leverage[:, None])))
    dual, errors = min(fits, key=lambda fit: float(fit[1].square().sum()))
    return (x.T @ dual).float(), (errors / root).float()
