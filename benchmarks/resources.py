"""Peak memory and start-up time, each measured in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time

import torch

import recurra
from benchmarks import models
from benchmarks.measure import Result
from benchmarks.memory import peak_bytes

_TIME_FIRST_STEP = """
import time, torch, recurra
model = recurra.LanguageModel(256, recurra.xLSTM(64, 2, slstm_at=[1]))
torch.ones(1, requires_grad=True).sum().backward()
start = time.perf_counter()
model(torch.zeros(2, 40, dtype=torch.long))[0].sum().backward()
print(time.perf_counter() - start)
"""


def _python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, check=True, capture_output=True, text=True).stdout


def _training_megabytes(library, steps):
    """How far three training steps of a 4 × 256 model raise the process's peak. Loading the kernels counts."""
    model = models.paper(256, 4, steps=steps) if library == "official" else None
    model = model or recurra.LanguageModel(models.VOCABULARY, recurra.xLSTM(256, 4))
    step = models.train_step(model, torch.randint(models.VOCABULARY, (8, steps)))
    before = peak_bytes()
    for _ in range(3):
        step()
    return (peak_bytes() - before) / 2**20


def memory():
    def peak(library, steps):
        return float(_python("-m", "benchmarks.resources", library, steps))

    peak("ours", 8)  # Fills the cache of kernels.
    ours = {steps: peak("ours", steps) for steps in (256, 512, 1024)}
    yield Result("Peak training memory", "official", "4 × 256, 8 × 256 tokens", ours[256], peak("official", 256), "MB")
    for steps in (512, 1024):
        yield Result(
            "Peak training memory", "twice ours at half the T", f"T {steps}", ours[steps], 2 * ours[steps // 2], "MB"
        )


def start_up():
    def help_seconds():
        start = time.perf_counter()
        _python("-m", "recurra", "--help")
        return time.perf_counter() - start

    yield Result("Start-up: recurra --help", "the target", "best of 5", min(help_seconds() for _ in range(5)), 0.3, "s")
    with tempfile.TemporaryDirectory() as cache:
        for work, target in (("compiling the kernels", 20), ("loading the kernels", 1)):
            seconds = float(_python("-c", _TIME_FIRST_STEP, RECURRA_CACHE_DIR=cache))
            yield Result(f"Start-up: {work}", "the target", "first step of an xLSTM[1:1]", seconds, target, "s")


if __name__ == "__main__":
    print(_training_megabytes(sys.argv[1], int(sys.argv[2])))
