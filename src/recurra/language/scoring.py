"""How well a model predicts text."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from recurra.errors import InputError
from recurra.language.corpus import Part
from recurra.language.documents import Document, Paths, find_documents, name_files
from recurra.language.models import device_of, inference, tokenizer_of, trained_texts
from recurra.language.packing import SCORED, STARTS, Packed, join, pack, text_start
from recurra.language.tokenizer import share_lost
from recurra.nn import LanguageModel

TOKENS_AT_ONCE = 2048  # Over all rows of one call; it bounds the memory that logits take.
VALIDATION_ROWS = 8
NEGLIGIBLE_LOSS = 1e-3  # A tokenizer may fail to spell this share of a text, which hardly moves its score.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    """The total loss of a text. Scores add up. Only the figures per byte compare across tokenizers."""

    nats: float = 0.0
    tokens: int = 0
    bytes: int = 0  # Of the text as UTF-8.

    def __add__(self, other: "Score") -> "Score":
        return Score(self.nats + other.nats, self.tokens + other.tokens, self.bytes + other.bytes)

    @property
    def nats_per_byte(self) -> float:
        return self.nats / self.bytes if self.bytes else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.nats_per_byte / math.log(2)

    @property
    def perplexity(self) -> float:
        """Per token."""
        return torch.tensor(self.nats / max(self.tokens, 1), dtype=torch.float64).exp().item()


def evaluate(
    model: LanguageModel,
    paths: Paths,
    *,
    last: float | None = None,
    window: int | None = None,
    encoding: str | None = None,
) -> dict[str, Score]:
    """Score each file with the state carried through it. Of a file that the model trained on, score the held-out part.

    Args:
        last: Score this share of each file, at its end, whether or not the model trained on it: 1 is all.
        window: Clear the state after every so many tokens, as a model with that context length is scored.
        encoding: The files' encoding, if it is none of those that are detected.
    """
    if last is not None and not 0 < last <= 1:
        raise InputError(f"last must be a share of each file, above 0 and at most 1, got {last}")
    if window is not None and window < 1:
        raise InputError(f"window must be at least 1 token, got {window}")
    tokenizer = tokenizer_of(model)
    starts = _where_to_start(find_documents(paths, encoding=encoding), trained_texts(model), last)
    for document, start in starts.items():
        if (lost := share_lost(tokenizer, document.pieces(start))) > NEGLIGIBLE_LOSS:
            raise InputError(
                f"the model's tokenizer cannot spell {lost:.1%} of {document.path}, so any score would be too good"
            )
    return {str(document.path): _score(model, document, start, window) for document, start in starts.items()}


def log_likelihoods(
    model: LanguageModel, pairs: Sequence[tuple[str, str]], *, batch_size: int = 32
) -> list[tuple[float, bool]]:
    """For each (context, continuation): the continuation's log-probability, and whether greedy decoding gives it."""
    tokenizer = tokenizer_of(model)
    rows, given = [], []
    for context, continuation in pairs:
        before, ids = tokenizer.encode(context), tokenizer.encode(context + continuation)
        rows.append(torch.tensor([tokenizer.start_id, *ids]))
        # A token that spans the join belongs to the continuation.
        given.append(next((i for i, (a, b) in enumerate(zip(before, ids, strict=False)) if a != b), len(before)))
    results = [(0.0, True)] * len(rows)
    order = sorted((i for i, row in enumerate(rows) if len(row) > 1), key=lambda i: -len(rows[i]))
    with inference(model):
        for batch in batched(order, batch_size):
            padded = pad_sequence([rows[i] for i in batch], batch_first=True)  # No step can see the padding after it.
            losses, greedy, _ = _predict(model, padded)
            for row, i in enumerate(batch):
                scored = slice(given[i], len(rows[i]) - 1)
                results[i] = -losses[row, scored].sum().item(), bool(greedy[row, scored].all())
    return results


