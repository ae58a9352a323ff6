"""The xLSTM network."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, Self

from torch import Tensor, nn

from recurra.kernels.reference.sequences import fill_padding
from recurra.nn.architecture import Architecture, Mixers
from recurra.nn.blocks import NetworkBlock, check_call, stream_norm
from recurra.nn.state import state_after_no_steps
from recurra.ops.checks import Lengths, check_choice, describe

# The paper's language models: width and blocks.
SIZES = {"125M": (768, 24), "350M": (1024, 48), "760M": (1536, 48), "1.3B": (2048, 48)}
_PAPER_7_TO_1 = {24: (3, 20), 48: (3, 5, 7, 40, 42, 44)}


class xLSTM(nn.Module):
    """A residual stack of blocks, whose mixers are mLSTM, sLSTM or any layer: batch first, with no maximum length.

    `recurra.nn.architecture.Architecture` describes these options and the further ones.
    """

    batch_first = True

    def __init__(
        self,
        dim: int,
        num_blocks: int,
        *,
        slstm_at: Iterable[int] = (),
        mixer: Mixers = None,
        num_heads: int = 4,
        variant: str = "paper",
        conv_width: int = 4,
        **options: Any,
    ) -> None:
        super().__init__()
        design = Architecture(
            dim=dim,
            num_blocks=num_blocks,
            slstm_at=slstm_at,
            mixer=mixer,
            num_heads=num_heads,
            variant=variant,
            conv_width=conv_width,
            **options,
        )
        self.config = asdict(design)
        self.input_size = self.output_size = dim
        self.bidirectional = design.bidirectional
        self.blocks = nn.ModuleList(NetworkBlock(design, index) for index in range(num_blocks))
        self.norm = stream_norm(design) if design.final_norm else nn.Identity()

    @classmethod
    def from_ratio(cls, dim: int, num_blocks: int, ratio: str, **options: Any) -> Self:
        """xLSTM[a:b], with a mLSTM blocks for every b sLSTM blocks: "1:0" is mLSTM alone.

        The sLSTM blocks are spread evenly, or placed as in the paper for "7:1" with 24 or 48 blocks.
        """
        match = re.fullmatch(r"(\d+):(\d+)", ratio)
        if not match or not int(match[1]) + int(match[2]):
            raise ValueError(f'ratio must be two whole numbers, not both 0, such as "7:1", got {ratio!r}')
        share = int(match[2]) / (int(match[1]) + int(match[2]))
        count = max(round(num_blocks * share), share > 0)
        spread = [(2 * index + 1) * num_blocks // (2 * count) for index in range(count)]
        slstm_at = _PAPER_7_TO_1.get(num_blocks, spread) if ratio == "7:1" else spread
        return cls(dim, num_blocks, slstm_at=slstm_at, **options)

    @classmethod
    def from_size(cls, size: str, ratio: str = "1:0", **options: Any) -> Self:
        """The backbone of one of the paper's language models: "125M", "350M", "760M" or "1.3B"."""
        return cls.from_ratio(*SIZES[check_choice("size", size, SIZES)], ratio, **{"gradient_clip": 10.0, **options})

    def initial_state(self, batch_size: int) -> tuple[Any, ...]:
        """The state that a call without one starts from."""
        parts = [part for block in self.blocks for part in (block, getattr(block, "mixer", block))]
        if not all(hasattr(part, "initial_state") for part in parts):  # The user has wrapped or replaced one.
            return state_after_no_steps(self, batch_size)
        return tuple(block.initial_state(batch_size) for block in self.blocks)  # type: ignore[operator]

    def forward(
        self, x: Tensor, state: Any = None, *, lengths: Lengths = None, resets: Tensor | None = None
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Map `x` (B, T, dim) to outputs of that shape and a tuple of the blocks' states. See `recurra.Recurrent`."""
        lengths, resets = check_call(self, x, lengths, resets)
        if state is not None and not (isinstance(state, tuple | list) and len(state) == len(self.blocks)):
            raise TypeError(f"the state must be None or a tuple of {len(self.blocks)} states, got {describe(state)}")
        x = fill_padding(x, lengths)
        final = []
        for index, block in enumerate(self.blocks):
            x, block_state = block(x, None if state is None else state[index], lengths, resets)
            final.append(block_state)
        return fill_padding(self.norm(x), lengths), tuple(final)
