"""Beam search over recurrent states."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recurra.nn.state import select_rows
from recurra.ops.checks import check_shape, check_sizes, describe


@torch.no_grad()
def beam_search(
    model: Callable[[Tensor, Any], tuple[Tensor, Any]],
    start: Tensor,
    state: Any = None,
    *,
    end: int,
    max_tokens: int,
    beams: int = 5,
    length_penalty: float = 1.0,
) -> list[list[int]]:
    """The best continuation found for each row, without its end mark.

    Args:
        model: A `LanguageModel` in evaluation mode, or any function that maps ids (rows, 1) and a state to logits
            (rows, 1, V) and the next state. It always gets B·beams rows, the beams of one row of `start` side by side,
            so what it reads besides the state needs only `repeat_interleave(beams, 0)`.
        start: The first id that each row reads, (B,).
        state: The state of those B rows before that id; anything that `select_rows` takes.
        end: The id that ends a continuation. One that reaches `max_tokens` ends there.
        length_penalty: Continuations are ranked by their log-probability over their length to this power.
    """
    check_sizes(beams=beams, max_tokens=max_tokens)
    if not isinstance(start, Tensor) or start.ndim != 1 or start.is_floating_point():
        raise ValueError(f"start must be an integer tensor of shape (B,), got {describe(start)}")
    if not len(start):
        return []
    rows = torch.arange(len(start), device=start.device)
    ids, state = start.repeat_interleave(beams)[:, None], select_rows(state, rows.repeat_interleave(beams))
    totals = torch.full((len(start), beams), -torch.inf, device=start.device)
    totals[:, 0] = 0  # The beams begin as copies, so only one of them counts.
    best: list[list[int]] = [[] for _ in start]
    best_scores = torch.full_like(totals[:, 0], -torch.inf)

    for length in range(1, max_tokens + 1):
        logits, state = model(ids[:, -1:], state)
        extended = totals[..., None] + _log_probabilities(logits, len(ids), end).unflatten(0, totals.shape)
        vocabulary, ended = extended.shape[2], extended[..., end].clone()
        # An end counts only if it would have earned a place in the beam.
        ended[ended < extended.flatten(1).topk(beams).values[:, -1:]] = -torch.inf
        best_scores = _keep_best(best, best_scores, ended / length**length_penalty, ids)
        extended[..., end] = -torch.inf
        totals, chosen = extended.flatten(1).topk(beams)
        parents = (rows[:, None] * beams + chosen // vocabulary).flatten()
        ids, state = torch.cat([ids[parents], chosen.view(-1, 1) % vocabulary], 1), select_rows(state, parents)
        # Totals only fall, so this bounds the score of anything that is still open.
        if (totals[:, 0] / max(length**length_penalty, max_tokens**length_penalty) <= best_scores).all():
            return best
    _keep_best(best, best_scores, totals / max_tokens**length_penalty, ids)
    return best


def _log_probabilities(logits: Tensor, rows: int, end: int) -> Tensor:
    check_shape("the logits", logits, (rows, 1, "V"))
    if not 0 <= end < logits.shape[2]:
        raise ValueError(f"end must be an id from 0 to {logits.shape[2] - 1}, got {end}")
    if logits.isnan().any():
        raise ValueError("the model returned NaN logits")
    # A row that forbids every id is a dead end, where the softmax is NaN.
    return logits[:, 0].float().log_softmax(1).nan_to_num(-torch.inf, neginf=-torch.inf)


def _keep_best(best: list[list[int]], best_scores: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    """Put into `best` the beams whose `scores` (B, beams) beat it, and return its new scores."""
    top, beam = scores.max(1)
    for row in (top > best_scores).nonzero()[:, 0].tolist():
        best[row] = ids[row * scores.shape[1] + beam[row], 1:].tolist()
    return best_scores.maximum(top)
