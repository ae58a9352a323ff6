"""What every experiment shares: its options, equal tuning for each model, and its table and plot."""

import argparse
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from experiments.models import LANGUAGE_MODELS, MODELS
from recurra.training import Diverged, Settings, fit

COLOURS = {name: f"C{index}" for index, name in enumerate(LANGUAGE_MODELS)}
QUICK_STEPS = 2
STREAMS = {"validation": 1, "test": 2}


class Job(NamedTuple):
    """What `recurra.training.fit` needs to know of a task. `batches` starts the data afresh for each run."""

    batches: Callable[[], Iterable[Any]]
    loss: Callable[[Any, Any], Tensor]
    validate: Callable[[Any], float | Tensor]


@dataclass
class Trained:
    model: Any
    rate: float
    steps: int
    validation_loss: float
    seconds: float  # Of CPU time, for this run alone.
    tuning_seconds: float = 0.0  # For the runs that lost to it.

    def cost(self) -> dict[str, float]:
        seconds = {"cpu_seconds": round(self.seconds, 1), "tuning_seconds": round(self.tuning_seconds, 1)}
        return {"rate": self.rate, "steps": self.steps, **seconds}


def command_line(description: str | None, models: Sequence[str] = MODELS) -> argparse.ArgumentParser:
    """The options of a `Study`. An experiment adds its own."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=models, default=models, help="the models to run")
    parser.add_argument("--budget", type=_positive, default=1.0, help="a multiple of the published number of steps")
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights and the data")
    parser.add_argument("--out", type=Path, default="runs/experiments", help="the folder for tables and plots")
    parser.add_argument("--quick", action="store_true", help="only check that it runs, with tiny models and data")
    return parser


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


class Study:
    """One run of an experiment, under the options of `command_line`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.models, self.budget, self.seed, self.quick = options.models, options.budget, options.seed, options.quick
        self.out = options.out / "quick" if self.quick else options.out  # A check never replaces a result.
        self.out.mkdir(parents=True, exist_ok=True)

    def size(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    def settings(self, steps: int, **options: Any) -> Settings:
        steps = self.size(math.ceil(steps * self.budget), QUICK_STEPS)
        options = {"optimizer": "muon", **options, **self.size({}, {"validations": 1})}
        return Settings(steps=steps, seed=self.seed, device="cpu", **options)

    @contextmanager
    def drawing(self, stream: str) -> Iterator[None]:
        """Draw "validation" or "test" data, from random numbers that no seed's training uses."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed + STREAMS[stream] * 2**30)
            yield

    def train(self, build: Callable[[], nn.Module], job: Job, settings: Settings) -> Trained:
        torch.manual_seed(self.seed)
        model, start = build(), time.process_time()
        try:
            history = fit(model, job.batches(), job.loss, settings, validate=job.validate)
        except Diverged:
            return Trained(model, settings.learning_rate, 0, math.inf, time.process_time() - start)
        return Trained(model, settings.learning_rate, history.step, history.best_loss, time.process_time() - start)

    def tune(self, build: Callable[[], nn.Module], job: Job, settings: Settings, rates: Sequence[float]) -> Trained:
        """Try the learning rates in turn, until one reaches the target, and keep the run that validates best."""
        runs = []
        for rate in self.size(rates, rates[:1]):
            runs.append(self.train(build, job, replace(settings, learning_rate=rate)))
            if runs[-1].validation_loss <= settings.target:
                break
        best = min(runs, key=lambda run: run.validation_loss)
        return replace(best, tuning_seconds=sum(run.seconds for run in runs) - best.seconds)

    def record(self, name: str, key: dict[str, Any], figures: dict[str, Any]) -> pd.DataFrame:
        """Save a row of the table `name` at once, in place of any with this key, seed and budget.

        Return the table's rows of this seed and budget, so that an experiment can be run a few models at a time.
        """
        path, run = self.out / f"{name}.csv", {"seed": self.seed, "budget": self.budget}
        earlier = pd.read_csv(path).to_dict("records") if path.exists() else []
        table = pd.DataFrame([*earlier, key | run | figures]).drop_duplicates([*key, *run], keep="last")
        table.to_csv(path, index=False, float_format="%.5g")
        print(
            f"{name}:", ", ".join(f"{column} {_short(value)}" for column, value in (key | figures).items()), flush=True
        )
        return table[(table["seed"] == self.seed) & (table["budget"] == self.budget)]

    @contextmanager
    def plot(self, name: str, **labels: str) -> Iterator[Axes]:
        figure = Figure(figsize=(7.5, 3.4), layout="constrained")
        axes = figure.subplots()
        yield axes
        axes.set(**labels)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(self.out / f"{name}.png", dpi=90)


def draw_bars(axes: Axes, table: pd.DataFrame, group: str, value: str) -> None:
    """One bar for each model, in one cluster for each entry of the column `group`."""
    wide = table.pivot_table(value, group, "model", sort=False)
    wide[[name for name in COLOURS if name in wide]].plot.bar(ax=axes, color=COLOURS, rot=0, width=0.8, xlabel="")


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
