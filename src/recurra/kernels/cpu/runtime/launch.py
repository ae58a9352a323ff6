"""Run a plan on PyTorch's own OpenMP threads, or on a thread pool where those cannot be reached.

Numba's threading layer is avoided: it competes with PyTorch's spinning workers, and does not survive a fork.

A plan is encoded once, as 64-bit words. A word that depends on the launch, such as an address, has a relocation: the
number of a binding and a factor, whose product is added to the word. A launch hands over a job, which holds the
bindings, and each thread relocates the frames of its calls on its own stack.
"""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from recurra import forks
from recurra.kernels.cpu.numba_internals import cgutils
from recurra.kernels.cpu.runtime import memory
from recurra.kernels.cpu.runtime.cache import compile_function
from recurra.kernels.cpu.runtime.frames import WORDS, frame_words
from recurra.kernels.cpu.runtime.kernel import Kernel, call_kernel
from recurra.kernels.cpu.runtime.plan import BATCH, FIRST_TENSOR, Call, Plan
from recurra.kernels.cpu.runtime.team import call_address, meet, words_at
from recurra.kernels.cpu.runtime.views import Dynamic, Extent, Sizes, View
from recurra.kernels.cpu.simd.host import IS_ARM, IS_X86
from recurra.kernels.cpu.simd.lanes import I32, I64, call
from recurra.torch_internals import native_library

# A job's words. On OpenMP the first two are functions that return the rank and the size.
_RANK, _SIZE, _ON_OPENMP, _START, _END, _FRAME_WORDS, _BARRIER, _BINDINGS = range(8)
_JOB_HEADER = struct.Struct(f"{_BARRIER}q")
# A call's words, which its frame and then its relocations follow.
_KERNEL, _LANE, _MEMBERS, _WAITS, _WORDS, _RELOCATIONS, _FRAME = range(7)
_FLUSH_DENORMALS = 1 << 24 if IS_ARM else 0x8040


def _find_openmp() -> Any:
    try:
        library = ctypes.CDLL(native_library)  # Symbols resolve to the runtime that PyTorch is linked with.
        functions = library.omp_get_thread_num, library.omp_get_num_threads
        library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    except (AttributeError, OSError):
        return None
    return library.GOMP_parallel, [ctypes.cast(function, ctypes.c_void_p).value for function in functions]


openmp = _find_openmp()
_pool = ThreadPoolExecutor(thread_name_prefix="recurra")
_address_of = Tensor.data_ptr


def all_threads() -> int:
    """In a forked process the parent's threads are gone, and OpenMP would wait for them forever."""
    return 1 if forks.is_child else torch.get_num_threads()


@intrinsic
def _stack_words(_: Any, count: Any) -> Any:
    return WORDS(types.int64), lambda context, builder, _, values: builder.alloca(I64, values[0])


