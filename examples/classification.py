"""Classify sequences, or predict numbers from them, given the UCR/UEA archives' .ts files.

python examples/classification.py train JapaneseVowels_TRAIN.ts runs/vowels
python examples/classification.py score runs/vowels JapaneseVowels_TEST.ts
"""

from pathlib import Path

import numpy as np
import typer

import recurra

app = typer.Typer(help=__doc__, add_completion=False)


def read_ts(path):
    """A list of (steps, channels) arrays, and their labels, which are floats if the file is for regression."""
    lines = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines()]
    header = [line.lower() for line in lines if line.startswith("@")]
    cases = [line.split(":") for line in lines if line and line[0] not in "@#%"]
    sequences = [np.array([part.replace("?", "nan").split(",") for part in case[:-1]], float).T for case in cases]
    return sequences, np.array([case[-1] for case in cases], float if "@targetlabel true" in header else str)


def estimator_for(targets, **options):
    return (recurra.SequenceRegressor if targets.dtype == float else recurra.SequenceClassifier)(**options)


@app.command()
def train(data: Path, model: Path, steps: int | None = None):
    """Fit to the file DATA, and save into MODEL."""
    sequences, targets = read_ts(data)
    estimator = estimator_for(targets, steps=steps).fit(sequences, targets)
    recurra.save(estimator, model)
    print(f"held-out score {estimator.held_out_score_:.3f}")


@app.command()
def score(model: Path, data: Path):
    """Print the accuracy, or R², of MODEL on the file DATA."""
    print(f"score {recurra.load(model).score(*read_ts(data)):.3f}")


if __name__ == "__main__":
    app()
