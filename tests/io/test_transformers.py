import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import recurra
from recurra.errors import InputError
from recurra.io import to_transformers
from recurra.language.tokenizer import ByteTokenizer, train_bpe
from tests.io.official import IDS, outputs, perturbed

TEXT = "η γάτα, the cat\n <0x41> 🐈"


def large(dim=24, *, vocab_size=256, language=(), **options):
    torch.manual_seed(0)
    backbone = recurra.xLSTM(dim, 2, **{"variant": "large", "num_heads": 2, **options})
    return perturbed(recurra.LanguageModel(vocab_size, backbone, **dict(language)), scale=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 128, "language": {"logit_cap": 3}},
        {"dim": 49, "key_dim": 2, "inner_dim": 32, "ffn_dim": 27, "gate_cap": 2, "norm_eps": 1e-2},
        {"bias": True, "language": {"tie_weights": True}},
    ],
    ids=["cached", "odd widths", "tied with biases"],
)
def test_transformers_computes_what_we_do(options, tmp_path):
    ours = large(**options)
    if options.get("bias"):
        ours.backbone.norm.bias.data.zero_()
    to_transformers(ours, tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(outputs(theirs), outputs(ours), rtol=0, atol=1e-4)
    generated = theirs.generate(IDS[:1, :5], max_new_tokens=5, do_sample=False)
    assert torch.equal(generated[:, 5:], outputs(ours, generated).argmax(-1)[:, 4:-1])
    torch.testing.assert_close(recurra.load(tmp_path).state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [ByteTokenizer, lambda: train_bpe([TEXT], 270)], ids=["bytes", "bpe"])
def test_the_tokenizer_goes_along(make, tmp_path):
    ours = large(vocab_size=270)
    ours.tokenizer = make()
    to_transformers(ours, tmp_path / "new")
    theirs, ids = AutoTokenizer.from_pretrained(tmp_path / "new"), ours.tokenizer.encode(TEXT)
    assert theirs(TEXT).input_ids == [ours.tokenizer.start_id, *ids]
    assert (theirs.decode(ids), theirs.eos_token_id) == (TEXT, ours.tokenizer.eos_id)
    back = recurra.load(tmp_path / "new").tokenizer
    assert (back.encode(TEXT), back.decode(ids), back.start_id) == (ids, TEXT, ours.tokenizer.start_id)


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "paper"},
        {"slstm_at": [0]},
        {"forget_gate": "exp"},
        {"activation": "gelu"},
        {"final_norm": False},
        {"gate_cap": None},
        {"ffn_dim": 0},
        {"ffn_bias": True},
        {"bias": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_transformers_cannot_express_is_refused(options, tmp_path):
    with pytest.raises(InputError, match=next(iter(options))):
        to_transformers(large(**options), tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    to_transformers(large(), ".")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


def test_a_folder_with_files_in_it_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        to_transformers(large(), tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"