@intrinsic
def _call_at(_: Any, address: Any, frame: Any, rank: Any, size: Any, barrier: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        call_kernel(builder, values[0], values[1], values[2:])

    return types.void(types.int64, WORDS, *[types.int64] * 3), build


@intrinsic
def _swap_float_mode(_: Any, kept: Any, added: Any) -> Any:
    """Set this thread's floating-point flags to `flags & kept | added`, and return what they were."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def changed(flags: Any) -> Any:
            return builder.or_(builder.and_(flags, values[0]), values[1])

        before = I32(0)
        if IS_X86:
            slot = cgutils.alloca_once(builder, I32)
            call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
            before = builder.load(slot)
            builder.store(changed(before), slot)
            call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        elif IS_ARM:  # The upper half of its register is unused.
            before = builder.trunc(call(builder, "llvm.aarch64.get.fpcr", I64), I32)
            call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), builder.zext(changed(before), I64))
        return before

    return types.int32(types.int32, types.int32), build


def _run_job(job: Any) -> None:
    rank, size, barrier = job[_RANK], job[_SIZE], job[_BARRIER]
    if job[_ON_OPENMP]:  # It may grant fewer threads than were asked for.
        rank, size = call_address(rank), call_address(size)
    mode = _swap_float_mode(-1, _FLUSH_DENORMALS)
    frame, address = _stack_words(job[_FRAME_WORDS]), job[_START]
    while address < job[_END]:
        words = words_at(address)
        relocations = _FRAME + words[_WORDS]
        end = relocations + 3 * words[_RELOCATIONS]
        if words[_WAITS] and job[_ON_OPENMP]:
            meet(barrier, size)
        member, members = rank - min(words[_LANE], size - 1), min(size, words[_MEMBERS])
        if 0 <= member < members:
            for index in range(words[_WORDS]):
                frame[index] = words[_FRAME + index]
            for index in range(relocations, end, 3):
                frame[words[index]] += job[_BINDINGS + words[index + 1]] * words[index + 2]
            _call_at(words[_KERNEL], frame, member, members, barrier)
        address += 8 * end
    _swap_float_mode(0, mode)


@cache
def _runner() -> tuple[Any, Any]:
    """The compiled function that runs a job, and its Python wrapper."""
    function = compile_function("run_job", _run_job, types.void(WORDS))
    return function, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(function.address)


def _is_parallel(call: Call) -> bool:
    return call.threads > 1 or call.lane is not None


def _encode(plan: Plan, call: Call, previous: Call) -> list[int]:
    frame = frame_words(call.kernel.kinds, call.arguments)
    relocations: list[int] = []

    def constant_part(index: int, extent: Extent) -> int:
        if type(extent) is not Dynamic:
            return extent
        for binding, factor in enumerate(extent.factors[1:], BATCH):
            relocations.extend((index, binding, factor) if factor else ())
        return extent.factors[0]

    for index, word in [(index, word) for index, word in enumerate(frame) if type(word) is not int]:
        if type(word) is View:
            binding, offset = plan.places[word.buffer]
            frame[index] = offset + constant_part(index, word.offset * word.dtype.itemsize)
            relocations += index, binding, 1
        else:
            frame[index] = word.address if type(word) is Kernel else constant_part(index, word)
    waits = call.stage != previous.stage and (_is_parallel(call) or _is_parallel(previous))
    header = call.kernel.address, call.lane or 0, call.threads, waits, len(frame), len(relocations) // 3
    return [*header, *frame, *relocations]


class Launcher:
    """A plan, compiled and encoded. It may be launched from several threads at once."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._words, self._starts = plan, array("q"), [0]
        for previous, current in pairwise([*plan.calls[:1], *plan.calls]):
            self._words.extend(_encode(plan, current, previous))
            self._starts.append(8 * len(self._words))
        self._frame_words = max((self._words[start // 8 + _WORDS] for start in self._starts[:-1]), default=0)
        self._threads = plan.threads if any(map(_is_parallel, plan.calls)) else 1
        self._pack = struct.Struct(f"{1 + FIRST_TENSOR + plan.tensors}q").pack
        self._scratch_bytes, (self._function, self._run) = plan.scratch_bytes, _runner()
        self._solo_header = self._header((0, 1, 0), 0, len(plan.calls))
        self._team_header = openmp and self._header((*openmp[1], True), 0, len(plan.calls))

    def _header(self, team: Sequence[int], first_call: int, end_call: int) -> bytes:
        base = self._words.buffer_info()[0]
        return _JOB_HEADER.pack(
            *team, base + self._starts[first_call], base + self._starts[end_call], self._frame_words
        )

    def launch(self, tensors: Sequence[Tensor], sizes: Sizes = (1, 0, 0, 0)) -> None:
        """Run on `tensors`, whose addresses are read now. The caller has checked that they are as the plan expects."""
        workspace = address = memory.thread_workspace.address
        if self._scratch_bytes > memory.THREAD_SCRATCH_BYTES:
            scratch = memory.pooled((self._scratch_bytes // 4,), (1,))
            address = scratch.data_ptr()
        bindings = self._pack(workspace - memory.BARRIER_BYTES, address, *sizes[1:], *map(_address_of, tensors))
        # Even for a small job the team has every thread: OpenMP ends those left out, and must then start them again.
        threads = 1 if self._threads == 1 else min(self._threads, all_threads())
        if threads == 1:
            self._run(self._solo_header + bindings)
        elif openmp:
            openmp[0](self._function.address, self._team_header + bindings, threads, 0)
        else:
            self._run_on_pool(bindings, threads)

    def _run_on_pool(self, bindings: bytes, threads: int) -> None:
        """With no barrier at hand, the team meets by returning to Python after each call."""
        for index, current in enumerate(self.plan.calls):
            size = min(threads, current.threads)
            jobs = [self._header((rank, size, 0), index, index + 1) + bindings for rank in range(size)]
            others = [_pool.submit(self._run, job) for job in jobs[1:]]
            try:
                self._run(jobs[0])
            finally:  # Even on Ctrl-C, the buffers must outlive the threads that write to them.
                for other in others:
                    other.result()
