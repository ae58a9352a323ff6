"""The model behind both estimators: recurrent networks and a ridge regression, weighed on held-out predictions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from recurra.classify.filters import FilterRidge
from recurra.classify.network import Network
from recurra.nn import group_by_length, pad
from recurra.training import Settings, fit

WINDOWS = 32  # How many windows a network sees of a sequence of median length.
WINDOWS_AT_ONCE = 4096
BATCH = 32
FEWEST_TO_BALANCE = 10  # A smaller class weighs as if it had this many, so that a stray label cannot take over.
RIDGE_LOGITS = 8.0  # Brings a ridge's estimates of 0 and 1 to the scale of a network's logits.
SHARES = torch.linspace(0, 1, 11).tolist()
SHIFTS = torch.linspace(0, 2, 21).tolist()
SHARPNESSES = torch.logspace(-4, 2, 19, base=2).tolist()


@dataclass(frozen=True)
class Plan:
    """The sizes of an ensemble. `span` is the median length of the training sequences."""

    channels: int
    outputs: int
    span: int
    hidden_size: int
    networks: int
    filters: int

    @property
    def stride(self) -> int:
        return math.ceil(self.span / WINDOWS)


class Ensemble(nn.Module):
    """Maps sequences to logits, or to standardised values. Each network leaves out a fold of the training set."""

    centre: Tensor
    scales: Tensor
    blend: Tensor

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, inputs = plan, 2 * plan.channels
        sizes = (inputs, plan.outputs, plan.hidden_size, plan.stride, plan.span)
        self.networks = nn.ModuleList(Network(*sizes) for _ in range(plan.networks))
        self.ridge = FilterRidge(inputs, plan.outputs, plan.filters, plan.span) if plan.filters else None
        self.register_buffer("centre", torch.zeros(plan.channels, dtype=torch.float64))
        self.register_buffer("scales", torch.full((2, plan.channels), torch.inf, dtype=torch.float64))
        self.register_buffer("blend", torch.zeros(2))  # The weights of the networks' mean and of the ridge.

    def fit(
        self, arrays: Sequence[np.ndarray], targets: Tensor, balanced: bool, settings: Settings, progress: bool
    ) -> Tensor:
        """Learn class numbers (N,) or values (N, outputs), and return the outputs that each got while held out.

        If `balanced`, a rare class counts as much in all as a common one.
        """
        rarity = _rarity(targets) if balanced else torch.ones(self.plan.outputs)
        importance = rarity[targets] if balanced else torch.ones(len(targets))
        self._measure(arrays)
        sequences, members = self._prepare(arrays), torch.zeros(2, len(arrays), self.plan.outputs)
        # Dealing the sorted targets out in turn gives every fold its share of each class, or of each range of values.
        order = torch.randperm(len(targets))
        order = order[targets[order].view(len(targets), -1)[:, 0].argsort(stable=True)]
        for index, network in enumerate(self.networks):
            held_out = order[index :: len(self.networks)]
            rows = order[~torch.isin(order, held_out)]
            # Repeating a rare class's rows, unlike scaling their loss, puts some of them in every batch.
            rows = rows.repeat_interleave(importance[rows].round().long())
            batches = _batches(sequences, targets, rows, self.plan.stride)
            seeded = replace(settings, seed=int(torch.randint(2**31, ())))
            fit(network, batches, _loss, seeded, progress=progress)
            members[0, held_out] = _run([network.cpu()], [sequences[row] for row in held_out])
        if self.ridge:
            wanted = targets if targets.is_floating_point() else RIDGE_LOGITS * one_hot(targets, self.plan.outputs)
            members[1] = self.ridge.fit(sequences, wanted.float(), importance)
        self.blend, offsets = _weigh(members, targets, importance, rarity, SHARES if self.ridge else [1.0])
        for network in self.networks:
            network.get_parameter("head.bias").data += offsets
        if self.ridge:
            self.ridge.bias += offsets
        return torch.tensordot(self.blend, members + offsets, 1)

    def forward(self, arrays: Sequence[np.ndarray]) -> Tensor:
        sequences = self._prepare(arrays)
        outputs = self.blend[0] * _run(list(self.networks), sequences)
        return outputs + self.blend[1] * self.ridge(sequences) if self.ridge else outputs

    def _measure(self, arrays: Sequence[np.ndarray]) -> None:
        values, changes = np.concatenate(arrays), np.concatenate([_changes(array) for array in arrays])
        for channel, column in enumerate(values.T):
            if (known := column[~np.isnan(column)]).size:
                self.centre[channel] = centre = float(np.median(known))
                self.scales[0, channel], self.scales[1, channel] = _spread(known - centre), _spread(changes[:, channel])

    def _prepare(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Each sequence as (T, 2·channels): its values and their changes, standardised, with outliers drawn in."""
        centre, scales = self.centre.numpy(), self.scales.numpy().ravel()
        scaled = (np.nan_to_num(np.hstack([array - centre, _changes(array)]) / scales) for array in arrays)
        return [torch.from_numpy(4 * np.arcsinh(array / 4)).float() for array in scaled]


