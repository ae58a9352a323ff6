import itertools
import json
import random

import numpy as np
import pytest
import torch

import recurra
from recurra.errors import InputError
from recurra.language import ByteTokenizer, Context, SubwordTokenizer, evaluate, generate, packing, train
from recurra.language.batches import Batches
from recurra.language.corpus import open_corpus, write_corpus
from recurra.language.documents import find_documents
from recurra.language.scoring import mean_loss, validation_rows
from recurra.language.tokenizer import train_bpe

TOKENIZER = ByteTokenizer(eos_id=255)
PAIRS = [(f"Q{'A' * (n * 7 % 23)}?", "xyz"[: n % 4]) for n in range(60)]


def write(path, pairs):
    path.write_text("".join(json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in pairs))
    return path


def corpus_of(folder, pairs, held_out=0):
    write_corpus(folder, find_documents(write(folder / "a.jsonl", pairs)), TOKENIZER, held_out)
    return open_corpus(folder, TOKENIZER)


def separate_losses(model, pairs):
    """Of the completions and end marks, with each record in a call of its own."""
    losses = []
    for prompt, completion in pairs:
        ids = torch.tensor([*f"\n{prompt}{completion}".encode(), 255])
        logits = model.eval()(ids[None, :-1])[0][0].detach().double()
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[len(prompt) :])
    return torch.cat(losses)


def test_records_are_held_out_whole_and_end_with_the_mark(tmp_path):
    corpus = corpus_of(tmp_path, [("AB", "c"), ("", "de"), ("F", "")], held_out=0.3)
    assert corpus.training.ids.tobytes() == b"\nABc\xff\nde\xff"
    assert corpus.training.marks.tolist() == [1, 0, 0, 2, 2, 1, 2, 2, 2]
    assert corpus.held_out.ids.tobytes() == b"\nF\xff"


@pytest.mark.parametrize("run_tokens", [1, 7, 1000])
def test_the_longest_prompted_record_is_found_across_runs(tmp_path, monkeypatch, run_tokens):
    monkeypatch.setattr(packing, "RUN_TOKENS", run_tokens)
    for pairs in itertools.permutations([("A" * 9, "bc"), ("", "d" * 30), ("E", "f")]):
        assert corpus_of(tmp_path, pairs).training.longest_prompted() == 13


def test_packed_records_score_as_separate_passes_over_their_completions(untrained, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "RUN_TOKENS", 50)
    untrained.tokenizer, expected = TOKENIZER, separate_losses(untrained, PAIRS)
    (score,) = evaluate(untrained, write(tmp_path / "a.jsonl", PAIRS)).values()
    assert score.nats == pytest.approx(expected.sum().item(), rel=1e-5)
    assert (score.tokens, score.bytes) == (len(expected), len(expected) - len(PAIRS))
    with torch.no_grad():
        validation = mean_loss(untrained, validation_rows(corpus_of(tmp_path, PAIRS).training, 10**6))
    assert validation == pytest.approx(expected.mean().item(), rel=1e-5)


@pytest.mark.parametrize(("context", "longest"), [(16, 20), (64, 20), (64, 2500)])
def test_training_scores_only_completions_and_each_after_its_whole_prompt(tmp_path, context, longest):
    pairs = [*PAIRS, ("Q" + "L" * longest + "?", "long")]
    batches = Batches(None, corpus_of(tmp_path, pairs).training, batch_size=8, context=context, accumulate=1, seed=0)
    since_reset, scored = [b""] * 8, set()
    for batch in itertools.islice(batches, 100):
        for row, step in np.ndindex(8, context):
            before = b"" if batch.resets[row, step] else since_reset[row]
            since_reset[row] = before + bytes([batch.ids[row, step]])
            if batch.weights[row, step]:
                scored.add(since_reset[row] + bytes([batch.ids[row, step + 1]]))
    records = [(f"\n{prompt}".encode(), answer.encode() + b"\xff") for prompt, answer in pairs]
    assert scored == {prompt + answer[: end + 1] for prompt, answer in records for end in range(len(answer))}


def test_accumulating_weighs_every_scored_token_the_same(tmp_path):
    options = {"steps": 4, "architecture": "gru", "dim": 16, "batch_size": 4, "dropout": 0, "device": "cpu"}
    whole, split = (train(write(tmp_path / "a.jsonl", PAIRS), accumulate=n, **options) for n in (1, 4))
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), rtol=0, atol=1e-4)


def test_a_tokenizer_without_an_end_mark_is_refused(tmp_path, prose):
    tokenizer = SubwordTokenizer(train_bpe([prose], 260).definition)
    with pytest.raises(InputError, match="need an end mark"):
        train(write(tmp_path / "a.jsonl", PAIRS), tokenizer=tokenizer, steps=1)


def test_a_fine_tuned_model_answers_held_out_prompts_and_stops(book, tmp_path):
    names = ["".join(letters) for letters in itertools.product("bdgklmnprs", "aeiou", "bdgklmnprs")]
    sounds = {"cat": "meow", "dog": "woof", "cow": "moo", "owl": "hoot"}
    pairs = [(f"{name} the {animal} says", f" {sounds[animal]}.") for name in names for animal in sounds]
    random.Random(0).shuffle(pairs)
    model = train(book, steps=20, dim=32, blocks=1, device="cpu")
    records = write(tmp_path / "a.jsonl", pairs[50:])
    train(
        records,
        tmp_path / "tuned",
        model=model,
        steps=200,
        learning_rate=0.01,
        optimizer="muon",
        batch_size=16,
        device="cpu",
    )

    tuned = recurra.load(tmp_path / "tuned")
    prompts, answers = zip(*pairs[:50], strict=True)
    assert generate(tuned, prompts, temperature=0) == list(answers)
    context = Context(tuned)
    assert context.generate(prompts[0], temperature=0) == answers[0]
    assert context.ended
