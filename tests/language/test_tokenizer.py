import random
from unittest.mock import Mock

import pytest
import tokenizers

from recurra.errors import InputError
from recurra.language import ByteTokenizer, load_tokenizer, tokenizer_from_files
from recurra.language.tokenizer import train_bpe

UNSEEN = "日本語 🌊\tand  spaces \n"


def test_byte_ids_are_byte_values():
    assert ByteTokenizer().encode("aé") == [97, 195, 169]


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
def test_any_text_survives_and_no_ids_give_broken_characters(kind, prose):
    tokenizer = ByteTokenizer() if kind == "bytes" else train_bpe([prose], 300)
    tokenizer = tokenizer_from_files(tokenizer.files(), tokenizer.vocab_size)
    assert tokenizer.decode(tokenizer.encode(UNSEEN)) == UNSEEN
    noise = tokenizer.decode(random.Random(0).choices(range(tokenizer.vocab_size), k=3000))
    assert len(noise) > 1000
    assert "\ufffd" not in noise


def test_a_file_keeps_its_word_spacing_and_loses_its_truncation(tmp_path):
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "▁a": 1, "▁cat": 2}, "</s>"))
    made.pre_tokenizer, made.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    made.enable_truncation(2)
    made.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("a cat a cat") == [1, 2, 1, 2]
    assert tokenizer.decoder(before=[1])(2) == " cat"
    assert tokenizer.start_id == tokenizer.eos_id == 0
    with_bos = load_tokenizer(tmp_path / "tokenizer.json", bos_id=2)
    assert tokenizer_from_files(with_bos.files(), 3).start_id == 2


def test_a_missing_or_damaged_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(InputError, match="no valid tokenizer"):
        load_tokenizer(tmp_path)


def test_a_byte_that_is_no_character_is_refused(prose):
    for tokenizer in (ByteTokenizer(), train_bpe([prose], 260)):
        with pytest.raises(InputError, match="not valid Unicode after 'caf'"):
            tokenizer.encode("caf\udce9")


@pytest.mark.parametrize("kind", [OSError, Exception])
def test_a_failed_download_keeps_its_whole_cause(monkeypatch, kind):
    error = kind("401 Client Error.\n\nRepository Not Found")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=r"401 Client Error\. Repository Not Found"):
        load_tokenizer("nobody/nothing")
