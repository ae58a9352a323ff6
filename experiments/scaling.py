"""Scaling: four sizes of each model read the same bytes, and a power law is fitted to their losses."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

import recurra
from experiments.books import Books, book_command_line, losses, windows
from experiments.models import MODELS, backbone, token_model
from experiments.study import COLOURS, Study
from recurra.language.recipe import count_weights

DIMS, BLOCKS = (16, 32, 64, 128), 4
STEPS = 400
RATES = (4e-2, 2e-2, 1e-2)  # For the smallest size.


def power_law(weights: ArrayLike, loss: ArrayLike) -> tuple[float, float]:
    """a and b of loss = a · weights⁻ᵇ, by least squares on the logarithms."""
    slope, intercept = np.polyfit(np.log(weights), np.log(loss), 1)
    return float(np.exp(intercept)), float(-slope)


def main(arguments: Sequence[str] | None = None) -> None:
    options = book_command_line(__doc__, MODELS).parse_args(arguments)
    study, books = Study(options), Books(options.books)
    test = windows(torch.cat(list(books.test.values())), most=study.size(1024, 2))
    settings = partial(study.settings, STEPS, validations=1)

    def build(name: str, dim: int) -> recurra.LanguageModel:
        return token_model(books.tokenizer.vocab_size, backbone(name, dim, study.size(BLOCKS, 2)))

    for name in study.models:
        rates, points = RATES, []
        for dim in study.size(DIMS, DIMS[:2]):
            run = study.tune(partial(build, name, dim), books.job(), settings(), rates)
            # Each size is twice as wide as the last, and this keeps the spectral norm of Muon's steps the same.
            rates = (run.rate / 2**0.5,)
            points.append({"weights": count_weights(run.model.backbone), "loss": losses(run.model, test).mean().item()})
            table = study.record("scaling", {"model": name, "dim": dim}, points[-1] | run.cost())
        factor, exponent = power_law(*zip(*(point.values() for point in points), strict=True))
        laws = study.record("scaling_laws", {"model": name}, {"factor": factor, "exponent": exponent})

    with study.plot(
        "scaling", xlabel="weights, without embedding and head", ylabel="nats a byte", xscale="log"
    ) as axes:
        for law in laws.itertuples():
            own, colour = table[table["model"] == law.model], COLOURS[law.model]
            axes.plot(own["weights"], own["loss"], "o", color=colour, label=law.model)
            axes.plot(own["weights"], law.factor * own["weights"] ** -law.exponent, color=colour, linewidth=1)


if __name__ == "__main__":
    main()
