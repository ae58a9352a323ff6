import json

import numpy as np
import pytest
import torch

import recurra
from recurra.equations import cells
from recurra.errors import InputError
from recurra.language.tokenizer import ByteTokenizer, train_bpe
from tests.io.models import BUILDERS, Leaky, build, example, run


def round_trip(model, folder, **options):
    recurra.save(model, folder)
    return recurra.load(folder, **options)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_kind_comes_back_the_same(name, tmp_path):
    model = build(name)
    random_state = torch.get_rng_state()
    loaded = round_trip(model, tmp_path, cell=Leaky if name == "own_cell" else None)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (type(loaded), loaded.config, loaded.training) == (type(model), model.config, False)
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


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header.update(kind="os.system"), "does not know"),
        (lambda header: header.update(format_version=2), "upgrade recurra"),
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
