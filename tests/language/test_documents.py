import gzip
import json

import numpy as np
import pytest

import recurra
from recurra.errors import InputError
from recurra.language import ByteTokenizer, documents
from recurra.language.corpus import open_corpus, write_corpus
from recurra.language.documents import find_documents
from recurra.language.packing import join, pack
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


def test_folders_are_read_in_order_without_models_or_hidden_empty_or_repeated_files(tmp_path):
    for name, text in {"b.txt": "b", "a/z.md": "z", ".git/x": "x", "empty.txt": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    recurra.save(recurra.GRU(2, 2), tmp_path / "a")
    found = find_documents([tmp_path, tmp_path / "b.txt"])
    assert [document.path.name for document in found] == ["z.md", "b.txt"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("cut.gz", gzip.compress(TEXT.encode())[:-20], "cannot read"),
        ("plain.gz", b"not gzip", "cannot read"),
        ("mixed.txt", TEXT.encode() + TEXT.encode("cp1252"), f"0x93 at offset {len(TEXT.encode()):,} "),
        ("zeroed.txt", TEXT.encode() + bytes(9), f"a null follows {len(TEXT):,} characters"),
        ("cut.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ("other.jsonl", b'{"body": "a"}', 'line 1 needs the field "text".* has "body"'),
        ("lone.jsonl", b'{"prompt": "a"}', '"prompt" and "completion", and has "prompt"'),
        ("list.jsonl", b'["a"]', "must be a JSON object"),
        ("null.jsonl", b'{"text": null}', "must be a string, got null"),
        ("half.jsonl", b'{"text": "\\ud83d"}', "half of a character"),
        ("mark.txt", b"\xef\xbb\xbf", "is empty"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        find_documents(tmp_path / name)


def test_files_in_another_encoding_are_named_once_unless_the_user_named_it(tmp_path, caplog):
    for index in range(5):
        (tmp_path / f"{index}.txt").write_text(TEXT, encoding="cp1252")
    find_documents(tmp_path, encoding="cp1252")
    find_documents(tmp_path)
    (message,) = caplog.messages
    assert "2.txt and 2 more as Windows-1252" in message


@pytest.mark.parametrize("name", ["a.jsonl", "A.NDJSON", "a.jsonl.gz"])
def test_json_lines_are_read_by_their_text_field(tmp_path, name):
    texts = ["Καλημέρα,\nκόσμε 🌊", "", "a line\u2028separator " * 9]
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=index == 0) for index, text in enumerate(texts)]
    data = "\r\n\r\n".join(lines).encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert list(find_documents(tmp_path / name)[0].pieces()) == [texts[0], texts[2]]


def test_the_corpus_is_mapped_and_holds_out_the_end_of_each_file(tmp_path):
    (tmp_path / "1.txt").write_text("a" * 90 + "b" * 10)
    (tmp_path / "2.txt").write_text("é" * 180 + "d" * 20, encoding="utf-8")
    write_corpus(tmp_path, find_documents(tmp_path), ByteTokenizer(), 0.1)
    corpus = open_corpus(tmp_path, ByteTokenizer())
    assert isinstance(corpus.training.ids, np.memmap)
    assert corpus.training.ids.tobytes().decode() == "\n" + "a" * 90 + "\n" + "é" * 180
    assert corpus.held_out.ids.tobytes().decode() == "\n" + "b" * 10 + "\n" + "d" * 20


def test_tokenising_in_pieces_equals_tokenising_the_whole(book, prose):
    tokenizer = train_bpe([prose], 300)
    ids = join(pack(find_documents(book)[0].texts(0, len(prose)), tokenizer)).ids
    assert ids.tolist() == [tokenizer.eos_id, *tokenizer.encode(prose)]
