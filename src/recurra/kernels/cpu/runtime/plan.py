"""A plan: kernel calls over buffers that have no addresses yet."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recurra.kernels.cpu.runtime.kernel import Kernel
from recurra.kernels.cpu.runtime.views import Buffer, View

# Each launch binds these numbers, in this order. The addresses of the caller's tensors follow them.
SCRATCH, BATCH, STEPS, TOKENS, FIRST_TENSOR = range(5)
_CACHE_LINE = 64


class Call(NamedTuple):
    """One kernel with its arguments. Stages run in order; the lanes of one stage run side by side, a thread each."""

    kernel: Kernel
    threads: int
    arguments: tuple[Any, ...]
    stage: int
    lane: int | None = None

    def buffers(self) -> Iterator[Buffer]:
        for argument in self.arguments:
            for item in argument if type(argument) is list else (argument,):
                if type(item) is View:
                    yield item.buffer


class Place(NamedTuple):
    """Where a buffer lies: `offset` bytes past the address that a launch gives for `binding`."""

    binding: int
    offset: int = 0


class Plan(NamedTuple):
    """Calls, and a place for each of their buffers. It was made for a team of `threads`."""

    calls: Sequence[Call]
    places: Mapping[Buffer, Place]
    tensors: int
    scratch_bytes: int
    threads: int


def padded_bytes(buffer: Buffer) -> int:
    """The buffer's size in whole cache lines."""
    return -(-buffer.size * buffer.dtype.itemsize // _CACHE_LINE) * _CACHE_LINE


def make_plan(calls: Sequence[Call], bound: Mapping[Buffer, Place], tensors: int, threads: int) -> Plan:
    """Give each buffer that is not `bound` a place in the scratch memory, which it gives up after its last stage."""
    first_stage: dict[Buffer, int] = {}
    last_stage: dict[Buffer, int] = {}
    for call in calls:
        for buffer in call.buffers():
            if buffer not in bound:
                first_stage.setdefault(buffer, call.stage)
                last_stage[buffer] = call.stage
    places, end = dict(bound), 0
    tenants: defaultdict[int, dict[int, int]] = defaultdict(dict)  # By size: each offset, and its last stage in use.
    for buffer, first in first_stage.items():
        size = padded_bytes(buffer)
        offset = next((offset for offset, last in tenants[size].items() if last < first), end)
        tenants[size][offset], end = last_stage[buffer], max(end, offset + size)
        places[buffer] = Place(SCRATCH, offset)
    return Plan(calls, places, tensors, end, threads)
