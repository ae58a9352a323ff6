"""The classic layers' route through PyTorch's own operators. Without a GPU their CPU code stands in for cuDNN."""

import warnings
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import recurra
from recurra.nn.classic import on_gpu
from recurra.ops import gpu_route
from tests.gpu.oracle import assert_agrees, error

pytestmark = [
    pytest.mark.usefixtures("device", "unchecked"),
    pytest.mark.filterwarnings("error:recurra's", "error:RNN module"),
]


@pytest.fixture(autouse=True)
def true_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def triton_ran():
    return bool(gpu_route._obstacles)


@pytest.mark.parametrize(
    ("layer", "options", "shape"),
    [
        (recurra.LSTM, {"bidirectional": True, "num_layers": 2, "dropout": 0.5}, (5, 2, 3)),
        (recurra.LSTM, {"proj_size": 5, "batch_first": True}, (5, 2, 3)),
        (recurra.GRU, {"bias": False}, (5, 3)),
        (recurra.RNN, {"nonlinearity": "relu"}, (1, 2, 3)),
    ],
)
def test_it_meets_the_contract_in_evaluation_mode(layer, options, shape):
    assert_agrees(layer(3, 8, **options).eval(), [torch.randn(shape)], backend=None)
    assert not triton_ran()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_plain_and_packed_calls_give_the_bits_of_torch_nn(device, gradients, autocast):
    theirs, x = torch.nn.GRU(3, 8, num_layers=2, dropout=0.3 * autocast), torch.randn(5, 2, 3)
    ours = recurra.GRU(3, 8, num_layers=2, dropout=theirs.dropout)
    ours.load_state_dict(theirs.state_dict())
    for input in (x, pack_padded_sequence(x, [5, 2])):
        with torch.set_grad_enabled(gradients), torch.autocast(device.type, enabled=autocast):
            found, expected = ((torch.manual_seed(0), layer(input))[1] for layer in (ours, theirs))
        torch.testing.assert_close((found[0].data, found[1]), (expected[0].data, expected[1]), rtol=0, atol=0)
    assert not triton_ran()


@pytest.mark.parametrize(
    ("copying", "flattens"),
    [(recurra.from_torch, True), (recurra.Stepper, True), (partial(recurra.Stepper, share_weights=True), False)],
)
def test_copied_weights_are_laid_out_for_it_and_shared_ones_stay(monkeypatch, copying, flattens):
    layer, flattened = recurra.GRU(3, 8), []
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda module: flattened.append(module))
    with warnings.catch_warnings(action="ignore"):  # Nothing was really laid out.
        copying(layer)
    assert bool(flattened) == flattens and not any(module is layer for module in flattened)


def test_cells_go_to_torch_nn():
    recurra.LSTMCell(3, 8)(torch.randn(2, 3))
    assert not triton_ran()


@pytest.mark.parametrize("batch_first", [False, True])
def test_lengths_are_packed_for_it(batch_first):
    layer = recurra.LSTM(3, 8, num_layers=2, proj_size=5, bidirectional=True, batch_first=batch_first).eval()
    x, lengths = torch.randn(4, 6, 3), [2, 5, 1, 5]
    for row, length in zip(x, lengths, strict=True):
        row[length:] = torch.nan

    def resumed(x, h, c):
        return layer.to(x.dtype)(x, (h, c), lengths=lengths)

    inputs = [x if batch_first else x.transpose(0, 1), torch.randn(4, 4, 5), torch.randn(4, 4, 8)]
    assert_agrees(layer, inputs[:1], backend=None, lengths=lengths)
    assert_agrees(resumed, inputs, backend=None)
    assert not triton_ran()


@pytest.mark.parametrize("call", [{"lengths": [0, 2]}, {"resets": [[False, True]] * 2}], ids=["no steps", "resets"])
@torch.no_grad()
def test_what_it_cannot_take_goes_to_triton(call):
    recurra.RNN(3, 8)(torch.randn(2, 2, 3), **call)
    assert triton_ran()


@torch.no_grad()
def test_too_many_steps_for_cudnn_go_to_triton(monkeypatch):
    monkeypatch.setattr(on_gpu, "MOST_CUDNN_STEPS", 2)
    layer = recurra.RNN(3, 8, batch_first=True)
    layer(torch.randn(3, 2, 3))
    assert not triton_ran()
    layer(torch.randn(2, 3, 3))
    assert triton_ran()


def test_wrong_weights_are_refused_before_the_operator_reads_them():
    layer = recurra.GRU(3, 8)
    layer.weight_hh_l0 = torch.nn.Parameter(torch.zeros(3, 8))
    with pytest.raises(ValueError, match="weight_hh must have shape"):
        layer(torch.randn(2, 1, 3), lengths=[1])


def test_a_wrong_state_gets_torch_nns_error():
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        recurra.GRU(3, 8)(torch.randn(2, 1, 3), torch.zeros(1, 2, 8))


def twice(layer, x):
    y = layer(x)[0].square().sum()
    torch.autograd.grad(y, x, retain_graph=True)
    return y


def carried(layer, x):
    return layer(x[2:], layer(x[:2])[1])[0].sum()


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)[0].square().sum()


def second_order(layer, x):
    y, (_, c) = layer(x[2:], layer(x[:2])[1])
    return torch.autograd.grad(y.square().sum() + c.sum(), x, create_graph=True)[0].square().sum()


def second_order_with_lengths(layer, x):
    y, (h, _) = layer(x, lengths=[2, 4])
    return torch.autograd.grad(y.square().sum() + h.sum(), x, create_graph=True)[0].square().sum()


def in_place(layer, x):
    return layer(x)[0].mul_(2).sum()


@pytest.mark.parametrize("loss", [twice, carried, checkpointed, second_order, second_order_with_lengths, in_place])
def test_it_is_ordinary_pytorch(loss):
    layer, x = recurra.LSTM(3, 8), torch.randn(4, 2, 3, requires_grad=True)
    found = torch.autograd.grad(loss(layer, x), [x, layer.weight_hh_l0])
    with torch.backends.cudnn.flags(enabled=False):
        expected = torch.autograd.grad(loss(layer.double(), x.double()), [x, layer.weight_hh_l0])
    assert not triton_ran() and all(error(*pair) < 1e-4 for pair in zip(found, expected, strict=True))


def test_extreme_gates_are_safe_and_nan_stays_in_its_row():
    layer, x = recurra.LSTM(3, 10), torch.randn(4, 2, 3)
    layer.bias_ih_l0.data[::2] = torch.tensor([100, -100, 1e4, -1e4, -torch.inf]).repeat(4)
    assert_agrees(layer, [x], backend=None)
    x[2, 0] = torch.nan
    assert layer(x)[0].isnan().any(2).tolist() == [[False, False]] * 2 + [[True, False]] * 2
