"""The contract's tolerances, and the comparison of a module's outputs, state and gradients with the oracle's."""

import copy
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.contract import oracle

# Relative L2 error against float64 on the same rounded inputs: of outputs, and of gradients.
TOLERANCES = {
    torch.float64: (1e-11, 1e-10),
    torch.float32: (1e-5, 1e-4),
    torch.bfloat16: (2e-2, 2e-2),
    torch.float16: (2e-2, 2e-2),
}
# On ill-conditioned input the bound is this many times the error of the oracle in the same dtype, up to a cap.
ILL_CONDITIONED, MOST_ILL_CONDITIONED = 4, 5
# A gradient can be nearly 0 because its terms cancel, as that of mLSTM's query does at the first step. Its rounding
# error is still that of the terms. So a gradient is taken to be no smaller than this share of a typical one.
SMALLEST_GRADIENT = 0.01


def error(found, expected, smallest=1e-30):
    """The relative L2 error. The expected root mean square counts as no less than `smallest`."""
    assert found.shape == expected.shape, f"shape {tuple(found.shape)}, expected {tuple(expected.shape)}"
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp(min=smallest * max(expected.numel(), 1) ** 0.5))


def errors_of(found, expected):
    """For each of the `results`."""
    sizes = [x.square().mean().sqrt() for name, x in expected.items() if name.startswith("gradient") and x.numel()]
    smallest = max(SMALLEST_GRADIENT * float(torch.stack(sizes).median()) if sizes else 0, 1e-30)
    return {n: error(found[n], x, smallest if n.startswith("gradient") else 1e-30) for n, x in expected.items()}


def assert_near(found, expected, tolerance=TOLERANCES[torch.float32][0]):
    """Each tensor of two like structures."""
    errors = [error(*pair) for pair in zip(tree_leaves(found), tree_leaves(expected), strict=True)]
    assert errors and all(value < tolerance for value in errors), errors


def assert_identical(found, expected):
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), rtol=0, atol=0, equal_nan=True)


def true_values(state):
    """The state's tensors, with each stabilised c and n as c·exp(m) and n·exp(m)."""
    if isinstance(state, torch.Tensor):
        return [state]
    if "m" not in getattr(state, "_fields", ()):
        return [tensor for part in state for tensor in true_values(part)]
    *output, c, n, m = state
    return [*output, *(x * m.double().exp().reshape(*m.shape, *[1] * (x.ndim - m.ndim)) for x in (c, n))]


def scalar(outputs):
    """A loss that weighs every element differently, by factors that each dtype holds exactly."""
    weights = [torch.arange(n, n + y.numel()).cos().mul(64).round().view(y.shape) / 64 for n, y in enumerate(outputs)]
    return sum((y.double() * weight).sum() for y, weight in zip(outputs, weights, strict=True))


def results(module, x, state=None, call=None, with_state=True, **padding):
    """By name: the outputs and the final state, and the gradients of the input, the first state and the weights."""
    x, state = tree_map(lambda t: t if t is None else t.detach().requires_grad_(t.is_floating_point()), (x, state))
    y, final = (module if call is None else call)(x, state, **padding)
    outputs = [y, *true_values(final)] if with_state else [y]
    sources = {"x": x} | {f"state {n}": t for n, t in enumerate([] if state is None else tree_leaves(state))}
    sources = {name: t for name, t in (sources | dict(module.named_parameters())).items() if t.requires_grad}
    gradients = torch.autograd.grad(scalar(outputs), list(sources.values()), materialize_grads=True)
    return {f"output {n}": output.detach() for n, output in enumerate(outputs)} | {
        f"gradient of {name}": gradient for name, gradient in zip(sources, gradients, strict=True)
    }


def in_float64(module, *arguments):
    widened = tree_map(lambda t: t.double() if t is not None and t.is_floating_point() else t, arguments)
    return copy.deepcopy(module).double(), *widened


def exact_results(module, x, state=None, **options):
    exact, x, state = in_float64(module, x, state)
    return results(exact, x, state, partial(oracle.run, exact), **options)


@torch.no_grad()
def assert_exact_inference(module, x, state=None, **padding):
    found, expected = module(x, state, **padding), oracle.run(*in_float64(module, x, state), **padding)
    assert_near(true_values(found), true_values(expected))


def assert_exact(module, x, state=None, call=None, autocast=False, ill_conditioned=False, **options):
    """`module`, or `call` in its place, agrees with the oracle. Returns its results."""

    def run(call):
        precision = torch.autocast(x.device.type, torch.bfloat16, enabled=autocast)
        return results(module, x, state, precision(call), **options)

    found, expected = run(module if call is None else call), exact_results(module, x, state, **options)
    tolerances = TOLERANCES[torch.bfloat16 if autocast else found["output 0"].dtype]
    errors, bounds = errors_of(found, expected), {name: tolerances[name.startswith("gradient")] for name in expected}
    if ill_conditioned and not all(errors[name] < bounds[name] for name in expected):
        # The yardstick shares no code with the library, so a fault cannot raise its own bound.
        for name, plain in errors_of(run(partial(_narrow_oracle, module)), expected).items():
            bounds[name] = min(max(bounds[name], ILL_CONDITIONED * plain), MOST_ILL_CONDITIONED * bounds[name])
    misses = {name: (value, bounds[name]) for name, value in errors.items() if not value < bounds[name]}
    assert not misses, misses
    return found


def _narrow_oracle(module, x, state, **padding):
    state = tree_map(lambda field: field.to(x.dtype), state) if state is not None and x.is_floating_point() else state
    return oracle.run(module, x, state, **padding)
