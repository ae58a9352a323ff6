"""The random masks of recurrent dropout, of zoneout and of a cell's own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.kernels.arguments import ScanInputs, ScanOptions, head_width, state_widths
from recurra.kernels.reference.sequences import state_dtype
from recurra.ops.modes import needs_plain_pytorch
from recurra.ops.recurrences import scan
from recurra.ops.stack import RunScan

_LEVELS = 1 << 16


def draws_quickly(like: Tensor) -> bool:
    """Whether flags for this tensor may come from NumPy, which no tracer or transform would see."""
    return like.is_cpu and not (torch.compiler.is_compiling() or needs_plain_pytorch())


def random_flags(shape: Sequence[int], rate: float, like: Tensor) -> tuple[Tensor, float]:
    """Booleans that are true at about this rate, and the exact rate.

    PyTorch's CPU generator takes longer than a small layer, so there it only seeds a faster one, for 16 bits a flag.
    """
    level = round(rate * _LEVELS)
    if not (draws_quickly(like) and 0 < level < _LEVELS):
        return torch.rand(shape, device=like.device) < rate, rate
    count, seed = torch.Size(shape).numel(), int(torch.randint(1 << 62, (), device="cpu"))
    draws = np.random.SFC64(seed).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return torch.from_numpy(draws < level).view(shape), level / _LEVELS


def dropout_mask(shape: Sequence[int], rate: float, like: Tensor, dtype: torch.dtype) -> Tensor:
    """0 at about this rate, and elsewhere what makes the mean 1."""
    kept, share = random_flags(shape, 1 - rate, like)
    return kept.view(torch.uint8).to(dtype).mul_(1 / share if share else 0)


class Noise(NamedTuple):
    """A layer's rates of recurrent dropout and of zoneout."""

    recurrent_dropout: float = 0.0
    zoneout: float = 0.0

    @staticmethod
    def checked(recurrent_dropout: float, zoneout: float) -> "Noise":
        for name, rate in (("recurrent_dropout", recurrent_dropout), ("zoneout", zoneout)):
            if isinstance(rate, bool) or not 0 <= rate <= 1:
                raise ValueError(f"{name} must be a probability, got {rate!r}")
        return Noise(float(recurrent_dropout), float(zoneout))

    def zoned_fields(self, fields: int, proj_size: int) -> tuple[int, ...]:
        """A projected output has no units of its own to keep."""
        if self.zoneout and proj_size and fields == 1:
            raise ValueError("with proj_size, zoneout needs a cell whose state has more than its output")
        return tuple(range(bool(proj_size), fields)) if self.zoneout else ()

    def with_masks(self, options: ScanOptions, inputs: ScanInputs[Tensor]) -> ScanInputs[Tensor]:
        x, cell = inputs.x, options.cell
        shape, dtype = (*x.shape[:2], options.heads, head_width(options, inputs)), state_dtype(x)
        masks = [dropout_mask(shape, rate, x, dtype) for rate in cell.cell.masks.values() if cell.variant.training]
        if cell.variant.zoned_fields:
            masks.append(random_flags(shape, self.zoneout, x)[0].view(torch.uint8).to(dtype))
        if masks:
            inputs = inputs._replace(masks=(torch.stack(masks, 3) if len(masks) > 1 else masks[0]).flatten(2))
        if self.recurrent_dropout:
            inputs = inputs._replace(
                feedback_mask=self._feedback_mask(x, state_widths(options, inputs)[0], inputs.resets)
            )
        return inputs

    def _feedback_mask(self, x: Tensor, width: int, resets: Tensor | None) -> Tensor:
        """(B, T, width), the same all through a document."""
        batch, steps = x.shape[:2]
        masks = dropout_mask(
            (batch, 1 if resets is None else steps + 1, width), self.recurrent_dropout, x, state_dtype(x)
        )
        if resets is None:
            return masks.expand(batch, steps, width)
        return masks[torch.arange(batch, device=x.device)[:, None], resets.cumsum(1)]

    def before(self, run_scan: RunScan | None) -> RunScan:
        """`run_scan`, or the plain scan, with masks drawn for it."""
        return lambda options, inputs: (run_scan or scan)(options, self.with_masks(options, inputs))
