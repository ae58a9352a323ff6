"""Stepping equals the whole sequence, for every kind of module."""

import copy
import pickle
import weakref
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves, tree_structure

import recurra
from recurra import Stepper
from recurra.ops.operation import Operation
from tests.contract.precision import assert_identical, assert_near, in_float64, true_values
from tests.contract.subjects import LAYERS, MODULES, network, over

pytestmark = pytest.mark.usefixtures("backend")


def language_model(backbone, **options):
    return recurra.LanguageModel(11, backbone(), **options)


mixed = partial(network, num_blocks=3, slstm_at=[1])
STEPPED = MODULES | {
    "no convolution": partial(mixed, conv_width=0, final_norm=False),
    "convolution of 1": partial(mixed, conv_width=1, qkv_block_size=8, dropout=0.5),
    "time first": partial(recurra.LSTM, 5, 6, 2, dropout=0.5),
    "language model": partial(language_model, mixed, tie_weights=True, logit_cap=5.0, dropout=0.5),
    "time-first language model": partial(language_model, partial(recurra.GRU, 5, 6)),
    **{kind.__name__: partial(kind, 5, 6) for kind in (recurra.GRUCell, recurra.LSTMCell, recurra.XLSTMCell)},
}
SOME = {name: STEPPED[name] for name in ("time first", "peephole", "mLSTM", "language model", "XLSTMCell")}


def draw(module, batch, steps):
    """Batch-first input."""
    if isinstance(module, recurra.LanguageModel):
        return torch.randint(11, (batch, steps))
    return torch.randn(batch, steps, module.input_size).to(next(module.parameters()).dtype)


def as_taken(module, x):
    return x if getattr(module, "batch_first", True) else x.transpose(0, 1)


@torch.no_grad()
def whole(module, x):
    """The outputs and final state in float64, from the module's ordinary call."""
    exact, x = in_float64(module, x)
    if hasattr(module, "batch_first"):
        y, state = exact.eval()(as_taken(module, x))
        return as_taken(module, y), state
    states = [None]
    for step in x.unbind(1):
        states.append(exact(step, states[-1]))
    return torch.stack([tree_leaves(state)[0] for state in states[1:]], 1), states[-1]


def stepped(stepper, x):
    return torch.stack([stepper(step) for step in x.unbind(1)], 1)


@over(STEPPED)
@pytest.mark.parametrize("batch", [1, 14])
def test_steps_equal_the_whole_sequence(make, batch):
    module = make()
    stepper, x = Stepper(module, batch), draw(module, batch, 6)
    y, (expected, state) = stepped(stepper, x), whole(module, x)
    assert_near([y, true_values(stepper.state)], [expected, true_values(state)])
    assert tree_structure(stepper.state) == tree_structure(state)
    assert module.training and not any(tensor.requires_grad for tensor in tree_leaves([y, stepper.state]))


@over(SOME)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("share_weights", [False, True])
def test_other_dtypes(make, dtype, share_weights):
    module = make().to(dtype)
    stepper, x = Stepper(module, 2, share_weights=share_weights), draw(module, 2, 5)
    y = torch.cat([as_taken(module, stepper.prefill(as_taken(module, x[:, :2]))), stepped(stepper, x[:, 2:])], 1)
    assert {y.dtype, *(weight.dtype for weight in module.parameters())} == {dtype} and not y.requires_grad
    assert_near(y, whole(module, x)[0], 1e-11 if dtype == torch.float64 else 2e-2)


@over(SOME)
def test_prefill_reset_and_assigned_state(make):
    module = make()
    stepper, x = Stepper(module, 3), draw(module, 3, 5)
    expected, restarted = whole(module, x)[0], whole(module, x[:, 3:])[0]
    assert_near(as_taken(module, stepper.prefill(as_taken(module, x[:, :3]))), expected[:, :3])
    saved = stepper.state
    for rows in (1, [1], torch.tensor([False, True, False])):
        stepper.state = saved
        stepper.reset(rows)
        assert_near(stepped(stepper, x[:, 3:]), torch.stack([expected[0, 3:], restarted[1], expected[2, 3:]]))
    stepper.reset()
    assert_near(stepped(stepper, x), expected)


