"""Planning: the views that it works on, the cache, the guards, and the sums that it keeps precise."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import recurra
from recurra import torch_internals
from recurra.kernels.cpu import calls
from recurra.kernels.cpu.runtime import memory
from recurra.kernels.cpu.runtime.views import new_view
from recurra.ops import layers, planned
from tests.contract.precision import assert_exact, assert_exact_inference, assert_near
from tests.contract.subjects import LAYERS, flags, inputs, network, warm_state

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    monkeypatch.setattr(planned, "CACHE", {})
    return planned.CACHE


@st.composite
def strided_tensors(draw):
    """Permuted, sliced and broadcast views of distinct numbers."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 9, 16]), min_size=1, max_size=5))
    x = torch.arange(float(np.prod(shape))).view(shape).permute(draw(st.permutations(range(len(shape)))))
    x = x[
        tuple(slice(draw(st.integers(0, min(size - 1, 1))), None, draw(st.sampled_from([1, 1, 2]))) for size in x.shape)
    ]
    return x.expand([draw(st.sampled_from([1, 5])) if size == 1 else size for size in x.shape])


@seeded
@given(strided_tensors())
def test_a_planned_copy_takes_any_layout(x):
    call = calls.PlannedCall(lambda planner, views: [planner.contiguous(views[0])], [x], threads=2)
    assert torch.equal(call.run([x])[0], x)


@seeded
@given(strided_tensors(), st.data())
def test_a_view_reshapes_exactly_when_a_tensor_does(x, data):
    cut = data.draw(st.sampled_from([n for n in range(1, 33) if x.numel() % n == 0]))
    shape = (cut, 1, x.numel() // cut)
    found = new_view(x.shape).strided(x.shape, x.stride()).reshaped(shape)
    try:
        expected = x.view(shape)
    except RuntimeError:
        assert found is None
    else:
        assert torch.equal(x.as_strided(found.shape, found.strides), expected)


def count(cache):
    return sum(map(len, cache.values()))


@pytest.mark.parametrize("batch_first", [False, True])
@torch.no_grad()
def test_a_few_plans_serve_every_length_of_all_layers_and_directions(cache, batch_first):
    theirs = torch.nn.LSTM(5, 6, 2, bidirectional=True, batch_first=batch_first)
    ours = recurra.from_torch(theirs)
    for steps in [*range(1, 64), *range(63, 0, -7)]:
        x = torch.randn(3, steps, 5) if batch_first else torch.randn(steps, 3, 5)
        assert_near(ours(x), theirs(x))
    assert count(cache) == 6


def test_they_serve_batch_sizes_and_training_too(cache):
    module = LAYERS["LSTM-projected"](bidirectional=True)
    for batch, steps in [(4, 2), (7, 3), (5, 2)]:
        assert_exact(module, inputs(module, batch, steps), warm_state(module, batch))
    ((call,),) = cache.values()
    assert len(call._backward) == 1


@torch.no_grad()
def test_a_state_of_another_batch_size_that_the_plan_would_serve_is_refused():
    module = LAYERS["sLSTM-exp"]()
    module(inputs(module, 5), warm_state(module, 5))
    with pytest.raises(ValueError, match="state"):
        module(inputs(module, 5), warm_state(module, 4))


def test_such_a_plan_takes_lengths_and_resets_too(cache):
    module = LAYERS["peephole"](num_heads=1, num_layers=2, bidirectional=True)
    for steps in (7, 4, 5):
        x = inputs(module, 3, steps)
        assert_exact_inference(module, x, warm_state(module), lengths=[steps, 0, 3], resets=flags(x, (0, 2)))
    assert count(cache) == 1


@torch.no_grad()
def test_one_tensor_may_be_given_twice(cache):
    cell, x, zeros = recurra.LSTMCell(5, 6), torch.randn(3, 5), torch.zeros(3, 6)
    for state in [(zeros, zeros), (zeros, zeros + 1)] * 3:
        assert_near(cell(x, state), torch.nn.LSTMCell.forward(cell, x, state))
    assert count(cache) == 2


@torch.no_grad()
def test_the_cache_is_bounded(cache, monkeypatch):
    monkeypatch.setattr(planned, "MOST_PLANS", 40)
    for size in range(1, 100):
        layers.linear(torch.ones(size, 2), torch.ones(2, 2))
        layers.linear(torch.ones(1, 1), torch.ones(size, 1))
        assert count(cache) <= 40


@pytest.mark.parametrize("private", [True, False], ids=["PyTorch's guard", "its stand-in"])
def test_a_guard_lets_through_only_what_is_laid_out_alike(monkeypatch, private):
    if not private:
        monkeypatch.setattr(torch_internals, "_TensorGuards", None)
    x = torch.zeros(3, 4)
    guard = torch_internals.tensor_guard([x, x.clone()], [[3, 4], [None, 4]], [[4, 1], [None, None]])
    assert guard(torch.ones(3, 4), torch.ones(9, 4))
    others = [x[:2], x[None], x.double(), x.to("meta"), torch.zeros(4, 3).T, torch._neg_view(x), x.to_sparse()]
    for other in [*others, torch.zeros(3, 4, requires_grad=True), torch.nn.Parameter(x, False), x.tolist()]:
        assert not guard(other, x.clone())
    assert not guard(x, torch.ones(9, 5))


def test_idle_memory_stays_within_its_limit(monkeypatch):
    monkeypatch.setattr(memory, "_IDLE_LIMIT", memory.idle_bytes() + 2**21)
    buffers = [memory.pooled((40_000,), (1,)) for _ in range(50)]
    del buffers
    assert 0 < memory.idle_bytes() <= memory._IDLE_LIMIT


MANY_TOKENS = {
    "GRU": lambda: (recurra.GRU(4, 4, batch_first=True), lambda layer, x: layer(x)[0]),
    "own cell": lambda: (LAYERS["peephole"](input_size=4, hidden_size=4), lambda layer, x: layer(x)[0]),
    "linear": lambda: (recurra.nn.Linear(4, 4), lambda layer, x: layer(x)),
    "norm": lambda: (recurra.nn.Norm(4, bias=True), lambda layer, x: layer(x)),
    "block": lambda: (network(4, inner_dim=8), lambda layer, x: layer(x)[0]),
}


@pytest.mark.parametrize("name", MANY_TOKENS)
def test_gradients_keep_their_precision_over_a_million_tokens(set_threads, name):
    """Equal terms all round the same way, which is the worst case; and their sum is known from one row."""
    set_threads(1)
    (module, call), row, rows = MANY_TOKENS[name](), torch.randn(1, 8, 4), 2**17
    weights = list(module.parameters())
    found, one = (
        torch.autograd.grad(functional.softplus(call(module, x)).sum(), weights) for x in (row.repeat(rows, 1, 1), row)
    )
    assert_near(torch.cat([x.flatten() for x in found]), torch.cat([x.flatten() for x in one]) * rows, 1e-4)
