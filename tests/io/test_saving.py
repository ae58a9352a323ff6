import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import parametrizations, prune

import recurra
from recurra.equations import cells
from recurra.errors import InputError
from recurra.language.tokenizer import ByteTokenizer, train_bpe
from recurra.nn.description import describe_module
from recurra.training.hardware import recomputing
from tests.io.models import BUILDERS, Leaky, build, example, run


def round_trip(model, folder, **options):
    recurra.save(model, folder)
    return recurra.load(folder, **options)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_kind_comes_back_the_same(name, tmp_path):
    model = build(name)
    random_state = torch.get_rng_state()
    loaded = round_trip(model, tmp_path, cell=Leaky if name in ("own_cell", "block") else None)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (type(loaded), describe_module(loaded), loaded.training) == (type(model), describe_module(model), False)
    assert [name for name, _ in loaded.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert all(weight.requires_grad for weight in loaded.parameters())
    x = example(model, 2, 5)
    assert torch.equal(run(loaded, x), run(model, x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes_are_kept_or_converted_on_request(dtype, tmp_path):
    model = build("language_paper").to(dtype)
    torch.testing.assert_close(round_trip(model, tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    converted = recurra.load(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(converted.state_dict(), model.float().state_dict(), rtol=0, atol=0)
    assert converted.head.weight is converted.embedding.weight


def test_the_tokenizer_travels_with_the_model(tmp_path):
    model = recurra.LanguageModel(270, recurra.LSTM(4, 4))
    model.tokenizer = train_bpe(["η γάτα κάθεται"], 270)
    tokenizer = round_trip(model, tmp_path).tokenizer
    assert (tokenizer.encode("η γάτα"), tokenizer.eos_id) == (model.tokenizer.encode("η γάτα"), model.tokenizer.eos_id)
    assert isinstance(round_trip(build("language_paper"), tmp_path).tokenizer, ByteTokenizer)
    assert not (tmp_path / "tokenizer.json").exists()


def test_a_users_cell_is_supplied_by_the_caller_and_must_fit(tmp_path):
    model = recurra.LanguageModel(20, build("own_cell")).eval()
    with pytest.raises(InputError, match="cell=Leaky"):
        round_trip(model, tmp_path)
    with pytest.raises(InputError, match="Leaky declared"):
        recurra.load(tmp_path, cell=cells.GRU)
    x = example(model, 2, 5)
    assert torch.equal(run(recurra.load(tmp_path, cell=Leaky), x), run(model, x))
    assert round_trip(recurra.Recurrent(cells.GRU, 4, 4, num_heads=2), tmp_path).cell is cells.GRU


def test_wrappers_numpy_sizes_and_paths_to_a_file_of_the_folder_are_understood(tmp_path):
    model = recurra.GRU(np.int64(3), 4)
    recurra.save(torch.nn.DataParallel(torch.compile(model)), str(tmp_path))
    torch.testing.assert_close(recurra.load(tmp_path / "model.safetensors").state_dict(), model.state_dict())


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    class Doubled(recurra.LSTM):
        pass

    resized, swapped = build("language_gru"), build("xlstm")
    resized.head = recurra.nn.Linear(4, 2)
    swapped.blocks[0].dropout = torch.nn.ReLU()
    for model, message in [
        (Doubled(2, 2), "Doubled"),
        (torch.nn.LSTM(2, 2), "state_dict"),
        (resized, r"unknown: head\.bias"),
        (swapped, r"blocks\.0\.dropout"),
    ]:
        with pytest.raises(InputError, match=message):
            recurra.save(model, tmp_path)
    with pytest.raises(TypeError, match="model and then a folder"):
        recurra.save(tmp_path, resized)
    assert not list(tmp_path.iterdir())


def other_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return {"sigmoid": "exp", "exp": "sigmoid", "tanh": "relu"}.get(value, "tanh")
    return 1 if value is None else value + 0.25 if isinstance(value, float) else value + 1


@pytest.mark.parametrize("name", ["rnn_cell", "rnn", "slstm", "mlstm", "xlstm", "language_gru"])
def test_a_change_to_any_public_attribute_is_kept_or_refused(name, tmp_path):
    model, refused = build(name), 0
    for path, part in model.named_modules():
        for attribute, value in list(vars(part).items()):
            if attribute[0] == "_" or attribute == "training" or not isinstance(value, int | float | str | None):
                continue
            setattr(part, attribute, other_value(value))
            try:
                recurra.save(model, tmp_path)
            except InputError:
                refused += 1
            else:
                loaded, x = recurra.load(tmp_path), example(model, 2, 5)
                assert getattr(loaded.get_submodule(path), attribute) == other_value(value)
                assert torch.equal(run(loaded, x), run(model, x))
            setattr(part, attribute, value)
    assert refused


def swap_feed_forward(model):
    other = recurra.xLSTM(8, 2, variant="large", num_heads=2, ffn_dim=8, activation="relu")
    model.backbone.blocks[0].ffn = other.blocks[0].ffn


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.register_forward_hook(print), "it has a hook"),
        (lambda model: model.head.register_forward_pre_hook(print), "head has a hook"),
        (lambda model: model.head.register_full_backward_hook(print), "head has a hook"),
        (lambda model: setattr(model.head, "forward", torch.tanh), r"head\.forward was replaced"),
        (lambda model: setattr(model, "_embed", model.head.forward), "_embed was replaced"),
        (lambda model: setattr(model.backbone, "batch_first", False), r"backbone\.batch_first is False"),
        (lambda model: setattr(model.backbone.norm, "eps", torch.ones(8)), r"norm\.eps is tensor"),
        (lambda model: setattr(model.backbone.blocks[0], "ffn", None), "missing"),
        (lambda model: model.backbone.blocks.append(torch.nn.Tanh()), r"blocks\.2 was added"),
        (lambda model: model.head.register_buffer("scale", torch.ones(1), persistent=False), r"head\.scale was added"),
        (lambda model: parametrizations.weight_norm(model.head), "parametrizations"),
        (lambda model: prune.l1_unstructured(model.head, "weight", 0.5), "weight_mask"),
        (lambda model: model.to(torch.float8_e4m3fn), "quantised"),
        (lambda model: model.to("meta"), "meta device"),
        (swap_feed_forward, r"blocks\.0\.ffn computes another function"),
    ],
)
def test_an_edit_that_would_be_lost_is_refused_by_name(edit, message, tmp_path):
    edit(model := build("language_large"))
    with pytest.raises(InputError, match=message):
        recurra.save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_what_leaves_the_function_alone_does_not_stop_a_save(tmp_path):
    model = build("language_large").requires_grad_(False)
    x = example(model, 2, 5)
    model.backbone.blocks[1] = model.backbone.blocks[0]
    expected, model.note = run(model, x), "mine"
    model.register_forward_hook(print).remove()
    model.compile()
    with recomputing(model.backbone.blocks[0], True):
        assert torch.equal(run(round_trip(model.train(), tmp_path), x), expected)


@pytest.mark.parametrize("write", [recurra.save, recurra.to_transformers])
def test_a_users_tokenizer_is_not_swapped_for_another(write, tmp_path):
    class Lowering(ByteTokenizer):
        def encode_pieces(self, pieces):
            return super().encode_pieces([piece.lower() for piece in pieces])

    model = recurra.LanguageModel(256, build("language_large").backbone)
    model.tokenizer = Lowering()
    with pytest.raises(InputError, match="Lowering"):
        write(model, tmp_path)


@pytest.mark.parametrize("name", ["rnn_cell", "slstm", "mlstm", "own_cell", "language_paper", "language_large"])
def test_any_value_in_a_config_is_refused_in_one_line_or_gives_a_model_that_runs(name, tmp_path):
    model = build(name)
    recurra.save(model, tmp_path)
    header, x = json.loads((tmp_path / "config.json").read_text()), example(model, 1, 2)
    for config in (header["config"], header["config"].get("backbone", {}).get("config", {})):
        for key, original in config.items():
            for config[key] in (10**7, 10**400, float("nan"), -1, "1", [[1]], {"a": 1}):
                (tmp_path / "config.json").write_text(json.dumps(header))
                try:
                    loaded = recurra.load(tmp_path, cell=Leaky)
                except InputError as error:
                    assert "\n" not in str(error)
                else:
                    with recurra.use_backend("reference"):
                        assert run(loaded, x).isfinite().all()
            config[key] = original


def test_a_size_past_the_limit_loads_if_the_weights_have_it(tmp_path):
    assert round_trip(recurra.RNNCell(2**20 + 1, 1), tmp_path).input_size == 2**20 + 1


def test_weights_from_another_program_load_unless_they_are_quantised(tmp_path):
    recurra.save(model := build("gru"), tmp_path)
    doubled = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    save_file(doubled, tmp_path / "model.safetensors")
    torch.testing.assert_close(recurra.load(tmp_path).state_dict(), doubled)
    save_file({name: tensor.to(torch.int8) for name, tensor in doubled.items()}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="quantised"):
        recurra.load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header["config"].update(num_layers=10**5), "only 10 tensors"),
        (lambda header: header["config"].update(hidden_size=10**10), "no weight has an axis"),
        (lambda header: header["config"].update(batch_first="false"), "batch_first cannot be 'false'"),
        (lambda header: header.update(kind="os.system"), "does not know"),
        (lambda header: header.update(format_version=99), "upgrade recurra"),
        (lambda header: header["config"].update(hidden_size=10**6), r"weight_ih_l0 is \(24, 8\)"),
        (lambda header: header["config"].update(num_layers=3), "missing: weight_ih_l2"),
        (lambda header: header["config"].update(colour="red"), "colour"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(edit, message, tmp_path):
    recurra.save(build("lstm"), tmp_path)
    header = json.loads((tmp_path / "config.json").read_text())
    edit(header)
    (tmp_path / "config.json").write_text(json.dumps(header))
    with pytest.raises(InputError, match=message):
        recurra.load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_model_with_a_file_cut_short_or_lost_names_it(name, tmp_path):
    recurra.save(build("lstm"), tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        recurra.load(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match=name):
        recurra.load(tmp_path)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("recurra.io.hub._download")
    (tmp_path / "runs").mkdir()
    for source in ("runs/typo", "typo", "./other/typo", tmp_path / "other" / "typo"):
        with pytest.raises(InputError, match="no such file or folder"):
            recurra.load(source)
    with pytest.raises(InputError, match="holds no saved model"):
        recurra.load("runs")
