"""What is particular to the Triton kernels: their tiles, launch plans and formulas. `tests/contract` has the rest."""

from math import inf, nan

import pytest
import torch
from torch.nn import functional

import recurra
from recurra import ops
from recurra.kernels.arguments import ScanInputs, ScanOptions
from recurra.ops.recurrences import scan, trace_cell
from tests.gpu import cases
from tests.gpu.oracle import assert_agrees, error, results

pytestmark = pytest.mark.usefixtures("device")


def padding(batch, steps):
    resets = torch.rand(batch, steps) < 2 / steps
    return {"lengths": [(steps - 2 * row) % (steps + 1) for row in range(batch)], "resets": resets}


@pytest.mark.parametrize(
    ("cell", "width", "heads", "dtype"),
    [
        (cases.SLSTM, 20, 2, torch.float32),
        (cases.SLSTM, 66, 2, torch.float32),
        (cases.GRU, 140, 1, torch.float16),
        (cases.EveryPrimitive, 5, 2, torch.float32),
        (cases.EveryPrimitive, 130, 1, torch.float32),
        (cases.Unmixed, 130, 1, torch.float32),
    ],
    ids=["whole", "shared", "shared in two parts", "own cell", "own cell shared", "no weights"],
)
def test_each_plan_of_the_scan(cell, width, heads, dtype):
    options = {"batch_first": True, "bidirectional": True, "num_heads": heads, "gradient_clip": 0.2, "dtype": dtype}
    layer = recurra.Recurrent(cell, 3, width * heads, **options)
    # The interpreter takes seconds for each step of a wide head.
    batch, steps = (17, 4) if width < 64 or torch.cuda.is_available() else (2, 2)
    assert_agrees(layer, [torch.randn(batch, steps, 3, dtype=dtype)], **padding(batch, steps))


def test_rounding_does_not_cross_relus_corner():
    layer = recurra.RNN(8, 64, nonlinearity="relu", dtype=torch.bfloat16)
    assert_agrees(layer, [torch.randn(6, 16, 8, dtype=torch.bfloat16)])


@pytest.mark.parametrize("function", [torch.tanh, torch.expm1, torch.log1p, torch.sigmoid, functional.logsigmoid])
def test_formulas_are_accurate_from_zero_to_infinity(function):
    class Apply(recurra.Cell):
        input_terms = 1
        update = staticmethod(lambda x, r, state, unit: (function(x[0]),))

    magnitudes = torch.cat([torch.logspace(-20, 1, 120), torch.linspace(0, 1, 60), torch.tensor([1e4, inf, nan])])
    x = torch.cat([magnitudes, -magnitudes])[None, None]
    with recurra.use_backend("triton"):
        y = scan(ScanOptions(trace_cell(Apply)), ScanInputs(x))[0]
    torch.testing.assert_close(y, function(x.double()).float(), rtol=2e-6, atol=0, equal_nan=True)


def mlstm_inputs(batch, steps, keys, values, dtype=torch.float32):
    q, k, v, i, f = (torch.randn(batch, steps, 2, *width) for width in [(keys,), (keys,), (values,), (), ()])
    return [x.to(dtype) for x in (q, k, v, i, f + 4)]


def resumed(q, k, v, i, f, c, n, m, **options):
    return ops.mlstm(q, k, v, i, f, (c, n, m), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_mlstm_over_several_ragged_tiles(dtype):
    state = [torch.randn(2, 2, 70, 66), torch.randn(2, 2, 70), torch.rand(2, 2)]
    assert_agrees(resumed, mlstm_inputs(2, 70, 70, 66, dtype) + state, **padding(2, 70))


def test_mlstm_in_an_h100s_long_chunks(monkeypatch, device):
    from recurra.kernels.gpu import mlstm, mlstm_tiling

    if device.type == "cpu":  # The interpreter has no limit on shared memory, so it can show float32's precision.
        monkeypatch.setattr(mlstm, "choose_tiling", lambda *_: mlstm_tiling.LARGE)
    inputs = mlstm_inputs(1, 300, 70, 130, torch.float32 if device.type == "cpu" else torch.bfloat16)
    resets = torch.zeros(1, 300, dtype=torch.bool)
    resets[0, [5, 290]] = True
    inputs[4][0, 20] = -1e4
    assert_agrees(ops.mlstm, inputs, lengths=[295], resets=resets)


def test_mlstm_step_over_several_ragged_tiles():
    inputs = [*mlstm_inputs(3, 1, 70, 66), torch.randn(3, 2, 70, 66), torch.randn(3, 2, 70), torch.rand(3, 2)]
    options = {"lengths": [1, 0, 1], "resets": torch.tensor([[False], [True], [True]])}
    with recurra.use_backend("triton"):
        h, state = resumed(*inputs, **options)
    exact_h, exact_state = resumed(*(x.double() for x in inputs), **options)
    assert all(error(*pair) < 1e-5 for pair in zip([h, *state], [exact_h, *exact_state], strict=True))


def test_float16_mlstm_holds_memories_beyond_its_range():
    q, k, v, i, f = mlstm_inputs(1, 70, 4, 4, torch.float16)
    assert_agrees(ops.mlstm, [q.abs(), k.abs() * 300, v.abs() * 300, i.float(), f.float() + 10])


@pytest.mark.parametrize("spoiled", range(5), ids=list("qkvif"))
def test_nan_stays_out_of_other_documents_gradients(spoiled):
    inputs, resets = mlstm_inputs(1, 90, 4, 4), torch.zeros(1, 90, dtype=torch.bool)
    resets[0, [20, 80]] = True
    _, clean = results(ops.mlstm, inputs, "triton", resets=resets)
    inputs[spoiled][0, 30] = nan
    _, gradients = results(ops.mlstm, inputs, "triton", resets=resets)
    for found, expected in zip(gradients, clean, strict=True):
        assert found[0, 30].isnan().all()
        for others in (slice(20), slice(80, None)):
            torch.testing.assert_close(found[0, others], expected[0, others])
