import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import recurra
from recurra.errors import InputError
from recurra.io import export_onnx
from recurra.nn.state import state_tensors
from tests.io.models import Leaky, build, example, run
from tests.io.official import perturbed


def open_session(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def run_in_pieces(session, pieces):
    """Carry the state from call to call, knowing nothing but what the file says."""
    first, *fields = session.get_inputs()
    initial, batch = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"]), len(pieces[0])
    state = [np.full([batch if n == "batch" else n for n in f.shape], initial[f.name], np.float32) for f in fields]
    outputs = []
    for piece in pieces:
        y, *state = session.run(None, {first.name: piece.numpy(), **dict(zip(initial, state, strict=True))})
        outputs.append(torch.from_numpy(y))
    return outputs


def assert_steps_match(model, path, batch):
    x = example(model, batch, 100)
    steps = run_in_pieces(open_session(path), x.unbind(1))
    torch.testing.assert_close(torch.stack(steps, 1), run(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["xlstm_cell", "mlstm", "own_cell", "xlstm", "language_large", "language_gru"])
def test_100_steps_match_at_any_batch_size(name, tmp_path):
    model = build(name).train()
    export_onnx(model, tmp_path / "step.onnx")
    assert model.training
    for batch in (1, 3):
        assert_steps_match(model.eval(), tmp_path / "step.onnx", batch)
    assert __file__.partition("tests")[0].encode() not in (tmp_path / "step.onnx").read_bytes()


@pytest.mark.parametrize("name", ["lstm_cell", "lstm", "language_paper"])
def test_a_sequence_graph_is_right_at_every_length(name, tmp_path):
    model = build(name)
    export_onnx(model, tmp_path / "sequence.onnx", sequence=True)
    x = example(model, 3, 300)
    pieces = run_in_pieces(open_session(tmp_path / "sequence.onnx"), x.split([1, 2, 97, 200], 1))
    torch.testing.assert_close(torch.cat(pieces, 1), run(model, x), rtol=1e-4, atol=1e-4)


def test_a_strongly_closed_forget_gate_keeps_its_accuracy(tmp_path):
    torch.manual_seed(0)
    model = recurra.sLSTM(4, 4).eval()
    model.weight_ih_l0.data[:4] *= 40  # An old input can outweigh a new one even after a gate of -20.
    model.bias_ih_l0.data[4:8] = -20
    export_onnx(model, tmp_path / "step.onnx")
    assert_steps_match(model, tmp_path / "step.onnx", 2)


def test_narrow_weights_are_exported_as_float32(tmp_path):
    model = build("lstm_cell").bfloat16()
    export_onnx(model, tmp_path / "step.onnx")
    assert model.weight_ih.dtype == torch.bfloat16
    assert_steps_match(model.float(), tmp_path / "step.onnx", 2)
    session = open_session(tmp_path / "step.onnx")
    assert [value.name for value in session.get_inputs()] == ["x", "state.h", "state.c"]
    assert [value.name for value in session.get_outputs()] == ["y", "next_state.h", "next_state.c"]


def test_what_cannot_step_is_refused(tmp_path):
    with pytest.raises(InputError, match="bidirectional"):
        export_onnx(build("gru"), tmp_path / "step.onnx")
    with pytest.raises(InputError, match=r"not a torch\.nn.*LSTM"):
        export_onnx(torch.nn.LSTM(2, 2), tmp_path / "step.onnx")
    assert not list(tmp_path.iterdir())


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def names(values):
    return [value.name for value in values]


@torch.no_grad()
def assert_matches(path, function, *inputs):
    session = open_session(path)
    for x in inputs:
        torch.testing.assert_close(run_in_pieces(session, [x])[0], function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}),
        ("GRU", {"batch_first": True, "bias": False}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
        ("LSTM", {"proj_size": 3, "bidirectional": True}),
    ],
)
@torch.no_grad()
def test_classic_layers_become_onnxs_own_operators(kind, options, tmp_path):
    torch.manual_seed(0)
    theirs, path = getattr(nn, kind)(5, 64, **options), tmp_path / "layer.onnx"
    export_onnx(recurra.from_torch(theirs), path, sequence=True)
    session, fields = open_session(path), ["state.h", "state.c"][: 1 + (kind == "LSTM")]
    assert names(session.get_inputs()) == ["x", *fields]
    assert session.get_inputs()[0].shape == ["batch", "time", 5]
    assert session.get_outputs()[0].shape[:2] == ["batch", "time"]
    time_axis = int(theirs.batch_first)
    for x in (torch.randn(1, 1, 5), torch.randn(3, 20, 5)):
        state = theirs(x.transpose(1, time_axis))[1]
        y, final = theirs(x.transpose(1, time_axis), state)
        given = dict(zip(fields, state_tensors(state), strict=True)) | {"x": x}
        found = session.run(None, {name: value.numpy() for name, value in given.items()})
        torch.testing.assert_close([*map(torch.tensor, found)], [y.transpose(1, time_axis), *state_tensors(final)])
    if not theirs.proj_size:
        assert operators(path).count(kind) == theirs.num_layers
        assert path.stat().st_size < 1.1 * sum(weight.nbytes for weight in theirs.parameters())
    if kind == "LSTM" and not theirs.proj_size:
        quantize_dynamic(path, tmp_path / "int8.onnx")
        assert operators(tmp_path / "int8.onnx").count("DynamicQuantizeLSTM") == theirs.num_layers


