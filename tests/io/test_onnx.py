import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import recurra
from recurra.errors import InputError
from recurra.io import export_onnx
from tests.io.models import build, example, run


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


@pytest.mark.parametrize("name", ["rnn_cell", "lstm", "language_paper"])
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [recurra.RNN, recurra.mLSTM])
def test_pytorchs_own_exporter_is_never_silently_wrong(layer, tmp_path):
    """A trace of one step looks valid for any length, so its graph itself has to refuse the others."""
    model, path = layer(4, 4, batch_first=True).eval(), tmp_path / "traced.onnx"
    torch.onnx.export(model, (example(model, 2, 1),), path, dynamic_shapes=({1: "time"},), verbose=False)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnxruntime.InferenceSession(path).run(None, {"input": example(model, 2, 7).numpy()})
