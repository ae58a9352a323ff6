"""Extreme gates are safe, and NaN goes only where it belongs."""

from math import inf, nan

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.contract import oracle
from tests.contract.precision import assert_exact, assert_near, in_float64, results
from tests.contract.subjects import MODULES, OPERATIONS, SUBJECTS, flags, inputs, over, warm_state

EXTREMES = [100, -100, 1e4, -1e4, -inf]


def assert_finite(module, x, **padding):
    found = results(module, x, with_state=False, **padding)
    assert not [name for name, tensor in found.items() if not tensor.isfinite().all()]
    return found["output 0"]


@over(OPERATIONS, None)
def test_every_pair_of_extreme_gates(make):
    module, pairs = make(), torch.cartesian_prod(*[torch.tensor([*EXTREMES, 0])] * 2)
    x = inputs(module, len(pairs), 4)
    for gate, values in zip(module.gates(x), pairs.T, strict=True):
        gate.movedim(0, -1)[::2] = values
    assert_finite(module, x)


@over(OPERATIONS, None)
def test_extreme_gates_in_any_order(make):
    module = make()
    x = inputs(module, 2, 20)
    for gate in module.gates(x):
        extremes = torch.tensor(EXTREMES)[torch.randint(len(EXTREMES), gate.shape)]
        gate.copy_(torch.where(torch.rand(gate.shape) < 0.3, extremes, gate))
    assert_finite(module, x, lengths=[20, 13], resets=flags(x, (0, 7)))


@over(
    {
        name: make
        for name, make in MODULES.items()
        if name not in ("RNN-relu", "unfused", "layer-norm-LSTM", "normalised-GRU")
    }
)
@pytest.mark.parametrize("value", EXTREMES)
def test_extreme_biases(make, value):
    module = make()
    for name, bias in module.named_parameters():
        if "bias_ih" in name or name.endswith("gates.bias"):
            bias.data[torch.rand(len(bias)) < 0.6] = value
    assert_finite(module, inputs(module, 2, 3))


@over(OPERATIONS, None)
@pytest.mark.parametrize("value", [-100, -1e4, -inf])
def test_a_closed_forget_gate_costs_no_accuracy_afterwards(make, value):
    module = make()
    x = inputs(module, 1, 12)
    module.gates(x)[1][:, [2, 5]] = value
    assert_exact(module, x, warm_state(module, 1))


@over(OPERATIONS, None)
@pytest.mark.parametrize("shift", [100, -100])
@torch.no_grad()
def test_the_stabiliser_absorbs_large_input_gates(make, shift):
    module = make()
    x = inputs(module, 1, 6).abs()
    module.gates(x)[0].fill_(shift)
    module.gates(x)[1].fill_(0 if module.forget_gate == "exp" else 100)
    for weight in module.parameters():
        weight.zero_()
    found, expected = module(x)[0], oracle.run(*in_float64(module, x))[0]
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-30)


@over(OPERATIONS, None)
@torch.no_grad()
def test_a_forget_gate_of_minus_infinity_clears_the_memory_exactly(make):
    module = make()
    for weight in module.parameters():  # Or the last output would carry the past.
        weight.zero_()
    x = inputs(module, 2, 6)
    x[0, :3] *= 1e3
    x[0, 3:] = x[1, 3:]
    module.gates(x)[1][:, 3] = -inf
    y, state = module(x)
    assert torch.equal(y[0, 3:], y[1, 3:]) and all(torch.equal(*field) for field in state)


def assert_contained(module, x, spoiled, place, hit):
    resets = flags(x, (0, 4))
    expected = module(x, resets=resets)
    x = x.clone()
    x[0, 2, place] = spoiled
    y, state = module(x, resets=resets)
    shown = y.isnan().any(2)
    assert shown.nonzero().tolist() == [[0, step] for step in hit]
    assert_near([y[~shown], state], [expected[0][~shown], expected[1]])


@over(SUBJECTS)
@torch.no_grad()
def test_nan_shows_from_its_step_to_the_end_of_its_document(make):
    module = make()
    assert_contained(module, inputs(module, 2, 6), nan, slice(None), [2, 3])


@over({name: make for name, make in OPERATIONS.items() if "mlstm" in name})
@pytest.mark.parametrize("part", range(5), ids=list("qkvif"))
@torch.no_grad()
def test_nan_in_one_element_of_mlstms_input(make, part):
    module = make()
    place = [0, *torch.tensor(module.widths).cumsum(0)[:3].tolist(), -1][part]
    assert_contained(module, inputs(module, 2, 6), nan, place, [2, 3] if part else [2])


@over(SUBJECTS)
def test_nan_outlives_the_call_and_stays_out_of_other_rows_gradients(make):
    module = make()
    x = inputs(module, 2, 3)
    clean = results(module, x)["gradient of x"]
    x[0, 1] = nan
    assert_near(results(module, x)["gradient of x"][1], clean[1])
    state = module(x)[1]
    assert any(field.isnan().any() for field in tree_leaves(state))
    assert module(inputs(module, 2, 2), state)[0].isnan().any(2).tolist() == [[True] * 2, [False] * 2]
