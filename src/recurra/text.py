"""Users' bytes as text."""

import codecs
import io
import logging
from collections.abc import Iterable, Iterator
from itertools import chain

import charset_normalizer

from recurra.errors import InputError

UTF_8 = "utf_8"
# Given every code page to choose from, the library takes much Windows-1252 text for a neighbouring one.
ENCODINGS = {UTF_8: "UTF-8", "utf_16": "UTF-16", "utf_32": "UTF-32", "cp1252": "Windows-1252"}
# Without a byte-order mark these fit almost any bytes, but text in them has zero bytes in its spaces and line ends.
UNMARKED = {"utf_16_le": "UTF-16LE", "utf_16_be": "UTF-16BE", "utf_32_le": "UTF-32LE", "utf_32_be": "UTF-32BE"}
NAMES = ENCODINGS | UNMARKED

logger = logging.getLogger(__name__)


def encoding_of(data: bytes) -> str:
    """The codec to read `data` with. What fits no other is left to UTF-8, whose decoder finds the first bad byte."""
    choices = list(NAMES if b"\0" in data else ENCODINGS)
    match = charset_normalizer.from_bytes(data, cp_isolation=choices, threshold=0.5, preemptive_behaviour=False).best()
    # Windows-1252 accepts almost any bytes, and would garble every UTF-8 character among them.
    if match is None or (match.encoding == "cp1252" and not data.decode(UTF_8, "ignore").isascii()):
        return UTF_8
    return match.encoding


def announce(name: object, encoding: str) -> None:
    """Tell the user that `name` was found to be in `encoding`, unless that is UTF-8."""
    if encoding != UTF_8:
        logger.warning("Reading %s as %s. If that is wrong, name the encoding.", name, NAMES[encoding])


def decode(data: bytes, name: object, encoding: str | None = None) -> str:
    """`data` as the text it is, or as text in `encoding` if the user named one. Errors call it `name`."""
    codec = encoding or encoding_of(data)
    text = "".join(decode_blocks([data], name, codec))
    if not encoding:
        announce(name, codec)
    return text


def decode_blocks(blocks: Iterable[bytes], name: object, encoding: str) -> Iterator[str]:
    """The text of consecutive blocks of bytes, less a byte-order mark."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # It refuses the codecs that are not for text, such as "hex".
    except LookupError:
        raise InputError(f"{name} cannot be read as {encoding}: there is no such encoding") from None
    decoder, offset, characters = codecs.getincrementaldecoder(encoding)(), 0, 0
    label = NAMES.get(encoding, encoding)
    for block in chain(filter(None, blocks), [b""]):
        offset += len(block)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{name} is binary, damaged or not in {label}: byte {error.object[error.start]:#04x} at offset "
                f"{offset - len(error.object) + error.start:,} cannot be read. Mend the file, or name its encoding"
            ) from error
        except UnicodeError as error:
            raise InputError(f"{name} cannot be read as {label}: {error}") from error
        if "\0" in text:
            position = characters + text.index("\0")
            raise InputError(f"{name} is binary, damaged or not in {label}: a null follows {position:,} characters")
        yield text if characters else text.removeprefix("\ufeff")
        characters += len(text)
