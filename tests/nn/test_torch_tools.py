"""PyTorch's tools give for the classic layers and cells what they give for torch.nn's, and export the others."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import recurra
from tests.io.models import build, example
from tests.nn import torchscript

pytestmark = pytest.mark.filterwarnings("ignore")  # The tools warn of their own deprecation, for torch.nn's as well.

OPTIONS = {
    "RNN": {"nonlinearity": "relu", "bias": False, "batch_first": True},
    "GRU": {"bidirectional": True},
    "LSTM": {"num_layers": 2, "bidirectional": True},
    "RNNCell": {},
    "GRUCell": {},
    "LSTMCell": {},
}
every_class = pytest.mark.parametrize("name", OPTIONS)
bare_or_held = pytest.mark.parametrize("held", [False, True])


class Holder(nn.Module):
    """Calls the module twice: without a state, and with one."""

    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent


class LayerHolder(Holder):
    def forward(self, x):
        return self.recurrent(x, self.recurrent(x)[1])


class CellHolder(Holder):
    def forward(self, x):
        return self.recurrent(x, self.recurrent(x))


def pair(name, held=True):
    """Ours and torch.nn's, with the same weights."""
    modules = []
    for library in (recurra, nn):
        torch.manual_seed(0)
        module = getattr(library, name)(3, 4, **OPTIONS[name])
        modules.append(((CellHolder if "Cell" in name else LayerHolder)(module) if held else module).eval())
    return modules


def inputs(name):
    """An example, and an input of other sizes."""
    return [torch.randn(*sizes[: 1 if "Cell" in name else 2], 3) for sizes in [(5, 2), (7, 6)]]


def operators(graph):
    return [node.kind() for node in graph.nodes() if node.kind().startswith("aten::")]


def assert_same_onnx(ours, theirs, x, expected):
    assert [node.op_type for node in ours.graph.node] == [node.op_type for node in theirs.graph.node]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    found = onnxruntime.InferenceSession(ours.SerializeToString(), options).run(None, {"x": x.numpy()})
    assert_close([*map(torch.tensor, found)], tree_leaves(expected))


@every_class
@bare_or_held
def test_the_torchscript_onnx_exporter(name, held):
    (ours, theirs), (x, other) = pair(name, held), inputs(name)

    def export(module):
        file, axes = io.BytesIO(), dict(enumerate("ab"[: x.ndim - 1]))
        torch.onnx.export(module, (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": axes})
        return onnx.load_from_string(file.getvalue())

    assert_same_onnx(export(ours), export(theirs), other, theirs(other))


def test_the_default_onnx_exporter():
    class All(nn.ModuleList):
        def forward(self, x):
            return [part(x[0] if isinstance(part, nn.RNNCellBase) else x) for part in self]

    ours, theirs = (All(parts) for parts in zip(*(pair(name, held=False) for name in OPTIONS), strict=True))
    x = torch.randn(2, 2, 3)
    graphs = [torch.onnx.export(module.eval(), (x,), verbose=False).model_proto for module in (ours, theirs)]
    assert_same_onnx(*graphs, x + 1, theirs(x + 1))


@every_class
@bare_or_held
def test_a_trace_holds_at_other_sizes(name, held):
    (ours, theirs), (x, other) = pair(name, held), inputs(name)
    traced = torchscript.trace(ours, (x,))
    assert operators(traced.inlined_graph) == operators(torchscript.trace(theirs, (x,)).inlined_graph)
    assert_close(traced(other), theirs(other))


@every_class
def test_a_script_is_saved_and_leaves_the_module_as_it_was(name):
    (ours, theirs), x, file = pair(name), inputs(name)[0], io.BytesIO()
    torchscript.save(torchscript.script(ours), file)
    file.seek(0)
    assert_close(torchscript.load(file)(x), theirs(x))
    assert_close(ours.recurrent(x, state=None), theirs.recurrent(x))  # Only ours takes this keyword.


@every_class
def test_torch_export(name):
    (ours, theirs), x = pair(name), inputs(name)[0]
    shapes = ({int(name in ("GRU", "LSTM")): Dim("batch")},)
    found, expected = (torch.export.export(module, (x,), dynamic_shapes=shapes) for module in (ours, theirs))
    assert [node.target for node in found.graph.nodes] == [node.target for node in expected.graph.nodes]
    assert_close(found.module()(x + 1), theirs(x + 1))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@torch.no_grad()
def test_torch_export_at_any_length(name):
    """torch.nn's own layers refuse this."""
    (ours, theirs), (x, other) = pair(name, held=False), inputs(name)
    program = torch.export.export(ours, (x,), dynamic_shapes=({0: Dim("first"), 1: Dim("second")},))
    assert_close(program.module()(other), theirs(other))


@every_class
def test_fx_keeps_the_module_as_a_leaf(name):
    (ours, theirs), x = pair(name), inputs(name)[0]
    traced = torch.fx.symbolic_trace(ours)
    assert traced.code == torch.fx.symbolic_trace(theirs).code
    assert_close(traced(x), theirs(x))


@every_class
@pytest.mark.parametrize("spec", [None, {nn.LSTM}])
def test_quantize_dynamic(name, spec):
    found, expected = (quantize_dynamic(module, spec) for module in pair(name))
    kind = type(expected.recurrent)
    assert type(found.recurrent) is (getattr(recurra, name) if kind is getattr(nn, name) else kind)
    x = inputs(name)[0]
    assert_close(found(x), expected(x))


@pytest.mark.parametrize(("name", "strict"), [("slstm", True), ("own_cell", False), ("xlstm", False)])
@torch.no_grad()
def test_the_other_layers_export_for_any_length_and_batch(name, strict):
    model, shapes = build(name).eval(), ({0: Dim("first"), 1: Dim("second")},)
    exported = torch.export.export(model, (example(model, 3, 5),), dynamic_shapes=shapes, strict=strict).module()
    for x in (example(model, 1, 1), example(model, 4, 70)):
        assert_close(tree_leaves(exported(x)), tree_leaves(model(x)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [recurra.sLSTM, recurra.mLSTM])
def test_an_exported_loop_takes_lengths_and_resets_and_has_gradients(kind):
    torch.manual_seed(0)
    layer, steps = kind(3, 4, batch_first=True), Dim("steps")

    def arguments(count):
        return torch.randn(2, count, 3, requires_grad=True), None, torch.tensor([count, 2]), torch.rand(2, count) < 0.3

    exported = torch.export.export(layer, arguments(4), dynamic_shapes=({1: steps}, None, None, {1: steps})).module()
    given = arguments(9)
    found, expected = exported(*given), layer(*given)
    assert_close(tree_leaves(found), tree_leaves(expected))
    assert_close(*(torch.autograd.grad(y.square().sum(), given[0]) for y, _ in (found, expected)))
