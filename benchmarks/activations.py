"""What a block of the 1.3B model keeps for the backward pass on a GPU: `python -m benchmarks.activations`.

It counts the tensors that autograd saves. Without a GPU, it takes the same route on CPU tensors and skips the launches.
"""

from unittest import mock

import torch
from triton.runtime.jit import JITFunction

import recurra
from recurra.kernels.gpu import launching
from recurra.ops import backends

STEPS = 256, 512  # The difference between two lengths leaves out the weights and the states.


def saved_bytes(network, steps, autocast, resets):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    x, flags = torch.randn(1, steps, network.input_size), torch.zeros(1, steps, dtype=torch.bool)
    precision = torch.autocast(x.device.type, torch.bfloat16, enabled=autocast)
    with (
        recurra.use_backend("triton"),
        precision,
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
    ):
        network(x.requires_grad_(), resets=flags if resets else None)
    return sum(storage.nbytes() for storage in storages.values())


def main():
    network = recurra.xLSTM(2048, 1, final_norm=False)
    for autocast, resets in [(True, False), (True, True), (False, False)]:
        short, long = (saved_bytes(network, steps, autocast, resets) for steps in STEPS)
        print(f"{autocast=}, {resets=}: {(long - short) / (STEPS[1] - STEPS[0]) / 1e3:.0f} kB a token")


if __name__ == "__main__":
    if torch.cuda.is_available():
        with torch.device("cuda"):
            main()
    else:
        h100 = launching.Card(132, 227 << 10, (9, 0))
        with (
            mock.patch.dict(backends._DEFAULTS, cpu="triton"),
            mock.patch.object(launching, "INTERPRETER", h100),
            mock.patch.object(JITFunction, "run"),
        ):
            main()
