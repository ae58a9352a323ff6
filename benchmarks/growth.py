"""Time and memory of each entry point on generated input, and on ten times as much: `python -m benchmarks.growth`.

Each job is prepared, and then measured in a forked process on one thread. Memory is how far it raises the peak.
"""

import multiprocessing
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import recurra
from benchmarks.memory import peak_bytes
from recurra import language

RANDOM = np.random.default_rng(0)
SMALL_MODEL = {"dim": 64, "blocks": 2, "context": 64, "batch_size": 16}


def text(folder, size):
    words = ["".join(RANDOM.choice(list("etaoinshrdlu"), RANDOM.integers(2, 9))) for _ in range(5000)]
    (folder / "text.txt").write_text(" ".join(RANDOM.choice(words, size // 6)))
    return folder / "text.txt"


def table(series, length):
    hours = np.tile(np.arange(length), series)
    y = 10 + np.sin(hours * np.pi / 12) + RANDOM.normal(0, 0.3, len(hours))
    times = pd.Timestamp("1900-01-01") + pd.to_timedelta(hours, "h")
    return pd.DataFrame({"unique_id": np.repeat(np.arange(series), length), "ds": times, "y": y})


def sequences(count):
    return [RANDOM.normal(size=(RANDOM.integers(20, 60), 3)) for _ in range(count)], np.arange(count) % 2


def model(blocks):
    return recurra.LanguageModel(256, recurra.xLSTM(256, blocks, variant="large"))


def tokenising(folder, size):
    return partial(language.train, text(folder, size), tokenizer="bpe", steps=1, **SMALL_MODEL)


def reading(folder, rows):
    table(1, rows).to_csv(folder / "table.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    return partial(recurra.read_table, folder / "table.csv", date_order="dmy")


def predicting(folder, series):
    return partial(recurra.Forecaster(24, steps=1).fit(table(20, 200)).predict, table(series, 200))


def classifying(folder, count):
    return partial(recurra.SequenceClassifier(steps=1).fit(*sequences(20)).predict, sequences(count)[0])


def opening(write, folder, blocks):
    write(model(blocks), folder / "model")
    return partial(recurra.load, folder / "model")


# A name, the smaller size, and a function of a folder and a size that prepares the job.
JOBS = [
    ("Train, steps", 20, lambda f, n: partial(language.train, text(f, 5000 * n), steps=n, **SMALL_MODEL)),
    ("Learn a BPE and tokenise, bytes", 10**6, tokenising),
    ("Evaluate, bytes", 10_000, lambda f, n: partial(language.evaluate, model(1), text(f, n))),
    ("Generate, tokens", 1000, lambda f, n: partial(language.generate, model(1), max_tokens=n)),
    ("Read a table, rows", 100_000, reading),
    ("Fit one series, points", 100_000, lambda f, n: partial(recurra.Forecaster(24, steps=20).fit, table(1, n))),
    ("Fit series of 200 points", 200, lambda f, n: partial(recurra.Forecaster(24, steps=20).fit, table(n, 200))),
    ("Forecast new series of 200 points", 200, predicting),
    ("Fit a classifier, sequences", 200, lambda f, n: partial(recurra.SequenceClassifier(steps=10).fit, *sequences(n))),
    ("Classify, sequences", 500, classifying),
    ("Save, blocks of 3 MB", 4, lambda f, n: partial(recurra.save, model(n), f / "model")),
    ("Load, blocks", 4, partial(opening, recurra.save)),
    ("Export to transformers, blocks", 4, lambda f, n: partial(recurra.to_transformers, model(n), f / "model")),
    ("Import from transformers, blocks", 4, partial(opening, recurra.to_transformers)),
    ("Export to ONNX, blocks", 1, lambda f, n: partial(recurra.export_onnx, model(n), f / "model.onnx")),
]


def measure(job, results):
    before, start = peak_bytes(), time.process_time()
    job()
    results.put(f"{time.process_time() - start:.2f} s, {(peak_bytes() - before) / 2**20:.0f} MB")


def in_own_process(prepare, size):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        results = context.SimpleQueue()
        process = context.Process(target=measure, args=(prepare(Path(folder), size), results))
        process.start()
        process.join()
        return "failed" if process.exitcode else results.get()


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Job | Size | CPU time, memory | At ten times the size |\n|---|---|---|---|")
    for name, size, prepare in JOBS:
        if all(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as scratch:
                prepare(Path(scratch), max(size // 10, 1))()  # Imports, and loads the kernels.
            print(f"| {name} | {size:,} |", *(f"{in_own_process(prepare, n)} |" for n in (size, 10 * size)), flush=True)
