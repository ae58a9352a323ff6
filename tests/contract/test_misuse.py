"""Misuse gets an error that says what arrived and what was expected."""

import re

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

import recurra
from recurra import ops
from tests.contract.subjects import MODULES, SUBJECTS, flags, inputs, over, warm_state


def refused(*words, by=None):
    """An error whose message has all of `words`. Subclasses of torch.nn's layers raise what those raise."""
    kinds = (TypeError, ValueError, RuntimeError) if isinstance(by, nn.RNNBase) else (TypeError, ValueError)
    return pytest.raises(kinds, match="".join(f"(?=.*{re.escape(word)})" for word in words))


@over(MODULES)
def test_a_wrong_input(make):
    module = make()
    x, width = inputs(module), module.input_size
    for bad, words in [
        (x[..., 1:], [f"T, {width})", f"(3, 5, {width - 1})"]),
        (x[None], [f"T, {width})", f"(1, 3, 5, {width})"]),
        (x.long(), ["floating-point", "int64"]),
        (x.tolist(), ["tensor", "list"]),
        (x.double(), ["float64", "float32"]),
        (x.bfloat16(), ["bfloat16", "float32"]),
        (x.to("meta"), ["meta", x.device.type]),
    ]:
        with refused(*words, by=module):
            module(bad)


@over(SUBJECTS)
def test_wrong_lengths_or_resets(make):
    module = make()
    x = inputs(module)
    for padding, words in [
        ({"lengths": [5, 6, 1]}, ["between 0 and 5", "6"]),
        ({"lengths": [5, -1, 1]}, ["between 0 and 5", "-1"]),
        ({"lengths": [5, 1]}, ["3 rows", "(2,)"]),
        ({"lengths": [5, 1.5, 1]}, ["integer", "float32"]),
        ({"lengths": flags(x)}, ["3 rows", "(3, 5)"]),
        ({"resets": flags(x).T}, ["(3, 5)", "(5, 3)"]),
        ({"resets": flags(x).float()}, ["bool", "float32"]),
    ]:
        with refused(*padding, *words):
            module(x, **padding)


@over(SUBJECTS)
def test_a_wrong_state(make):
    module = make()
    x = inputs(module, steps=1)
    with refused("state", "shape", "3", "2", by=module):
        module(x, warm_state(module, 2))
    with refused("state", "tuple of 7", by=module):
        module(x, (x,) * 7)
    fields, structure = tree_flatten(warm_state(module))
    for index, field in enumerate(fields):
        for bad, word in [(field[..., 1:], "shape"), (field.long(), "int64"), (field.to("meta"), "meta")]:
            with refused("state", word, by=module):
                module(x, tree_unflatten([*fields[:index], bad, *fields[index + 1 :]], structure))


@over({name: make for name, make in MODULES.items() if name != "mLSTM-exp"}, ("GRU",))  # Any size of projection works.
@torch.no_grad()
def test_a_weight_of_the_wrong_size_is_never_read(make):
    module = make()
    x = inputs(module, steps=1)
    for path, weight in list(module.named_parameters()):
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, nn.Parameter(weight[1:]))
        with pytest.raises((ValueError, RuntimeError), match=r"shape|size"):
            module(x)
        setattr(module.get_submodule(owner), name, weight)


def test_the_operations_check_every_argument():
    q, gate = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 4)
    for index, name in enumerate("kvif", 1):
        arguments = [q, q, q, gate, gate]
        arguments[index] = arguments[index][:, 1:]
        with refused(f"{name} must have shape (2, 3, 4", "got (2, 2, 4"):
            ops.mlstm(*arguments)
    with refused("at least 1 wide", "(2, 3, 4, 0)"):
        ops.mlstm(q[..., :0], q[..., :0], q, gate, gate)
    with refused("one dtype", "float16"):
        ops.mlstm(q, q, q.half(), gate, gate)
    with refused("'sigmoid', 'exp'", "'tanh'"):
        ops.mlstm(q, q, q, gate, gate, forget_gate="tanh")
    with refused("(B, T, H, 4, D)", "(2, 3, 4, 5)"):
        ops.slstm(q, q)
    with refused("(3, 5, 4, 5)", "(2, 3, 4, 5)"):
        ops.slstm(q[None], q)


def test_a_language_model_checks_its_ids():
    model = recurra.LanguageModel(7, recurra.GRU(4, 4))
    with refused("integer", "float32"):
        model(torch.zeros(1, 2))
    with refused("(B, T)", "(2,)"):
        model(torch.tensor([1, 2]))
    with refused("between 0 and 6", "7"), recurra.use_backend(None):
        model.cpu()(torch.tensor([[1, 7]], device="cpu"))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: recurra.sLSTM(4, 0), ["hidden_size", "at least 1", "0"]),
        (lambda: recurra.mLSTM(4.0, 4), ["input_size", "integer", "4.0"]),
        (lambda: recurra.LSTM(4, 4, proj_size=4), ["proj_size", "smaller"]),
        (lambda: recurra.GRU(4, 4, proj_size=2), ["proj_size"]),
        (lambda: recurra.sLSTM(4, 4, dropout=1.5), ["probability", "1.5"]),
        (lambda: recurra.RNN(4, 4, nonlinearity="gelu"), ["'tanh' or 'relu'", "'gelu'"]),
        (lambda: recurra.sLSTM(4, 4, batch_first="False"), ["batch_first", "True or False", "'False'"]),
        (lambda: recurra.sLSTM(4, 6, num_heads=4), ["multiple of num_heads", "6", "4"]),
        (lambda: recurra.sLSTM(4, 4, gradient_clip=-1), ["positive", "-1"]),
        (lambda: recurra.mLSTM(4, 4, forget_gate="relu"), ["'sigmoid', 'exp'", "'relu'"]),
        (lambda: recurra.xLSTM(8, 2, slstm_at=[2]), ["0 to 1", "[2]"]),
        (lambda: recurra.xLSTM(8, 2, variant="small"), ["'paper', 'large'", "'small'"]),
        (lambda: recurra.xLSTM(8, 2, heads=2), ["heads"]),
        (lambda: recurra.Recurrent(nn.GRUCell, 4, 4), ["recurra.Cell", "GRUCell"]),
        (lambda: recurra.LanguageModel(5, recurra.GRU(4, 4, bidirectional=True)), ["bidirectional"]),
        (lambda: recurra.LanguageModel(5, nn.GRU(4, 4)), ["output_size", "from_torch"]),
        (lambda: recurra.use_backend("cuda").__enter__(), ["'reference', 'cpu', 'triton'", "'cuda'"]),
    ],
)
def test_a_wrong_option(build, words):
    with refused(*words):
        build()