def _rarity(classes: Tensor) -> Tensor:
    """How many times rarer each class is than the commonest."""
    counts = classes.bincount().clamp(min=FEWEST_TO_BALANCE)
    return counts.max() / counts


def _changes(array: np.ndarray) -> np.ndarray:
    return np.diff(array, axis=0, prepend=array[:1])


def _spread(deviations: np.ndarray) -> float:
    """A root mean square that a few wild values cannot inflate; infinite, to silence it, for what never varies."""
    sizes = np.abs(deviations[~np.isnan(deviations)])
    if not sizes.any():
        return math.inf
    cap = np.quantile(sizes[sizes > 0], 0.99, method="lower")
    return float(cap * np.sqrt(np.square(np.minimum(sizes, cap) / cap).mean()))


def _batches(sequences: Sequence[Tensor], targets: Tensor, rows: Tensor, stride: int) -> Iterator[Any]:
    """Random batches, each in parts of like lengths so that one long sequence does not pad all the others."""
    while True:
        for batch in rows[torch.randperm(len(rows))].tensor_split(math.ceil(len(rows) / BATCH)):
            chosen = [sequences[row] for row in batch.tolist()]
            groups = group_by_length([len(x) for x in chosen], WINDOWS_AT_ONCE * stride)
            yield [pad(chosen[row] for row in group) for group in groups], targets[batch[list(chain(*groups))]]


def _loss(network: Network, batch: Any) -> Tensor:
    parts, targets = batch
    outputs = torch.cat([network(*part) for part in parts])
    if targets.is_floating_point():
        return mse_loss(outputs, targets)
    return cross_entropy(outputs, targets, label_smoothing=0.05)


@torch.no_grad()
def _run(networks: Sequence[Any], sequences: Sequence[Tensor]) -> Tensor:
    """The networks' mean outputs."""
    outputs = torch.empty(len(sequences), networks[0].head.out_features)
    for group in group_by_length([len(x) for x in sequences], WINDOWS_AT_ONCE * networks[0].stride):
        batch = pad(sequences[row] for row in group)
        outputs[group] = torch.stack([network(*batch) for network in networks]).mean(0)
    return outputs


def _weigh(
    members: Tensor, targets: Tensor, importance: Tensor, rarity: Tensor, shares: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The likeliest weights for the members' held-out outputs (2, N, outputs), under a prior that they are equal.

    Members learn a rare class's few examples by heart, and then expect too few new ones. The second result makes up for
    that: an offset for each output, in proportion to the logarithm of its `rarity`.
    """
    importance, lean = importance / importance.mean(), rarity.log()

    def cost(share: float, sharpness: float, shift: float) -> float:
        outputs = sharpness * torch.lerp(members[1], members[0], share) + shift * lean
        if targets.is_floating_point():
            surprise = len(targets) / 2 * (mse_loss(outputs, targets) + 1e-12).log()
        else:
            surprise = importance @ cross_entropy(outputs, targets, reduction="none")
        return float(surprise) + 8 * (share - 0.5) ** 2 + math.log(sharpness) ** 2 + shift**2

    sharpnesses = [1.0] if targets.is_floating_point() else SHARPNESSES
    share, sharpness, shift = min(product(shares, sharpnesses, SHIFTS if lean.any() else [0.0]), key=lambda x: cost(*x))
    return sharpness * torch.tensor([share, 1 - share]), shift / sharpness * lean
