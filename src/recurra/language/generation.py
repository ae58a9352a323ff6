"""Continuing prompts, a token at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recurra.errors import InputError
from recurra.language.models import tokenizer_of
from recurra.language.sampling import RECENT_TOKENS, Sampler
from recurra.language.scoring import TOKENS_AT_ONCE
from recurra.language.tokenizer import Tokenizer
from recurra.nn import LanguageModel, Stepper
from recurra.nn.state import map_state


@overload
def generate(  # type: ignore[overload-overlap]  # A text is also a sequence of texts.
    model: LanguageModel,
    prompts: str = ...,
    *,
    max_tokens: int = ...,
    temperature: float = ...,
    top_k: int | None = ...,
    top_p: float = ...,
    repetition_penalty: float = ...,
    seed: int | None = ...,
    stop: str | Sequence[str] = ...,
) -> str: ...
@overload
def generate(
    model: LanguageModel,
    prompts: Sequence[str],
    *,
    max_tokens: int = ...,
    temperature: float = ...,
    top_k: int | None = ...,
    top_p: float = ...,
    repetition_penalty: float = ...,
    seed: int | None = ...,
    stop: str | Sequence[str] = ...,
) -> list[str]: ...
def generate(
    model: LanguageModel,
    prompts: str | Sequence[str] = "",
    *,
    max_tokens: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
) -> str | list[str]:
    """The continuation of a prompt, or of each of a batch of prompts of any lengths. `stream` explains the options."""
    decoding = Decoding(Sampler(temperature, top_k, top_p, repetition_penalty), max_tokens, seed, stop)
    if isinstance(prompts, str):
        return "".join(piece for _, piece in _continue(model, [prompts], decoding))
    if not isinstance(prompts, Iterable) or not all(isinstance(prompt, str) for prompt in prompts):
        raise TypeError("generate takes a text or a list of texts; for token ids, pass model.tokenizer.decode(ids)")
    pieces: list[list[str]] = [[] for _ in prompts]
    for row, piece in _continue(model, prompts, decoding):
        pieces[row].append(piece)
    return ["".join(row) for row in pieces]


def stream(
    model: LanguageModel,
    prompt: str = "",
    *,
    max_tokens: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
) -> Iterator[str]:
    """The continuation of a prompt in pieces, each as soon as it is whole characters and cannot be a stop text.

    Args:
        max_tokens: At most this many new tokens.
        temperature: Below 1 is safer and above 1 wilder; 0 always takes the likeliest token.
        top_k: Draw only from this many likeliest tokens.
        top_p: Draw only from the likeliest tokens that hold this much probability.
        repetition_penalty: Above 1 makes each of the last 64 tokens less likely to come again; 1.1 to 1.3 is usual.
        seed: Makes the draws repeat.
        stop: A text, or several; generation ends before the first to appear, or at the tokenizer's end mark.
    """
    if not isinstance(prompt, str):
        raise TypeError(f"stream takes one text, got a {type(prompt).__name__}; generate takes a list of texts")
    decoding = Decoding(Sampler(temperature, top_k, top_p, repetition_penalty), max_tokens, seed, stop)
    return (piece for _, piece in _continue(model, [prompt], decoding))


def _continue(model: LanguageModel, prompts: Sequence[str], decoding: "Decoding") -> Iterator[tuple[int, str]]:
    """Read the prompts now; the iterator then yields (row, piece)."""
    tokenizer = tokenizer_of(model)
    rows = decoding.rows([[tokenizer.start_id, *tokenizer.encode(prompt)] for prompt in prompts], tokenizer)
    return decoding.run(model, rows) if rows else iter(())


class Decoding:
    """How prompts are continued, and when that stops."""

    def __init__(self, sampler: Sampler, max_tokens: int, seed: int | None, stop: str | Sequence[str]) -> None:
        self.sampler, self.max_tokens, self.seeds = sampler, max_tokens, Random(seed)
        self.stops = [stop] if isinstance(stop, str) else list(stop)
        if max_tokens < 0:
            raise InputError(f"max_tokens must be at least 0, got {max_tokens}")
        if not all(self.stops):
            raise InputError("a stop text cannot be empty")

    def rows(self, prompts: list[list[int]], tokenizer: Tokenizer) -> list["Row"]:
        return [Row(prompt, tokenizer, self.stops, Random(self.seeds.getrandbits(64))) for prompt in prompts]

    def run(self, model: LanguageModel, rows: list["Row"], state: Sequence[Tensor] = ()) -> Iterator[tuple[int, str]]:
        """Read the rows' prompts now, after `state`; the iterator then yields (row, piece)."""
        stepper = prefilled(model, [row.prompt[:-1] for row in rows], state)
        return _decode(stepper, rows, self.sampler, self.max_tokens)


def prefilled(model: LanguageModel, prompts: list[list[int]], state: Sequence[Tensor] = ()) -> Stepper:
    """A stepper that has read the prompts, starting from the tensors of a state if there are any."""
    ids = pad_sequence([torch.tensor(prompt, dtype=torch.long) for prompt in prompts], batch_first=True)
    lengths, span = torch.tensor([len(prompt) for prompt in prompts]), max(TOKENS_AT_ONCE // len(prompts), 16)
    stepper = Stepper(model, len(prompts), share_weights=True)
    if state:
        tensors = iter(state)
        stepper.state = map_state(lambda _: next(tensors), stepper.state)
    for start in range(0, ids.shape[1], span):
        ragged = min(map(len, prompts)) < min(start + span, ids.shape[1])
        stepper.prefill(ids[:, start : start + span], (lengths - start).clamp(0, span) if ragged else None)
    return stepper


def _decode(stepper: Stepper, rows: list["Row"], sampler: Sampler, max_tokens: int) -> Iterator[tuple[int, str]]:
    latest = np.array([row.prompt[-1] for row in rows], np.int64)
    ids = torch.from_numpy(latest)
    running, vocab_size = list(enumerate(rows)), rows[0].tokenizer.vocab_size  # A model may have spare ids.
    for _ in range(max_tokens):
        logits = stepper(ids).float().cpu().numpy()
        for index, row in running:
            latest[index] = token = sampler(logits[index, :vocab_size], row.draw(), row.recent)
            if piece := row.take(token):
                yield index, piece
        if not (running := [entry for entry in running if not entry[1].finished]):
            break
    yield from ((index, row.held) for index, row in running if row.held)


class Row:
    """One prompt's continuation: it turns tokens into text, and holds back what may be the start of a stop text."""

    def __init__(self, prompt: list[int], tokenizer: Tokenizer, stops: list[str], random: Random) -> None:
        self.prompt, self.recent = prompt, deque(prompt[1:], RECENT_TOKENS)
        self.tokenizer, self.stops, self.draw = tokenizer, stops, random.random
        self.decode = tokenizer.decoder(self.prompt[1:])
        self.held, self.finished, self.ended = "", False, False

    def take(self, token: int) -> str:
        if token == self.tokenizer.eos_id:
            self.finished = self.ended = True
            return self.held
        self.recent.append(token)
        text = self.held + self.decode(token)
        if not self.stops:
            return text
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.finished = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) for stop in self.stops if stop.startswith(text[at:]))
        safe = next(starts, len(text))
        self.held = text[safe:]
        return text[:safe]
