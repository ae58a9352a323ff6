"""A model's memory of a text, kept from one turn to the next."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from torch import Tensor

from recurra import storage
from recurra.errors import InputError
from recurra.language.generation import Decoding, Row, prefilled
from recurra.language.models import tokenizer_of, weights_checksum
from recurra.language.sampling import RECENT_TOKENS, Sampler
from recurra.language.tokenizer import identity
from recurra.nn import LanguageModel
from recurra.nn.state import state_tensors

KIND = "LanguageContext"
# The newest tokens stay out of the state: more text may tokenise them anew, and the repetition penalty needs them.
UNREAD = RECENT_TOKENS + 1


class Context:
    """All that a model has been fed and has written, at a size and a cost for each turn that do not grow.

    A turn equals `generate` on the whole text so far, up to rounding. The model's weights must not change meanwhile.

    Attributes:
        ended: Whether the model closed the latest turn with its end mark.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.ended = model, False
        self._tokenizer = tokenizer_of(model)
        self._tail = ""  # The end of the text.
        self._read = 0  # How many of the tail's ids are in the state already.
        self._state: list[Tensor] = []  # Never changed in place, so copies share it. Empty before anything is read.

    def feed(self, text: str) -> Self:
        """Add `text` to what the model has read, and return this context."""
        if not isinstance(text, str):
            raise TypeError(f"feed takes one text, got a {type(text).__name__}")
        self._absorb(self._tail + text)
        self.ended = False
        return self

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Feed `prompt`, and return the continuation, which joins the context. The options are `language.stream`'s."""
        sampler = Sampler(temperature, top_k, top_p, repetition_penalty)
        return "".join(self._turn(prompt, Decoding(sampler, max_tokens, seed, stop)))

    def stream(
        self,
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
        """`generate` in pieces. Only the pieces that you take join the context."""
        sampler = Sampler(temperature, top_k, top_p, repetition_penalty)
        return self._turn(prompt, Decoding(sampler, max_tokens, seed, stop))

    def copy(self) -> Self:
        """A context that goes its own way from here, with the same model."""
        return copy.copy(self)

    def save(self, folder: storage.PathLike) -> None:
        """Save the state and the last few hundred characters, but not the model, replacing an earlier context."""
        config = Path(folder).expanduser() / storage.CONFIG
        if storage.holds_model(folder) and config.exists() and storage.read_json(config).get("kind") != KIND:
            raise InputError(f"{folder} holds a model; a context needs a folder of its own")
        record = {"model": self._model_identity(), "tail": self._tail, "read": self._read, "ended": self.ended}
        storage.write(folder, KIND, record, {str(index): tensor for index, tensor in enumerate(self._state)})

    @classmethod
    def load(cls, folder: storage.PathLike, model: LanguageModel) -> Self:
        """Open what `save` wrote. `model` must have the same weights and tokenizer."""
        context, saved = cls(model), storage.read(folder, KIND)
        if saved.config.get("model") != context._model_identity():
            raise InputError(f"the context in {folder} was made by a model with other weights or another tokenizer")
        try:
            context._tail, context._read, context.ended = (saved.config[name] for name in ("tail", "read", "ended"))
            context._state = [saved.tensors[str(index)] for index in range(len(saved.tensors))]
        except KeyError as error:
            raise InputError(f"the context in {folder} is damaged: {error} is missing") from error
        return context

    def _turn(self, prompt: str, decoding: Decoding) -> Iterator[str]:
        self.feed(prompt)
        rows = decoding.rows([self._ids(self._tail)[self._read :]], self._tokenizer)
        return self._remembering(decoding.run(self.model, rows, self._state), rows[0])

    def _remembering(self, pieces: Iterator[tuple[int, str]], row: Row) -> Iterator[str]:
        # The next turn reads these as text, so the state never holds a stop text or half of a character.
        for _, piece in pieces:
            self._tail += piece
            yield piece
        self.ended = row.ended

    def _absorb(self, tail: str) -> None:
        """Make `tail` the end of the text, after moving all but its newest tokens into the state if they are many."""
        ids = self._ids(tail)
        if len(ids) - self._read > 2 * UNREAD:
            state = state_tensors(prefilled(self.model, [ids[self._read : -UNREAD]], self._state).state)
            # A text that is cut short tokenises differently near the cut, so keep enough that its end does not.
            length = 4 * UNREAD
            while length < len(tail) and self._tokenizer.encode(tail[-length:])[-2 * UNREAD :] != ids[-2 * UNREAD :]:
                length *= 2
            tail = tail[-length:]
            self._state, self._read = state, len(self._ids(tail)) - UNREAD
        self._tail = tail

    def _ids(self, text: str) -> list[int]:
        return [self._tokenizer.start_id, *self._tokenizer.encode(text)]

    def _model_identity(self) -> list[int | str]:
        return [weights_checksum(self.model), identity(self._tokenizer)]
