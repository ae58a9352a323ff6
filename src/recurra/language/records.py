"""JSON Lines: on each line a text, or a prompt and its completion."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from recurra.errors import InputError


class Record(NamedTuple):
    prompt: str  # It is read, but not scored. A record of plain text has an empty one.
    text: str

    @property
    def characters(self) -> int:
        return len(self.prompt) + len(self.text)


def read_records(blocks: Iterable[str], name: object) -> Iterator[Record]:
    """The records in consecutive blocks of a file's text. Blank lines, empty records and other fields are ignored."""
    for number, line in enumerate(_lines(blocks), 1):
        if line.strip() and (record := _parse(line, f"{name}, line {number:,}")).characters:
            yield record


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    begun: list[str] = []
    for block in blocks:
        *ended, rest = block.split("\n")
        for end in ended:
            yield "".join([*begun, end])
            begun = []
        begun.append(rest)
    yield "".join(begun)


def _parse(line: str, place: str) -> Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON: {getattr(error, 'msg', error)}") from error
    if not isinstance(fields, dict):
        raise InputError(f'{place} must be a JSON object, such as {{"text": "..."}}')
    if "prompt" in fields and "completion" in fields:
        return Record(_field(fields, "prompt", place), _field(fields, "completion", place))
    if "text" in fields:
        return Record("", _field(fields, "text", place))
    found = ", ".join(map(json.dumps, list(fields)[:10])) or "none"
    raise InputError(f'{place} needs the field "text", or "prompt" and "completion", and has {found}')


def _field(fields: dict[str, object], name: str, place: str) -> str:
    if not isinstance(value := fields[name], str):
        raise InputError(f'{place}: "{name}" must be a string, got {json.dumps(value)[:40]}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f'{place}: "{name}" holds half of a character, {value[error.start]!a}') from None
    return value
