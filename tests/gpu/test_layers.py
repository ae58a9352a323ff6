"""The Triton kernels around the recurrences, over several ragged tiles and runs of rows."""

import pytest
import torch

import recurra
from recurra.equations import gating
from recurra.kernels.traced import trace_map
from recurra.ops import layers
from tests.gpu.oracle import error

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])]


def assert_like_reference(function, dtype, sequences, weights):
    """With sequences in `dtype` and weights in float32, as under autocast."""

    def results(backend, tensors):
        tensors = [x.detach().requires_grad_() for x in tensors]
        with recurra.use_backend(backend):
            outputs = function(*tensors)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        incoming = [torch.arange(y.numel()).cos().bfloat16().to(y.dtype).view(y.shape) for y in outputs]
        return outputs, torch.autograd.grad(outputs, tensors, incoming)

    tensors = [*(x.to(dtype) for x in sequences), *weights]
    found, expected = results("triton", tensors), results("reference", [x.double() for x in tensors])
    assert found[0][0].dtype == dtype and "Differentiable" in found[0][0].grad_fn.name()
    for ours, exact, bound in zip(
        found, expected, (1e-5, 1e-4) if dtype == torch.float32 else (2e-2, 2e-2), strict=True
    ):
        errors = [error(*pair) for pair in zip(ours, exact, strict=True)]
        assert all(value < bound for value in errors), errors


@pytest.mark.parametrize(("groups", "width", "centre", "bias"), [(1, 300, True, False), (3, 70, False, True)])
def test_norm(dtype, groups, width, centre, bias):
    def norm(x, weight, bias=None):
        return layers.norm(x, weight, bias, groups, centre, 1e-3)

    x = torch.randn(19, 2, groups * width).transpose(0, 1) + 3
    assert_like_reference(norm, dtype, [x], torch.randn(1 + bias, groups * width))


def test_pointwise_with_a_unit_parameter(dtype):
    traced = trace_map(gating.gated_with_skip, 3, unit_params=1)
    assert_like_reference(lambda *x: layers.pointwise(traced, *x), dtype, torch.randn(3, 19, 260), [torch.randn(260)])


def test_pointwise_with_a_constant(dtype):
    traced = trace_map(gating.soft_cap, 1, constants=(1.5,))
    assert_like_reference(lambda x: layers.pointwise(traced, x), dtype, [torch.randn(2, 35, 6)], [])


@pytest.mark.parametrize(("steps", "taps"), [(21, 4), (2, 5), (1, 2)])
@pytest.mark.parametrize("padded", [False, True])
def test_causal_conv(dtype, steps, taps, padded):
    lengths = torch.tensor([steps, 0, steps // 2, steps]) if padded else None
    resets = (torch.arange(4 * steps).view(4, steps) % 5 == 3) if padded else None

    def convolve(x, weight, bias, history):
        return layers.causal_conv(x, weight, bias, history, lengths, resets)

    weights = [torch.randn(70, taps), torch.randn(70), torch.randn(4, taps - 1, 70)]
    assert_like_reference(convolve, dtype, [torch.randn(4, steps, 70)], weights)


def test_query_key_value(dtype):
    def project(convolved, x, q, k, v, *gates):
        return layers.query_key_value(convolved, x, (q, k, v), *gates)

    weights = [*torch.randn(3, 18, 4, 4), torch.randn(6, 3 * 72) / 8, torch.randn(6)]
    assert_like_reference(project, dtype, torch.randn(2, 3, 50, 72), weights)
