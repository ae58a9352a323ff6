"""A tokenised corpus: files of ids, mapped into memory, so that it may be larger than memory."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recurra import storage
from recurra.errors import InputError
from recurra.language.documents import Document
from recurra.language.packing import longest_prompted, pack
from recurra.language.tokenizer import Tokenizer
from recurra.language.workspace import CORPUS_FILES

BPE_CHARACTERS = 10**8  # More text hardly changes which merges are learnt, and learning holds every word in memory.


class Part(NamedTuple):
    ids: np.ndarray
    marks: np.ndarray | None = None  # Only a corpus with records needs them.

    def longest_prompted(self) -> int:
        return 0 if self.marks is None else longest_prompted(self.marks)


class Corpus(NamedTuple):
    training: Part
    held_out: Part


def write_corpus(folder: Path, documents: Sequence[Document], tokenizer: Tokenizer, held_out: float) -> None:
    """Tokenise the documents, with the last share `held_out` of each set apart."""
    marked = any(document.has_records for document in documents)
    for part in Corpus._fields:
        (folder / f"{part}.marks").unlink(missing_ok=True)  # A run that was killed may have left it.
        with storage.replacing(folder / f"{part}.ids") as scratch, ExitStack() as stack:
            ids = stack.enter_context(scratch.open("wb"))
            marks = stack.enter_context(scratch.with_suffix(".marks").open("wb")) if marked else None
            for document in documents:
                boundary = document.boundary(held_out)
                start, stop = (0, boundary) if part == "training" else (boundary, document.characters)
                for run in pack(document.texts(start, stop), tokenizer):
                    ids.write(run.ids.astype(_id_type(tokenizer)).tobytes())
                    if marks:
                        marks.write(run.marks.tobytes())


def corpus_checksums(folder: Path) -> dict[str, int]:
    checksums = {}
    for name in CORPUS_FILES:
        if (folder / name).exists():
            checksums[name] = 0
            with (folder / name).open("rb") as file:
                while block := file.read(2**20):
                    checksums[name] = zlib.crc32(block, checksums[name])
    return checksums


def check_corpus(folder: Path, expected: Mapping[str, int]) -> None:
    found = corpus_checksums(folder)
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            raise InputError(f"cannot resume: {folder / name} is truncated or damaged; delete it to have it made again")


def open_corpus(folder: Path, tokenizer: Tokenizer) -> Corpus:
    def mapped(path: Path, dtype: np.dtype) -> np.ndarray:
        return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)

    def part(name: str) -> Part:
        marks = folder / f"{name}.marks"
        ids = mapped(folder / f"{name}.ids", _id_type(tokenizer))
        return Part(ids, mapped(marks, np.dtype(np.uint8)) if marks.exists() else None)

    return Corpus(*map(part, Corpus._fields))


def training_text(documents: Sequence[Document], held_out: float, characters: int = BPE_CHARACTERS) -> Iterator[str]:
    """Up to about so many characters: the same share of every document, and none of what is held out."""
    share = min(1.0, characters / sum(document.characters for document in documents))
    for document in documents:
        yield from document.pieces(0, round(document.boundary(held_out) * share))


def _id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)
