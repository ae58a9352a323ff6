"""A user's cell gives its equation's results, whether or not it can be fused."""

import random
import time
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import recurra
from tests.contract.precision import assert_exact, assert_near
from tests.contract.subjects import NormalisedGRU, Peephole, flags, inputs, warm_state

pytestmark = pytest.mark.usefixtures("backend")


def layer_of(update, inputs=1, recurrent=1, **attributes):
    """A layer of a new cell, and the warnings that building two of them gave."""
    members = {"input_terms": inputs, "recurrent_terms": recurrent, "update": update, **attributes}
    cell = type("Own", (recurra.Cell,), members)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layers = [recurra.Recurrent(cell, 5, 6, batch_first=True) for _ in range(2)]
    return layers[0], [str(warning.message) for warning in caught]


def assert_follows_its_equation(layer):
    x = inputs(layer, 3, 4)
    assert_exact(layer, x, warm_state(layer), lengths=[4, 2, 3], resets=flags(x, (0, 2)))


class Spike(torch.autograd.Function):
    """A step whose gradient is a fast sigmoid's."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


def spiking(x, r, state, unit):
    voltage = unit.leak * state.v * (1 - state.h.detach()) + x[0] + r[0]
    return Spike.apply(voltage - 0.1), voltage


def many_activations(x, r, state, unit):
    gate = functional.hardsigmoid(x[0] + r[0])
    mixed = functional.elu(x[1]) + functional.softplus(r[0]) * functional.mish(x[2]) - functional.leaky_relu(state.h)
    return torch.lerp(functional.softsign(mixed), functional.gelu(state.h, approximate="tanh"), gate)


def shifting(x, r, state, unit):
    """Fields that are copies, are never read, or never change."""
    return torch.tanh(x[0] + r[0] + r[1] * state.older), state.h, state.old, x[0], state.fixed


FUSABLE = {
    "spiking": (spiking, {"state": {"h": 0, "v": 0}, "unit_params": {"leak": 0.9}}),
    "many activations": (many_activations, {"inputs": 3}),
    "shifting": (shifting, {"recurrent": 2, "state": {"h": 0, "old": 0.5, "older": -1, "unread": 0, "fixed": 2}}),
    "truncated gradient": (lambda x, r, state, unit: torch.tanh(x[0] + r[0].detach()) + 0.5 * state.h, {}),
    "stateless": (lambda x, r, state, unit: torch.tanh(x[0]), {"inputs": 2, "recurrent": 0}),
}


@pytest.mark.parametrize("name", FUSABLE)
def test_a_pointwise_cell_is_fused(name):
    layer, warned = layer_of(FUSABLE[name][0], **FUSABLE[name][1])
    assert not warned
    assert_follows_its_equation(layer)


ACROSS_UNITS = {
    "layer norm": lambda p, unit: functional.layer_norm(p, (p.size(-1),), unit.gain, unit.shift),
    "RMS norm": lambda p, unit: functional.rms_norm(p, p.shape[-1:], unit.gain) + unit.shift.mean(),
    "softmax": lambda p, unit: p.softmax(-1) * unit.gain + 0.1 * p.log_softmax(-1) * unit.shift.softmax(0),
    "by hand": lambda p, unit: (p - p.mean(-1).unsqueeze(-1)) / (p.std(-1, keepdim=True) + unit.gain) + unit.shift,
    "biased variance": lambda p, unit: p / (p.var(-1, False, True) + unit.gain) + unit.shift,
    "corrected variance": lambda p, unit: p / (p.var(-1, correction=2, keepdim=True) + unit.gain) + unit.shift,
    "unit length": lambda p, unit: functional.normalize(p * unit.gain + unit.shift, dim=-1),
    "range": lambda p, unit: p / (p.amax(-1, keepdim=True) - p.amin(-1, keepdim=True) + unit.gain) + unit.shift,
    "the width itself": lambda p, unit: (p / p.shape[-1] if p.shape[-1] > 5 else p).tanh() * unit.gain + unit.shift,
}


@pytest.mark.parametrize("name", ACROSS_UNITS)
def test_sums_over_a_heads_units_are_fused(name):
    function, units = ACROSS_UNITS[name], {"gain": 1.0, "shift": 0.1}
    layer, warned = layer_of(lambda x, r, state, unit: function(x[0] + r[0], unit), unit_params=units)
    layer.shift_l0.data.normal_()
    assert not warned
    assert_follows_its_equation(layer)


@pytest.mark.parametrize("width", [1, 2, 3, 32, 75])
def test_they_hold_at_any_width(width):
    layer = recurra.Recurrent(NormalisedGRU, 5, 2 * width, num_heads=2, batch_first=True)
    assert layer._traced.fusable
    assert_exact(layer, inputs(layer, 2, 2))


UNFUSABLE = {
    "mean over the batch": lambda p: p.tanh() - 0 * p.mean(0),
    "rolled": lambda p: p.roll(1, -1).tanh(),
    "outside tensor": lambda p: p.tanh() * torch.linspace(0, 1, 6, device=p.device),
    "branch": lambda p: p.tanh() if p.abs().max() > 0 else p,
    "sine": torch.sin,
    "branch on the first axis": lambda p: torch.tanh(p / 4 if p.shape[0] == 100 else p),
    "branch on the batch": lambda p: torch.tanh(p / 4 if len(p) == 100 else p),
    "branch on the size": lambda p: torch.tanh(p / 4 if p.size(-1) * p.numel() == 7 else p),
    "branch on NumPy's values": lambda p: torch.tanh(p / 4 if p.detach().cpu().numpy().max() > 100 else p),
    "a coin that is never heads": lambda p: torch.tanh(p / 4 if random.random() < 0 else p),
    "the clock": lambda p: torch.tanh(p / 4 if time.time() < 0 else p),
}


@pytest.mark.parametrize("name", UNFUSABLE)
def test_any_other_cell_works_and_says_so_once(name):
    layer, warned = layer_of(lambda x, r, state, unit: UNFUSABLE[name](x[0] + r[0]))
    assert len(warned) == 1 and "Own.update cannot be fused" in warned[0]
    assert_follows_its_equation(layer)


class Settings:
    leak = 0.1


def read_leak(source):
    return source.leak


def places_for_a_number():
    """Functions that read a number, each with one that changes it."""
    table, entries, options, variable = {"leak": 0.1}, [0.1], SimpleNamespace(inner=SimpleNamespace(leak=0.1)), 0.1

    def assign(value):
        nonlocal variable
        variable = value

    return {
        "class attribute": (lambda: Settings.leak, lambda value: setattr(Settings, "leak", value)),
        "dictionary": (lambda: table["leak"], lambda value: table.update(leak=value)),
        "list": (lambda: entries[0], lambda value: entries.__setitem__(0, value)),
        "object in a helper": (lambda: read_leak(options.inner), lambda value: setattr(options.inner, "leak", value)),
        "closure": (lambda: variable, assign),
    }


@pytest.mark.parametrize("place", places_for_a_number())
def test_a_python_value_that_changes_reaches_old_layers_new_layers_and_steppers(place):
    read, write = places_for_a_number()[place]
    write(0.1)
    layer, warned = layer_of(lambda x, r, state, unit: torch.lerp(state.h, torch.tanh(x[0] + r[0]), read()))
    stepper, x = recurra.Stepper(layer, 3), inputs(layer)
    assert_exact(layer, x)
    write(0.9)
    assert_near(stepper(x[:, 0]), assert_exact(layer, x)["output 0"][:, 0])
    assert_exact(recurra.Recurrent(layer.cell, 5, 6, batch_first=True), x)
    assert not warned and layer._trace_for(training=True).fusable


def test_a_value_that_keeps_changing_unfuses_the_cell_with_a_warning():
    leak = [0.1]
    layer = layer_of(lambda x, r, state, unit: torch.lerp(state.h, torch.tanh(x[0] + r[0]), leak[0]))[0]
    with pytest.warns(UserWarning, match="keeps changing"), recurra.use_backend("reference"):
        for leak[0] in (0.2, 0.3, 0.4, 0.5, 0.6):
            layer(inputs(layer, 1, 1))
    assert_follows_its_equation(layer)


@pytest.mark.parametrize("function", [torch.tanh, torch.sin], ids=["fused", "unfused"])
@torch.no_grad()
def test_an_update_that_works_in_place_changes_nothing_of_the_callers(function):
    layer = layer_of(lambda x, r, state, unit: state.h.mul_(0.5).add_(function(x[0] + r[0])))[0]
    plain = layer_of(lambda x, r, state, unit: state.h * 0.5 + function(x[0] + r[0]))[0]
    plain.load_state_dict(layer.state_dict())
    x, state = inputs(layer), torch.ones(1, 3, 6)
    assert_near(layer(x, state), plain(x, torch.ones(1, 3, 6)))
    assert (state == 1).all()


@torch.no_grad()
def test_a_whole_power_of_a_negative_number_has_its_sign():
    layer = layer_of(lambda x, r, state, unit: x[0] ** unit.power, recurrent=0, unit_params={"power": 0})[0]
    layer.power_l0.copy_(torch.tensor([-3, -2, 0, 0.5, 2, 3]))
    x = inputs(layer)
    expected = functional.linear(x, layer.weight_ih_l0, layer.bias_ih_l0).double() ** layer.power_l0
    torch.testing.assert_close(layer(x)[0], expected.float(), rtol=1e-3, atol=0, equal_nan=True)


@torch.no_grad()
def test_a_stepper_does_not_freeze_a_cells_branches_or_random_numbers():
    layer = layer_of(lambda x, r, state, unit: state.h + 1 if state.h.max() < 2 else state.h - 2)[0]
    stepper, x = recurra.Stepper(layer), inputs(layer, 1, 5)
    assert_near(torch.stack([stepper(step) for step in x.unbind(1)], 1), layer(x)[0])
    stepper = recurra.Stepper(layer_of(lambda x, r, state, unit: x[0] + torch.rand(x[0].shape))[0])
    assert not torch.equal(stepper(x[:, 0]), stepper(x[:, 0]))


def test_unit_parameters_and_the_state_start_at_their_declared_values():
    layer = recurra.Recurrent(Peephole, 5, 6, 2, bidirectional=True)
    assert torch.equal(layer.peep_o_l1_reverse, torch.full((6,), 0.3))
    state = layer(torch.randn(1, 2, 5), lengths=[0, 0])[1]
    assert (state.h.unique().tolist(), state.c.unique().tolist()) == ([0.25], [-0.5])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"update": lambda x, r, state, unit: (x[0], x[0])}, r"must return the tensors \(h\), got \(Tensor, Tensor\)"),
        ({"update": lambda x, r, state, unit: None}, r"must return the tensors \(h\), got \(NoneType\)"),
        ({"update": lambda x, r, state, unit: (0.0,)}, r"must return the tensors \(h\), got \(float\)"),
        ({"update": lambda x, r, state, unit: x[0], "inputs": 0}, "input_terms >= 1"),
        ({"update": lambda x, r, state, unit: x[0], "state": ("h", "c")}, "must map names to initial values"),
        ({"update": recurra.Cell.update}, "must define update"),
    ],
)
def test_a_faulty_cell_is_refused_when_the_layer_is_built(members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer_of(**members)
