"""State is a value."""

from math import exp, log1p, tanh

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from recurra import ops
from tests.contract.precision import assert_exact, assert_identical, assert_near, results
from tests.contract.subjects import INTERPRETED, SUBJECTS, flags, in_pieces, inputs, over, warm_state


@over(SUBJECTS, ("LSTM", "ops.slstm", "mLSTM-block"))
@pytest.mark.parametrize("size", [1, 2, 5])
def test_chunks_with_carried_state_equal_one_call(make, size):
    module = make()
    assert_exact(module, inputs(module, 2, 7), call=in_pieces(module, size))


@over(SUBJECTS)
def test_no_call_changes_its_arguments(make):
    module = make()
    x = inputs(module, steps=3)
    arguments = [x, warm_state(module), torch.tensor([3, 0, 2]), flags(x, (0, 1), (2, 0)), module.state_dict()]
    before = tree_map(torch.clone, arguments)
    results(module, x, arguments[1], lengths=arguments[2], resets=arguments[3])
    with torch.no_grad():
        module(x[:, :1], arguments[1])
    assert_identical(arguments, before)


@over(SUBJECTS)
@torch.no_grad()
def test_results_are_not_touched_by_later_calls_or_by_edits_to_each_other(make):
    module = make()
    x = inputs(module, steps=1)
    y, state = module(x)
    kept = tree_map(torch.clone, state)
    for tensor in [y, x, *tree_leaves(module(inputs(module, steps=1), state))]:
        tensor.fill_(torch.nan)
    assert_identical(state, kept)


def streamed(backend, steps_in_python):
    """How many steps to stream. A loop in Python would take minutes over 100,000."""
    return 120 if INTERPRETED else 2_000 if backend == "reference" and steps_in_python else 100_000


def gates_for_a_long_run(steps, forget_gate):
    """Head 0 forgets. Head 1 hardly does, and with the exponential gate its memory grows without bound."""
    i, f = torch.randn(2, 1, steps, 2)
    return i, 0.1 * f + torch.tensor([3.0, 6.0] if forget_gate == "sigmoid" else [-0.05, 0.2])


def factors(m, i, f, forget_gate, floor):
    carried = m + (f if forget_gate == "exp" else -log1p(exp(-f)))
    m = max(carried, i, floor)
    return m, exp(carried - m), exp(i - m)


def stream(function, *sequences):
    outputs, state = [], None
    for pieces in zip(*(x.tensor_split(97 if x.shape[1] > 1000 else 3, 1) for x in sequences), strict=True):
        y, state = function(*pieces, state)
        outputs.append(y)
    assert all(field.isfinite().all() for field in state)
    return torch.cat(outputs, 1)[0, :, :, 0].T


def assert_no_drift(found, expected):
    for head, exact in zip(found, torch.tensor(expected, dtype=torch.float64), strict=True):
        assert_near([head, head[-len(head) // 10 :]], [exact, exact[-len(head) // 10 :]])


@pytest.mark.parametrize("forget_gate", ["sigmoid", "exp"])
def test_slstm_does_not_drift_in_a_long_stream(backend, forget_gate):
    steps = streamed(backend, True)
    x = torch.stack([*gates_for_a_long_run(steps, forget_gate), *torch.randn(2, 1, steps, 2) + 0.5], 3)
    r = 0.1 * torch.randn(2, 4)
    expected = [[], []]
    for head, (weights, outputs) in enumerate(zip(r.tolist(), expected, strict=True)):
        h, c, n, m = 0, 0, 0, -torch.inf
        for terms in x[0, :, head].tolist():
            i, f, z, o = (term + h * weight for term, weight in zip(terms, weights, strict=True))
            m, a, b = factors(m, i, f, forget_gate, -torch.inf)
            c, n = a * c + b * tanh(z), a * n + b
            outputs.append(h := c / n / (1 + exp(-o)))
    found = stream(lambda x, state: ops.slstm(x, r.view(2, 1, 4, 1), state, forget_gate=forget_gate), x[..., None])
    assert_no_drift(found, expected)


@pytest.mark.parametrize("forget_gate", ["sigmoid", "exp"])
def test_mlstm_does_not_drift_in_a_long_stream(backend, forget_gate):
    steps = streamed(backend, False)
    sequences = [*torch.rand(3, 1, steps, 2, 1) + 0.5, *gates_for_a_long_run(steps, forget_gate)]
    expected = [[], []]
    for head, outputs in enumerate(expected):
        c = n = m = 0
        for q, k, v, i, f in zip(*(x[0, :, head].flatten().tolist() for x in sequences), strict=True):
            m, a, b = factors(m, i, f, forget_gate, 0)
            c, n = a * c + b * k * v, a * n + b * k
            outputs.append(q * c / (max(abs(q * n), exp(-m)) + 1e-6))
    assert_no_drift(stream(lambda *pieces: ops.mlstm(*pieces, forget_gate=forget_gate), *sequences), expected)