def test_a_bidirectional_xlstm_takes_any_length(tmp_path):
    model, path = perturbed(recurra.xLSTM(8, 1, num_heads=2, bidirectional=True)), tmp_path / "both.onnx"
    export_onnx(model, path, sequence=True)
    assert operators(path).count("Scan") == 2
    assert_matches(path, lambda x: model(x)[0], example(model, 1, 1), example(model, 3, 70))


class Classifier(nn.Module):
    """Channels first, with a strided convolution before the layers and pooling after them."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(3, 4, 3, stride=2, padding=1), nn.BatchNorm1d(4), nn.MaxPool1d(2))
        self.gru = nn.utils.parametrizations.weight_norm(nn.GRU(4, 2, bidirectional=True), "weight_hh_l0")
        self.own = recurra.Recurrent(Leaky, 4, 5, batch_first=True)

    def forward(self, x):
        y, _ = self.gru(self.front(x).permute(2, 0, 1))
        return recurra.pool(self.own(y.transpose(0, 1))[0])


def test_a_users_module_keeps_its_layout_and_needs_no_example(tmp_path):
    model, path = Classifier(), tmp_path / "own.onnx"
    export_onnx(model, path, sequence=True)
    assert model.training
    assert type(model.gru).__base__ is nn.GRU
    assert [value.shape for value in open_session(path).get_inputs()] == [["batch", 3, "time"]]
    assert {"GRU", "Scan"} <= {*operators(path)}
    assert_matches(path, model.eval(), torch.randn(1, 3, 3), torch.randn(4, 3, 51))
    with pytest.raises(InputError, match="sequence=True"):
        export_onnx(model, path)


class Tagger(nn.Module):
    """Reads ids, and has a state argument with a learned start."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4), recurra.LSTM(4, 3, batch_first=True)
        self.start = nn.Parameter(torch.randn(1, 1, 3))

    def forward(self, ids, state=None):
        if state is None:
            state = self.start.repeat(1, ids.shape[0], 1), torch.zeros(1, ids.shape[0], 3)
        y, state = self.lstm(self.embedding(ids), state)
        return y.softmax(-1), state


@pytest.mark.parametrize("sequence", [False, True])
def test_a_users_state_is_carried_from_call_to_call(sequence, tmp_path):
    model, path, ids = Tagger(), tmp_path / "own.onnx", torch.randint(9, (3, 10))
    export_onnx(model, path, sequence=sequence)
    session = open_session(path)
    assert names(session.get_inputs()) == ["x", "state.h", "state.c"]
    pieces = run_in_pieces(session, ids.split([1, 9], 1) if sequence else ids.unbind(1))
    torch.testing.assert_close((torch.cat if sequence else torch.stack)(pieces, 1), model(ids)[0].detach())


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = recurra.GRUCell(6, 4), nn.Linear(4, 2)
        self.offset = torch.tensor([1.0, -1.0])

    def forward(self, frames):
        h, outputs = None, []
        for frame in frames.unbind(1):
            h = self.cell(frame.mT.reshape(frame.shape[0], 6) * frame[:, 1, 2:], h)
            outputs.append(self.head(h) + self.offset)
        return torch.stack(outputs, 1)