def test_prompts_of_unequal_lengths():
    module = STEPPED["language model"]()
    stepper, x = Stepper(module, 3), draw(module, 3, 5)
    stepper.prefill(x[:, :4], lengths=[4, 0, 2])
    assert_near(stepper(x[[0, 1, 2], [4, 0, 2]]), whole(module, x)[0][[0, 1, 2], [4, 0, 2]])


@over(SOME)
def test_nothing_returned_aliases_its_buffers(make):
    module = make()
    stepper, x = Stepper(module, 2), draw(module, 2, 3)
    for t, step in enumerate(x.unbind(1)):
        y = stepper(step)
        assert_near(y, whole(module, x)[0][:, t])
        for tensor in tree_leaves([y, stepper.state]):
            tensor.fill_(torch.nan)


@over(SOME)
def test_the_weights_are_a_snapshot_until_refreshed(make):
    module = make()
    stepper, x = Stepper(module, 2), draw(module, 2, 3)
    before = whole(module, x)[0]
    for weight in module.parameters():
        weight.data.mul_(0.5)
    assert_near(stepped(stepper, x), before)
    state = stepper.state
    stepper.refresh()
    assert_identical(stepper.state, state)
    stepper.reset()
    assert_near(stepped(stepper, x), whole(module, x)[0])


@over(SOME)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda stepper: pickle.loads(pickle.dumps(stepper))])
def test_a_copy_goes_its_own_way(make, duplicate):
    module = make()
    stepper, x = Stepper(module, 2), draw(module, 2, 4)
    expected = whole(module, x)[0]
    stepped(stepper, x[:, :2])
    for weight in module.parameters():  # The copy must keep the snapshot, not read these.
        weight.data.zero_()
    for branch in (duplicate(stepper), stepper):
        assert_near(stepped(branch, x[:, 2:]), expected[:, 2:])


@over(SOME)
@pytest.mark.parametrize("mode", ["inference", "autocast"])
def test_the_mode_that_it_was_built_in_does_not_stick(make, mode):
    module = make()
    x = draw(module, 2, 3)
    with torch.inference_mode() if mode == "inference" else torch.autocast(x.device.type, torch.bfloat16):
        stepper = Stepper(module, 2)
        stepper(x[:, 0])
    stepper.reset()
    assert_near(stepped(stepper, x), whole(module, x)[0])


def test_hooks_and_foreign_parts_run_at_every_step():
    module, calls = mixed(), []
    module.norm = nn.LayerNorm(12)
    module.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    stepper, x = Stepper(module), draw(module, 1, 3)
    calls.clear()
    y = stepped(stepper, x)
    assert len(calls) == 3
    assert_near(y, whole(module, x)[0])


def count_operations(monkeypatch):
    calls, call = [], Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda *arguments: (calls.append(1), call(*arguments))[1])
    return calls


@over({name: make for name, make in STEPPED.items() if name != "unfused"})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("share_weights", [False, True])
def test_on_a_cpu_a_step_is_one_plan(backend, monkeypatch, make, dtype, share_weights):
    if backend != "cpu":
        pytest.skip("only the CPU has plans")
    module = make().to(dtype)
    stepper, x = Stepper(module, 2, share_weights=share_weights), draw(module, 2, 3)
    expected, calls = whole(module, x)[0], count_operations(monkeypatch)
    assert_near(stepped(stepper, x), expected, 1e-5 if dtype == torch.float32 else 4e-3)  # Only the output is rounded.
    assert not calls


def halve(module):
    for weight in module.parameters():
        weight.data.mul_(0.5)


def reallocate(module):
    for weight in module.parameters():
        weight.data = torch.stack([weight.data * 0.5] * 2, -1)[..., 0]


