"""Sequences of unequal lengths: grouping them, padding them into a batch, and pooling over their real steps."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recurra.kernels.reference.sequences import choose, fill_padding
from recurra.nn.stack import TIME_FIRST
from recurra.ops.checks import Lengths, as_tensor, check_choice, check_lengths, check_shape, check_sizes


def pad(sequences: Iterable[Any], value: float = 0, *, batch_first: bool = True) -> tuple[Tensor, Tensor]:
    """Stack tensors, arrays or lists of shapes (T, ...) into a right-padded batch (B, T, ...) and its lengths (B,).

    Args:
        batch_first: False gives (T, B, ...), which is what a layer takes by default.
    """
    rows = [as_tensor(row) for row in sequences]
    if not rows:
        raise ValueError("pad needs at least one sequence")
    # An empty list says nothing of its dtype or its other axes.
    first = next((row for row in rows if row.numel()), rows[0])
    for index, row in enumerate(rows):
        if not row.ndim or (len(row) and row.shape[1:] != first.shape[1:]):
            raise ValueError(f"sequence {index} must have shape {('T', *first.shape[1:])}, got {tuple(row.shape)}")
    dtype = first.dtype
    for other in {row.dtype for row in rows if len(row)}:
        dtype = torch.promote_types(dtype, other)
    rows = [(row if len(row) else first[:0]).to(dtype) for row in rows]
    return pad_sequence(rows, batch_first=batch_first, padding_value=value), torch.tensor([len(row) for row in rows])


def pool(y: Tensor, lengths: Lengths = None, mode: str = "mean", *, batch_first: bool | None = None) -> Tensor:
    """The "mean", "max" or "last" of each row's real steps: (B, T, D) to (B, D). A row of no steps gives zeros.

    Args:
        batch_first: False takes (T, B, D). If it is not given, the output of a time-first layer is refused.
    """
    check_shape("y", y, ("B", "T", "D"))
    if batch_first is None and getattr(y, TIME_FIRST, False):
        raise ValueError("y comes from a layer that is time first; pass batch_first=False")
    y = y.transpose(0, 1) if batch_first is False else y
    check_choice("mode", mode, ("mean", "max", "last"))
    padded = check_lengths(lengths, y)
    counts = torch.full(y.shape[:1], y.shape[1], device=y.device) if padded is None else padded
    if not y.shape[1]:
        return y.sum(1)
    if mode == "mean":
        total = fill_padding(y, padded).sum(1, dtype=torch.promote_types(y.dtype, torch.float32))
        return (total / counts.clamp(min=1)[:, None]).to(y.dtype)
    if mode == "max":
        return choose(counts > 0, fill_padding(y, padded, -torch.inf).amax(1), 0)
    return choose(counts > 0, y[torch.arange(y.shape[0], device=y.device), counts - 1], 0)


def group_by_length(lengths: Sequence[int] | Tensor, max_steps: int, *, shuffle: bool = False) -> list[list[int]]:
    """Split the indices of `lengths` into batches of like lengths, each with at most `max_steps` steps once padded.

    A sequence longer than that gets a batch to itself. `shuffle` draws, from PyTorch's generator, both the order of the
    batches and which sequences of equal length go together.
    """
    check_sizes(max_steps=max_steps)
    sizes = torch.as_tensor(lengths).tolist()
    order = torch.randperm(len(sizes)).tolist() if shuffle else range(len(sizes))
    groups: list[list[int]] = []
    for index in sorted(order, key=sizes.__getitem__):
        if not groups or (len(groups[-1]) + 1) * max(sizes[index], 1) > max_steps:
            groups.append([])
        groups[-1].append(index)
    return [groups[index] for index in torch.randperm(len(groups))] if shuffle else groups
