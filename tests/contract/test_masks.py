"""Recurrent dropout, zoneout, a cell's own masks, and the state at every step."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import recurra
from recurra.nn import masks
from tests.contract import oracle
from tests.contract.precision import TOLERANCES, assert_identical, assert_near, in_float64, results, scalar
from tests.contract.subjects import LAYERS, MODULES, flags, inputs, over, own, padded, warm_state

GRADIENTS = TOLERANCES[torch.float32][1]
NOISY = {name: LAYERS[name] for name in LAYERS if not name.startswith(("mLSTM", "minimal"))}


@pytest.fixture
def drawn(monkeypatch):
    """The flags that the layers draw, in order, each with its exact rate."""
    found, draw = [], masks.random_flags
    monkeypatch.setattr(masks, "random_flags", lambda *arguments: (found.append(draw(*arguments)), found[-1])[1])
    return found


def with_fixed_masks(layer, drawn, x, state, lengths, resets):
    """The oracle's own steps, one at a time, for one layer. It hides units from R by scaling R's columns."""
    outputs, finals, given = [], [], iter(drawn)
    fields = tree_leaves(state)
    for index in range(1 + layer.bidirectional):
        zoned, (kept, share) = next(given)[0].flatten(2), next(given)
        name, rows, ends = "weight_hh_l0" + "_reverse" * index, [], []
        for row, length in enumerate(lengths):
            now, steps = [field[index, row] for field in fields], {}
            for t in reversed(range(length)) if index else range(length):
                fresh = resets[row, t + 1] and t + 1 < length if index else resets[row, t]
                weight, mask = getattr(layer, name), kept[row, int(resets[row, : t + 1].sum())] / share
                by_head = mask.view(getattr(layer, "num_heads", 1), 1, -1)
                hidden = (weight.view(len(by_head), -1, weight.shape[1]) * by_head).view(weight.shape)
                direction = partial(oracle.cell_direction, layer, index, weights={name: hidden})
                old = list(direction(x[row, :0], None)[1]) if fresh else now
                new = direction(x[row, t : t + 1], old)[1]
                first = bool(layer.proj_size)
                now = [*new[:first], *map(partial(torch.where, zoned[row, t]), old[first:], new[first:])]
                steps[t] = now[0]
            rows.append(torch.stack([steps.get(t, torch.zeros_like(now[0])) for t in range(x.shape[1])]))
            ends.append(now)
        outputs.append(torch.stack(rows))
        finals.append(oracle.stacked(ends))
    return torch.cat(outputs, 2), oracle.stacked(finals)


@over(NOISY, ("GRU", "sLSTM", "layer-norm-LSTM"))
def test_dropout_and_zoneout_follow_their_equations(make, drawn):
    layer, lengths = make(num_layers=1, bidirectional=True, recurrent_dropout=0.4, zoneout=0.3), [4, 0, 3]
    x, state = padded(inputs(layer, 3, 5), lengths), warm_state(layer)
    padding = {"lengths": lengths, "resets": flags(x, (0, 2), (2, 1))}
    drawn.clear()
    found = results(
        layer, x, state, lambda x, s: (lambda y, final: (y, list(tree_leaves(final))))(*layer(x, s, **padding))
    )
    exact, *wide = in_float64(layer, x.nan_to_num(), state)
    expected = results(exact, *wide, partial(with_fixed_masks, exact, drawn, **padding))
    for name, value in found.items():
        assert_near(value, expected[name], GRADIENTS if name.startswith("gradient") else 1e-5)


@over(NOISY, ("GRU",))
def test_they_are_off_in_evaluation_and_repeat_from_a_seed(make):
    def seeded(layer, seed):
        torch.manual_seed(seed)
        return layer(x)[0]

    noisy, plain = make(recurrent_dropout=0.5, zoneout=0.5), make()
    plain.load_state_dict(noisy.state_dict())
    x = inputs(plain)
    assert_identical(seeded(noisy, 1), seeded(noisy, 1))
    assert not torch.equal(seeded(noisy, 1), seeded(noisy, 2))
    assert_identical(noisy.eval()(x), plain(x))
    assert_near(recurra.Stepper(noisy.train(), 3)(x[:, 0]), plain(x)[0][:, 0])


@pytest.mark.parametrize("rate", [0.0, 1e-6, 0.1, 0.9, 1.0])
def test_flags_come_at_their_rate_and_a_dropout_mask_has_a_mean_of_1(rate):
    like, count = torch.empty(0), 400_000
    found, exact = masks.random_flags((count,), rate, like)
    assert abs(exact - rate) < 1e-5 and abs(found.float().mean() - rate) < 3e-3
    assert abs(masks.dropout_mask((count,), rate, like, torch.float32).mean() - float(rate < 1)) < 0.02


@pytest.mark.parametrize("mode", ["checkpoint", "second derivative", "compile"])
def test_every_pass_sees_the_same_masks(backend, mode):
    if mode == "compile" and backend == "reference":
        pytest.skip("the reference is a loop, which a graph would unroll")
    layer = LAYERS["GRU"](recurrent_dropout=0.5, zoneout=0.5)
    x, direction = inputs(layer, 2, 3).requires_grad_(), torch.randn(2, 3, 5)
    calls = {
        "checkpoint": partial(checkpoint, layer, use_reentrant=False),
        "compile": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }

    def loss(x):
        torch.manual_seed(1)
        return scalar([calls.get(mode, layer)(x)[0]])

    (gradient,) = torch.autograd.grad(loss(x), x, create_graph=mode == "second derivative")
    slope = (loss(x + 0.01 * direction) - loss(x - 0.01 * direction)) / 0.02
    assert_near((gradient * direction).sum(), slope, 5e-3)


class Dropped(recurra.Cell):
    input_terms = recurrent_terms = 1
    masks = {"left": 0.5, "right": 0.25}  # noqa: RUF012

    @staticmethod
    def update(x, r, state, unit, context):
        return (torch.tanh(x[0] * context.left + r[0] * context.right + (1 if context.training else -1)),)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.filterwarnings("error:.*cannot be fused")
def test_a_cell_gets_its_masks_and_knows_whether_it_is_training(drawn, training):
    def equation(x, state):
        h, outputs, weight = x.new_zeros(3, 6), [], torch.block_diag(*exact.weight_hh_l0.chunk(2))
        left, right = [kept.flatten(2) / share for kept, share in drawn] if training else torch.ones(2, 3, 5, 6)
        for t, terms in enumerate(functional.linear(x, exact.weight_ih_l0, exact.bias_ih_l0).unbind(1)):
            h = torch.tanh(terms * left[:, t] + (h @ weight.T + exact.bias_hh_l0) * right[:, t] + 2 * training - 1)
            outputs.append(h)
        return torch.stack(outputs, 1), h[None]

    layer = own(Dropped, num_heads=2)().train(training)
    x = inputs(layer)
    found, (exact, wide) = results(layer, x), in_float64(layer, x)
    assert [share for _, share in drawn] == [0.5, 0.75] * training
    assert_near(found, results(exact, wide, call=equation), GRADIENTS)


def test_a_fifth_parameter_with_a_default_is_left_alone():
    class Leaky(recurra.Cell):
        input_terms = 1
        update = staticmethod(lambda x, r, state, unit, leak=0.5: leak * state.h + x[0])

    layer = own(Leaky)()
    x = inputs(layer)
    assert_near(layer(x)[0], oracle.run(*in_float64(layer, x))[0])


@over(MODULES, ("GRU", "peephole", "LSTM-projected"))
def test_the_state_at_every_step_is_that_of_a_call_which_ends_there(make):
    def by_prefixes(module, x):
        states = [oracle.run(module, x[:, : t + 1], state_64, resets=resets[:, : t + 1])[1] for t in range(3)]
        history = [torch.stack(fields) for fields in zip(*map(tree_leaves, states), strict=True)]
        return [field for field in history if field.numel()]

    module = make()
    x, state = inputs(module, 2, 3).requires_grad_(), warm_state(module, 2)
    (exact, wide, state_64), resets = in_float64(module, x, state), flags(x, (0, 1))
    found, expected = tree_leaves(recurra.states_over_time(module, x, state, resets=resets)), by_prefixes(exact, wide)
    assert_near(found, expected)
    weighed = [[field for field in fields if field.requires_grad] for fields in (found, expected)]
    assert_near(torch.autograd.grad(scalar(weighed[0]), x), torch.autograd.grad(scalar(weighed[1]), x), GRADIENTS)


@pytest.mark.parametrize("name", ["LSTM", "sLSTM", "mLSTM"])
@torch.no_grad()
def test_it_is_0_in_padding_and_ends_in_the_final_state(name):
    module, lengths = LAYERS[name](bidirectional=name != "mLSTM"), [3, 1]
    x = padded(inputs(module, 2, 4), lengths)
    history, final = recurra.states_over_time(module, x, lengths=lengths), module(x, lengths=lengths)[1]
    for row, length in enumerate(lengths):
        assert_near(tree_map(lambda field: field[length - 1, 0, row], history), [field[0, row] for field in final])  # noqa: B023
        assert not any(field[length:, :, row].any() for field in history)
    if module.bidirectional:
        assert_near([field[0, 1] for field in history], [field[1] for field in final])


@pytest.mark.parametrize("option", ["recurrent_dropout", "zoneout"])
@pytest.mark.parametrize("kind", [recurra.GRU, recurra.sLSTM])
def test_a_rate_may_be_set_later(kind, option):
    built, later, x = kind(4, 8, **{option: 0.5}), kind(4, 8), torch.randn(5, 2, 4)
    later.load_state_dict(built.state_dict())
    setattr(later, option, 0.5)
    found, expected = ((torch.manual_seed(0), layer(x)[0])[1] for layer in (later, built))
    assert torch.equal(found, expected)
    assert later.config == built.config
