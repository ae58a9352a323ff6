"""Text to token ids and back: bytes, or any tokenizer in Hugging Face's format."""

import codecs
import json
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recurra.errors import InputError, require
from recurra.storage import PathLike
from recurra.text import decode

DEFINITION, SPECIAL_IDS = "tokenizer.json", "tokenizer_ids.json"
END_OF_TEXT = "<|endoftext|>"
END_BYTE = 0xFF  # No UTF-8 text holds it.
END_MARKS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")  # A tokenizer.json does not say which token ends a text.


class Tokenizer(ABC):
    """Turns text into ids from 0 to `vocab_size` - 1, and ids into text that has no broken characters."""

    eos_id: int | None = None  # Ends generation.

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @property
    def start_id(self) -> int:
        """What a model reads before a text, so that it predicts the first token too."""
        return self.encode("\n")[-1]

    @abstractmethod
    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        """The ids of consecutive pieces of one text."""

    @abstractmethod
    def decoder(self, before: Sequence[int] = ()) -> Callable[[int], str]:
        """A function that takes the ids following `before` one by one, and returns the text that each completes."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What must be saved beside a model for `tokenizer_from_files` to make this tokenizer again."""

    def encode(self, text: str) -> list[int]:
        return self.encode_pieces([text]).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(map(self.decoder(), map(int, ids)))

    def _respell(self, text: str) -> str:
        """What is left of a text after it has been ids."""
        return self.decode(self.encode(text))


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, so it reads any language and needs no file.

    Args:
        eos_id: The byte that ends a text. Training on records sets it to 255, which no UTF-8 text holds.
    """

    def __init__(self, *, eos_id: int | None = None) -> None:
        self.eos_id = eos_id

    @property
    def vocab_size(self) -> int:
        return 256

    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        return np.frombuffer(_utf8("".join(pieces)), np.uint8)

    def decoder(self, before: Sequence[int] = ()) -> Callable[[int], str]:
        feed = codecs.getincrementaldecoder("utf-8")(errors="ignore").decode
        return lambda token: feed(bytes((token,)))

    def files(self) -> dict[str, bytes]:
        return {} if self.eos_id is None else {SPECIAL_IDS: json.dumps({"eos_id": self.eos_id}).encode()}

    def _respell(self, text: str) -> str:
        return text


class SubwordTokenizer(Tokenizer):
    """The tokenizer that a tokenizer.json defines. It is parsed on first use, so a model loads without the library."""

    def __init__(self, definition: str, *, bos_id: int | None = None, eos_id: int | None = None) -> None:
        self.definition, self.bos_id, self.eos_id = definition, bos_id, eos_id

    @cached_property
    def _parsed(self) -> Any:
        library = require("tokenizers", "tokenizers")
        try:
            parsed = library.Tokenizer.from_str(self.definition)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"the tokenizer is no valid tokenizer.json: {error}") from error
        parsed.no_truncation()
        parsed.no_padding()
        return parsed

    @cached_property
    def vocab_size(self) -> int:
        return max(self._parsed.get_vocab().values()) + 1

    @cached_property
    def start_id(self) -> int:
        candidates = [self.bos_id, self.eos_id, *reversed(self.encode("\n")), 0]
        return next(token for token in candidates if token is not None)

    def encode_pieces(self, pieces: Sequence[str]) -> np.ndarray:
        for piece in pieces:
            _utf8(piece)  # The library's own error does not name the cause.
        encodings = self._parsed.encode_batch_fast(pieces, add_special_tokens=False)
        return np.concatenate([np.array(encoding.ids, np.int64) for encoding in encodings])

    def decoder(self, before: Sequence[int] = ()) -> Callable[[int], str]:
        # Whether a token begins with a space can depend on the one before it.
        stream = require("tokenizers", "tokenizers").decoders.DecodeStream(skip_special_tokens=True)
        for token in before[-8:]:
            stream.step(self._parsed, token)
        return lambda token: (stream.step(self._parsed, token) or "").replace("\N{REPLACEMENT CHARACTER}", "")

    def files(self) -> dict[str, bytes]:
        special = json.dumps({"bos_id": self.bos_id, "eos_id": self.eos_id})
        return {DEFINITION: self.definition.encode(), SPECIAL_IDS: special.encode()}

    def _respell(self, text: str) -> str:
        return self._parsed.decode(self.encode(text), skip_special_tokens=False)


def load_tokenizer(source: PathLike, *, bos_id: int | None = None, eos_id: int | None = None) -> Tokenizer:
    """Open "bytes", a tokenizer.json, a folder that holds one, or a Hugging Face name such as openai-community/gpt2."""
    if source == "bytes":
        return ByteTokenizer()
    path = Path(source).expanduser()
    path = path / DEFINITION if path.is_dir() else path
    if not path.exists():
        if path.suffix == ".json":
            raise InputError(f"{path}: no such file")
        path = _download(str(source))
    tokenizer = SubwordTokenizer(decode(path.read_bytes(), path), bos_id=bos_id, eos_id=eos_id)
    if eos_id is None:
        marks = (tokenizer._parsed.token_to_id(mark) for mark in END_MARKS)
        tokenizer.eos_id = next((token for token in marks if token is not None), None)
    return tokenizer


def train_bpe(pieces: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn a byte-level BPE, which can spell any text, of at most `vocab_size` tokens."""
    if not 257 < vocab_size <= 2**20:
        raise InputError(f"a BPE needs from 258 to {2**20:,} tokens (257 are bytes and the end mark), got {vocab_size}")
    library = require("tokenizers", "tokenizers")
    bpe = library.Tokenizer(library.models.BPE())
    bpe.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )
    bpe.train_from_iterator(pieces, trainer)
    return SubwordTokenizer(bpe.to_str(), eos_id=bpe.token_to_id(END_OF_TEXT))


