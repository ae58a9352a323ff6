"""Compile the kernels for a GPU that is not there: `python -m tests.gpu.compile_ahead 90 [CASE...]`.

The real launchers run on CPU tensors, with each launch stopped once Triton has its binary. It prints JSON lines.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import recurra
from recurra.kernels.gpu import launching
from recurra.kernels.gpu.launching import Card
from recurra.ops import backends
from tests.gpu.cases import CASES

# A T4, an A100, an RTX 4090, an H100 and a B200.
CARDS = {
    75: Card(40, 64 << 10, (7, 5)),
    80: Card(108, 163 << 10, (8, 0)),
    89: Card(128, 99 << 10, (8, 9)),
    90: Card(132, 227 << 10, (9, 0)),
    100: Card(148, 227 << 10, (10, 0)),
}


class AbsentCard:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_cases(capability, names):
    """Yield each case's name, its binaries, and how many more it needs at another B and T."""
    triton.runtime.driver.set_active(AbsentCard(capability))
    backends._DEFAULTS["cpu"], launching.INTERPRETER = "triton", CARDS[capability]
    binaries, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        binary = run(self, *args, warmup=True, **kwargs)
        binaries[binary.hash] = binary

    JITFunction.run = compile_only
    for name in names:
        binaries.clear()
        with recurra.use_backend("triton"):
            _call(name, batch=3, steps=5)
            first = list(binaries.values())
            _call(name, batch=1, steps=16)
        yield name, first, len(binaries) - len(first)


def _call(name, batch, steps):
    y = CASES[name](batch, steps, "cpu")[0]
    if y.requires_grad:
        y.backward(torch.ones_like(y))


if __name__ == "__main__":
    for name, binaries, recompiled in compile_cases(int(sys.argv[1]), sys.argv[2:] or CASES):
        shared = [binary.metadata.shared for binary in binaries if binary.asm["cubin"]]
        print(json.dumps({"case": name, "shared": shared, "recompiled": recompiled}), flush=True)
