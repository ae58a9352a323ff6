"""Text files, found in folders and read a piece at a time, so that their size does not matter."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from recurra.errors import InputError
from recurra.language.tokenizer import Tokenizer
from recurra.storage import PathLike
from recurra.text import encoding_of

SAMPLE_BYTES = 2**24  # The encoding of a longer file is judged from this much of it.
PIECE_CHARACTERS = 2**16
PIECES_AT_ONCE = 16  # Subword tokenizers work on these in parallel.
_BEFORE_LAST_GAP = re.compile(r".*\S(?= \S)|.*\S(?=\s)", re.DOTALL)

Paths = PathLike | Iterable[PathLike]


@dataclass(frozen=True)
class Document:
    """A text file, plain or gzipped. Its line ends all read as "\\n"."""

    path: Path
    encoding: str
    characters: int
    checksum: int

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """The characters from `start` to `stop`, cut between words, where tokenizers would cut too."""
        stop = self.characters if stop is None else stop
        position, rest = 0, ""
        for block in _blocks(self.path, self.encoding):
            rest += block[max(start - position, 0) : stop - position]
            position += len(block)
            if position >= stop:
                break
            if rest:
                cut = words.end() if (words := _BEFORE_LAST_GAP.match(rest)) else len(rest)
                yield rest[:cut]
                rest = rest[cut:]
        if rest:
            yield rest

    def boundary(self, held_out: float) -> int:
        """Where the last share `held_out` of the characters begins."""
        return int(self.characters * (1 - held_out))


def find_documents(paths: Paths, *, skip: Path | None = None) -> list[Document]:
    """Check and measure the given files and those under the given folders, less hidden ones, empty ones and `skip`."""
    documents: dict[Path, Document] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        if not (str(given) and os.path.exists(path)):
            raise InputError(f"{str(given)[:200]!r}: no such file or folder")
        found = [_measure(file) for file in (_files_under(path, skip) if path.is_dir() else [path])]
        if not any(document.characters for document in found):
            raise InputError(f"{path} holds no text" if path.is_dir() else f"{path} is empty")
        # A file that is named twice counts once.
        documents |= {document.path.resolve(): document for document in found if document.characters}
    if not documents:
        raise InputError("give at least one text file or folder")
    return list(documents.values())


def encode(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """One text's ids, a run at a time, after the token that starts a text."""
    yield np.array([tokenizer.start_id])
    remaining = iter(pieces)
    while group := list(islice(remaining, PIECES_AT_ONCE)):
        yield tokenizer.encode_pieces(group)


def _files_under(folder: Path, skip: Path | None) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and not (skip and path.resolve() == skip.resolve()):
            yield from _files_under(path, skip) if path.is_dir() else [path]


def _measure(path: Path) -> Document:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; text is read twice, so a pipe must be saved first")
    try:
        with _open(path) as file:
            sample = file.read(SAMPLE_BYTES)
        if len(sample) == SAMPLE_BYTES:  # End it between characters, whatever their encoding.
            sample = sample[: next((end for end in range(SAMPLE_BYTES - 4, 0, -4) if sample[end] < 0x80), None)]
        encoding = encoding_of(sample, path)
        characters = checksum = 0
        for block in _blocks(path, encoding):
            characters, checksum = characters + len(block), zlib.crc32(block.encode(), checksum)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} begins as {error.encoding} text but does not stay so; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return Document(path, encoding, characters, checksum)


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(_open(path), encoding) as file:
        while block := file.read(PIECE_CHARACTERS):
            yield block
