"""Buffers for kernels.

The system takes back a large block as soon as it is freed, and the page faults of touching the next one can cost
more than the kernel that fills it. So large blocks are kept for reuse, up to a limit.
"""

import math
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from recurra.kernels.recording import recording

_SMALL = 1 << 15  # Elements; the system's allocator reuses blocks below this.
_IDLE_LIMIT = 1 << 30  # Bytes
_ALIGNMENT = 64
_CPU = torch.device("cpu")
_idle: defaultdict[int, list[np.ndarray]] = defaultdict(list)
_freed_sizes: set[int] = set()


def _release(block: np.ndarray) -> None:
    size = block.nbytes
    if size < _IDLE_LIMIT >> 10 or size + sum(n * len(blocks) for n, blocks in list(_idle.items())) <= _IDLE_LIMIT:
        _idle[size].append(block)


def _take(size: int) -> np.ndarray:
    # No lock: a release may interrupt this from the garbage collector, and each list operation is atomic.
    with suppress(IndexError):
        return _idle[size].pop()
    for other in sorted(_idle):
        with suppress(IndexError):
            if size < other <= 2 * size:
                return _idle[other].pop()
    # The shapes have changed, so rather than grow, free what lies idle. Unless this size was itself freed so:
    # then a loop needs both, and they would take turns to be freed.
    freed = size if size in _freed_sizes else 0
    for other in sorted(_idle, reverse=True):
        with suppress(IndexError):
            while freed < size and other < 4 * size:
                freed += _idle[other].pop().nbytes
                _freed_sizes.add(other)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def empty(*shape: int, swapped: bool = False) -> Tensor:
    """An uninitialised float32 tensor that is no view. If `swapped`, its first two axes lie the other way in memory."""
    count = math.prod(shape)
    if count < _SMALL and not swapped:
        tensor = torch.empty(shape, dtype=torch.float32, device=_CPU)
    elif count < _SMALL:
        tensor = torch.empty_permuted(shape, (1, 0, *range(2, len(shape))), dtype=torch.float32, device=_CPU)
    else:
        step = 1 << max(count.bit_length() - 3, 4)  # Four sizes to an octave.
        size = 4 * step * -(-count // step)
        block = _take(size)
        array = np.ndarray((shape[1], shape[0], *shape[2:]) if swapped else shape, np.float32, block)
        array = array.swapaxes(0, 1) if swapped else array
        weakref.finalize(array, _release, block).atexit = False
        tensor = torch.from_numpy(array)
    if recording.current is not None:
        recording.current.note_buffer(tensor)
    return tensor


def zeros(*shape: int) -> Tensor:
    return empty(*shape).zero_()


def next_state(previous: Tensor | None, *shape: int) -> Tensor:
    """Where to write the state that follows `previous`: in its place, if a recording owns it, as kernels allow."""
    if previous is not None and recording.current is not None and recording.current.owns(previous):
        return previous
    return empty(*shape)


def padded(width: int) -> int:
    """A row length of at least `width` that is an odd number of cache lines, so that rows spread over the cache."""
    return 16 * ((width + 15) // 32 * 2 + 1)
