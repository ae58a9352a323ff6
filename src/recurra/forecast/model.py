"""Fitting and forecasting on arrays: the linear part, then the xLSTM, then the blend and its bands."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recurra import training
from recurra.errors import InputError
from recurra.forecast.blend import MEMBERS, Blend, Members
from recurra.forecast.bounds import natural_floor
from recurra.forecast.network import Network, quantile_loss
from recurra.forecast.panel import Panel
from recurra.forecast.plan import Plan
from recurra.forecast.traits import Traits, mean_change
from recurra.forecast.windows import Batch, Windows

BATCH = 64  # Windows times channels, like the next two.
STOPPING_WINDOWS = 768
BLENDING_WINDOWS = 3072


@dataclass(frozen=True)
class Report:
    """How a fit did on the end of each series, which was held out from training.

    Errors are mean absolute errors, in the units of the data for one series. For several, each counts in units of
    its own usual change over a season (MASE). Each half of the windows is scored with a blend fitted to the other.
    """

    windows: int
    error: float
    seasonal_naive_error: float
    last_value_error: float
    coverage: float  # Of the 80% band.
    scaled: bool
    weights: dict[str, float]

    def __str__(self) -> str:
        places = int(np.clip(3 - np.floor(np.log10(self.error or 1)), 0, 12))  # About four digits.
        blend = sorted(((weight, name) for name, weight in self.weights.items() if weight >= 0.005), reverse=True)
        errors = [f"{x:,.{places}f}" for x in (self.error, self.seasonal_naive_error, self.last_value_error)]
        return (
            f"backtest on {self.windows:,} held-out windows: {'MASE' if self.scaled else 'mean absolute error'} "
            f"{errors[0]}, against {errors[1]} for seasonal naive and {errors[2]} for the last value\n"
            f"the 80% band covered {self.coverage:.0%} of those values\n"
            f"blend: {', '.join(f'{name} {weight:.0%}' for weight, name in blend)}"
        )


class Model:
    """The network, the traits of the series that it has met, and the blend."""

    blend: Blend

    def __init__(self, plan: Plan, panel: Panel, seed: int) -> None:
        self.plan = plan
        self.traits: dict[str, Traits] = {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            tables = (panel.targets, panel.past, panel.future, panel.static)
            self.network = Network(plan, *(table.shape[1] for table in tables)).float().eval()

    def fit(self, panel: Panel, until: np.ndarray, settings: training.Settings, progress: bool = False) -> Report:
        """Learn from each series' rows before `until`, and let the later ones stop training and fit the blend."""
        windows = self.fit_closed_form(panel, until)
        channels = panel.targets.shape[1]
        last = np.maximum(until, panel.ends - (self.plan.horizon + 1) // 2)
        held = windows.origins(until, last, max(BLENDING_WINDOWS // channels, 32))
        stopping = windows.batch(windows.origins(until, last, max(STOPPING_WINDOWS // channels, 8)))
        origins = windows.training_origins(until, self.plan.context // 2)
        if not len(held) or not len(origins):
            raise InputError("too few values were observed near each other to learn from")

        def validate(network: Network) -> Tensor:
            return quantile_loss(network, Batch(*(part.to(network.channel.device) for part in stopping)))

        batches = _batches(windows, origins, until, settings.seed)
        training.fit(self.network, batches, quantile_loss, settings, validate=validate, progress=progress)
        self.network.cpu()
        return self._fit_blend(windows, held)

    def fit_closed_form(self, panel: Panel, until: np.ndarray) -> Windows:
        """Estimate the traits and solve the linear part, from the rows before `until`."""
        windows = Windows(panel, self.plan, {}, until)
        for index, name in enumerate(panel.ids):
            self.traits[str(name)] = windows.traits.of_series(index)
        self.network.linear.solve(windows, until)
        return windows

    def predict(
        self, panel: Panel, origins: np.ndarray, levels: Sequence[float], strangers: Collection[str] = ()
    ) -> tuple[np.ndarray, Members]:
        """The (levels, B, C, H) quantiles, each from the rows before its origin, and the members behind them.

        `strangers` are series that share no more than a name with one that was fitted.
        """
        windows = Windows(panel, self.plan, {name: own for name, own in self.traits.items() if name not in strangers})
        members = self.members(windows, origins)
        return self.blend.quantiles(members, levels), members

    @torch.no_grad()
    def members(self, windows: Windows, origins: np.ndarray) -> Members:
        parts = []
        for chunk in windows.chunks(origins):
            batch = windows.batch(chunk)
            draft, median, (below, above) = self.network(batch)
            stacked = torch.stack([*batch.drafts.unbind(2), draft, median, median - below, median + above])
            parts.append(windows.restore(stacked, batch, chunk))
        *learned, low, high = np.concatenate(parts, 1)
        naive = [windows.naive(origins, season) for season in (1, self.plan.season)]
        return Members(np.stack([*naive, *learned]), np.stack([learned[-1] - low, high - learned[-1]]))

    def _fit_blend(self, windows: Windows, origins: np.ndarray) -> Report:
        panel, plan = windows.panel, self.plan
        members, truth = self.members(windows, origins), windows.ahead(panel.targets, origins)
        truth = np.where(np.isfinite(members.forecasts).all(0), truth, np.nan)
        series, owner = np.unique(panel.series[origins], return_inverse=True)
        changes = np.array([[mean_change(y, plan.season) for y in panel.history(index).T] for index in series])
        scaled = panel.targets.shape[1] * len(panel.ids) > 1
        scale = np.where(scaled & (changes > 0), changes, 1)[owner, :, None]
        first, last = origins[np.diff(owner, prepend=-1) > 0], origins[np.diff(owner, append=len(series)) > 0]
        independent = float(((last - first) / plan.horizon + 1).sum()) * panel.targets.shape[1] ** 0.5
        self.blend = Blend.fit(members, truth, scale, independent)

        bands = np.empty((3, *truth.shape))
        early = np.arange(len(origins)) < len(origins) / 2
        for half in (early, ~early):
            other = Blend.fit(members.select(~half), truth[~half], scale[~half], independent / 2)
            bands[:, half] = other.quantiles(members.select(half), (0.1, 0.5, 0.9))
        low, point, high = np.maximum(bands, natural_floor(panel, origins))
        known = np.isfinite(truth)
        rivals = (members.forecasts[MEMBERS.index(name)] for name in ("seasonal naive", "last value"))
        error, seasonal, latest = (float((abs(x - truth) / scale)[known].mean()) for x in (point, *rivals))
        coverage = float(((low <= truth) & (truth <= high))[known].mean())
        weights = dict(zip(MEMBERS, self.blend.weights.tolist(), strict=True))
        linear, network = (members.forecasts[MEMBERS.index(name)] for name in ("linear", "xLSTM"))
        if np.array_equal(linear, network, equal_nan=True):
            weights |= {"linear": weights["linear"] + weights["xLSTM"], "xLSTM": 0.0}  # No training step helped.
        return Report(len(origins), error, seasonal, latest, coverage, scaled, weights)


def _batches(windows: Windows, origins: np.ndarray, until: np.ndarray, seed: int) -> Iterator[Batch]:
    random, size = np.random.default_rng(seed), max(4, BATCH // windows.values.shape[1])
    while True:
        yield windows.batch(random.choice(origins, size), until)
