"""A tokenised corpus: two files of ids, mapped into memory, so that it may be larger than memory."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recurra import storage
from recurra.errors import InputError
from recurra.language.documents import Document, encode
from recurra.language.tokenizer import Tokenizer
from recurra.language.workspace import CORPUS_FILES

BPE_CHARACTERS = 10**8  # More text hardly changes which merges are learnt, and learning holds every word in memory.


class Corpus(NamedTuple):
    training: np.ndarray
    held_out: np.ndarray


def write_corpus(folder: Path, documents: Sequence[Document], tokenizer: Tokenizer, held_out: float) -> None:
    """Tokenise the documents, with the last share `held_out` of each set apart."""
    for part in Corpus._fields:
        with storage.replacing(folder / f"{part}.ids") as scratch, scratch.open("wb") as file:
            for document in documents:
                boundary = document.boundary(held_out)
                start, stop = (0, boundary) if part == "training" else (boundary, document.characters)
                for ids in encode(document.pieces(start, stop), tokenizer) if start < stop else []:
                    file.write(ids.astype(_id_type(tokenizer)).tobytes())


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
    paths, dtype = [folder / f"{part}.ids" for part in Corpus._fields], _id_type(tokenizer)
    return Corpus(*(np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype) for path in paths))


def training_text(documents: Sequence[Document], held_out: float, characters: int = BPE_CHARACTERS) -> Iterator[str]:
    """Up to about so many characters: the same share of every document, and none of what is held out."""
    share = min(1.0, characters / sum(document.characters for document in documents))
    for document in documents:
        yield from document.pieces(0, round(document.boundary(held_out) * share))


def _id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)
