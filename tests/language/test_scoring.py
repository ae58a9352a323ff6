import math

import pytest
import tokenizers
import torch

import recurra
from recurra.errors import InputError
from recurra.language import SubwordTokenizer, documents, evaluate, log_likelihoods, packing, scoring, train
from recurra.language.tokenizer import train_bpe

TEXT = "The θάλασσα is wide, and the café is shut.\n" * 8


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 7)
    monkeypatch.setattr(packing, "RUN_TOKENS", 100)
    monkeypatch.setattr(scoring, "TOKENS_AT_ONCE", 37)
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "a.txt"


def log_probabilities(model, data):
    """Of each byte after the first, from one pass."""
    ids = torch.tensor(list(data))
    with torch.no_grad():
        return model.eval()(ids[None, :-1])[0][0].double().log_softmax(1)[range(len(ids) - 1), ids[1:]]


def test_a_file_read_in_chunks_scores_as_one_pass(untrained, file):
    score = evaluate(untrained, file)[str(file)]
    assert untrained.dropout.training
    expected = -log_probabilities(untrained, b"\n" + TEXT.encode()).mean().item()
    assert score.bytes == score.tokens == len(TEXT.encode())
    assert score.nats_per_byte == pytest.approx(expected, rel=1e-5)
    assert score.bits_per_byte == pytest.approx(expected * math.log2(math.e), rel=1e-5)
    assert score.perplexity == pytest.approx(math.exp(expected), rel=1e-4)


def test_windows_over_the_last_part_score_as_separate_passes(untrained, file):
    data = b"\n" + TEXT[len(TEXT) // 2 :].encode()
    expected = -sum(log_probabilities(untrained, data[at : at + 31]).sum() for at in range(0, len(data) - 1, 30))
    assert evaluate(untrained, file, last=0.5, window=30)[str(file)].nats == pytest.approx(expected.item(), rel=1e-5)


def test_continuations_score_the_same_in_any_batch(untrained, file):
    pairs = [("The ", "θάλασσα"), ("", TEXT), ("a", " b"), ("only context", ""), ("", "")]
    results = log_likelihoods(untrained, pairs, batch_size=3)
    for (context, continuation), (total, _) in zip(pairs[:4], results, strict=False):
        expected = log_probabilities(untrained, f"\n{context}{continuation}".encode())[len(context.encode()) :]
        assert total == pytest.approx(expected.sum().item(), rel=1e-5)
    assert results[4] == (0, True)


def test_only_the_likeliest_continuation_is_greedy(untrained):
    untrained.head.weight.data[128:] = 0
    pairs = [("x", chr(byte)) for byte in range(128)]
    results = log_likelihoods(untrained, pairs)
    assert [greedy for _, greedy in results] == [result == max(results) for result in results]


def test_what_a_model_trained_on_is_left_out_under_any_name_unless_asked_for(book, prose, tmp_path, caplog):
    model = recurra.LanguageModel(256, recurra.GRU(8, 8))
    (whole := tmp_path / "whole.txt").write_text(TEXT * 2, encoding="utf-8")
    train(book, model=model, held_out=0.25, steps=2, device="cpu")
    train(whole, model=model, held_out=0, steps=2, device="cpu")
    recurra.save(model, tmp_path / "model")
    model = recurra.load(tmp_path / "model")
    (copy := tmp_path / "copy.txt").write_text(prose, encoding="utf-8-sig", newline="\r\n")
    (new := tmp_path / "new.txt").write_text(TEXT, encoding="utf-8")

    scored = {name: score.bytes for name, score in evaluate(model, [copy, whole, new]).items()}
    assert scored == {str(copy): len(prose[int(0.75 * len(prose)) :].encode()), str(new): len(TEXT.encode())}
    assert "only the part that was held out" in caplog.text
    assert evaluate(model, copy, last=0.25) == evaluate(model, copy)
    assert "flatters" not in caplog.text
    assert evaluate(model, copy, last=1)[str(copy)].bytes == len(prose.encode())
    assert "flatters" in caplog.text
    with pytest.raises(InputError, match="trained on all of"):
        evaluate(model, whole)


def test_a_tokenizer_that_cannot_spell_the_text_is_refused(book):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "the": 1}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model = recurra.LanguageModel(2, recurra.GRU(4, 4))
    model.tokenizer = SubwordTokenizer(words.to_str())
    for use in (lambda: evaluate(model, book), lambda: train(book, model=model, steps=1)):
        with pytest.raises(InputError, match="cannot spell"):
            use()


def test_normalising_and_special_tokens_are_no_failure_to_spell(tmp_path):
    bpe = tokenizers.Tokenizer.from_str(train_bpe([TEXT], 260).definition)
    bpe.normalizer = tokenizers.normalizers.NFC()
    model = recurra.LanguageModel(260, recurra.GRU(4, 4))
    model.tokenizer = SubwordTokenizer(bpe.to_str())
    (path := tmp_path / "a.txt").write_text(text := "cafe\u0301 \ufffd<|endoftext|>", encoding="utf-8")
    assert evaluate(model, path)[str(path)].bytes == len(text.encode())


def test_a_million_losses_add_up_exactly(tmp_path):
    model = recurra.LanguageModel(256, recurra.GRU(1, 1))
    torch.nn.init.zeros_(model.head.weight)
    (path := tmp_path / "a.txt").write_text("abc " * 250_000)
    assert evaluate(model, path)[str(path)].nats_per_byte == pytest.approx(math.log(256), rel=1e-7)
