"""What only a card can show: grids of many programs, arrays past 2³¹ elements, and races."""

from functools import partial

import pytest
import torch

import recurra
from recurra import ops
from tests.gpu.oracle import assert_agrees, error, results

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("error:recurra's"),
]
normal = partial(torch.randn, dtype=torch.bfloat16)


def mlstm_inputs(batch, steps):
    q, k, v, i, f = (normal(batch, steps, 2, *width) for width in [(128,), (128,), (256,), (), ()])
    return [q, k, v, i, f + 4]


def slstm_inputs(batch, steps, width):
    return [normal(batch, steps, 2, 4, width), normal(2, width, 4, width) * 0.5 * width**-0.5]


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB on the card")


@pytest.mark.parametrize(
    ("function", "make_inputs"),
    [
        (ops.mlstm, partial(mlstm_inputs, 70, 1000)),
        (ops.slstm, partial(slstm_inputs, 2100, 40, 64)),
        (ops.slstm, partial(slstm_inputs, 300, 200, 192)),
    ],
    ids=["mlstm", "whole heads", "shared heads in waves"],
)
def test_a_large_grid_is_right_and_gives_the_same_bits_each_time(function, make_inputs):
    inputs = make_inputs()
    batch, steps = inputs[0].shape[:2]
    padding = {"lengths": torch.randint(steps + 1, (batch,)), "resets": torch.rand(batch, steps) < 2 / steps}
    assert_agrees(function, inputs, **padding)
    first = results(function, inputs, "triton", **padding)
    for _ in range(10):
        torch.testing.assert_close(results(function, inputs, "triton", **padding), first, rtol=0, atol=0)


def assert_last_rows_are_as_if_alone(function, sequences, weights=()):
    """The last rows lie past 2³¹ elements. A call on them alone has no such offsets."""

    def last_rows(sequences):
        sequences = [x.detach().requires_grad_() for x in sequences]
        y = function(*sequences, *weights)[0]
        return [x[-2:].clone() for x in (y.detach(), *torch.autograd.grad(y, sequences, y.detach()))]

    found, expected = last_rows(sequences), last_rows([x[-2:] for x in sequences])
    errors = [error(ours, alone.double()) for ours, alone in zip(found, expected, strict=True)]
    assert all(value < 1e-2 for value in errors), errors


def test_mlstm_past_two_billion_elements():
    needs_memory(48)
    inputs = mlstm_inputs(1030, 4096)
    assert inputs[2][:-2].numel() > 2**31
    assert_last_rows_are_as_if_alone(ops.mlstm, inputs)


@pytest.mark.parametrize(("width", "batch"), [(64, 16400), (192, 5470)])
def test_the_scan_past_two_billion_elements(width, batch):
    needs_memory(40)
    x, r = slstm_inputs(batch, 256, width)
    assert x[:-2].numel() > 2**31
    assert_last_rows_are_as_if_alone(ops.slstm, [x], [r])


def test_the_parts_of_a_block_past_two_billion_elements():
    needs_memory(48)
    mixer = recurra.xLSTM(128, 1, num_heads=2).bfloat16().blocks[0].mixer
    x = normal(8200, 1024, 256)
    assert x[:-2].numel() > 2**31
    assert_last_rows_are_as_if_alone(lambda x: mixer.conv(x, None, None, None), [x])
    assert_last_rows_are_as_if_alone(lambda x: [recurra.ops.layers.pointwise(mixer._silu, mixer.head_norm(x))], [x])
    assert_last_rows_are_as_if_alone(lambda x: mixer._project(x, x)[1:], [x])


@torch.no_grad()
def test_more_steps_than_cudnn_takes():
    layer, x = recurra.GRU(4, 8), torch.randn(70_000, 2, 4)
    first, state = layer(x[:35_000])
    assert error(layer(x)[0], torch.cat([first, layer(x[35_000:], state)[0]]).double()) < 1e-3
