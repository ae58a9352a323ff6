"""Run a function on the kernels and, in float64, on the reference."""

import copy

import torch

import recurra
from recurra.nn.state import state_tensors


def error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-30))


def results(function, inputs, backend, **options):
    """The outputs with the state's fields, and the gradients of the inputs and of any parameters."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    with recurra.use_backend(backend):
        y, state = function(*inputs, **options)
    outputs = [y, *state_tensors(state)]
    used = outputs[:3]  # The fourth is a stabiliser.
    incoming = [torch.arange(x.numel()).cos().bfloat16().to(x.dtype).view(x.shape) for x in used]
    weights = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    return outputs, torch.autograd.grad(used, [*inputs, *weights], incoming)


def assert_agrees(function, inputs, backend="triton", **options):
    """Within the contract's precision."""
    exact = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    expected = results(exact, [x.double() for x in inputs], "reference", **options)
    bounds = (1e-5, 1e-4) if inputs[0].dtype == torch.float32 else (2e-2, 2e-2)
    for found, wanted, bound in zip(results(function, inputs, backend, **options), expected, bounds, strict=True):
        errors = [error(*pair) for pair in zip(found, wanted, strict=True)]
        assert all(value < bound for value in errors), errors
