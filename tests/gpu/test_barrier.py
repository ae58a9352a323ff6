"""The scan's barrier between programs, in Triton's interpreter, with a thread for each program of a launch."""

import inspect
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import recurra
from recurra.kernels.gpu import launching
from tests.gpu import cases
from tests.gpu.oracle import assert_agrees

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="a card runs the real thing")


class Turns:
    """Runs one program at a time. At each atomic operation it draws another, so some run far ahead of the rest."""

    def __init__(self, builder):
        self.builder, self.changed, self.random = builder, threading.Condition(), random.Random(0)
        self.unfinished, self.current = [], None

    def run_all(self, programs):
        self.unfinished, self.current = list(programs), next(iter(programs))
        with ThreadPoolExecutor(len(programs)) as pool:
            list(pool.map(self._run, programs, programs.values()))

    def _run(self, index, program):
        with self.changed:
            self._wait_for(index)
            try:
                program()
            finally:
                self.unfinished.remove(index)
                self._draw()

    def give_way(self):
        index = self.current
        self._draw()
        self._wait_for(index)

    def _draw(self):
        self.current = self.random.choice(self.unfinished) if self.unfinished else None
        self.changed.notify_all()

    def _wait_for(self, index):
        self.changed.wait_for(lambda: self.current == index)
        self.builder.set_grid_idx(*index)


@pytest.fixture
def cooperative_grids(monkeypatch):
    """Gives the interpreter a card of seven multiprocessors, and lists the grids of its cooperative launches."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, grids = interpreter.interpreter_builder, []
    turns, launch, atomic = Turns(builder), interpreter.GridExecutor.__call__, builder.create_atomic_rmw
    monkeypatch.setitem(globals(), "tl", tl)  # The interpreter looks for it among a kernel's globals.

    def launch_together(executor, *arguments, **named):
        if not named.get("launch_cooperative_grid"):
            return launch(executor, *arguments, **named)
        kernel, programs = executor.fn, {}

        def collect(**given):
            programs[builder.grid_idx] = lambda: kernel(**given)
            if len(programs) == executor.grid[0] * executor.grid[1]:
                turns.run_all(programs)

        grids.append(executor.grid)
        collect.__signature__, executor.fn = inspect.signature(kernel), collect
        return launch(executor, *arguments, **named)

    monkeypatch.setattr(launching, "INTERPRETER", launching.Card(7, 227 << 10, (9, 0)))
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_together)
    monkeypatch.setattr(builder, "create_atomic_rmw", lambda *given: (turns.give_way(), atomic(*given))[1])
    return grids


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_programs_that_share_a_head_wait_for_each_other(cooperative_grids, monkeypatch):
    from recurra.kernels.gpu import scan, scan_tiling

    monkeypatch.setattr(scan, "choose_tiling", lambda *_: scan_tiling.ScanTiling(16, False, True, 8, slices=8))
    layer = recurra.Recurrent(cases.GRU, 3, 3 * 40, num_heads=3, batch_first=True)
    resets = torch.tensor([[False, False, True, False], [False] * 4])
    assert_agrees(layer, [torch.randn(2, 4, 3)], lengths=[4, 3], resets=resets)
    assert cooperative_grids == [(2, 3), (1, 3)] * 2  # Two waves in each pass.
