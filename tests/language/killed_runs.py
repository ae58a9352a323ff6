"""Trains one model unbroken and one under SIGKILL. Each life is a fork, which spares it the imports."""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

from recurra.language import train
from recurra.language.batches import Batches

STEPS, STEPS_A_LIFE = 42, 2
OPTIONS = {"dim": 16, "blocks": 2, "ratio": "1:1", "dropout": 0.1, "context": 16, "batch_size": 4, "device": "cpu"}


def live(text, out):
    loss, calls = Batches.loss, itertools.count()

    def bounded(*arguments):
        if next(calls) == STEPS_A_LIFE:  # However late the kill comes, the run needs more than 20 lives.
            signal.pause()
        return loss(*arguments)

    Batches.loss = bounded
    train(text, out, steps=STEPS, resume=True, checkpoint_seconds=0, **OPTIONS)
    os._exit(0)


def main(text, folder):
    torch.set_num_threads(1)
    train(text, folder / "unbroken", steps=STEPS, **OPTIONS)
    start = time.perf_counter()
    train(text, folder / "short", steps=STEPS_A_LIFE, checkpoint_seconds=0, **OPTIONS)
    life, moments = time.perf_counter() - start, random.Random(0)
    for kills in itertools.count():
        if (child := os.fork()) == 0:
            live(text, folder / "killed")
        time.sleep(moments.uniform(0, life * (1.5 + kills / 20)))
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            print(kills)
            sys.exit(status)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
