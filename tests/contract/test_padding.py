"""`lengths` and `resets`. The oracle runs each row, and each document, alone."""

from math import nan

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.contract.precision import assert_exact, assert_exact_inference, assert_identical, results, scalar
from tests.contract.subjects import MODULES, NETWORKS, OPERATIONS, SUBJECTS, flags, inputs, over, padded, warm_state


@over(SUBJECTS, None)
def test_nan_in_the_padding_reaches_nothing(make):
    module, lengths = make(), [9, 4, 1]
    found = assert_exact(module, padded(inputs(module, 3, 9), lengths), lengths=lengths)
    for name in ("output 0", "gradient of x"):
        assert not found[name][1, 4:].any() and not found[name][2, 1:].any()


@over(SUBJECTS)
def test_a_row_of_no_steps_keeps_its_state(make):
    module, lengths = make(), [5, 0, 2]
    assert_exact(module, padded(inputs(module), lengths), warm_state(module), lengths=lengths)


@over(SUBJECTS)
@torch.no_grad()
def test_a_batch_of_nothing_but_padding(make):
    module = make()
    state = warm_state(module)
    for steps in (1, 2):
        x = padded(inputs(module, steps=steps), [0] * 3)
        y, final = module(x, state, lengths=[0] * 3, resets=~flags(x))
        assert not y.any()
        assert_identical(final, state)


@over(SUBJECTS, ("GRU",))
@torch.no_grad()
def test_lengths_may_be_of_any_integer_kind(make):
    module, lengths = make(), [1, 3, 2]
    x = inputs(module, steps=3)
    expected = module(x, lengths=lengths)
    strided = torch.tensor([[1, 0], [3, 0], [2, 0]])[:, 0]
    for kind in (tuple(lengths), np.array(lengths), torch.tensor(lengths, dtype=torch.int32, device="cpu"), strided):
        assert_identical(module(x, lengths=kind), expected)


@over(SUBJECTS, ("peephole", "ops.slstm", "ops.mlstm", "mLSTM-block", "sLSTM-block"))
def test_packed_documents_equal_separate_runs(make):
    module = make()
    x = inputs(module, 1, 16)
    assert_exact(module, x, warm_state(module, 1), resets=flags(x, (0, 5), (0, 6)))


@over(MODULES, ("peephole", "sLSTM", "mLSTM", "large-block"))
def test_lengths_and_resets_in_both_directions(make):
    module, lengths = make(bidirectional=True), [3, 6, 0, 4]
    x, state = padded(inputs(module, 4, 6), lengths), warm_state(module, 4)
    resets = flags(x, (0, 0), (0, 3), (1, 2), (1, 5), (2, 0), (3, 1), (3, 5))
    assert_exact(module, x, state, lengths=lengths, resets=resets)
    assert_exact_inference(module, x, state, lengths=lengths, resets=resets)


@over(MODULES)
def test_the_gradient_across_a_reset_is_exactly_zero(make):
    module = make(bidirectional=True)
    x = inputs(module, 1, 5).requires_grad_()
    y = module(x, resets=flags(x, (0, 2), (0, 4)))[0]
    (gradient,) = torch.autograd.grad(scalar([y[:, 2:4]]), x)
    assert gradient[:, 2:4].any() and not gradient[:, [0, 1, 4]].any()


@over(SUBJECTS)
def test_a_reset_at_the_first_step_discards_the_state_even_if_it_is_nan(make):
    module = make()
    x, state = inputs(module, steps=2), warm_state(module)
    for field in tree_leaves(state):
        field.fill_(nan)
    resets = flags(x, (slice(None), 0))
    found, expected = results(module, x, state, resets=resets), results(module, x, resets=resets)
    assert_identical([found.pop(name) for name in expected], expected)
    assert not any(gradient.any() for gradient in found.values())


@over(OPERATIONS, None)
def test_one_row_is_reset_under_a_closed_input_gate_while_another_runs_on(make):
    module = make()
    x = inputs(module, 2, 6)
    module.gates(x)[0][:, 3] = -110
    assert_exact(module, x, resets=flags(x, (0, 3)))


@over(NETWORKS, ("mLSTM-block",))
@pytest.mark.parametrize("conv_width", [0, 1, 4])
def test_convolution_widths(make, conv_width):
    module, lengths = make(conv_width=conv_width), [5, 2]
    x = padded(inputs(module, 2), lengths)
    assert_exact(module, x, warm_state(module, 2), lengths=lengths, resets=flags(x, (0, 3)))