def validation_rows(held_out: Part, limit: int) -> Part:
    """Up to `limit` tokens, as a few long rows from evenly spaced places. A row can hold any prompt and completion."""
    (ids, marks), reach = held_out, held_out.longest_prompted()
    count = min(VALIDATION_ROWS, math.ceil(len(ids) / TOKENS_AT_ONCE))
    length = max(min(limit, len(ids)) // count, 2, reach)
    starts = np.arange(count) * (len(ids) // count)
    if marks is not None:
        starts = np.array([text_start(marks, start, reach) for start in starts.tolist()])
    positions = (starts[:, None] + np.arange(length)) % len(ids)
    return Part(ids[positions].astype(np.int64), None if marks is None else marks[positions])


def mean_loss(model: Any, rows: Part) -> float:
    """Nats a scored token over rows (B, T + 1)."""
    if rows.marks is None:
        return _predict(model, torch.from_numpy(rows.ids))[0].mean().item()
    marks = torch.from_numpy(rows.marks)
    losses, _, _ = _predict(model, torch.from_numpy(rows.ids), resets=marks[:, :-1] == STARTS)
    return losses[marks[:, 1:] == SCORED].mean().item()


def _where_to_start(documents: list[Document], trained: dict[str, int], last: float | None) -> dict[Document, int]:
    """The character at which the scoring of each document begins."""
    starts, shortened, familiar = {}, [], []
    for document in documents:
        seen, latest = trained.get(document.fingerprint, 0), document.last_cut
        start = seen if last is None else min(document.boundary(last), latest)
        if start <= latest:
            starts[document] = start
        if start < seen:
            familiar.append(document.path)
        elif seen and last is None:
            shortened.append(document.path)
    if not starts:
        raise InputError(f"the model trained on all of {name_files(shortened)}; set last to 1 to score it all the same")
    if shortened:
        logger.warning("The model trained on %s, so only the part that was held out is scored.", name_files(shortened))
    if familiar:
        logger.warning("This scores text that the model trained on, and so flatters it: %s.", name_files(familiar))
    return starts


def _score(model: LanguageModel, document: Document, start: int, window: int | None) -> Score:
    size = 0

    def counted(pieces: Iterable[str]) -> Iterator[str]:
        nonlocal size
        for piece in pieces:
            size += len(piece.encode())
            yield piece

    texts = (text._replace(pieces=counted(text.pieces)) for text in document.texts(start, document.characters))
    last: list[Packed] = []  # The token before a run, which predicts its first.
    state, nats, tokens, read = None, 0.0, 0, 0
    with inference(model):
        for run in pack(texts, tokenizer_of(model)):
            ids, marks = join([*last, run])
            last = [Packed(ids[-1:], marks[-1:])]
            if len(ids) == 1:
                continue
            fresh = marks[:-1] == STARTS
            if window is not None:
                fresh |= np.arange(read, read + len(fresh)) % window == 0
            resets = torch.from_numpy(fresh)[None] if window or document.has_records else None
            losses, _, state = _predict(model, torch.from_numpy(ids.astype(np.int64))[None], state, resets)
            scored = losses[0].numpy()[marks[1:] == SCORED]
            nats, tokens, read = nats + float(scored.sum()), tokens + len(scored), read + len(fresh)
    return Score(nats, tokens, size)


def _predict(model: Any, ids: Tensor, state: Any = None, resets: Tensor | None = None) -> tuple[Tensor, Tensor, Any]:
    """For ids (B, T + 1): the loss of each next token (B, T), whether it was the likeliest, and the last state."""
    device, span = device_of(model), math.ceil(TOKENS_AT_ONCE / len(ids))
    losses, greedy = [], []
    for start in range(0, ids.shape[1] - 1, span):
        chunk = ids[:, start : start + span + 1].to(device)
        logits, state = model(
            chunk[:, :-1], state, resets=None if resets is None else resets[:, start : start + span].to(device)
        )
        logits, targets = logits.flatten(0, 1).float(), chunk[:, 1:].flatten()
        losses.append(cross_entropy(logits, targets, reduction="none").view(len(ids), -1))
        greedy.append((logits.amax(1) == logits.gather(1, targets[:, None])[:, 0]).view(len(ids), -1))
    return torch.cat(losses, 1).cpu().double(), torch.cat(greedy, 1).cpu(), state
