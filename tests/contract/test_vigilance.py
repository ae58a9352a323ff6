"""The checks of this suite notice a small fault, wherever it lies."""

import pytest
import torch

import recurra
from recurra.equations import cells
from recurra.kernels import reference
from recurra.kernels.traced import trace_cell
from recurra.nn.classic import layers
from recurra.ops import planned
from recurra.ops.autograd import OnGpu
from tests.contract.precision import assert_exact
from tests.contract.subjects import LAYERS, inputs

FAULT = 1.001


def assert_noticed(dtype=torch.float32, **padding):
    module = LAYERS["LSTM"]().to(dtype)
    for ill_conditioned in (False, True):
        with pytest.raises(AssertionError, match=r"output 0|gradient of"):
            assert_exact(module, inputs(module, 2, 2).to(dtype), ill_conditioned=ill_conditioned, **padding)


def spoil(monkeypatch, owner, name, change):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(sound(*arguments)))


def first_scaled(results):
    return results[0] * FAULT, *results[1:]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_in_a_kernel(backend, monkeypatch, backward):
    def gradient_scaled(results):
        y = results[0]
        return y + (FAULT - 1) * (y - y.detach()), *results[1:]

    if backend == "reference":
        spoil(monkeypatch, reference, "scan", gradient_scaled if backward else first_scaled)
    elif backward:
        spoil(monkeypatch, planned.OnCpu if backend == "cpu" else OnGpu, "backward", first_scaled)
    else:
        owner = planned.OnCpu if backend == "cpu" else OnGpu
        spoil(monkeypatch, owner, "forward", lambda passed: (first_scaled(passed[0]), passed[1]))
    assert_noticed()


def test_in_the_reference(monkeypatch):
    """Every backend leaves float64 to it."""
    spoil(monkeypatch, reference, "scan", first_scaled)
    assert_noticed(torch.float64, lengths=[2, 1])


def test_in_the_equation_that_the_reference_and_the_kernels_share(monkeypatch):
    class Faulty(cells.LSTM):
        @staticmethod
        def update(x, r, state, unit):
            return first_scaled(cells.LSTM.update(x, r, state, unit))

    monkeypatch.setitem(layers.CELLS, "LSTM", trace_cell(Faulty))
    assert_noticed()


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, FAULT), (torch.bfloat16, 1.2)], ids=str)
def test_in_a_module(monkeypatch, dtype, factor):
    spoil(monkeypatch, recurra.LSTM, "forward", lambda results: (results[0] * factor, results[1]))
    assert_noticed(dtype)