@over(SOME)
@pytest.mark.parametrize("change", [halve, reallocate, nn.Module.share_memory, nn.Module.double])
def test_shared_weights_are_read_afresh_wherever_they_have_gone(make, change):
    module = make()
    stepper, x = Stepper(module, 2, share_weights=True), draw(module, 2, 3)
    stepper(x[:, 0])
    change(module)
    stepper.reset()
    assert_near(stepped(stepper, x), whole(module, x)[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.norm, "eps", 0.5),
        lambda module: setattr(module.norm, "bias", nn.Parameter(torch.ones(12))),
        lambda module: setattr(module.norm, "weight", nn.Parameter(torch.rand(12))),
        lambda module: setattr(module, "norm", nn.Identity()),
        lambda module: module.blocks[0].mixer.q.register_forward_hook(lambda part, x, y: -y),
        lambda module: setattr(module.blocks[0].mixer.q, "forward", torch.tanh),
        lambda module: setattr(module.norm, "forward", lambda x: x if x.abs().max() == 0 else x / 100),
    ],
    ids=["option", "new weight", "replaced weight", "replaced part", "hook", "fused forward", "branching forward"],
)
@torch.no_grad()
def test_a_later_stepper_sees_every_change_to_the_module(change):
    module = network(inner_dim=16)
    x = draw(module, 2, 3)
    before = stepped(Stepper(module, 2, share_weights=True), x)
    change(module)
    after = stepped(Stepper(module, 2, share_weights=True), x)
    assert_near(after, module(x)[0])
    assert not torch.allclose(after, before, atol=1e-3)


def test_sending_a_stepper_to_another_process_leaves_this_one_whole():
    module = STEPPED["time first"]()
    stepper, x = Stepper(module), draw(module, 1, 4)
    stepped(stepper, x[:, :2])
    sent = pickle.loads(ForkingPickler.dumps(stepper))  # This moves its tensors into shared memory.
    for each in (sent, stepper):
        assert_near(stepped(each, x[:, 2:]), whole(module, x)[0][:, 2:])


@pytest.mark.parametrize("share_weights", [False, True])
def test_a_module_built_in_inference_mode_or_pruned(share_weights):
    with torch.inference_mode():
        module = STEPPED["language model"]()
        x = draw(module, 1, 2)
        assert_near(stepped(Stepper(module, share_weights=share_weights), x), module.eval()(x)[0])
    module = prune.l1_unstructured(LAYERS["LSTM"](), "weight_hh_l0", 0.5)
    x = draw(module, 1, 2)
    assert_near(stepped(Stepper(module, share_weights=share_weights), x), module(x)[0])


def test_a_finished_stepper_is_freed_without_a_collection():
    module = STEPPED["language model"]()
    stepper = Stepper(module, share_weights=True)
    stepper(draw(module, 1, 1)[0])
    reference = weakref.ref(stepper)
    del stepper
    assert reference() is None


def test_misuse_is_refused_and_leaves_the_state_alone():
    with pytest.raises(ValueError, match="bidirectional"):
        Stepper(LAYERS["GRU"](bidirectional=True))
    with pytest.raises(TypeError, match="cell, layer, network or language model, got a Linear"):
        Stepper(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="from_torch"):
        Stepper(nn.LSTM(2, 2))
    stepper = Stepper(STEPPED["language model"](), 2)
    stepper(torch.tensor([1, 2]))
    state = stepper.state
    cases = [(torch.tensor([1]), r"shape \(2,\), got .* \(1,\)"), (torch.ones(2), "integer tensor .* torch.float32")]
    for ids, message in cases + [(torch.tensor([1, 11]), "between 0 and 10")] * cases[0][0].is_cpu:
        with pytest.raises(ValueError, match=message):
            stepper(ids)
    with pytest.raises(ValueError, match="must have the shapes"):
        stepper.state = recurra.select_rows(state, [0])
    with pytest.raises(ValueError, match=r"shape \(2, T\), got .* \(3, 4\)"):
        stepper.prefill(torch.ones(3, 4, dtype=torch.int64))
    assert_identical(stepper.state, state)
