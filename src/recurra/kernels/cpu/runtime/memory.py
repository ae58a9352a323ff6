"""Memory for kernels.

The system takes back a large block as soon as it is freed, and the page faults of touching the next one can cost
more than the kernel that fills it. So large blocks are kept for reuse, up to a limit.
"""

import math
import threading
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from recurra.kernels.cpu.runtime.team import BARRIER_BYTES, clear_barrier

SMALLEST_POOLED = 1 << 15  # Elements; the system's allocator reuses blocks below this.
THREAD_SCRATCH_BYTES = 4 << 20
_IDLE_LIMIT = 1 << 30  # Bytes
_ALIGNMENT = 64
_idle: defaultdict[int, list[np.ndarray]] = defaultdict(list)
_freed_sizes: set[int] = set()


def _aligned_block(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


class _ThreadWorkspace(threading.local):
    """A barrier, and after it the scratch memory of small plans.

    Each Python thread has its own, and pays only for the pages that it touches.
    """

    def __init__(self) -> None:
        self.block = _aligned_block(BARRIER_BYTES + THREAD_SCRATCH_BYTES)
        clear_barrier(self.block[:BARRIER_BYTES].view(np.int64))
        self.address = self.block.ctypes.data + BARRIER_BYTES


thread_workspace = _ThreadWorkspace()


def idle_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in list(_idle.items()))


def _release(block: np.ndarray) -> None:
    if block.nbytes + idle_bytes() <= _IDLE_LIMIT:
        _idle[block.nbytes].append(block)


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
    return _aligned_block(size)


def pooled(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """A dense, uninitialised tensor whose block is kept for reuse. It is no view, and cannot be resized."""
    assert dtype is torch.float32
    count = math.prod(shape)
    step = 1 << max(count.bit_length() - 3, 4)  # Four sizes to an octave.
    block = _take(4 * step * -(-count // step))
    array = np.ndarray(shape, np.float32, block, strides=[4 * stride for stride in strides])
    weakref.finalize(array, _release, block).atexit = False
    return torch.from_numpy(array)


def padded(width: int) -> int:
    """A row length of at least `width` that is an odd number of cache lines, so that rows spread over the cache."""
    return 16 * ((width + 15) // 32 * 2 + 1)
