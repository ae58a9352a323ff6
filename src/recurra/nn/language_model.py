"""A language model on any recurrent backbone."""

from typing import Any

import torch
from torch import Tensor, nn

from recurra.equations import gating
from recurra.kernels.reference.sequences import fill_padding
from recurra.kernels.traced import trace_map
from recurra.nn.layer_mixer import call_batch_first, check_layer
from recurra.nn.parts import Dropout, NormalEmbedding, NormalLinear
from recurra.nn.state import starting_state
from recurra.nn.xlstm import xLSTM
from recurra.ops.checks import Lengths, check_ids, check_lengths, check_resets, check_sizes, describe, is_capturing
from recurra.ops.layers import pointwise
from recurra.ops.modes import is_traced


def refuse_bidirectional(module: nn.Module, user: str) -> None:
    if any(getattr(part, "bidirectional", False) for part in module.modules()):
        raise ValueError(f"{user} needs a module that reads in one direction; a bidirectional one sees the future")


class LanguageModel(nn.Module):
    """An embedding, a backbone and a linear head.

    Args:
        vocab_size: How many tokens there are.
        backbone: A layer or network, or any module with their call, `input_size`, `output_size` and `batch_first`.
        tie_weights: Whether the head shares the embedding's matrix.
        logit_cap: If given, the logits are squashed softly to within ± this.
        dropout: The rate at which the backbone's inputs and outputs are dropped.
    """

    batch_first = True
    tokenizer: Any = None

    def __init__(
        self,
        vocab_size: int,
        backbone: Any,
        *,
        tie_weights: bool = False,
        logit_cap: float | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_sizes(vocab_size=vocab_size)
        check_layer("the backbone", backbone)
        refuse_bidirectional(backbone, "a language model")
        if tie_weights and backbone.input_size != backbone.output_size:
            raise ValueError(f"tie_weights needs equal widths, got {backbone.input_size} and {backbone.output_size}")
        self.vocab_size = vocab_size
        self.config = {"vocab_size": vocab_size, "tie_weights": tie_weights, "logit_cap": logit_cap, "dropout": dropout}
        small = (2 / (5 * backbone.output_size)) ** 0.5
        # A plain layer has no norm at its input, and wants it at unit scale.
        deviation = small if tie_weights or isinstance(backbone, xLSTM) else 1.0
        self.embedding = NormalEmbedding(vocab_size, backbone.input_size, deviation)
        self.backbone = backbone
        self.head = NormalLinear(backbone.output_size, vocab_size, False, small)
        self.dropout = Dropout(dropout)
        self._capped = trace_map(gating.soft_cap, 1, constants=(logit_cap,)) if logit_cap else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Tie the weights, which `to_empty` unties. The parts draw their own."""
        if self.config["tie_weights"]:
            self.embedding.weight = self.head.weight

    def initial_state(self, batch_size: int) -> Any:
        """The state that a call without one starts from: the backbone's."""
        return starting_state(self.backbone, batch_size)

    def forward(
        self, ids: Tensor, state: Any = None, *, lengths: Lengths = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Map `ids` (B, T) to next-token logits (B, T, vocab_size) and the backbone's state. `resets` is (B, T)."""
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise ValueError(f"ids must be an integer tensor of shape (B, T), got {describe(ids)}")
        lengths, resets = check_lengths(lengths, ids), check_resets(resets, ids.shape, ids.device)
        x = self.dropout(self._embed(fill_padding(ids.to(torch.int64), lengths)))
        y, state = call_batch_first(self.backbone, x, state, lengths, resets)
        logits = self.head(self.dropout(y), lengths)
        return logits if self._capped is None else pointwise(self._capped, logits), state

    def _embed(self, ids: Tensor) -> Tensor:
        # A CPU raises an error by itself. A GPU would fail an assertion, after which the process cannot use it.
        if ids.is_cuda and not (torch.compiler.is_compiling() or is_traced() or is_capturing(ids)):
            check_ids(ids, self.vocab_size)
        try:
            return self.embedding(ids)
        except IndexError:
            check_ids(ids, self.vocab_size)
            raise
