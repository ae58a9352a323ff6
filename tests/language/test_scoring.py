import math

import pytest
import torch

from recurra.language import documents, evaluate, log_likelihoods, scoring

TEXT = "The θάλασσα is wide, and the café is shut.\n" * 8


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 7)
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
