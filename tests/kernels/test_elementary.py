"""The CPU's vector exp, tanh and the rest, from 0 to infinity."""

from math import inf, nan

import pytest
import torch
from torch.nn import functional

from recurra.kernels.traced import trace_map
from recurra.ops.layers import pointwise

FUNCTIONS = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, functional.logsigmoid]
FUNCTIONS += [torch.erf, torch.sqrt]
SMALLEST = 2 * torch.finfo(torch.float32).tiny


def chosen(x, index):
    """One kernel serves all the functions."""
    y = x
    for number, function in enumerate(FUNCTIONS):
        y = torch.where(index == number, function(x), y)
    return y


def on_lanes(function, x):
    return pointwise(trace_map(chosen, 2), x, torch.full_like(x, FUNCTIONS.index(function)))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_within_a_few_units_of_rounding(function):
    sizes = [torch.logspace(-37, 38, 3001), torch.linspace(0, 88, 20001), torch.linspace(0, 2, 5001)]
    x = torch.cat([*sizes, 1 - torch.logspace(-7, -1, 99), torch.tensor([89, 100, inf, nan])])
    x = torch.cat([x, -x])
    expected = function(x.double()).float()
    torch.testing.assert_close(on_lanes(function, x), expected, rtol=5e-7, atol=SMALLEST, equal_nan=True)


def test_denormal_results_are_flushed_so_that_they_cannot_slow_later_steps():
    x = torch.tensor([-87.5, -88.0, -95.0])
    assert torch.exp(x).all() and not on_lanes(torch.exp, x).any()
    assert torch.exp(x).all(), "the thread's own mode must come back"
