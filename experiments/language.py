"""Language modelling at equal weights and tokens: perplexity by book, loss by token frequency and position, BLiMP."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

import recurra
from experiments.books import CONTEXT, Books, book_command_line, losses, windows
from experiments.models import LANGUAGE_MODELS, backbone, token_model
from experiments.study import COLOURS, Study, Trained, draw_bars
from recurra.errors import InputError
from recurra.language import log_likelihoods
from recurra.language.recipe import count_weights

VOCABULARY, DIM, BLOCKS = 2048, 96, 4
STEPS, PILOT_STEPS = 600, 80
RATES = (2e-2, 7e-3)
COUNTS = (0, 300, 1000, 10_000, math.inf)  # Of a token in the training text.
LONGEST, LONG_ROWS = 64 * CONTEXT, 32


def train(study: Study, books: Books, name: str) -> Trained:
    """Choose the learning rate from short pilot runs, and train afresh with it."""

    def build() -> recurra.LanguageModel:
        return token_model(books.tokenizer.vocab_size, backbone(name, study.size(DIM, 16), study.size(BLOCKS, 2)))

    pilot = study.tune(build, books.job(), study.settings(PILOT_STEPS, validations=1), RATES)
    run = study.train(build, books.job(), study.settings(STEPS, validations=1, learning_rate=pilot.rate))
    return replace(run, tuning_seconds=pilot.seconds + pilot.tuning_seconds)


def by_frequency(token_losses: Tensor, counts: Tensor) -> dict[str, float]:
    """The mean loss of the tokens in each band of `COUNTS`."""
    return {
        f"seen_{low}_to_{high}": token_losses[(counts >= low) & (counts < high)].mean().item()
        for low, high in pairwise(COUNTS)
    }


def by_position(token_losses: Tensor) -> dict[int, float]:
    """The mean loss of rows (N, T) in bands that double in length, by each band's last position."""
    ends = [2**power for power in range(4, token_losses.shape[1].bit_length())]
    return {end: token_losses[:, end // 2 : end].mean().item() for end in ends}


def blimp_accuracy(model: recurra.LanguageModel, pairs: pd.DataFrame) -> float:
    """The share of pairs whose grammatical sentence is the likelier."""
    good, bad = (
        torch.tensor([score for score, _ in log_likelihoods(model, [("", f" {text}") for text in pairs[column]])])
        for column in ("sentence_good", "sentence_bad")
    )
    return (good > bad).double().mean().item()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = book_command_line(__doc__, LANGUAGE_MODELS)
    parser.add_argument("--blimp", type=Path, help="BLiMP's pairs, as one .jsonl or .jsonl.gz file")
    options = parser.parse_args(arguments)
    study, books = Study(options), Books(options.books, VOCABULARY)
    pairs = pd.read_json(options.blimp, lines=True)[["sentence_good", "sentence_bad"]] if options.blimp else None
    books.tokenizer.bos_id = books.tokenizer.encode(".")[0]  # A sentence is scored as if another had just ended.

    tests = {title: windows(ids, most=study.size(None, 2)) for title, ids in books.test.items()}
    counts = books.training.bincount(minlength=VOCABULARY)[torch.cat(list(tests.values()))[:, 1:]]
    longest, joined = study.size(LONGEST, 2 * CONTEXT), torch.cat(list(books.test.values()))
    if len(joined) <= longest:
        raise InputError(f"the books are too short: their last 8% must hold more than {longest} tokens")
    long_rows = windows(joined, longest, study.size(LONG_ROWS, 1))

    for name in study.models:
        run = train(study, books, name)
        run.model.tokenizer, record = books.tokenizer, partial(study.record, key={"model": name})
        by_book = {title: losses(run.model, rows) for title, rows in tests.items()}
        token_losses = torch.cat(list(by_book.values()))
        summary = {"weights": count_weights(run.model), "perplexity": token_losses.mean().exp().item()}
        if pairs is not None:
            summary["blimp"] = blimp_accuracy(run.model, pairs[: study.size(None, 4)])
        record("language", figures=summary | by_frequency(token_losses, counts) | run.cost())
        perplexities = record("books", figures={title: x.mean().exp().item() for title, x in by_book.items()})
        bands = by_position(losses(run.model, long_rows))
        positions = record("extrapolation", figures={str(end): loss for end, loss in bands.items()})

    with study.plot("language", ylabel="held-out perplexity") as axes:
        table = perplexities.melt("model", list(tests), "book")
        draw_bars(axes, table.assign(book=table["book"].str.split("[_.]").str[0]), "book", "value")
    with study.plot("extrapolation", xlabel="position", ylabel="nats a token", xscale="log") as axes:
        for row in positions.to_dict("records"):
            axes.plot(
                list(bands), [row[str(end)] for end in bands], ".-", color=COLOURS[row["model"]], label=row["model"]
            )
        axes.axvline(CONTEXT, color="grey", linestyle=":", label="training length")


if __name__ == "__main__":
    main()
