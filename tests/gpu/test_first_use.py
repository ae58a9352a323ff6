"""No kernel reaches a user before it has agreed with the reference, and one that cannot costs a single warning."""

import sys
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import recurra
from recurra import ops
from recurra.kernels import gpu
from recurra.kernels.arguments import ScanInputs
from recurra.nn.parts import Norm
from recurra.ops import first_use, gpu_route
from tests.gpu import cases
from tests.gpu.oracle import assert_agrees

pytestmark = pytest.mark.usefixtures("device", "unchecked", "without_cudnn")


@pytest.fixture
def trials(monkeypatch):
    """The signatures that have been checked."""
    checked, check = [], first_use.check
    monkeypatch.setattr(first_use, "check", lambda kernels, call: (checked.append(call), check(kernels, call)))
    return checked


def mlstm_inputs(steps=3):
    return [torch.randn(1, steps, 1, *width) for width in [(4,), (4,), (3,), (), ()]]


def assert_falls_back(cause, function, *calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for inputs in calls:
            assert_agrees(function, inputs, backend=None)
    assert len(caught) == 1 and cause in str(caught[0].message), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps", [1, 2])
def test_sound_kernels_pass(dtype, steps, trials):
    padding = {"lengths": [steps], "resets": torch.zeros(1, steps, dtype=torch.bool)}
    own = recurra.Recurrent(cases.EveryPrimitive, 3, 4, batch_first=True, gradient_clip=1.0, dtype=dtype)
    for layer in (own, recurra.mLSTM(3, 4, batch_first=True, dtype=dtype, forget_gate=["exp", "sigmoid"][steps - 1])):
        x = torch.randn(1, steps, 3, dtype=dtype)
        with recurra.use_backend("reference"):
            state = layer(x)[1]
        layer(x, state, **padding)
    assert [call.operation for call in trials] == ["scan", "mlstm", "pointwise"]
    assert not any(gpu_route._obstacles.values())


def test_a_new_batch_or_length_is_not_checked_again_but_a_new_width_is(trials):
    with torch.no_grad():
        for width, steps, batch in [(4, 2, 1), (4, 3, 5), (6, 2, 1)]:
            recurra.RNN(3, width)(torch.randn(steps, batch, 3))
    assert len(trials) == 2


def test_the_check_leaves_no_trace():
    layer, x = recurra.RNN(3, 4), torch.randn(2, 1, 3, requires_grad=True)
    random_state = torch.get_rng_state()
    with torch.autocast(x.device.type, torch.bfloat16):
        y = checkpoint(layer, x, use_reentrant=False)[0]
    y.sum().backward()
    with torch.inference_mode():
        layer(x)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(gpu_route._obstacles.values()) == [None, None]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_is_checked_too(dynamic, trials):
    def both(x, r, *inputs):
        return ops.slstm(x, r)[0].sum() + ops.mlstm(*inputs)[0].sum()

    inputs = [torch.randn(2, 3, 2, 4, 5), torch.randn(2, 5, 4, 5), *mlstm_inputs()]
    torch.set_default_device(None)  # Dynamo cannot trace `Tensor.unflatten` under one.
    found = torch.compile(both, fullgraph=True, dynamic=dynamic, backend="eager")(*inputs)
    assert [call.operation for call in trials] == ["scan", "mlstm"]
    torch.testing.assert_close(found, both(*(x.double() for x in inputs)).float())


def test_a_slightly_wrong_output_is_caught(monkeypatch):
    from recurra.kernels.gpu import mlstm

    def forward(*arguments, sound=mlstm.forward):
        (h, *state), tape = sound(*arguments)
        h[-1, -1] *= 1.01
        return (h, *state), tape

    monkeypatch.setattr(mlstm, "forward", forward)
    assert_falls_back("output 0 differs", ops.mlstm, mlstm_inputs(3), mlstm_inputs(5))


@pytest.mark.parametrize(
    ("factors", "cause"), [([2.0], "in a large batch, output 0 differs"), ([1.0, 1 + 1e-6], "two runs")]
)
def test_a_fault_that_needs_a_large_grid_is_caught(monkeypatch, factors, cause):
    from recurra.kernels.gpu import norm

    def forward(*arguments, sound=norm.forward):
        (y,), tape = sound(*arguments)
        return (y * factors.pop(0) if len(y) > 3 else y,), tape

    factors = list(factors)
    monkeypatch.setattr(first_use, "MOST_COPIES", 2)
    monkeypatch.setattr(norm, "forward", forward)
    layer = Norm(4)
    assert_falls_back(cause, lambda x: (layer(x), ()), [torch.randn(2, 4)])


def test_sound_kernels_of_a_block_pass_in_a_large_batch(monkeypatch, trials):
    monkeypatch.setattr(first_use, "MOST_COPIES", max(2, first_use.MOST_COPIES))
    network = recurra.xLSTM(4, 1, num_heads=1, inner_dim=8)
    network(torch.randn(1, 1, 4), network.initial_state(1), lengths=[1], resets=torch.zeros(1, 1, dtype=torch.bool))
    assert {call.operation for call in trials} == {"norm", "causal_conv", "query_key_value", "mlstm", "pointwise"}
    assert not any(gpu_route._obstacles.values())


def test_a_wrong_gradient_is_caught(monkeypatch):
    from recurra.kernels.gpu import scan

    def backward(*arguments, sound=scan.backward):
        gradients = ScanInputs.from_flat(sound(*arguments))
        return gradients._replace(recurrent_weight=gradients.recurrent_weight.mT).flat()

    monkeypatch.setattr(scan, "backward", backward)
    assert_falls_back("gradient 3 differs", recurra.RNN(3, 4), [torch.randn(2, 1, 3)])


@pytest.fixture
def tf32_allowed():
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    yield
    settings.fp32_precision = before


def test_rounding_that_the_user_has_allowed_is_no_fault(monkeypatch, tf32_allowed):
    linear = torch.nn.functional.linear

    def rounded(x, *weights):
        return linear(x.half().float() if x.dtype == torch.float32 else x, *weights)

    monkeypatch.setattr(torch.nn.functional, "linear", rounded)
    recurra.RNN(3, 4)(torch.randn(2, 1, 3))
    assert list(gpu_route._obstacles.values()) == [None]


def fail_launches(monkeypatch, error):
    from recurra.kernels.gpu import scan_kernels

    def run(*_, **__):
        raise error

    monkeypatch.setattr(scan_kernels.forward, "run", run)


def test_a_card_that_is_too_small(monkeypatch):
    from triton import OutOfResources

    fail_launches(monkeypatch, OutOfResources(67584, 49152, "shared memory"))
    assert_falls_back("shared memory", recurra.GRU(3, 4), [torch.randn(2, 1, 3)], [torch.randn(1, 1, 3)])


def test_a_kernel_that_does_not_compile_raises_only_when_asked_for(monkeypatch):
    fail_launches(monkeypatch, RuntimeError("Failed to find C compiler"))
    layer, x = recurra.GRU(3, 4), torch.randn(2, 1, 3)
    assert_falls_back("C compiler", layer, [x])
    with recurra.use_backend("triton"), pytest.raises(RuntimeError, match=r"unusable here.*C compiler"):
        layer(x)


def test_running_out_of_memory_is_no_verdict(monkeypatch):
    fail_launches(monkeypatch, torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        recurra.GRU(3, 4)(torch.randn(2, 1, 3))
    assert not gpu_route._obstacles


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in ("operations", "causal_conv"):
        monkeypatch.delattr(gpu, name, raising=False)
        monkeypatch.delitem(sys.modules, f"{gpu.__name__}.{name}", raising=False)
    assert_falls_back("triton", recurra.xLSTM(8, 2, slstm_at=[1], num_heads=2), [torch.randn(2, 3, 8)])
