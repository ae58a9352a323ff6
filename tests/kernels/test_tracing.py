"""A traced program, evaluated step by step in float64, is the function and its gradient."""

import operator

import pytest
import torch
from torch.nn import functional as F

from recurra.kernels.lowering import Unfusable
from recurra.kernels.tracing import trace

PRIMITIVES = {
    "logsigmoid": F.logsigmoid,
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    **{name: lambda x, y, name=name: getattr(operator, name)(x, y).double() for name in ("lt", "le", "eq")},
}


def in_place(x, y):
    z = x.clone().mul_(y).add_(1, alpha=2)
    z.detach().clamp_(min=0.5)
    z += y
    return z.sigmoid_()


ACTIVATIONS = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu"
FUNCTIONS = "abs ceil erf exp exp2 expm1 floor neg sigmoid sign square tanh"
POSITIVE = "log log1p log2 reciprocal rsqrt sqrt"
BINARY = "add div logaddexp maximum minimum mul sub"
POINTWISE = {
    **{n: lambda x, y, n=n: getattr(F, n)(x) for n in [*ACTIVATIONS.split(), "softplus", "softsign"]},
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in FUNCTIONS.split()},
    **{name: lambda x, y, name=name: getattr(torch, name)(x.abs() + 0.1) for name in POSITIVE.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    "tanh gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "sharp softplus": lambda x, y: F.softplus(x, beta=30),
    "threshold": lambda x, y: F.threshold(x, 0.5, -1),
    "relu in place": lambda x, y: F.relu(x + y, inplace=True),
    "powers": lambda x, y: x**3 + x**0 + y.abs() ** 1.5 + (1 + y * y) ** -2,
    "any power": lambda x, y: (x.abs() + 0.1) ** 0.3,
    "power of a number": lambda x, y: 0.9**x,
    "power of a tensor": lambda x, y: torch.sigmoid(x) ** (8 * torch.sigmoid(y)),
    "whole power of any sign": lambda x, y: (x + 0.1) ** (y / 2).floor().detach(),
    "logit": lambda x, y: torch.logit(torch.sigmoid(x / 4)),
    "clamp": lambda x, y: x.clamp(-1, 0.5) + x.clamp(min=y) + x.clamp_max(y) + y.clamp_min(0),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3) + torch.lerp(x, y, x.sigmoid()),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2) + torch.addcdiv(x, x, 1 + y * y),
    "masks": lambda x, y: torch.where((x > 0) & ~(y >= 1) | (x == y), x, 2.0) + (x != 0) * y + (x < y).to(x.dtype),
    "masked_fill": lambda x, y: x.masked_fill(y < 0, 3),
    "constants": lambda x, y: 1 - x / 3 + torch.ones_like(x) * torch.tensor(2.0) + 2 / (y.exp() + torch.zeros_like(y)),
    "detach": lambda x, y: x * y.detach() + ((x > 0).to(x.dtype) - x).detach() + x,
    "in place": in_place,
    "same shape": lambda x, y: x.contiguous().view_as(y).reshape(y.shape) * y.expand_as(x).type_as(x),
    "dropout off": lambda x, y: F.dropout(x, 0.5, training=False),
    "nan_to_num": lambda x, y: torch.nan_to_num(x * y),
}


def evaluate(program, inputs):
    def apply(name, *operands):
        return (PRIMITIVES.get(name) or getattr(torch, name))(*operands)

    return program.evaluate(inputs, lambda number: torch.full_like(inputs[0], number), apply)


@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_function_and_its_gradient(name):
    function = POINTWISE[name]
    forward, backward = trace(lambda values: [function(*values)], 2)
    x, y, incoming = 3 * torch.randn(3, 200, dtype=torch.float64)
    x[:4], y[:4] = torch.tensor([0, 1, -1, 0.5]), torch.tensor([1, 1, 2, -3])  # Corners and ties.
    expected = function(x.requires_grad_(), y.requires_grad_())
    gradients = torch.autograd.grad(expected, (x, y), incoming, materialize_grads=True)
    found = [*evaluate(forward, [x, y]), *evaluate(backward, [x, y, incoming])]
    torch.testing.assert_close(found, [expected, *gradients], rtol=1e-6, atol=1e-7)


OUTSIDE = torch.ones(())
NOT_POINTWISE = {
    "mean": lambda x: x - x.mean(),
    "flip": lambda x: x.flip(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "first unit": lambda x: x * x[:, :1],
    "written slice": lambda x: (x[:, 0].zero_(), x)[1],
    "transposed": lambda x: x.T.reshape(x.shape),
    "width": lambda x: x * x.shape[-1],
    "gradient mode": lambda x: x * (2 if torch.is_grad_enabled() else 3),
    "item": lambda x: x * x.max().item(),
    "list": lambda x: x * x.tolist()[0][0],
    "dropout": lambda x: F.dropout(x, 0.5),
    "noise": lambda x: x + torch.randn_like(x),
    "uniform noise": lambda x: x * torch.empty_like(x).uniform_(),
    "outside tensor": lambda x: x * OUTSIDE,
    "rounded to 16 bits": lambda x: x.half().float(),
    "rounded to integers": lambda x: x.long().float(),
}


@pytest.mark.parametrize("name", NOT_POINTWISE)
def test_anything_else_is_refused(name):
    with pytest.raises(Unfusable):
        trace(lambda values: [NOT_POINTWISE[name](values[0])], 1)


def test_the_callers_modes_and_random_numbers_stay_out_of_it():
    def function(values):
        return [torch.tanh(values[0]) * values[1]]

    expected, random_state = trace(function, 2), torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        assert trace(function, 2) == expected
    assert torch.equal(torch.get_rng_state(), random_state)


def test_equal_steps_are_taken_once_and_unused_ones_never():
    forward, _ = trace(lambda values: [(values[0].exp(), values[0].tanh() * values[0].tanh())[1]], 1)
    assert [step[0] for step in forward.steps] == ["tanh", "mul"]