def share_lost(tokenizer: Tokenizer, pieces: Iterable[str]) -> float:
    """The share of the characters that the tokenizer drops or turns into others, such as an unknown token."""
    characters = lost = 0
    for piece in pieces:
        characters += len(piece)
        if (spelt := tokenizer._respell(piece)) != piece:
            # Many tokenizers normalise Unicode and add or drop a space at the start, and lose nothing by it.
            before, after = (Counter(unicodedata.normalize("NFKC", text).strip(" ")) for text in (piece, spelt))
            lost += (before - after).total()
    return lost / max(characters, 1)


def identity(tokenizer: Tokenizer) -> int | str:
    """What tells one saved tokenizer from another."""
    files = tokenizer.files()
    return zlib.crc32(b"".join(files.values())) if files else "bytes"


def files_to_save(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The tokenizer's files; an error now if they would open as another tokenizer."""
    if type(tokenizer) not in (ByteTokenizer, SubwordTokenizer):
        raise InputError(
            f"a {type(tokenizer).__name__} cannot be saved, since code is never saved or imported: make it a "
            "SubwordTokenizer, or train without an out folder and save the model with its tokenizer set to None"
        )
    return tokenizer.files()


def tokenizer_from_files(files: Mapping[str, bytes], vocab_size: int) -> Tokenizer | None:
    """The tokenizer saved beside a model. Without one, a model of 256 ids reads bytes and any other reads no text."""
    try:
        special = json.loads(files.get(SPECIAL_IDS, b"{}"))
        if DEFINITION in files:
            return SubwordTokenizer(files[DEFINITION].decode(), **special)
        return ByteTokenizer(**special) if special or vocab_size == 256 else None
    except (ValueError, TypeError) as error:
        raise InputError(f"the model's {DEFINITION} or {SPECIAL_IDS} is truncated or damaged: {error}") from error


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:  # Python hands over a command line's undecodable bytes as lone surrogates.
        before = text[max(error.start - 20, 0) : error.start]
        raise InputError(f"the text is not valid Unicode after {before!r}; was it typed in another encoding?") from None


def _download(name: str) -> Path:
    hub = require("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(name, DEFINITION))
    except Exception as error:  # The hub's own errors and those of its HTTP and Xet clients share no narrower class.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"tokenizer {name!r} is not bytes, bpe:SIZE or a file, and the hub said: {reason}") from error
