"""Many texts as one run of token ids, with marks that say where each begins and which tokens are scored."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from recurra.language.documents import Text
from recurra.language.tokenizer import Tokenizer

STARTS, SCORED = 1, 2  # The marks. A prompt's tokens have neither, and are marked 0.
PIECES_AT_ONCE = 16  # Subword tokenizers work on these in parallel.
RUN_TOKENS = 2**16


class Packed(NamedTuple):
    ids: np.ndarray
    marks: np.ndarray  # One for each id.


def pack(texts: Iterable[Text], tokenizer: Tokenizer) -> Iterator[Packed]:
    """Each text after the token that starts one, and a record before the end mark, in runs of a useful length."""
    waiting: list[Packed] = []
    tokens = 0
    for text in texts:
        for ids, mark in _parts(text, tokenizer):
            waiting.append(Packed(ids, np.full(len(ids), mark, np.uint8)))
            tokens += len(ids)
            if tokens >= RUN_TOKENS:
                yield join(waiting)
                waiting, tokens = [], 0
    if tokens:
        yield join(waiting)


def join(runs: Iterable[Packed]) -> Packed:
    return Packed(*map(np.concatenate, zip(*runs, strict=True)))


def text_start(marks: np.ndarray, position: int, reach: int) -> int:
    """Where the text at `position` begins, if that is at most `reach` tokens back; else `position`."""
    position %= len(marks)
    first = max(position - reach, 0)
    (starts,) = (marks[first : position + 1] == STARTS).nonzero()
    return first + int(starts[-1]) if len(starts) else position


def longest_prompted(marks: np.ndarray) -> int:
    """The tokens in the longest text that has a prompt, or 0 if none has."""
    longest, begun, prompted = 0, 0, False
    for offset in range(0, len(marks), RUN_TOKENS):
        run = marks[offset : offset + RUN_TOKENS + 1]
        for start in (run[:RUN_TOKENS] == STARTS).nonzero()[0].tolist():
            longest = max(longest, (offset + start - begun) * prompted)
            begun, prompted = offset + start, run[start + 1 : start + 2].tolist() == [0]
    return max(longest, (len(marks) - begun) * prompted)


def _parts(text: Text, tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, int]]:
    yield np.array([tokenizer.start_id]), STARTS
    if text.prompt:  # On its own, as generation will be given it.
        yield tokenizer.encode_pieces([text.prompt]), 0
    remaining = filter(None, text.pieces)
    while group := list(islice(remaining, PIECES_AT_ONCE)):
        yield tokenizer.encode_pieces(group), SCORED
    if text.is_record and tokenizer.eos_id is not None:
        yield np.array([tokenizer.eos_id]), SCORED
