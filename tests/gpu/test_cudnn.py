"""The route through PyTorch's own layers. Without a GPU their CPU code stands in for cuDNN."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import recurra
from recurra.ops import gpu_route
from tests.gpu.oracle import assert_agrees, error

pytestmark = [pytest.mark.usefixtures("unchecked"), pytest.mark.filterwarnings("error:recurra's", "error:RNN module")]
WIDE = 130


@pytest.fixture(autouse=True)
def acceptable(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: x.dtype != torch.bfloat16)


def routes():
    return {backend for (backend, _), obstacle in gpu_route._obstacles.items() if obstacle is None}


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (recurra.LSTM, {"bidirectional": True, "num_layers": 2}),
        (recurra.LSTM, {"proj_size": 5, "batch_first": True}),
        (recurra.GRU, {"bias": False}),
        (recurra.RNN, {}),
    ],
)
def test_wide_classic_layers_meet_the_contract_in_evaluation_mode(layer, options):
    setting = torch.backends.cudnn.rnn.fp32_precision
    assert_agrees(layer(3, WIDE, **options).eval(), [torch.randn(5, 2, 3)], backend=None)
    assert routes() == {"cudnn"} and torch.backends.cudnn.rnn.fp32_precision == setting


@pytest.mark.parametrize(
    ("width", "steps", "options", "call"),
    [(8, 2, {}, {}), (WIDE, 1, {}, {}), (WIDE, 2, {}, {"lengths": [1]}), (WIDE, 2, {"nonlinearity": "relu"}, {})],
    ids=["narrow", "one step", "lengths", "relu"],
)
@torch.no_grad()
def test_other_calls_go_to_triton(width, steps, options, call):
    recurra.RNN(3, width, **options)(torch.randn(steps, 1, 3), **call)
    assert routes() == {"triton"}


def twice(layer, x):
    y = layer(x)[0].square().sum()
    torch.autograd.grad(y, x, retain_graph=True)
    return y


def carried(layer, x):
    return layer(x[2:], layer(x[:2])[1])[0].sum()


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)[0].square().sum()


def second_order(layer, x):
    return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0].square().sum()


def in_place(layer, x):
    return layer(x)[0].mul_(2).sum()


@pytest.mark.parametrize("loss", [twice, carried, checkpointed, second_order, in_place])
def test_it_is_ordinary_pytorch(loss):
    layer, x = recurra.LSTM(3, WIDE), torch.randn(4, 2, 3, requires_grad=True)
    found = torch.autograd.grad(loss(layer, x), [x, layer.weight_hh_l0])
    expected = torch.autograd.grad(loss(layer.double(), x.double()), [x, layer.weight_hh_l0])
    assert routes() == {"cudnn"} and all(error(*pair) < 1e-4 for pair in zip(found, expected, strict=True))


def test_extreme_gates_are_safe_and_nan_stays_in_its_row():
    layer, x = recurra.LSTM(3, WIDE), torch.randn(4, 2, 3)
    layer.bias_ih_l0.data[::2] = torch.tensor([100, -100, 1e4, -1e4, -torch.inf]).repeat(2 * WIDE // 5)
    assert_agrees(layer, [x], backend=None)
    x[2, 0] = torch.nan
    assert layer(x)[0].isnan().any(2).tolist() == [[False, False]] * 2 + [[True, False]] * 2
