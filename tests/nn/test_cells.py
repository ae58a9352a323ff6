"""The four cells against the row-vector equations in NumPy, and against their layers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import recurra
from tests.contract.precision import assert_identical, assert_near, scalar, true_values

pytestmark = pytest.mark.usefixtures("backend")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gate(w, name, x, h):
    return x @ w[f"W_i{name}"] + w[f"b_i{name}"] + h @ w[f"W_h{name}"] + w[f"b_h{name}"]


def rnn(w, x, h):
    return (np.tanh(gate(w, "h", x, h)),)


def gru(w, x, h):
    r, z = sigmoid(gate(w, "r", x, h)), sigmoid(gate(w, "z", x, h))
    n = np.tanh(x @ w["W_in"] + w["b_in"] + r * (h @ w["W_hn"] + w["b_hn"]))
    return ((1 - z) * n + z * h,)


def lstm(w, x, h, c):
    i, f, g, o = (gate(w, name, x, h) for name in "ifgo")
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def xlstm(w, x, h, c, n):
    """With no stabiliser."""
    z, i, f, o = (x @ w[f"W{name}"] + h @ w[f"R{name}"] + w[f"b{name}"] for name in "zifo")
    c, n = np.exp(f) * c + np.exp(i) * np.tanh(z), np.exp(f) * n + np.exp(i)
    return sigmoid(o) * c / n, c, n


CLASSIC = ("W_i", "W_h", "b_i", "b_h")
# The equation, how many fields it takes, and the prefixes and gates of its weights' names.
EQUATIONS = {
    recurra.RNNCell: (rnn, 1, CLASSIC, "h"),
    recurra.GRUCell: (gru, 1, CLASSIC, "rzn"),
    recurra.LSTMCell: (lstm, 2, CLASSIC, "ifgo"),
    recurra.XLSTMCell: (xlstm, 3, ("W", "R", "b"), "zifo"),
}
each_cell = pytest.mark.parametrize("kind", EQUATIONS)


def row_weights(kind, inputs=5, hidden=7, dtype=np.float32):
    generator, (_, _, prefixes, gates) = np.random.default_rng(0), EQUATIONS[kind]
    return {
        prefix + name: generator.normal(0, rows**-0.5, (rows, hidden)).astype(dtype)
        for prefix, rows in zip(prefixes, (inputs, hidden, 1, 1), strict=False)
        for name in gates
    }


@each_cell
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("batch", "inputs", "hidden"), [(1, 5, 7), (3, 1, 1), (70, 33, 50), (2, 3, 600)])
def test_steps_follow_the_row_vector_equations(kind, training, batch, inputs, hidden):
    (equation, fields, *_), weights = EQUATIONS[kind], row_weights(kind, inputs, hidden)
    cell, state, expected = kind.from_row_weights(**weights), None, np.zeros((fields, batch, hidden))
    for x in torch.randn(3, batch, inputs):
        with torch.set_grad_enabled(training):
            state = cell(x, state)
        expected = equation(weights, x.double().cpu().numpy(), *expected)
        assert_near(true_values(state), [torch.tensor(field) for field in expected])


@each_cell
def test_row_weights_come_back_as_copies(kind):
    weights = row_weights(kind)
    cell = kind.from_row_weights(**weights)
    for value in cell.row_weights().values():
        value.zero_()
    returned = cell.row_weights()
    assert returned.keys() == weights.keys()
    for name, value in weights.items():
        np.testing.assert_array_equal(returned[name].cpu(), value[0] if name[0] == "b" else value)
    assert_identical(kind.from_row_weights(**returned).state_dict(), cell.state_dict())


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (np.ndarray.tolist, torch.float32),
        (lambda array: array.astype(np.float64), torch.float64),
        (lambda array: array[::-1].copy()[::-1], torch.float32),
        (lambda array: np.broadcast_to(array, array.shape), torch.float32),
        (lambda array: torch.tensor(array, requires_grad=True), torch.float32),
    ],
    ids=["lists", "float64", "reversed", "read-only", "tensors"],
)
@pytest.mark.filterwarnings("error")
def test_row_weights_of_any_kind(convert, dtype):
    weights = row_weights(recurra.GRUCell)
    cell = recurra.GRUCell.from_row_weights(**{name: convert(value) for name, value in weights.items()})
    assert_identical(cell.state_dict(), recurra.GRUCell.from_row_weights(**weights).to(dtype).state_dict())


def test_row_weights_without_biases_and_with_relu():
    cell = recurra.RNNCell.from_row_weights(W_ih=[[1, -1]], W_hh=[[0, 2], [0, 0]], nonlinearity="relu")
    assert cell(torch.ones(1, 1), cell(torch.ones(1, 1))).tolist() == [[1, 1]]


def test_wrong_row_weights_are_named():
    weights = row_weights(recurra.RNNCell)
    with pytest.raises(ValueError, match=r"missing \['b_hh'\], unknown \['b_h'\]"):
        recurra.RNNCell.from_row_weights(**{name.replace("b_hh", "b_h"): w for name, w in weights.items()})
    with pytest.raises(ValueError, match=r"W_hh must have shape \(7, 7\), got \(5, 7\)"):
        recurra.RNNCell.from_row_weights(**weights | {"W_hh": weights["W_ih"]})


def test_xlstm_cell_is_one_step_of_the_slstm_layer_gradients_included():
    layer, cell = recurra.sLSTM(5, 7, forget_gate="exp").double(), recurra.XLSTMCell(5, 7)
    layer.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})
    x, state = torch.randn(3, 2, 5), recurra.XLSTMState(*torch.zeros(4, 2, 7))
    for step in x:
        state = cell(step, state)
    expected = [field[0] for field in layer(x.double())[1]]
    assert type(state) is recurra.XLSTMState
    assert_near(state, expected)
    gradients = [torch.autograd.grad(scalar(s), list(m.parameters())) for s, m in [(state, cell), (expected, layer)]]
    assert_near(*gradients, 1e-4)


@each_cell
@torch.no_grad()
def test_a_step_without_gradients_keeps_the_contract(kind):
    cell, x = kind(5, 7), torch.randn(4, 5)
    state = cell(x)
    kept = tree_map(torch.clone, state)
    for weight in cell.parameters():
        weight.data.mul_(0.5)
    expected = copy.deepcopy(cell).double()(x.double(), tree_map(torch.Tensor.double, state))
    assert_near(cell(x, state), expected)
    assert_near(cell(*tree_map(lambda t: t.T.contiguous().T, (x, state))), expected)
    assert_near(cell(*tree_map(lambda t: t[1], (x, state))), tree_map(lambda t: t[1], expected))
    assert_near(torch.func.vmap(cell)(x, state), expected)
    assert_near(pickle.loads(pickle.dumps(cell))(x, state), expected)
    assert_identical(state, kept)
    assert [field.shape for field in tree_leaves(cell(x[:0]))] == [(0, 7)] * len(tree_leaves(state))
    x[2, 0] = torch.nan
    assert tree_leaves(cell(x, state))[0].isnan().any(1).tolist() == [False, False, True, False]


@each_cell
@torch.no_grad()
def test_misuse_of_a_cell(kind):
    cell, x = kind(5, 7), torch.randn(4, 5)
    for arguments, message in [
        ((x[:, :4],), r"\(B, 5\), got \(4, 4\)"),
        ((x[None],), r"\(B, 5\), got \(1, 4, 5\)"),
        ((x.double(),), "float64.*float32|Double and Float"),
        ((x, cell(x[:3])), r"\(4, 7\), got \(3, 7\)"),
        ((x, (x,) * 5), "tuple of 5"),
        ((x.cpu().numpy(),), "tensor, got a ndarray"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            cell(*arguments)
    cell.weight_hh.data = cell.weight_hh.data[1:]
    with pytest.raises((ValueError, RuntimeError), match="weight_hh must have shape"):
        cell(x)


@each_cell
def test_the_state_of_a_bfloat16_cell(kind):
    cell, x = kind(5, 7, dtype=torch.bfloat16), torch.randn(2, 5, dtype=torch.bfloat16)
    state = cell(x, cell(x))
    assert {field.dtype for field in tree_leaves(state)} == {torch.float32 if kind is recurra.XLSTMCell else x.dtype}
    assert_near(state, cell.double()(x.double(), cell(x.double())), 2e-2)


def test_a_cell_compiles(backend):
    cell, x = recurra.LSTMCell(5, 7), torch.randn(2, 5)
    assert_near(torch.compile(cell, fullgraph=True, backend="eager")(x, cell(x)), cell(x, cell(x)))
