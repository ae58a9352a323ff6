"""RNN, GRU and LSTM layers beside torch.nn, ONNX Runtime and the machine's matmul rate."""

import torch

import recurra
from benchmarks.measure import Result, check_equal, forward, in_onnx_runtime, matmul_rate, race, train, with_held_out

# (B, T, D), with inputs as wide as the layer.
SHAPES = [(1, 512, 64), (16, 256, 64), (32, 256, 128), (3, 1000, 50), (3, 1000, 100)]
SHAPES += [(1, 256, 256), (3, 1000, 200), (32, 128, 256), (64, 128, 512)]
HELD_OUT = [(7, 90, 40), (24, 150, 112), (20, 100, 320), (1, 30, 96)]


def _case(name, shape, held_out):
    batch, steps, width = shape
    theirs, x = getattr(torch.nn, name)(width, width), torch.randn(steps, batch, width)
    ours, runtime = recurra.from_torch(theirs), in_onnx_runtime(theirs, x)
    check_equal(ours(x)[0], theirs(x)[0])
    check_equal(ours(x)[0], runtime()[0])
    operations = 2 * batch * steps * (theirs.weight_ih_l0.numel() + theirs.weight_hh_l0.numel())

    def result(work, peer, own, other):
        return Result(work, peer, f"{name} {shape}", own, other, held_out=held_out)

    def training(layer):
        return train(lambda x: layer(x)[0], x, parameters=list(layer.parameters()))

    inference = race(ours=forward(ours, x), torch=forward(theirs, x), runtime=runtime)
    peer = "faster of torch.nn and ONNX Runtime"
    yield result(
        "Classic layers, every shape, forward", peer, inference["ours"], min(inference["torch"], inference["runtime"])
    )
    wide = width >= 256 and batch >= 16
    if width > 128 and not wide:
        return
    for mode, times, passes in (
        ("forward", inference, 1),
        ("train", race(ours=training(ours), torch=training(theirs)), 3),
    ):
        if wide:
            work = f"Classic layers, width 256 and over, {mode}"
            yield result(work, "matmul rate", times["ours"], passes * operations / matmul_rate())
        else:
            work = f"{'LSTM' if name == 'LSTM' else 'GRU and RNN'}, width up to 128, {mode}"
        yield result(work, "torch.nn", times["ours"], times["torch"])


def classic():
    for name in ("LSTM", "GRU", "RNN"):
        for case in with_held_out(SHAPES, HELD_OUT):
            yield from _case(name, *case)