def test_a_loop_over_a_cell_is_not_unrolled(tmp_path):
    model, path = Looping(), tmp_path / "own.onnx"
    with pytest.raises(InputError, match="example="):
        export_onnx(model, path, sequence=True)
    with pytest.raises(InputError, match="fails on the example"):
        export_onnx(model, path, sequence=True, example=torch.zeros(1, 1, 5))
    export_onnx(model, path, sequence=True, example=torch.zeros(1, 1, 2, 3))
    assert names(open_session(path).get_inputs()) == ["x"]
    assert_matches(path, model, torch.randn(1, 1, 2, 3), torch.randn(3, 30, 2, 3))


def test_a_cell_may_hold_tensors_of_its_own(tmp_path):
    rate = torch.tensor(0.3)

    class Scaled(recurra.Cell):
        input_terms = recurrent_terms = 1

        @staticmethod
        def update(input_terms, recurrent_terms, state, unit_params):
            return ((input_terms[0] + rate * recurrent_terms[0] * torch.tensor([1.0, 2, 3])).softmax(-1),)

    with pytest.warns(UserWarning, match="cannot be fused"):
        model = recurra.Recurrent(Scaled, 2, 3, gradient_clip=1.0)
    export_onnx(model, tmp_path / "own.onnx", sequence=True)
    assert_matches(tmp_path / "own.onnx", lambda x: run(model, x), example(model, 3, 20))


def test_a_backbone_that_loops_in_python_takes_any_length(tmp_path):
    class StepByStep(recurra.LSTM):
        def forward(self, x, state=None, lengths=None, resets=None):
            outputs = []
            for step in x.split(1):
                y, state = super().forward(step, state, lengths)
                outputs.append(y)
            return torch.cat(outputs), state

    model, path = recurra.LanguageModel(9, StepByStep(3, 4)), tmp_path / "own.onnx"
    export_onnx(model, path, sequence=True)
    assert names(open_session(path).get_inputs()) == ["ids", "state.h", "state.c"]
    assert_matches(path, lambda ids: model(ids)[0], example(model, 3, 20))


@pytest.mark.parametrize("cuts", [lambda steps: steps > 100, lambda steps: steps % 2, lambda steps: steps < 5])
def test_a_module_that_branches_on_the_length_is_refused(cuts, tmp_path):
    class Cutting(nn.Sequential):
        def forward(self, x):
            return self[0](x[1:] if cuts(x.shape[0]) else x)[0]

    with pytest.raises(InputError, match="branches"):
        export_onnx(Cutting(recurra.GRU(2, 3)), tmp_path / "own.onnx", sequence=True, example=torch.zeros(10, 1, 2))
    assert not list(tmp_path.iterdir())


def test_a_state_that_the_graph_cannot_hold_is_refused(tmp_path):
    class Keeping(nn.Sequential):
        h = None

        def forward(self, x):
            y, self.h = self[0](x, self.h)
            return y

    with pytest.raises(InputError, match="keeps a state"):
        export_onnx(Keeping(recurra.GRU(2, 3)), tmp_path / "own.onnx", sequence=True)


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_own_exporter_keeps_the_loop_over_time(tmp_path):
    model, path = recurra.sLSTM(4, 4, batch_first=True).eval(), tmp_path / "traced.onnx"
    torch.onnx.export(model, (example(model, 2, 3),), path, dynamic_shapes=({0: "batch", 1: "time"},), verbose=False)
    x = example(model, 3, 7)
    found = open_session(path).run(None, {"input": x.numpy()})[0]
    torch.testing.assert_close(torch.tensor(found), run(model, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [recurra.sLSTM, recurra.mLSTM])
def test_pytorchs_own_exporter_is_never_silently_wrong(layer, tmp_path):
    """A trace of one step looks valid for any length, so its graph itself has to refuse the others."""
    model, path = layer(4, 4, batch_first=True).eval(), tmp_path / "traced.onnx"
    torch.onnx.export(model, (example(model, 2, 1),), path, dynamic_shapes=({1: "time"},), verbose=False)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnxruntime.InferenceSession(path).run(None, {"input": example(model, 2, 7).numpy()})


@pytest.mark.parametrize("name", ["mlstm", "xlstm"])
def test_an_exported_program_can_be_saved_with_its_state(name, tmp_path):
    model = build(name).eval()
    x = torch.randn(2, 3, model.input_size)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), model(x), atol=1e-4, rtol=1e-4)
