"""RNN, GRU and LSTM, layers and cells, replace torch.nn's by a change of import."""

import abc
import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune, rnn
from torch.utils._pytree import tree_leaves, tree_map

import recurra
from tests.contract.precision import assert_identical, assert_near, results
from tests.nn import torchscript

pytestmark = pytest.mark.usefixtures("backend")

LAYERS = pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("RNN", (), {}),
        ("RNN", (2, "relu", False, True, 0.0, True), {}),
        ("GRU", (), {"bias": False}),
        ("GRU", (3, True, True, 0.5, True), {}),
        ("LSTM", (), {}),
        ("LSTM", (2, False, True, 0.0, True, 4), {}),
        ("LSTM", (), {"proj_size": 2, "num_layers": 2, "dtype": torch.float64}),
    ],
    ids=str,
)
CELLS = pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [("RNNCell", (), {}), ("RNNCell", (False, "relu"), {}), ("GRUCell", (), {}), ("LSTMCell", (), {"bias": False})],
    ids=str,
)


def twins(name, arguments, options):
    modules = []
    for library in (recurra, nn):
        torch.manual_seed(0)
        modules.append(getattr(library, name)(5, 7, *arguments, **options).eval())
    return modules


def assert_alike(ours, theirs, x, state=None, wrap=lambda module: module):
    exact = copy.deepcopy(theirs).cpu().double()
    wide = tree_map(lambda t: t if t is None else t.cpu().double(), (x, state))
    with torch.device("cpu"):
        expected = results(exact, *wide, wrap(exact))
    found = results(ours, x, state, wrap(ours))
    assert list(found) == list(expected)
    for name, value in found.items():
        assert value.dtype == x.dtype
        assert_near(value.cpu(), expected[name], 1e-4 if "gradient" in name else 1e-5)


