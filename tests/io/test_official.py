import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import yaml
from safetensors.torch import save_file, save_model

import recurra
from recurra.errors import InputError
from recurra.io import checkpoint
from recurra.language.tokenizer import train_bpe
from tests.io import official
from tests.io.official import IDS, outputs


def assert_same_outputs(ours, theirs, x=IDS):
    torch.testing.assert_close(outputs(ours, x), outputs(theirs, x), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def paper():
    return official.paper_model()


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A model of transformers, and the sharded folder that it writes."""
    model, folder = official.transformers_model(), tmp_path_factory.mktemp("pretrained")
    model.save_pretrained(folder, max_shard_size="500KB")
    return model, folder


@pytest.fixture
def folder(pretrained, tmp_path):
    return shutil.copytree(pretrained[1], tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


PAPER_OPTIONS = {
    "both blocks": {},
    "mLSTM alone": {"slstm_at": [], "slstm_block": None},
    "sLSTM alone": {"slstm_at": "all", "mlstm_block": None},
    "biases": {"bias": True, "feedforward": {"bias": True}},
    "own sizes": {
        "mlstm": {"num_heads": 4, "conv1d_kernel_size": 2, "qkv_proj_blocksize": 8, "proj_factor": 4.0},
        "slstm": {"num_heads": 3, "conv1d_kernel_size": 5},
        "feedforward": {"round_proj_up_to_multiple_of": 1},
    },
    "parts left out": {
        "slstm": {"conv1d_kernel_size": 0, "group_norm_weight": False},
        "feedforward": None,
        "add_post_blocks_norm": False,
    },
    "tied": {"tie_weights": True},
}


@pytest.mark.parametrize("options", PAPER_OPTIONS.values(), ids=PAPER_OPTIONS)
def test_paper_models_from_either_backend_give_the_official_logits(options):
    theirs = official.paper_model(**options)
    for source in (theirs, theirs.state_dict(), official.as_saved_by_cuda_backend(theirs)):
        ours = recurra.from_xlstm(source, config=None if source is theirs else theirs.config)
        assert_same_outputs(ours, theirs)
        assert (ours.head.weight is ours.embedding.weight) == theirs.config.tie_weights


@pytest.mark.parametrize("activation", ["relu", "relu^2", "sigmoid", "swish", "selu"])
def test_the_activation_comes_from_the_config(activation):
    theirs = official.paper_model(feedforward={"act_fn": activation})
    assert_same_outputs(recurra.from_xlstm(theirs.state_dict(), config=theirs.config), theirs)


@pytest.mark.parametrize("config", [None, {"act_fn": "swish", "learning_rate": 0.1}])
def test_without_a_config_the_official_defaults_are_assumed_with_a_warning(config):
    constants = {"gate_soft_cap": 15.0, "norm_eps": 1e-6}
    for theirs, x, defaults in [
        (official.paper_model(), (), {"slstm_block": {"feedforward": {"act_fn": "gelu"}}}),
        (official.large_model(), (), constants | {"output_logit_soft_cap": 30.0}),
        (official.large_model().backbone, (torch.ones(2, 3, 24).cumsum(2).sin(),), constants),
    ]:
        with pytest.warns(UserWarning, match="assumed.* config=") as caught:
            ours = recurra.from_xlstm(theirs.state_dict(), config=config)
        assert json.loads(re.search(r"\{.*\}", str(caught[0].message))[0]) == defaults
        assert caught[0].filename == __file__
        assert_same_outputs(ours, theirs, *x)


@pytest.mark.filterwarnings("error:no config")
def test_any_config_of_the_model_settles_what_the_tensors_do_not_show(tmp_path):
    for theirs, setting in [
        (official.paper_model(), {"embedding_dim": 24}),
        (official.paper_model(feedforward={"act_fn": "swish"}), {"slstm_block": {"feedforward": {"act_fn": "swish"}}}),
        (official.large_model(gate_soft_cap=2.0), {"gate_soft_cap": 2.0}),
    ]:
        assert_same_outputs(recurra.from_xlstm(theirs.state_dict(), config=setting), theirs)
        assert_same_outputs(recurra.from_xlstm(torch.nn.DataParallel(theirs)), theirs)
        torch.save(theirs.state_dict(), tmp_path / "last.pt")
        (tmp_path / "config.json").write_text(json.dumps(setting))
        assert_same_outputs(recurra.load(tmp_path / "last.pt"), theirs)


@pytest.mark.filterwarnings("error:no config")
@pytest.mark.parametrize("options", [{"slstm_at": [], "slstm_block": None}, {"feedforward": None}])
def test_a_model_without_an_activation_needs_no_config(options):
    theirs = official.paper_model(**options)
    assert_same_outputs(recurra.from_xlstm(theirs.state_dict()), theirs)


def test_bare_stacks_become_networks():
    x = torch.randn(2, 70, 24, generator=torch.Generator().manual_seed(0))
    for theirs in (official.paper_model(language=False), official.large_model().backbone):
        ours = recurra.from_xlstm(theirs.state_dict(), config=theirs.config)
        assert isinstance(ours, recurra.xLSTM)
        assert_same_outputs(ours, theirs, x)


LARGE_OPTIONS = {
    "default": {},
    "biases": {"use_bias": True},
    "own sizes": {"qk_dim_factor": 0.75, "v_dim_factor": 1.5, "num_heads": 3, "ffn_round_up_to_multiple_of": 5},
    "own constants": {"gate_soft_cap": 2.0, "output_logit_soft_cap": 3.0, "norm_eps": 1e-2},
    "no caps or last norm": {"gate_soft_cap": None, "output_logit_soft_cap": None, "add_out_norm": False},
}


@pytest.mark.parametrize("weight_mode", ["single", "fused"])
@pytest.mark.parametrize("options", LARGE_OPTIONS.values(), ids=LARGE_OPTIONS)
def test_large_models_give_the_official_logits(options, weight_mode, tmp_path):
    theirs = official.large_model(weight_mode=weight_mode, **options)
    tensors = list(theirs.state_dict().items())
    for shard in range(2):
        save_file(dict(tensors[shard::2]), tmp_path / f"model_{shard}.safetensors")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(dataclasses.asdict(theirs.config)))
    assert_same_outputs(recurra.load(tmp_path), theirs)


def test_transformers_models_give_the_official_logits(pretrained, tmp_path):
    theirs, sharded = pretrained
    assert len(list(sharded.glob("*.safetensors"))) > 1
    for source in (sharded, theirs):
        assert_same_outputs(recurra.from_xlstm(source), theirs)
    assert_same_outputs(recurra.from_xlstm(theirs.state_dict(), config=theirs.config), theirs)
    theirs = official.transformers_model(use_bias=True, add_out_norm=False, gate_soft_cap=1.0)
    theirs.save_pretrained(tmp_path)
    assert_same_outputs(recurra.load(str(tmp_path)), theirs)


def test_a_hub_id_brings_the_model_and_its_tokenizer(pretrained, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--someone--xlstm", "0" * 40
    snapshot = shutil.copytree(pretrained[1], repository / "snapshots" / commit)
    tokenizer = train_bpe(["the cat sat on the mat"], 260)
    (snapshot / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    ours = recurra.load("someone/xlstm")
    assert_same_outputs(ours, pretrained[0])
    assert ours.tokenizer.encode("the mat") == tokenizer.encode("the mat")
    assert (ours.tokenizer.start_id, ours.tokenizer.eos_id) == (0, 0)
    with pytest.raises(InputError, match="someone/else is not a folder here"):
        recurra.load("someone/else")


@pytest.mark.parametrize(
    ("added", "config", "settings", "expected"),
    [
        ({0: "<|endoftext|>", 1: "<|padding|>"}, {}, {}, (0, 0)),
        ({0: "<unk>", 1: "<s>", 2: "</s>"}, {}, {}, (1, 2)),
        ({2: "<pad>", 5: "<|endoftext|>"}, {}, {}, (None, 5)),
        ({0: "[start]", 2: "[stop]"}, {}, {}, (0, 2)),
        ({4: "[start]", 5: "[stop]"}, {}, {"bos_token": {"content": "[start]"}, "eos_token": "[stop]"}, (4, 5)),
        ({4: "<s>", 5: "</s>", 6: "[turn]"}, {"bos_token_id": None, "eos_token_id": [3, 6]}, {}, (None, 6)),
        ({}, {"bos_token_id": "0", "eos_token_id": []}, {}, (None, None)),
    ],
)
def test_only_an_added_token_begins_or_ends_a_text(folder, added, config, settings, expected):
    words = [added.get(index, chr(ord("a") + index)) for index in range(8)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(list(added.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_config(folder, **config)
    ours = recurra.load(folder).tokenizer
    assert (ours.bos_id, ours.eos_id) == expected


def test_sharded_pickles_are_found_among_a_trainers_other_files(pretrained, tmp_path):
    theirs, tensors, shards = pretrained[0], list(pretrained[0].state_dict().items()), {}
    for shard in range(2):
        torch.save(dict(tensors[shard::2]), tmp_path / f"pytorch_model-{shard}.bin")
        shards |= dict.fromkeys(dict(tensors[shard::2]), f"pytorch_model-{shard}.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "training_args.bin").touch()
    theirs.config.save_pretrained(tmp_path)
    assert_same_outputs(recurra.load(tmp_path), theirs)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's lists of open files")
@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_a_refused_checkpoint_is_closed_while_its_error_is_held(paper, name, tmp_path):
    official.write_weights(paper.state_dict() | {"stray.weight": torch.ones(3)}, tmp_path / name)
    (tmp_path / "config.yaml").write_text("slstm_block:\n  feedforward:\n    proj_factor: 1.3\n")
    with pytest.raises(InputError) as held:
        recurra.load(tmp_path)
    assert "stray.weight" in str(held.value)
    assert tmp_path / name not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]
    assert str(tmp_path / name) not in Path("/proc/self/maps").read_text()


def test_files_as_training_scripts_save_them(paper, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("slstm_block:\n  feedforward:\n    proj_factor: 1.3\n")
    monkeypatch.setattr(checkpoint._TorchFile, "_RENEW_AFTER_BYTES", 20_000)
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in paper.state_dict().items()}
    torch.save({"step": 3, "model": wrapped, "optimizer": {"lr": 0.1}}, tmp_path / "last.ckpt")
    assert_same_outputs(recurra.load(tmp_path / "last.ckpt"), paper)
    assert_same_outputs(recurra.load(tmp_path), paper)
    save_file(paper.state_dict(), tmp_path / "best.safetensors")
    assert_same_outputs(recurra.load(tmp_path / "best.safetensors"), paper)
    with pytest.raises(InputError, match=r"name one of best\.safetensors, last\.ckpt"):
        recurra.load(tmp_path)


def test_a_tied_matrix_may_be_stored_once(tmp_path):
    theirs = official.paper_model(tie_weights=True)
    save_model(theirs, tmp_path / "model.safetensors")
    (tmp_path / "config.yaml").write_text(
        "model:\n  tie_weights: true\n  vocab_size: ${dataset.vocab_size}\n  slstm_block: {feedforward: {}}\n"
    )
    assert_same_outputs(recurra.load(tmp_path), theirs)


def test_the_result_is_a_trainable_copy_in_the_dtype_asked_for(paper, tmp_path):
    ours = recurra.from_xlstm(paper)
    theirs = {weight.untyped_storage().data_ptr() for weight in paper.parameters()}
    assert all(
        weight.requires_grad and weight.untyped_storage().data_ptr() not in theirs for weight in ours.parameters()
    )
    recurra.save(ours, tmp_path)
    assert_same_outputs(recurra.load(tmp_path), paper)
    narrow = {name: tensor.bfloat16() for name, tensor in paper.state_dict().items()}
    for model in (recurra.from_xlstm(narrow, config=paper.config), recurra.from_xlstm(paper, dtype=torch.bfloat16)):
        assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("build", [official.paper_model, official.large_model])
def test_every_missing_tensor_is_named(build):
    theirs = build()
    for name in theirs.state_dict():
        tensors = {key: tensor for key, tensor in theirs.state_dict().items() if key != name}
        with pytest.raises(InputError, match=f"{name}|add_post_blocks_norm|add_out_norm"):
            recurra.from_xlstm(tensors, config=theirs.config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_head.weight": torch.zeros(3)}, r"unknown: value_head\.weight"),
        ({"lm_head.weight": torch.zeros(5, 24)}, r"lm_head\.weight is \(5, 24\), not \(23, 24\)"),
        ({"lm_head.weight": torch.zeros(23, 24, dtype=torch.int8)}, "quantised"),
        ({"step": 3}, "not tensors: step"),
    ],
)
def test_unusable_tensors_are_named(paper, change, message):
    with pytest.raises(InputError, match=message):
        recurra.from_xlstm(paper.state_dict() | change, config=paper.config)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 2**20},
        {"num_hidden_layers": 10**9},
        {"num_heads": 2},
        {"vocab_size": 10**10},
        {"use_bias": True},
        {"qk_dim_factor": 1.0},
        {"ffn_proj_factor": 8},
        {"eps": 1e-3},
        {"gate_soft_cap": "high"},
        {"output_logit_soft_cap": float("inf")},
        {"norm_eps": -1},
        {"v_dim_factor": 1e308},
        {"ffn_round_up_to_multiple_of": [64]},
        {"chunkwise_kernel": "chunkwise--another_siging"},
        {"step_kernel": "native_siging"},
        {"normalize_siging": False, "chunkwise_kernel": "chunkwise--triton_xl_chunk_siging"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_config_that_disagrees_is_refused_before_any_tensor_is_read(folder, change, monkeypatch):
    edit_config(folder, **change)
    monkeypatch.delattr(checkpoint.Checkpoint, "read")
    with pytest.raises(InputError, match=next(iter(change))):
        recurra.load(folder)


def test_damaged_or_foreign_folders_are_explained(folder):
    shard = next(folder.glob("model-00002*"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(InputError, match=f"{shard.name} is truncated"):
        recurra.load(folder)
    shard.unlink()
    with pytest.raises(InputError, match=shard.name):
        recurra.load(folder)
    edit_config(folder, model_type="gpt2")
    with pytest.raises(InputError, match="'gpt2' model, not an xLSTM"):
        recurra.load(folder)


def test_only_tensors_are_unpickled(paper, tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"model": paper.state_dict(), "config": paper.config}, path)
    with pytest.raises(InputError, match="never unpickled"):
        recurra.load(path)
    torch.save(torch.nn.LSTM(2, 2).state_dict(), path)
    with pytest.raises(InputError, match=r"no checkpoint of the xlstm package.*weight_ih_l0"):
        recurra.load(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        recurra.load(path)


@pytest.mark.parametrize(
    "kernel",
    ["parallel--native_siging_autograd", "parallel--native_siging_custbw", "chunkwise--triton_xl_chunk_siging"],
)
def test_a_sigmoid_input_gate(kernel, tmp_path):
    runnable = kernel if "native" in kernel else "parallel--native_siging_autograd"  # Triton's needs a GPU.
    theirs = official.large_model(chunkwise_kernel=runnable, mode="train", return_last_states=False)
    for block in theirs.backbone.blocks:
        layer = block.mlstm_layer
        layer.igate_preact.bias.data.fill_(2)  # Where it starts, at −10, the two gates are alike.
        # Their layer unpacks a state, which their parallel kernels do not return.
        layer.mlstm_backend.register_forward_hook(lambda backend, inputs, h: (h, None))
    ours = recurra.from_xlstm(theirs, config={"chunkwise_kernel": kernel})
    assert_same_outputs(ours, theirs)
    with pytest.raises(InputError, match="input_gate"):
        recurra.to_transformers(ours, tmp_path)
