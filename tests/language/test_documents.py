import gzip

import numpy as np
import pytest

from recurra.errors import InputError
from recurra.language import ByteTokenizer, documents
from recurra.language.corpus import open_corpus, write_corpus
from recurra.language.documents import find_documents
from recurra.language.tokenizer import train_bpe

TEXT = "“Déjà vu,” said the señor.\nA naïve café costs 6 €.\n\n" * 40


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 50)
    monkeypatch.setattr(documents, "SAMPLE_BYTES", 1000)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    data = TEXT.replace("\n", newline).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    (document,) = find_documents(tmp_path / name)
    assert "".join(document.pieces()) == TEXT
    assert "".join(document.pieces(77, 1234)) == TEXT[77:1234]


def test_folders_are_read_in_order_without_hidden_empty_or_repeated_files(tmp_path):
    for name, text in {"b.txt": "b", "a/z.md": "z", ".git/x": "x", "empty.txt": "", "out/config.json": "{}"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = find_documents([tmp_path, tmp_path / "b.txt"], skip=tmp_path / "out")
    assert [document.path.name for document in found] == ["z.md", "b.txt"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("cut.gz", gzip.compress(TEXT.encode())[:-20], "cannot read"),
        ("plain.gz", b"not gzip", "cannot read"),
        ("mixed.txt", TEXT.encode() + TEXT.encode("cp1252"), "does not stay so"),
        ("mark.txt", b"\xef\xbb\xbf", "is empty"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        find_documents(tmp_path / name)


def test_the_corpus_is_mapped_and_holds_out_the_end_of_each_file(tmp_path):
    (tmp_path / "1.txt").write_text("a" * 90 + "b" * 10)
    (tmp_path / "2.txt").write_text("é" * 180 + "d" * 20, encoding="utf-8")
    write_corpus(tmp_path, find_documents(tmp_path), ByteTokenizer(), 0.1)
    corpus = open_corpus(tmp_path, ByteTokenizer())
    assert isinstance(corpus.training, np.memmap)
    assert corpus.training.tobytes().decode() == "\n" + "a" * 90 + "\n" + "é" * 180
    assert corpus.held_out.tobytes().decode() == "\n" + "b" * 10 + "\n" + "d" * 20


def test_tokenising_in_pieces_equals_tokenising_the_whole(book, prose):
    tokenizer = train_bpe([prose], 300)
    ids = np.concatenate(list(documents.encode(find_documents(book)[0].pieces(), tokenizer)))
    assert ids.tolist() == [tokenizer.eos_id, *tokenizer.encode(prose)]
