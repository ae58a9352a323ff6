"""The fused operations around the recurrences, against `torch.nn.functional` in float64."""

from math import nan

import pytest
import torch
from torch.nn import functional

from recurra.equations import gating
from recurra.kernels.traced import trace_map
from recurra.ops import layers
from tests.contract.precision import assert_near, scalar

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(autouse=True, params=[1, 3], ids="{} threads".format)
def threads(request, set_threads):
    set_threads(request.param)


def assert_agrees(fused, plain, *tensors):
    runs = []
    for function, dtype in [(fused, torch.float32), (plain, torch.float64)]:
        inputs = [x.detach().to(dtype).requires_grad_() for x in tensors]
        y = function(*inputs)
        outputs = list(y) if isinstance(y, tuple) else [y]
        runs.append((outputs, torch.autograd.grad(scalar(outputs), inputs, materialize_grads=True)))
    assert_near(runs[0][0], runs[1][0], 1e-5)
    assert_near(runs[0][1], runs[1][1], 1e-4)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (1, 300, 517), (12, 33, 70), (13, 70, 3), (13, 3, 17), (131, 530, 67), (300, 20, 700), (29, 1100, 270)],
)
def test_linear(rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    assert_agrees(layers.linear, functional.linear, x, weight, bias)
    assert_agrees(layers.linear, functional.linear, x[0], weight.T.contiguous().T)


@pytest.mark.parametrize("lengths", [[0, 0, 0], [2, 0, 1], [90, 7, 0, 150, 149]])
def test_linear_skips_padding(lengths):
    real = torch.arange(max(*lengths, 1)) < torch.tensor(lengths)[:, None]
    x = torch.randn(*real.shape, 40).masked_fill(~real[..., None], nan)
    assert_agrees(
        lambda *tensors: layers.linear(*tensors, lengths=torch.tensor(lengths)),
        lambda x, *weights: functional.linear(x.nan_to_num(), *weights) * real[..., None],
        *(x, torch.randn(50, 40), torch.randn(50)),
    )


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (301, 217)])
def test_float32_rows_times_bfloat16_weights(backend, rows, inputs, outputs):
    if backend != "cpu":
        pytest.skip("only the CPU's kernel takes both, for `Stepper`")
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    assert_near(layers.linear(x, weight, bias), functional.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("shape", [(1, 4, 4), (37, 4, 4), (3, 10, 5), (2, 1, 1), (4, 96, 48)])
@pytest.mark.parametrize("rows", [1, 90])
def test_block_linear(shape, rows):
    tensors = torch.randn(2, rows, shape[0] * shape[2]), torch.randn(shape), torch.randn(shape[0] * shape[1])
    assert_agrees(layers.block_linear, lambda x, w, b: functional.linear(x, torch.block_diag(*w), b), *tensors)


@pytest.mark.parametrize(("groups", "width"), [(1, 3), (3, 17), (2, 256)])
@pytest.mark.parametrize("centre", [True, False])
def test_norm(groups, width, centre):
    def plain(x, weight, bias):
        function = functional.layer_norm if centre else functional.rms_norm
        return function(x.view(2, 50, groups, width), (width,), eps=1e-3).flatten(2) * weight + bias

    tensors = torch.randn(2, 50, groups * width) + 5, *torch.randn(2, groups * width)
    assert_agrees(lambda *tensors: layers.norm(*tensors, groups, centre, 1e-3), plain, *tensors)


@pytest.mark.parametrize(("batch", "steps", "width"), [(1, 1, 1), (2, 2, 19), (1, 150, 70), (4, 60, 33)])
@pytest.mark.parametrize("taps", [1, 4, 7])
def test_causal_conv(batch, steps, width, taps):
    def plain(x, weight, bias, history):
        inputs = torch.cat([history, x], 1)
        y = functional.conv1d(inputs.mT, weight[:, None], bias, groups=width).mT
        return functional.silu(y), inputs[:, steps:]

    tensors = map(torch.randn, [(batch, steps, width), (width, taps), (width,), (batch, taps - 1, width)])
    assert_agrees(lambda *tensors: layers.causal_conv(*tensors, None, None), plain, *tensors)


@pytest.mark.parametrize("activation", gating.ACTIVATIONS)
def test_gated_activations(activation):
    function = {"relu^2": lambda x: x.relu() ** 2}.get(activation) or getattr(functional, activation)
    traced = trace_map(gating.gated, 2, constants=(activation,))
    assert_agrees(lambda *x: layers.pointwise(traced, *x), lambda a, b: function(a) * b, *3 * torch.randn(2, 150, 117))


def test_the_gradient_of_a_unit_parameter_sums_over_rows():
    traced = trace_map(gating.gated_with_skip, 3, unit_params=1)
    assert_agrees(
        lambda *tensors: layers.pointwise(traced, *tensors),
        lambda gate, x, skipped, weight: functional.silu(gate) * (x + weight * skipped),
        *(*torch.randn(3, 2, 75, 117), torch.randn(117)),
    )
