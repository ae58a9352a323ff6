import random

import pytest
import tokenizers
import torch

import recurra
from recurra.errors import InputError
from recurra.language import Context, SubwordTokenizer, generate, generation
from recurra.language.tokenizer import train_bpe

OPTIONS = {"max_tokens": 30, "seed": 0, "repetition_penalty": 1.2}


def sentencepiece_like(prose):
    """It marks the start of a text, and has no words: any cut changes its tokens."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.normalizer = tokenizers.normalizers.Prepend("▁")
    made.decoder = tokenizers.decoders.Fuse()
    made.train_from_iterator([prose], tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False))
    return SubwordTokenizer(made.to_str())


@pytest.fixture
def counter():
    """A model whose state sums up everything that it has read, and forgets none of it."""
    model = recurra.LanguageModel(300, recurra.LSTM(16, 16))
    model.backbone.bias_ih_l0.data[:32] = torch.tensor([-3.0, 30.0]).repeat_interleave(16)
    model.backbone.bias_ih_l0.data[32:48] = model.backbone.bias_hh_l0.data[32:48] = 0
    model.head.weight.data *= 10
    model.tokenizer = recurra.language.ByteTokenizer()
    return model


def test_turns_equal_rereading(untrained, prose):
    context, text = Context(untrained), ""
    for fed in ("", prose[:5], prose[5:700], "θ"):
        written = context.feed(fed).generate("?", **OPTIONS)
        assert written == generate(untrained, f"{text}{fed}?", **OPTIONS)
        text += f"{fed}?{written}"


@pytest.mark.parametrize("make", [None, lambda prose: train_bpe([prose], 300), sentencepiece_like])
def test_text_fed_in_any_pieces_is_read_as_the_whole_would_be(counter, prose, make):
    counter.tokenizer = make(prose) if make else counter.tokenizer
    context, text = Context(counter), prose[:3000] + "a" * 700 + prose[:1500]
    cuts = sorted(random.Random(0).sample(range(len(text)), 60))
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        context.feed(text[start:stop])
    written = context.generate(**OPTIONS)
    assert written == generate(counter, text, **OPTIONS)
    assert written != generate(counter, text[2000:], **OPTIONS)


def test_a_turn_reads_no_more_after_40_kb_than_after_200_bytes(counter, prose, monkeypatch):
    def tokens_read_in_a_turn(past):
        context, counts, prefill = Context(counter).feed(past), [], generation.Stepper.prefill
        with monkeypatch.context() as patch:
            patch.setattr(
                generation.Stepper, "prefill", lambda self, x, lengths: counts.append(x.numel()) or prefill(self, x)
            )
            context.generate("and then", max_tokens=1)
        return sum(counts)

    assert 0 < tokens_read_in_a_turn(prose * 6) == tokens_read_in_a_turn(prose[:200]) < 80


def test_neither_a_stop_text_nor_pieces_left_untaken_join_the_context(counter):
    whole = generate(counter, "a", **OPTIONS)
    stopped, abandoned = Context(counter), Context(counter)
    taken = [stopped.generate("a", stop=whole[-4:], **OPTIONS), next(abandoned.stream("a", **OPTIONS))]
    for context, text in zip([stopped, abandoned], taken, strict=True):
        assert 0 < len(text) < len(whole)
        assert context.generate(**OPTIONS) == generate(counter, "a" + text, **OPTIONS)


def test_a_copy_goes_its_own_way(counter, prose):
    context = Context(counter).feed(prose[:500])
    branch = context.copy().feed(prose[500:900])
    assert branch.generate(**OPTIONS) == generate(counter, prose[:900], **OPTIONS)
    assert context.generate(**OPTIONS) == generate(counter, prose[:500], **OPTIONS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_context_continues_as_it_would_have_and_does_not_grow(untrained, prose, tmp_path, dtype):
    recurra.save(untrained.to(dtype), tmp_path / "model")
    context, sizes = Context(untrained), []
    for text in ("short", prose[:600], prose):
        context.feed(text).save(tmp_path / "context")
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "context").iterdir()))
        loaded = Context.load(tmp_path / "context", recurra.load(tmp_path / "model"))
        assert loaded.generate(**OPTIONS) == context.generate(**OPTIONS)
    assert sizes[2] < sizes[1] + 500


def test_a_context_neither_replaces_a_model_nor_opens_with_another(counter, tmp_path):
    recurra.save(counter, tmp_path / "model")
    with pytest.raises(InputError, match="holds a model"):
        Context(counter).save(tmp_path / "model")
    Context(counter).save(tmp_path / "context")
    counter.head.weight.data[0, 0] += 1
    with pytest.raises(InputError, match="other weights"):
        Context.load(tmp_path / "context", counter)


def test_a_refused_turn_leaves_the_context_as_it_was(counter):
    context = Context(counter).feed("a")
    for prompt, options in [("b", {"top_p": 2}), ("b", {"stop": ""}), ("caf\udce9", {})]:
        with pytest.raises(InputError):
            context.generate(prompt, **options)
    assert context.generate(**OPTIONS) == generate(counter, "a", **OPTIONS)
