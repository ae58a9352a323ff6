"""Checks at the boundary. Each error says what arrived and what was expected."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.torch_internals import assert_async

Lengths = Sequence[int] | Tensor | None
ASYNCHRONOUS_DEVICES = ("cuda",)
_NUMBERS = "_recurra_numbers"


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list) else "")


def as_tensor(value: Any, device: torch.device | str | None = None) -> Tensor:
    """A tensor as it is; a list or an array as a new tensor on `device`."""
    if isinstance(value, Tensor):
        return value
    # PyTorch refuses the strides of a reversed array.
    return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value, device=device)


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_sizes(minimum: int = 1, **sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or isinstance(size, bool):
            raise TypeError(f"{name} must be an integer, got {size!r}")
        if size < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {size}")


def check_heads(name: str, width: int, num_heads: int) -> None:
    check_sizes(num_heads=num_heads)
    if width % num_heads:
        raise ValueError(f"{name} must be a multiple of num_heads, got {width} and {num_heads}")


def check_shape(name: str, value: Any, shape: tuple[int | str, ...]) -> None:
    """`value` must be a floating-point tensor of this shape, in which a string names a free axis."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {describe(value)}")
    if value.ndim == len(shape):
        for size, expected in zip(value.shape, shape):  # noqa: B905
            if not isinstance(expected, str) and size != expected:
                break
        else:
            return
    raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), got {tuple(value.shape)}")


def check_dtype(x: Tensor, weight: Tensor) -> None:
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        raise ValueError(f"the input is {x.dtype}, but the weights are {weight.dtype}; convert one of them")


def check_devices(x: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.device != x.device:
            raise ValueError(f"the input is on {x.device}, but a weight or state is on {other.device}")


def state_fields(state: Any, names: Collection[str]) -> Sequence[Any]:
    """The state's fields, or none if it is None. A state of one field may be a bare tensor."""
    if state is None:
        return ()
    fields = state if isinstance(state, (tuple, list)) else (state,)
    if len(fields) != len(names) or fields[0] is None:
        raise TypeError(f"the state must be None or hold the tensors ({', '.join(names)}), got {describe(state)}")
    return fields


def check_state(state: Any, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> Sequence[Tensor]:
    """`state_fields`, which must have these shapes."""
    fields = state_fields(state, names)
    for name, field, shape in zip(names, fields, shapes, strict=False):
        check_shape("the state's " + name, field, shape)
    return fields


def check_lengths(lengths: Lengths, x: Tensor) -> Tensor | None:
    """`lengths` as int64 on the device of `x` (B, T, ...)."""
    if lengths is None:
        return None
    batch, steps = x.shape[:2]
    values = as_tensor(lengths, "cpu")
    if values.shape != (batch,) or (batch and (values.is_floating_point() or values.dtype == torch.bool)):
        raise ValueError(f"lengths must hold one integer for each of {batch} rows, got {describe(values)}")
    values = values.long()
    if torch.compiler.is_compiling() or is_capturing(values):
        assert_async(((values >= 0) & (values <= steps)).all(), "lengths must be between 0 and T")
        return values.to(x.device)
    if not batch or values.is_meta:
        return values.to(x.device)
    known = known_lengths(values)
    numbers = known or torch.func.debug_unwrap(values).flatten().tolist()  # Under vmap, of all the samples.
    if min(numbers) < 0 or max(numbers) > steps:
        raise ValueError(f"lengths must be between 0 and {steps}, got {min(numbers)} to {max(numbers)}")
    if x.device.type in ASYNCHRONOUS_DEVICES and not known:
        # Reading them back waits for the card, so a network's blocks are given a copy that carries its numbers.
        values = values.clone().to(x.device, non_blocking=True)
        setattr(values, _NUMBERS, numbers)
    return values.to(x.device)


def known_lengths(lengths: Tensor) -> list[int] | None:
    """The numbers in what `check_lengths` returned for a GPU, if it read them."""
    return getattr(lengths, _NUMBERS, None)


def is_capturing(x: Tensor) -> bool:
    """Whether work on `x` is being captured as a CUDA graph, in which no value can be read."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def check_ids(ids: Tensor, vocab_size: int) -> None:
    """It reads the ids, so on a GPU it waits for the card."""
    if ids.numel():
        least, most = torch.stack(torch.func.debug_unwrap(ids).aminmax()).tolist()
        if least < 0 or most >= vocab_size:
            raise ValueError(f"ids must be between 0 and {vocab_size - 1}, got {least} to {most}") from None


def check_resets(resets: Tensor | None, shape: Sequence[int], device: torch.device) -> Tensor | None:
    if resets is None:
        return None
    flags = as_tensor(resets, "cpu")
    if flags.dtype != torch.bool or flags.shape != tuple(shape):
        raise ValueError(f"resets must be a torch.bool tensor of shape {tuple(shape)}, got {describe(flags)}")
    return flags.to(device)


def check_padding(shape: Sequence[int], lengths: Tensor | None, resets: Tensor | None) -> None:
    """The shapes of lengths and resets that a caller has converted already, for sequences of `shape` (B, T)."""
    if lengths is not None and lengths.shape != (shape[0],):
        raise ValueError(f"lengths must hold one integer for each of {shape[0]} rows, got {describe(lengths)}")
    if resets is not None:
        check_resets(resets, shape, resets.device)


def check_clip(gradient_clip: float | None) -> float | None:
    if gradient_clip is not None and not gradient_clip > 0:
        raise ValueError(f"gradient_clip must be positive or None, got {gradient_clip!r}")
    return gradient_clip
