"""Users' bytes as text."""

import charset_normalizer

from recurra.errors import InputError

# Given every code page to choose from, the library takes much Windows-1252 text for a neighbouring one.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def encoding_of(data: bytes, name: object) -> str:
    """The codec that reads `data`, dropping any byte-order mark. `name` says in an error what was being read."""
    match = charset_normalizer.from_bytes(
        data, cp_isolation=ENCODINGS, threshold=0.5, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{name} is binary, or text in none of UTF-8, UTF-16 and Windows-1252; save text as UTF-8")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def decode(data: bytes, name: object, encoding: str | None = None) -> str:
    """`data` as the text it is, or as text in `encoding` if the user named one."""
    try:
        return data.decode(encoding or encoding_of(data, name)).removeprefix("\ufeff")
    except (LookupError, UnicodeDecodeError) as error:
        raise InputError(f"{name} cannot be read as {encoding}: {error}") from error
