"""Text files, found in folders and read a piece at a time, so that their size does not matter."""

import gzip
import io
import json
import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from recurra import text
from recurra.errors import InputError
from recurra.language.records import read_records
from recurra.language.workspace import Workspace
from recurra.storage import PathLike

SAMPLE_BYTES = 2**24  # The encoding of a longer file is judged from this much of it.
PIECE_CHARACTERS = 2**16
RECORD_SUFFIXES = (".jsonl", ".ndjson")
_BEFORE_LAST_GAP = re.compile(r".*\S(?= \S)|.*\S(?=\s)", re.DOTALL)

type Paths = PathLike | Iterable[PathLike]

logger = logging.getLogger(__name__)


class Text(NamedTuple):
    """What a model reads from a fresh state: a file, or one record."""

    pieces: Iterable[str]
    prompt: str = ""
    is_record: bool = False


@dataclass(frozen=True)
class Document:
    """A file of text or of records, plain or gzipped. Its line ends all read as "\\n"."""

    path: Path
    encoding: str
    characters: int
    checksum: int
    last_cut: int  # The latest character at which a part of it can begin. Records are never split.

    @property
    def has_records(self) -> bool:
        return _suffix(self.path) in RECORD_SUFFIXES

    @property
    def fingerprint(self) -> str:
        """The same for the same text, whatever the file's name, encoding and line ends."""
        return f"{self.characters}:{self.checksum:08x}"

    def texts(self, start: int, stop: int) -> Iterator[Text]:
        """The characters from `start` to `stop` as one text, or each record that begins among them."""
        if self.has_records:
            position = 0
            for record in read_records(_blocks(self.path, self.encoding), self.path):
                if position >= stop:
                    break
                if position >= start:
                    yield Text([record.text], record.prompt, is_record=True)
                position += record.characters
        elif start < stop:
            yield Text(self._cut_between_words(start, stop))

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """All the characters of those `texts`, prompts included."""
        for part in self.texts(start, self.characters if stop is None else stop):
            yield from filter(None, chain([part.prompt], part.pieces))

    def _cut_between_words(self, start: int, stop: int) -> Iterator[str]:
        """The characters from `start` to `stop`, in pieces that end where tokenizers would cut too."""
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
            logger.info("Reading %s as JSON records.", name_files(paths))
        elif suffix == ".json":
            logger.warning("Reading %s as plain text. Only .jsonl files are read as records.", name_files(paths))


def name_files(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")


def _measure(path: Path, encoding: str | None) -> Document:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; text is read twice, so a pipe must be saved first")
    try:
        encoding = encoding or text.encoding_of(_sample(path))
        characters = checksum = last_cut = 0
        if _suffix(path) in RECORD_SUFFIXES:
            for record in read_records(_blocks(path, encoding), path):
                last_cut, characters = characters, characters + record.characters
                checksum = zlib.crc32(json.dumps(record).encode(), checksum)
        else:
            for block in _blocks(path, encoding):
                characters, checksum = characters + len(block), zlib.crc32(block.encode(), checksum)
            last_cut = characters - 1
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return Document(path, encoding, characters, checksum, last_cut)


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
