"""It is a good guest. `tests/kernels/test_processes.py` has what needs a process of its own."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch.utils.data import DataLoader

import recurra
from tests.contract.precision import assert_identical, assert_near, results
from tests.contract.subjects import INTERPRETED, LAYERS, SUBJECTS, inputs, network, over


@pytest.fixture
def on_a_cpu(backend):
    if backend == "triton":
        pytest.skip("concerns a CPU's threads")


@over(SUBJECTS, ("GRU", "ops.mlstm"))
def test_four_python_threads_share_a_module(backend, make):
    module, device, start = make(), torch.get_default_device(), Barrier(4, timeout=60)
    batches = [inputs(module, 1 + index, 3) for index in range(4)]

    def work(x):
        with recurra.use_backend(backend), device:
            start.wait()
            return [results(module, x) for _ in range(1 if INTERPRETED else 2)][-1]

    with ThreadPoolExecutor(4) as threads:
        assert_near(list(threads.map(work, batches)), [results(module, x) for x in batches])


def big_enough_for_threads():
    return [LAYERS["LSTM"](input_size=64, hidden_size=64), network(64, 2, slstm_at=[1], inner_dim=128)]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_results_repeat_exactly_and_the_thread_count_stays(on_a_cpu, set_threads, threads):
    set_threads(threads)
    for module in big_enough_for_threads():
        x = inputs(module, 5, 24)
        assert_identical(results(module, x), results(module, x))
    assert torch.get_num_threads() == threads


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_worker_forked_after_the_parent_has_computed(on_a_cpu, set_threads):
    set_threads(2)
    modules = big_enough_for_threads()
    batches = [inputs(modules[0], 5, 24) for _ in range(2)]

    @torch.no_grad()
    def encode(x):
        return [module(x)[0] for module in modules]

    expected = list(map(encode, batches))
    loader = DataLoader(batches, None, num_workers=1, collate_fn=encode, multiprocessing_context="fork", timeout=120)
    assert_near(list(loader), expected)


@pytest.mark.parametrize("flush", [False, True])
def test_floating_point_flags_are_left_as_found(on_a_cpu, set_threads, flush):
    def surviving_denormals():
        return int((torch.full((200_000,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())

    set_threads(2)
    surviving_denormals()  # Starts the threads, which inherit this one's flags.
    torch.set_flush_denormal(flush)
    try:
        before = surviving_denormals()
        for module in big_enough_for_threads():
            results(module, inputs(module, 5, 24))
        assert surviving_denormals() == before
    finally:
        torch.set_flush_denormal(False)


@over(SUBJECTS, ("GRU",))
def test_a_call_draws_no_random_numbers(make):
    module = make()
    x, before = inputs(module, steps=2), torch.get_rng_state()
    results(module, x)
    assert torch.equal(torch.get_rng_state(), before)
