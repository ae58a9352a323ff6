import gc
import shutil
import signal
import tempfile
from unittest.mock import Mock

import pytest
import torch

import recurra
from recurra.errors import InputError
from recurra.language import ByteTokenizer, evaluate, generate, train, trainer
from recurra.language.batches import Batches
from recurra.language.tokenizer import train_bpe
from recurra.language.workspace import Workspace
from recurra.training import Diverged, Interrupted

RUN = {"steps": 6, "context": 16, "batch_size": 4, "validations": 2, "device": "cpu"}
NEW = RUN | {"architecture": "gru", "dim": 16, "blocks": 1}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def train_until(monkeypatch):
    """Trains, calls `event` during the third step, and expects the run to end with `error`."""

    def train_until(*arguments, event=lambda: signal.raise_signal(signal.SIGTERM), error=Interrupted, **options):
        loss = Batches.loss

        def eventful(self, model, batch):
            if self.served == 3:
                event()
            return loss(self, model, batch)

        with monkeypatch.context() as patch, pytest.raises(error) as raised:
            patch.setattr(Batches, "loss", eventful)
            train(*arguments, **options)
        return str(raised.value)

    return train_until


def gru(seed):
    torch.manual_seed(seed)
    return recurra.LanguageModel(256, recurra.GRU(16, 16))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_resumes_only_with_what_it_began_with(book, prose, out, tmp_path, train_until, finished):
    (train if finished else train_until)(book, out, model=gru(0), **RUN)
    (other := tmp_path / "other.txt").write_text("other text " * 100)
    before = contents(out)
    for text, changes, message in [
        (other, {}, "other text"),
        (book, {"steps": 5000}, "steps=6, not 5000"),
        (book, {"minutes": 1}, "minutes=None, not 1"),
        (book, {"seed": 1}, "seed=0, not 1"),
        (book, {"checkpoint_seconds": -1}, "at least 0"),
        (book, {"held_out": 0.2}, "another held-out share"),
        (book, {"model": gru(1)}, "another starting model"),
        (book, {"model": recurra.load(out)}, "another starting model"),
        (book, {"tokenizer": train_bpe([prose], 260)}, "another tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            train(text, out, resume=True, **changes)
    assert contents(out) == before
    assert_same(train(book, out, resume=True, model=gru(0)), train(book, model=gru(0), **RUN))


def test_resuming_remembers_every_option(tmp_path, out, train_until, monkeypatch):
    (text := tmp_path / "russian.txt").write_text("Это обычный русский текст о жизни. " * 40, encoding="cp1251")
    options = RUN | {"held_out": 0.3, "encoding": "cp1251", "recompute": True, "learning_rate": 0.01}
    unbroken = train(text, model=gru(0), **options)
    train_until(text, out, model=gru(0), checkpoint_seconds=7, **options)
    calls, fit = [], trainer.fit
    monkeypatch.setattr(trainer, "fit", lambda *given, **named: calls.append((given, named)) or fit(*given, **named))
    assert_same(train(text, out, resume=True), unbroken)
    [((*_, settings), named)] = calls
    assert (settings.device, settings.recompute, named["checkpoints"].seconds) == ("cpu", True, 7)


def test_the_model_that_a_run_changed_in_place_resumes_it(book, out, train_until):
    unbroken, model = train(book, model=gru(0), **RUN), gru(0)
    train_until(book, out, model=model, **RUN)
    for _ in range(2):
        assert train(book, out, model=model, resume=True, **RUN) is model
        assert_same(model, unbroken)


def test_a_diverged_run_never_passes_for_finished(book, out):
    for _ in range(2):
        with pytest.raises(Diverged):
            train(book, out, resume=True, learning_rate=1e6, **NEW)


def test_a_model_is_not_a_finished_run(book, out, tmp_path, train_until):
    recurra.save(gru(0), tmp_path / "saved")
    with pytest.raises(InputError, match="no record of its run"):
        train(book, tmp_path / "saved", resume=True)
    train_until(book, out, **NEW)
    shutil.rmtree(out / "recurra-run")
    with pytest.raises(InputError, match="checkpoints are gone"):
        train(book, out, resume=True)


@pytest.mark.parametrize("name", ["training.ids", "held_out.ids"])
def test_a_damaged_corpus_is_refused_and_a_deleted_one_made_again(book, out, train_until, name):
    train_until(book, out, **NEW)
    path = out / "recurra-run" / name
    ids = path.read_bytes()
    for damaged in (b"", ids[:-1], bytes(10) + ids[10:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{name} is truncated or damaged"):
            train(book, out, resume=True)
    path.unlink()
    assert_same(train(book, out, resume=True), train(book, **NEW))


def test_two_runs_cannot_share_a_folder(book, out):
    with Workspace(out).claimed(), pytest.raises(InputError, match="another run"):
        train(book, out, steps=1)


def test_a_run_that_finishes_just_before_another_takes_the_folder_is_kept(book, out, monkeypatch):
    claimed, first = Workspace.claimed, []

    def overtaken(self):
        monkeypatch.undo()
        first.append(train(book, out, **NEW))
        return claimed(self)

    monkeypatch.setattr(Workspace, "claimed", overtaken)
    with pytest.raises(InputError, match="already holds a model"):
        train(book, out, seed=1, **NEW)
    assert_same(recurra.load(out), first[0])


def test_a_model_saved_into_the_folder_during_a_run_is_kept(book, out, train_until):
    theirs = gru(1)
    assert "something else" in train_until(book, out, event=lambda: recurra.save(theirs, out), error=InputError, **NEW)
    assert_same(recurra.load(out), theirs)


@pytest.mark.parametrize("name", ["recurra-run/notes.txt", "recurra-run/plan/a.txt", "metrics.jsonl", "training.json"])
@pytest.mark.parametrize("resume", [False, True])
def test_files_of_the_users_that_have_our_names_are_kept(book, out, name, resume):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(InputError, match="would overwrite"):
        train(book, out, resume=resume, **NEW)
    assert contents(out) == before


def test_a_file_put_among_the_scratch_files_outlives_them(book, out, train_until):
    train_until(book, out, **NEW)
    (notes := out / "recurra-run/notes.txt").write_text("mine")
    train(book, out, resume=True)
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize("place", [".", "model", "more"])
def test_the_model_may_lie_among_its_text(book, tmp_path, train_until, place):
    (tmp_path / "more").mkdir()
    (more := tmp_path / "more/more.txt").write_text("more text " * 50)
    options = NEW | {"tokenizer": "bpe:260"}
    train_until(tmp_path, tmp_path / place, **options)
    model = train(tmp_path, tmp_path / place, resume=True)
    assert_same(model, train([book, more], **options))
    assert list(evaluate(model, tmp_path)) == [str(book), str(more)]


def test_a_tokenizer_of_ones_own_is_kept_and_never_saved_as_another(book, out):
    class Reversed(ByteTokenizer):
        def encode_pieces(self, pieces):
            return 255 - super().encode_pieces(pieces)

        def decoder(self, before=()):
            decode = super().decoder()
            return lambda token: decode(255 - token)

    tokenizer = Reversed()
    model = train(book, tokenizer=tokenizer, **NEW | {"steps": 40})
    assert model.tokenizer is tokenizer
    assert generate(model, "the c", max_tokens=1, temperature=0) == "a"
    for save in (lambda: train(book, out, tokenizer=tokenizer), lambda: recurra.save(model, out)):
        with pytest.raises(InputError, match="Reversed"):
            save()
    assert not out.exists()


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("kept", [False, True])
def test_a_run_closes_its_files_before_it_deletes_them(
    book, out, tmp_path, monkeypatch, train_until, like_windows, kept, interrupted
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = NEW | ({"out": out, "resume": True} if kept else {})
    if interrupted and kept:
        train_until(book, **options)
    elif interrupted:  # With nothing to save, Ctrl-C acts at once.
        train_until(book, event=Mock(side_effect=KeyboardInterrupt), error=KeyboardInterrupt, **options)
    train(book, **options)
    assert like_windows == []
    assert [path for path in tmp_path.rglob("*") if path.is_dir()] == [out] * kept


@pytest.mark.usefixtures("no_garbage_collection")
def test_so_does_one_that_diverges(book, out, like_windows):
    with pytest.raises(Diverged):
        train(book, out=out, **NEW, learning_rate=1e6)
    assert like_windows == []
