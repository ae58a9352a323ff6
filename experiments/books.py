"""Text for the language experiments: each book's first 90% trains, its next 2% validates and its last 8% tests."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import recurra
from experiments.study import Job, command_line
from recurra.errors import InputError
from recurra.language import ByteTokenizer
from recurra.language.documents import find_documents
from recurra.language.tokenizer import train_bpe

CONTEXT, ROWS = 64, 16
SPLITS = ((0, 0.9), (0.9, 0.92), (0.92, 1))
TOKENS_AT_ONCE = 2048


def book_command_line(description: str | None, models: Sequence[str]) -> argparse.ArgumentParser:
    parser = command_line(description, models)
    parser.add_argument("books", type=Path, help="a folder of text files")
    return parser


class Books:
    """The ids of each part of each book: bytes, or with `vocab_size` a BPE learnt from the training parts."""

    def __init__(self, folder: Path, vocab_size: int | None = None) -> None:
        documents = {str(book.path.relative_to(folder)): book for book in find_documents(folder)}
        texts = {title: "".join(book.pieces()) for title, book in documents.items()}
        parts = [
            {title: text[int(start * len(text)) : int(stop * len(text))] for title, text in texts.items()}
            for start, stop in SPLITS
        ]
        self.tokenizer = train_bpe(parts[0].values(), vocab_size) if vocab_size else ByteTokenizer()
        training, validation, self.test = (
            {title: torch.tensor(self.tokenizer.encode(text)) for title, text in part.items()} for part in parts
        )
        if short := [title for title, ids in validation.items() if len(ids) <= CONTEXT]:
            raise InputError(f"{short[0]} is too short: 2% of a book must hold more than {CONTEXT} tokens")
        self.training, self.validation = (torch.cat(list(part.values())) for part in (training, validation))

    def job(self) -> Job:
        """Next-token prediction on shuffled windows, each from an empty state, as in the paper."""
        held_out = windows(self.validation, most=256)
        return Job(self._batches, lambda model, ids: _losses(model, ids).mean(), lambda m: losses(m, held_out).mean())

    def _batches(self) -> Iterator[Tensor]:
        rows = windows(self.training)
        while True:
            yield from (rows[batch] for batch in torch.randperm(len(rows)).split(ROWS))


def windows(ids: Tensor, length: int = CONTEXT, most: int | None = None) -> Tensor:
    """Rows (N, length + 1) that predict each token once; with `most`, so many of them, evenly spaced."""
    rows = ids.unfold(0, length + 1, length)
    return rows[torch.linspace(0, len(rows) - 1, most).long()] if most and most < len(rows) else rows


@torch.no_grad()
def losses(model: recurra.LanguageModel, rows: Tensor) -> Tensor:
    """The loss in nats of each token of `rows` but the first."""
    return torch.cat([_losses(model, part) for part in rows.split(max(TOKENS_AT_ONCE // rows.shape[1], 2))])


def _losses(model: recurra.LanguageModel, ids: Tensor) -> Tensor:
    logits, _ = model(ids[:, :-1])
    return cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none").view(len(ids), -1)
