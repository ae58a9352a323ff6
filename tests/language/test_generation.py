import numpy as np
import pytest
import torch

import recurra
from recurra.errors import InputError
from recurra.language import generate, generation, stream
from recurra.language.sampling import Sampler
from recurra.language.tokenizer import train_bpe

PROMPTS = ["", "a", "θάλασσα", "a prompt that is longer than one chunk of the prefill"]


def greedy_by_whole_passes(model, prompt, count):
    ids = list(b"\n" + prompt.encode())
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(model.eval()(torch.tensor([ids]))[0][0, -1].argmax()))
    return bytes(ids[-count:]).decode(errors="ignore")


def test_a_batch_of_unequal_prompts_equals_whole_passes_over_each(untrained, monkeypatch):
    monkeypatch.setattr(generation, "TOKENS_AT_ONCE", 64)
    texts = generate(untrained, PROMPTS, max_tokens=20, temperature=0)
    assert untrained.training
    assert texts == [greedy_by_whole_passes(untrained, prompt, 20) for prompt in PROMPTS]
    assert len(set(texts)) > 1


def test_seeds_repeat_and_rows_differ(untrained):
    first, second = generate(untrained, ["x", "x"], max_tokens=40, seed=1)
    assert first != second
    assert first == generate(untrained, "x", max_tokens=40, seed=1)
    assert first != generate(untrained, "x", max_tokens=40, seed=2)


def test_stop_text_is_never_streamed_and_a_near_miss_is_not_lost(untrained):
    options = {"max_tokens": 120, "seed": 0, "temperature": 2}
    whole = generate(untrained, **options)
    stop = whole[25:29]
    assert "".join(stream(untrained, stop=["never!", stop], **options)) == whole[: whole.index(stop)]
    assert generate(untrained, stop=[whole[5:8] + "never!", whole[-2:] + "never!"], **options) == whole


def test_streaming_leaves_the_callers_gradient_mode_alone(untrained):
    pieces = stream(untrained, seed=0)
    next(pieces)
    assert torch.is_grad_enabled()


def test_the_end_mark_stops_and_spare_ids_are_never_drawn(prose):
    model = recurra.LanguageModel(400, recurra.GRU(8, 8))
    with pytest.raises(InputError, match="without a tokenizer"):
        generate(model)
    model.tokenizer = train_bpe([prose], 280)
    drawn = []
    model.tokenizer.decoder = lambda before: lambda token: drawn.append(token) or "x"
    assert 0 < len(generate(model, max_tokens=5000, seed=0)) < 5000
    assert max(drawn) < 280


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    logits, sampler = np.log(np.float32([0.1, 0.4, 0.05, 0.3, 0.15])) + 50, Sampler(**options)
    counts = np.bincount([sampler(logits, draw) for draw in np.arange(1000) / 1000], minlength=5)
    np.testing.assert_allclose(counts / 1000, np.divide(weights, sum(weights)), atol=0.0015)


def test_the_repetition_penalty_shrinks_positive_logits_and_stretches_negative_ones():
    logits, sampler = np.float32([2, -1, 0.5]), Sampler(repetition_penalty=2)
    counts = np.bincount([sampler(logits, draw, [0, 1, 0]) for draw in np.arange(1000) / 1000])
    np.testing.assert_allclose(counts / 1000, torch.tensor([1, -2, 0.5]).softmax(0), atol=0.0015)


def test_the_repetition_penalty_covers_the_prompt_and_the_last_64_tokens():
    model = recurra.LanguageModel(256, recurra.GRU(4, 4))
    logits = (2 - torch.arange(256) / 256).roll(48)  # "0" is likeliest, then "1", and so on.
    model.head.register_forward_hook(lambda _, __, output: logits.expand_as(output))
    written = generate(model, "01", max_tokens=70, temperature=0, repetition_penalty=10)
    assert written == "".join(chr(48 + n % 65) for n in range(2, 72))


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 0}, {"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"max_tokens": -1}, {"stop": ""}],
)
def test_bad_options_are_refused_before_the_first_piece(options):
    with pytest.raises(InputError):
        stream(recurra.LanguageModel(256, recurra.GRU(8, 8)), **options)


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(InputError, match="not finite"):
        Sampler()(np.float32([0, np.nan, 1]), 0.5)


@pytest.mark.parametrize(
    ("function", "prompt"), [(generate, [1, 2]), (generate, torch.tensor([[1]])), (generate, 3), (stream, ["a", "b"])]
)
def test_a_prompt_that_is_no_text_says_what_is_taken(function, prompt):
    with pytest.raises(TypeError, match="list of texts"):
        function(recurra.LanguageModel(256, recurra.GRU(8, 8)), prompt)
