"""Calls of a frame, a word or a sentence, where planning and launching can cost more than the arithmetic."""

import gc
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import recurra
from benchmarks.measure import Result, check_equal, in_onnx_runtime, race, with_held_out

ROOT = Path(__file__).parents[1]
RELEASE = "8711246"

# (B, T, D), with inputs as wide as the layer.
SHAPES = [(1, 16, 32), (1, 16, 128), (1, 50, 50), (1, 100, 128), (1, 1000, 24), (4, 8, 64), (8, 50, 128), (32, 20, 64)]
HELD_OUT = [(1, 24, 48), (1, 77, 112), (1, 640, 80), (2, 36, 72), (5, 12, 100), (12, 60, 20)]


def _beside_onnx_runtime(theirs, *inputs):
    """Microseconds: ours, and ONNX Runtime's on the better of one thread and all."""
    ours = recurra.from_torch(theirs)
    alone, together = (in_onnx_runtime(theirs, *inputs, threads=count) for count in (1, torch.get_num_threads()))
    check_equal(tree_leaves(ours(*inputs))[0], alone()[0])
    times = race(ours=lambda: ours(*inputs), alone=alone, together=together)
    return 1e3 * times["ours"], 1e3 * min(times["alone"], times["together"])


@torch.no_grad()
def one_step():
    for name in ("LSTM", "GRU", "LSTMCell", "GRUCell"):
        for width, held_out in with_held_out([32, 64, 128], [48, 100]):
            theirs, is_cell = getattr(torch.nn, name)(width, width).eval(), name.endswith("Cell")
            x = torch.randn(1, width) if is_cell else torch.randn(1, 1, width)
            times = _beside_onnx_runtime(theirs, x, theirs(x) if is_cell else theirs(x)[1])
            yield Result("One step, plain call", "ONNX Runtime", f"{name} {width}", *times, "µs", held_out)


@torch.no_grad()
def short_sequences():
    for name in ("LSTM", "GRU"):
        for (batch, steps, width), held_out in with_held_out(SHAPES, HELD_OUT):
            times = _beside_onnx_runtime(getattr(torch.nn, name)(width, width).eval(), torch.randn(steps, batch, width))
            work = f"{name}, 16 to 1,000 tokens, forward"
            yield Result(work, "ONNX Runtime", str((batch, steps, width)), *times, "µs", held_out)


@torch.no_grad()
def sentences():
    """Each length is timed once, at its first call."""
    for (inputs, width, layers), held_out in with_held_out([(100, 128, 1), (50, 64, 2)], [(96, 100, 1), (64, 48, 3)]):
        theirs = torch.nn.LSTM(inputs, width, layers, bidirectional=True).eval()
        modules, totals = (recurra.from_torch(theirs), theirs), [0.0, 0.0]
        for _ in range(20):
            x = torch.randn(70, 1, inputs)
            check_equal(*(module(x)[0] for module in modules))
        texts = [torch.randn(length, 1, inputs) for length in (torch.randperm(56) + 5).tolist()]
        gc.collect()  # A full collection takes longer than all the sentences, whichever side it falls on.
        for turn, (side, module) in itertools.product(range(4), enumerate(modules)):
            start = time.perf_counter()
            for text in texts[turn::4]:
                module(text)
            totals[side] += 1e6 * (time.perf_counter() - start) / len(texts)
        work = "Bidirectional LSTM, sentences of new lengths"
        yield Result(work, "torch.nn", f"{layers} × {width}", *totals, "µs", held_out)


def _small_network_times(**options):
    model, token = recurra.LanguageModel(256, recurra.xLSTM(64, 2, **options)).eval(), torch.tensor([[65]])
    with torch.no_grad():
        state = model(token)[1]
        times = race(token=lambda: model(token, state))
    times |= race(generate=lambda: recurra.language.generate(model, "A", max_tokens=1))
    model, tokens = recurra.LanguageModel(256, recurra.xLSTM(48, 3, **options)), torch.randint(256, (4, 16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens)[0].flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return times | race(train=step)


def _times_of(source):
    environment = os.environ | {"PYTHONPATH": str(source)}
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__], cwd=ROOT, env=environment))


def small_networks():
    """Beside the first release, which is taken from the repository's history and runs in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        ours, released = _times_of(ROOT / "src"), _times_of(Path(folder) / "src")
    for case, times in ours.items():
        for key, work in (("token", "One token, plain call, 2 × 64"), ("train", "Train step, 3 × 48, 64 tokens")):
            yield Result(work, f"commit {RELEASE}", case, times[key], released[case][key])
        yield Result("Setting up generate, 2 × 64", "the target", case, times["generate"], 1.0)


if __name__ == "__main__":
    networks = {"mLSTM only": {}, "with sLSTM": {"slstm_at": [1]}, "large variant": {"variant": "large"}}
    print(json.dumps({case: _small_network_times(**options) for case, options in networks.items()}))
