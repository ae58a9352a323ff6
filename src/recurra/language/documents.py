"""Text files, found in folders and read a piece at a time, so that their size does not matter."""

import gzip
import io
import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from recurra import text
from recurra.errors import InputError
from recurra.language.records import read_records
from recurra.language.tokenizer import Tokenizer
from recurra.language.workspace import Workspace
from recurra.storage import PathLike

SAMPLE_BYTES = 2**24  # The encoding of a longer file is judged from this much of it.
PIECE_CHARACTERS = 2**16
PIECES_AT_ONCE = 16  # Subword tokenizers work on these in parallel.
RECORD_SUFFIXES = (".jsonl", ".ndjson")
_BEFORE_LAST_GAP = re.compile(r".*\S(?= \S)|.*\S(?=\s)", re.DOTALL)

Paths = PathLike | Iterable[PathLike]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Document:
    """A text file, plain or gzipped. Its line ends all read as "\\n"."""

    path: Path
    encoding: str
    characters: int
    checksum: int

    @property
    def fingerprint(self) -> str:
        """The same for the same text, whatever the file's name, encoding and line ends."""
        return f"{self.characters}:{self.checksum:08x}"

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """The characters from `start` to `stop`, cut between words, where tokenizers would cut too."""
        stop = self.characters if stop is None else stop
        position, rest = 0, ""
        for block in _text_blocks(self.path, self.encoding):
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


def find_documents(paths: Paths, *, encoding: str | None = None) -> list[Document]:
    """Check and measure the given files and those under the given folders, less hidden and empty ones and models."""
    documents: dict[Path, Document] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        if not (str(given) and os.path.exists(path)):
            raise InputError(f"{str(given)[:200]!r}: no such file or folder")
        found = [_measure(file, encoding) for file in (_files_under(path) if path.is_dir() else [path])]
        if not any(document.characters for document in found):
            raise InputError(f"{path} holds no text" if path.is_dir() else f"{path} is empty")
        # A file that is named twice counts once.
        documents |= {document.path.resolve(): document for document in found if document.characters}
    if not documents:
        raise InputError("give at least one text file or folder")
    _announce(documents.values(), detected=encoding is None)
    return list(documents.values())


def encode(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """One text's ids, a run at a time, after the token that starts a text."""
    yield np.array([tokenizer.start_id])
    remaining = iter(pieces)
    while group := list(islice(remaining, PIECES_AT_ONCE)):
        yield tokenizer.encode_pieces(group)


def _files_under(folder: Path) -> Iterator[Path]:
    ours = Workspace(folder).own_paths()
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path not in ours:
            yield from _files_under(path) if path.is_dir() else [path]


def _announce(documents: Iterable[Document], detected: bool) -> None:
    """Say which files are not read as plain UTF-8, in one line for all files that are alike."""
    encodings, suffixes = defaultdict(list), defaultdict(list)
    for document in documents:
        encodings[document.encoding].append(document.path)
        suffixes[_suffix(document.path)].append(document.path)
    for encoding, paths in encodings.items() if detected else []:
        text.announce(name_files(paths), encoding)
    for suffix, paths in suffixes.items():
        if suffix in RECORD_SUFFIXES:
            logger.info("Reading the text of each JSON record in %s.", name_files(paths))
        elif suffix == ".json":
            logger.warning("Reading %s as plain text. Only .jsonl files are read as records.", name_files(paths))


def name_files(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")


def _measure(path: Path, encoding: str | None) -> Document:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; text is read twice, so a pipe must be saved first")
    try:
        encoding = encoding or text.encoding_of(_sample(path))
        characters = checksum = 0
        for block in _text_blocks(path, encoding):
            characters, checksum = characters + len(block), zlib.crc32(block.encode(), checksum)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return Document(path, encoding, characters, checksum)


def _sample(path: Path) -> bytes:
    with _open(path) as file:
        sample = file.read(SAMPLE_BYTES)
    if len(sample) == SAMPLE_BYTES:  # End it between characters, whatever their encoding.
        return sample[: next((end for end in range(SAMPLE_BYTES - 4, 0, -4) if sample[end] < 0x80), None)]
    return sample


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    with _open(path) as file:
        for block in text.decode_blocks(iter(partial(file.read, PIECE_CHARACTERS), b""), path, encoding):
            yield line_ends.decode(block)
    yield line_ends.decode("", final=True)


def _text_blocks(path: Path, encoding: str) -> Iterator[str]:
    blocks = _blocks(path, encoding)
    return (f"{record}\n" for record in read_records(blocks, path)) if _suffix(path) in RECORD_SUFFIXES else blocks