def assert_same_parameters(name, arguments, options):
    ours, theirs = twins(name, arguments, options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_identical(ours.state_dict(), theirs.state_dict())
    for attribute in theirs.__constants__:
        assert getattr(ours, attribute) == getattr(theirs, attribute), attribute
    return ours, theirs


@LAYERS
def test_a_layer_has_the_same_keys_initial_weights_and_attributes(name, arguments, options):
    ours, theirs = assert_same_parameters(name, arguments, options)
    assert_identical(ours.all_weights, theirs.all_weights)
    ours.flatten_parameters()


@CELLS
def test_a_cell_has_the_same_keys_initial_weights_and_attributes(name, arguments, options):
    assert_same_parameters(name, arguments, options)


@LAYERS
@pytest.mark.parametrize("shape", [(4, 3), (4,)], ids=["batched", "unbatched"])
def test_a_layer_gives_the_same_results(name, arguments, options, shape):
    ours, theirs = twins(name, arguments, options)
    x = torch.randn(*shape, 5, dtype=ours.weight_ih_l0.dtype)
    assert_alike(ours, theirs, x)
    assert_alike(ours, theirs, x, tree_map(torch.randn_like, theirs(x)[1]), lambda m: lambda x, s: m(input=x, hx=s))


@LAYERS
@pytest.mark.parametrize("lengths", [[4, 2, 1], [2, 4, 2]], ids=["sorted", "unsorted"])
def test_packed_sequences(name, arguments, options, lengths):
    def packed_call(module, x, state):
        packed = rnn.pack_padded_sequence(x, torch.tensor(lengths, device="cpu"), enforce_sorted=lengths[0] == 4)
        y, state = module(packed, state)
        assert_identical([field for field in y[1:] if field is not None], [f for f in packed[1:] if f is not None])
        return y.data, state

    ours, theirs = twins(name, arguments, options)
    x = torch.randn(4, 3, 5, dtype=ours.weight_ih_l0.dtype)
    state = tree_map(torch.randn_like, packed_call(theirs, x, None)[1])
    assert_alike(ours, theirs, x, state, lambda module: partial(packed_call, module))


@pytest.mark.parametrize("kind", [recurra.sLSTM, recurra.mLSTM])
@torch.no_grad()
def test_the_xlstm_layers_take_packed_and_unbatched_input_too(kind):
    layer, x, lengths = kind(5, 6, 2, num_heads=2, bidirectional=True), torch.randn(4, 2, 5), [3, 4]
    resets = torch.rand(4, 2) < 0.4
    y, state = layer(x, lengths=lengths, resets=resets)
    pack = partial(rnn.pack_padded_sequence, lengths=torch.tensor(lengths, device="cpu"), enforce_sorted=False)
    packed, packed_state = layer(pack(x), resets=pack(resets).data)
    assert_near([packed.data, packed_state], [pack(y).data, state])
    assert_near(layer(x[:, 1], resets=resets[:, 1]), [y[:, 1], [field[:, 1] for field in state]])


@CELLS
@pytest.mark.parametrize("batch", [(3,), ()], ids=["batched", "unbatched"])
def test_a_cell_gives_the_same_results(name, arguments, options, batch):
    ours, theirs = twins(name, arguments, options)
    x = torch.randn(*batch, 5)
    for state in (None, tree_map(torch.randn_like, theirs(x))):
        assert_alike(ours, theirs, x, state, lambda cell: lambda x, s: (tree_leaves(cell(x, hx=s))[0], cell(x, s)))
        with torch.no_grad():
            assert_near(ours(x, state), theirs(x, state))


def test_dropout_acts_between_layers_and_only_in_training():
    layer, x = recurra.GRU(5, 7, 2, dropout=1.0), torch.randn(3, 2, 5)
    theirs = nn.GRU(5, 7, 2, dropout=1.0).double()
    theirs.load_state_dict(layer.state_dict())
    for training in (True, False):
        assert_near(layer.train(training)(x), theirs.train(training)(x.double()))


@LAYERS
def test_habits_of_programs_written_for_torch_nn(name, arguments, options):
    layer = twins(name, arguments, options)[0]
    x = torch.randn(4, 3, 5, dtype=layer.weight_ih_l0.dtype)
    y, state = layer(x)
    y.view(12, -1).sum().backward()
    for field in tree_leaves(state):
        field.detach_().view(-1)
    layer(x, list(state) if name == "LSTM" else state)[0].sum().backward()


@pytest.mark.parametrize(
    "constrain",
    [parametrizations.weight_norm, parametrizations.orthogonal, partial(prune.l1_unstructured, amount=0.5)],
    ids=["weight norm", "orthogonal", "pruned"],
)
@pytest.mark.parametrize(("name", "weight"), [("LSTM", "weight_hh_l0"), ("GRUCell", "weight_hh")])
def test_constrained_weights_train_alike(constrain, name, weight):
    outputs, x = [], torch.randn(2, 5)
    for module in twins(name, (), {"dtype": torch.float64}):
        torch.manual_seed(1)
        constrain(module, weight)
        optimizer = torch.optim.SGD(module.train().parameters(), 0.1)
        for _ in range(2):
            module(x.double())[0].sum().backward()
            optimizer.step()
        outputs.append(module(x.double()))
    assert_near(*outputs)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("export", [torchscript.trace, lambda *call: torch.export.export(*call).module()])
def test_an_exported_layer_gives_the_same(export):
    layer, (example, x) = recurra.GRU(5, 7), torch.randn(2, 3, 2, 5)
    assert_near(export(layer, (example,))(x), layer(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True, proj_size=3)
        self.again = self.encoder
        self.cells = nn.ModuleDict({"gru": nn.GRUCell(6, 6), "rnn": nn.RNNCell(6, 6, nonlinearity="relu")})
        self.head = nn.Linear(6, 6)
        self.head.weight = self.cells.rnn.weight_hh
        self.encoder.bias_hh_l1.requires_grad_(False)

    def forward(self, x, state):
        y, state = self.again(x, state)
        return self.head(self.cells.rnn(y[:, 0], self.cells.gru(y[:, -1]))), state


def test_from_torch_converts_every_recurrent_module_of_a_copy():
    theirs = Tagger().eval()
    ours = recurra.from_torch(theirs)
    assert all(map(isinstance, [ours.encoder, *ours.cells.values()], [recurra.LSTM, recurra.GRUCell, recurra.RNNCell]))
    assert ours.again is ours.encoder and ours.head.weight is ours.cells.rnn.weight_hh
    assert not ours.encoder.training and not ours.encoder.bias_hh_l1.requires_grad
    assert type(theirs.encoder) is nn.LSTM and list(ours.state_dict()) == list(theirs.state_dict())
    assert not {w.data_ptr() for w in ours.parameters()} & {w.data_ptr() for w in theirs.parameters()}
    assert_alike(ours, theirs, torch.randn(2, 3, 5))


def test_from_torch_keeps_what_was_attached_to_a_module():
    theirs = nn.GRU(5, 7)
    theirs.h0, theirs.note = nn.Parameter(torch.ones(1, 7)), "encoder"
    theirs.register_buffer("scale", torch.ones(7))
    theirs.readout = nn.Sequential(nn.RNN(7, 2))
    ours = recurra.from_torch(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict()) and ours.note == "encoder"
    assert type(ours) is recurra.GRU and type(ours.readout[0]) is recurra.RNN


def converted_with_warnings(convert, model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return convert(model), [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_from_torch_names_each_recurrent_module_that_it_leaves_alone():
    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    patched = nn.GRU(5, 7)
    patched.forward = lambda x: x
    quantised = torch.ao.nn.quantized.dynamic.LSTMCell(5, 7)
    model = nn.ModuleList([Doubled(5, 7), patched, torchscript.script(nn.GRUCell(5, 7)), quantised, nn.GRU(5, 7)])
    converted, said = converted_with_warnings(partial(recurra.from_torch, inplace=True), model)
    assert [isinstance(part, recurra.GRU) for part in converted] == [False] * 4 + [True]
    assert [message[0] for message in said if "left as it is" in message] == ["0", "1", "2", "3"]


class Forecasting(abc.ABC, nn.RNNBase):
    @abc.abstractmethod
    def first_state(self): ...


class Subclassed(Forecasting, nn.LSTM):
    def __init__(self):
        super().__init__(5, 7)
        self.num_heads, self.directions, self.output_size, self.config = 4, 3, 2, nn.Identity()

    def first_state(self):
        return "zeros"


def weight_dropped():
    layer = nn.LSTM(5, 7)
    layer.raw = layer._parameters.pop("weight_hh_l0")
    layer.register_forward_pre_hook(lambda layer, _: setattr(layer, "weight_hh_l0", layer.raw * 0.5))
    return layer


@pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        Subclassed,
        weight_dropped,
        lambda: prune.l1_unstructured(nn.LSTM(5, 7), "weight_hh_l0", 0.5),
        lambda: nn.utils.weight_norm(nn.LSTM(5, 7), "weight_hh_l0"),
        lambda: parametrizations.weight_norm(nn.LSTM(5, 7), "weight_hh_l0"),
    ],
    ids=["subclassed", "weight drop", "pruned", "old weight norm", "parametrised"],
)
def test_from_torch_converts_what_computes_as_torch_does_and_to_torch_undoes_it(make):
    theirs, x = make(), torch.randn(4, 3, 5)
    theirs.kept = expected = theirs(x)
    ours = recurra.from_torch(theirs)
    back = recurra.to_torch(ours)
    assert (
        isinstance(ours, recurra.LSTM) and not isinstance(theirs, recurra.LSTM) and not isinstance(back, recurra.LSTM)
    )
    assert type(back).__name__ == type(theirs).__name__
    for module in (ours, back):
        found = module(x)
        assert_near(found, expected)
        gradients = [torch.autograd.grad(m(x)[0].sum(), list(m.parameters())) for m in (module, theirs)]
        assert_near(*gradients, 1e-4)


def test_a_converted_subclass_keeps_its_own_attributes_and_pickles():
    ours = pickle.loads(pickle.dumps(recurra.from_torch(Subclassed())))
    assert isinstance(ours, Subclassed) and isinstance(ours, recurra.LSTM) and ours.first_state() == "zeros"
    assert (ours.output_size, type(ours.config)) == (2, nn.Identity)


def test_a_parametrisation_can_be_removed_after_the_swap():
    ours = recurra.from_torch(parametrizations.weight_norm(nn.GRUCell(5, 7), "weight_hh"))
    assert type(parametrize.remove_parametrizations(ours, "weight_hh")) is recurra.GRUCell


def test_in_place_the_optimiser_stays_valid():
    model, x = Tagger(), torch.randn(2, 3, 5)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.encoder.weight_hh_l0.clone()
    assert recurra.from_torch(model, inplace=True) is model and type(model.encoder) is recurra.LSTM
    model(x, None)[0].sum().backward()
    optimizer.step()
    assert not torch.equal(model.encoder.weight_hh_l0, before)


def test_to_torch_names_what_torch_lacks():
    model = nn.ModuleDict({"a": recurra.GRU(5, 7), "b": recurra.sLSTM(5, 7)})
    back, said = converted_with_warnings(recurra.to_torch, model)
    assert type(back.a) is nn.GRU and said == ["b has no counterpart in torch.nn, so it is left as it is"]


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_tools_that_look_up_types_find_torchs(name):
    ours, theirs = getattr(recurra, name), getattr(nn, name)
    assert isinstance(ours(2, 2), theirs) and not isinstance(theirs(2, 2), ours)
    assert {theirs: "found"}[ours] == "found" and ours != nn.Linear and type("Mine", (ours,), {}) not in {theirs}


def test_an_lstms_state_is_a_plain_tuple():
    x = torch.randn(3, 5)
    assert type(recurra.LSTM(5, 7)(x)[1]) is type(recurra.LSTMCell(5, 7)(x)) is tuple


@pytest.mark.parametrize("name", ["RNN", "GRU", "RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_under_autocast_the_results_have_torchs_dtypes(name, dtype):
    x = torch.randn(3, 5, dtype=dtype)
    with torch.autocast(x.device.type, torch.bfloat16):
        ours, theirs = ([y.dtype for y in tree_leaves(module(x))] for module in twins(name, (), {}))
    assert ours == theirs


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "GRUCell", "LSTMCell"])
def test_misuse_raises_what_torch_raises(name):
    x = torch.randn(3, 5)
    for arguments in [(x[:, 1:],), (x[None, None],), (x.double(),), (x, (x, x) if "LSTM" in name else x)]:
        errors = []
        for module in twins(name, (), {}):
            with pytest.raises((RuntimeError, ValueError)) as error:
                module(*arguments)
            errors.append(error.value)
        assert type(errors[0]) is type(errors[1]) and str(errors[0]).startswith(str(errors[1]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_where_the_kernels_do_not_apply_torchs_own_operator_runs(dtype):
    (ours, theirs), x = twins("GRU", (2,), {"dtype": dtype}), torch.randn(4, 3, 5, dtype=dtype)
    assert_identical(ours(x), theirs(x))


def test_weights_put_in_by_hand_are_used_as_torch_uses_them():
    x = torch.randn(4, 3, 9)
    wider, outputs = nn.Parameter(torch.randn(28, 9)), []
    for layer in twins("LSTM", (), {}):
        layer.weight_ih_l0, layer.input_size = wider, 9
        layer._flat_weights[1] = layer._flat_weights[1] * 2
        outputs.append(layer(x))
    assert_near(*outputs)
