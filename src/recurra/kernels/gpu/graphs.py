"""Repeat one step of inference as a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Step = Callable[[], Tensor]
_POOLED_STREAMS = 32  # For each device and priority.
_graphs: WeakValueDictionary[tuple[torch.device, int], object] = WeakValueDictionary()
_capture_lock = threading.Lock()


def replayed(step: Step, state: Sequence[Tensor]) -> Step:
    """Return a function that does what `step` does, from its third call on by replaying a graph.

    `step` must read the same buffers on every call, change none but `state`, and return a fresh tensor. The first call
    compiles its kernels. The second captures them and holds the graph to the plain step, on that call's real input.
    """
    calls, current = 0, step

    def run() -> Tensor:
        nonlocal calls, current
        # A graph would freeze autocast's setting and point at weight casts that it later frees; nor can graphs nest.
        if torch.is_autocast_enabled("cuda") or torch.cuda.is_current_stream_capturing():
            return step()
        calls += 1
        if calls != 2:
            return current()
        y, current = _try_graph(step, state)
        return y

    return run


def _unshared_stream(graph: object, device: torch.device) -> torch.cuda.Stream:
    """A stream on which no other live graph was captured.

    PyTorch hands its streams out in turn. Graphs captured on one share a cuBLAS workspace, which goes with the first.
    """
    for priority in [0] * _POOLED_STREAMS + [-1] * _POOLED_STREAMS:
        stream = torch.cuda.Stream(device, priority)
        if _graphs.setdefault((device, stream.cuda_stream), graph) is graph:
            return stream
    raise RuntimeError(f"{2 * _POOLED_STREAMS} other graphs are alive")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying another graph would end a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _capture(step: Step, device: torch.device) -> Step:
    graph = torch.cuda.CUDAGraph()
    # The caller's stream is entered so that it comes back even if the capture ends in an error.
    with (
        _capture_lock,
        _without_garbage_collection(),
        torch.cuda.stream(torch.cuda.current_stream(device)),
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=_unshared_stream(graph, device), capture_error_mode="thread_local"),
    ):
        y = step()

    def replay() -> Tensor:
        graph.replay()
        return y.clone()

    return replay


def _try_graph(step: Step, state: Sequence[Tensor]) -> tuple[Tensor, Step]:
    """Take one step. Return its output, and a graph if one gives the same, else `step`."""

    def restore(values: Sequence[Tensor]) -> None:
        for buffer, value in zip(state, values, strict=True):
            buffer.copy_(value)

    before = [buffer.clone() for buffer in state]
    y = step()
    after = [buffer.clone() for buffer in state]
    try:
        replay = _capture(step, y.device)
        restore(before)
        torch.testing.assert_close([replay(), *state], [y, *after], equal_nan=True)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(f"the step does not replay as a CUDA graph ({cause}); it is called as usual", stacklevel=4)
        replay = step
    restore(after)
    return y, replay
