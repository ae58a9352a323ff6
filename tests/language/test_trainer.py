import math
import signal
from itertools import pairwise

import numpy as np
import pytest
import torch

import recurra
from recurra.errors import InputError
from recurra.language import evaluate, generate, train
from recurra.language.batches import Batches
from recurra.language.corpus import Part
from recurra.language.recipe import plan, split_options
from recurra.training import Interrupted

TINY = {"dim": 16, "blocks": 2, "context": 16, "batch_size": 4, "validations": 2, "device": "cpu"}


def test_learns_the_words_of_a_text(book, prose):
    model = train(book, steps=120, device="cpu")
    bytes_per_word = len(prose.encode()) / 1500
    entropy = math.log(12) / bytes_per_word  # The words are drawn uniformly.
    assert 0.95 * entropy < evaluate(model, book, last=0.1)[str(book)].nats_per_byte < 1.2 * entropy
    words = generate(model, "the ", max_tokens=200, seed=0, temperature=0.5).split()[:-1]
    assert set(words) <= set(prose.split())


@pytest.mark.parametrize(
    "options",
    [{"architecture": "lstm"}, {"architecture": "gru"}, {"architecture": "xlstm-large"}, {"tokenizer": "bpe:280"}],
    ids=str,
)
def test_the_folder_holds_the_returned_model_and_nothing_else(book, tmp_path, options):
    model = train(book, tmp_path / "model", steps=3, **TINY | options)
    loaded = recurra.load(tmp_path / "model")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert generate(loaded, "café", seed=0, max_tokens=9) == generate(model, "café", seed=0, max_tokens=9)
    names = {path.name for path in (tmp_path / "model").iterdir() if "tokenizer" not in path.name}
    assert names == {"config.json", "model.safetensors", "metrics.jsonl", "training.json"}


def test_held_out_text_reaches_neither_tokenizer_nor_weights(tmp_path):
    models = []
    for ending in ("xyzzy ", "plugh "):  # With enough of the familiar word that training beats the starting weights.
        (tmp_path / "a.txt").write_text("hello " * 195 + ending * 5)
        models.append(train(tmp_path / "a.txt", tokenizer="bpe:270", steps=6, **TINY | {"validations": 1}))
    assert models[0].tokenizer.definition == models[1].tokenizer.definition
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


def test_rows_read_on_until_they_reset_and_an_epoch_covers_the_text():
    tokens = np.arange(2048 * 8)
    batches = iter(Batches(None, Part(tokens), batch_size=2, context=256, accumulate=1, seed=0))
    steps = [next(batches) for _ in range(64)]
    for before, after in pairwise(steps):
        assert ((after.ids[:, 0] == before.ids[:, -1]) | after.resets[:, 0]).all()
    assert sum(int(step.resets.sum()) for step in steps) == 16
    epoch = torch.cat([step.ids[:, 1:].flatten() for step in steps[:32]])
    assert len(epoch.unique()) >= len(tokens) - 1024  # The second row starts half-way through its first passage.


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"recompute": True}], ids=str)
def test_saving_memory_does_not_change_the_result(book, options):
    plain, frugal = (train(book, steps=6, ratio="1:1", dropout=0, **TINY | extra) for extra in ({}, options))
    torch.testing.assert_close(frugal.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


def test_fine_tuning_starts_from_the_model_and_keeps_its_tokenizer(book, tmp_path):
    base = train(book, tokenizer="bpe:280", steps=10, **TINY)
    definition, before = base.tokenizer.definition, evaluate(base, book)[str(book)].nats
    tuned = train(book, tmp_path / "tuned", model=base.bfloat16(), steps=10, device="cpu")
    assert evaluate(tuned, book)[str(book)].nats < before
    assert recurra.load(tmp_path / "tuned").tokenizer.definition == definition
    for options in ({"dim": 8}, {"tokenizer": "bytes"}):
        with pytest.raises(InputError, match="already"):
            train(book, model=base, **options)


def test_an_interrupted_run_can_be_used_and_only_resumes_unchanged(book, tmp_path, monkeypatch):
    out, loss = tmp_path / "model", Batches.loss
    options = TINY | {"steps": 8, "ratio": "1:1", "dropout": 0.1, "accumulate": 2, "tokenizer": "bpe:280"}

    def interrupting(self, model, batch):
        if self.served == 6:
            signal.raise_signal(signal.SIGINT)
        return loss(self, model, batch)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Batches, "loss", interrupting)
        train(book, out, **options)
    assert generate(recurra.load(out), seed=0, max_tokens=20)

    (tmp_path / "other.txt").write_text("other text " * 100)
    for text, changes, message in [
        (book, {}, "unfinished run"),
        (book, {"resume": True, "batch_size": 8}, "batch_size=4, not 8"),
        (book, {"resume": True, "tokenizer": "bytes"}, "another tokenizer"),
        (tmp_path / "other.txt", {"resume": True}, "other text"),
    ]:
        with pytest.raises(InputError, match=message):
            train(text, out, **options | changes)
    unbroken = train(book, **options).state_dict()
    for _ in range(2):  # The second time, there is nothing left to do.
        torch.testing.assert_close(train(book, out, resume=True, device="cpu").state_dict(), unbroken, rtol=0, atol=0)


def test_defaults_grow_with_the_budget_and_regularise_a_small_corpus():
    def planned(corpus_tokens, **budget):
        return split_options(plan({"device": "cpu", **budget}, corpus_tokens, 256, None))[0]

    assert planned(10**8, minutes=1).dim < planned(10**8, minutes=600).dim
    assert planned(10**4, minutes=600).dim < planned(10**8, minutes=600).dim
    assert planned(10**8, minutes=10).dropout == 0 < planned(10**6, minutes=10).dropout
    assert planned(10**6, steps=100, accumulate=3).batch_size % 3 == 0
