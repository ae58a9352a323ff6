"""The CPU kernels on teams of any size, on OpenMP's threads and on the portable pool."""

import pytest
import torch

import recurra
from recurra.kernels.cpu import planner
from recurra.kernels.cpu.runtime import launch
from recurra.ops import planned
from tests.contract import oracle
from tests.contract.precision import assert_exact, assert_exact_inference, assert_near, in_float64
from tests.contract.subjects import LAYERS, MODULES, SUBJECTS, flags, inputs, network, over, padded, warm_state


@pytest.fixture(params=[(2, True), (5, True), (3, False)], ids=["2 threads", "5 threads", "pool of 3"])
def team(request, monkeypatch, set_threads):
    threads, openmp = request.param
    set_threads(threads)
    monkeypatch.setattr(planned, "CACHE", {})
    monkeypatch.setattr(planner, "_WORK_PER_THREAD", 1)  # So that small inputs are shared out too.
    if not openmp:
        monkeypatch.setattr(launch, "openmp", None)


@over(SUBJECTS)
def test_every_module(team, make):
    module, lengths = make(bidirectional=True) if make in MODULES.values() else make(), [3, 0, 4, 1, 4, 2, 4]
    x, state = padded(inputs(module, 7, 4), lengths), warm_state(module, 7)
    assert_exact(module, x, state, lengths=lengths, resets=flags(x, (2, 1), (4, 0)))
    assert_exact_inference(module, x, state, lengths=lengths)


@over({name: LAYERS[name] for name in ("RNN", "GRU", "LSTM-projected", "sLSTM-exp")})
@pytest.mark.parametrize("lengths", [[60], [17, 30, 0]], ids=["one row", "ragged"])
def test_threads_that_share_one_wide_head(team, make, lengths):
    module = make(hidden_size=230, **{"proj_size": 70} if make.keywords.get("proj_size") else {})
    x = padded(inputs(module, len(lengths), max(lengths)), lengths)
    assert_exact_inference(module, x, warm_state(module, len(x)), lengths=lengths, resets=flags(x, (0, 9)))


@pytest.mark.parametrize("make", [lambda: network(32, 2, slstm_at=[1]), lambda: LAYERS["GRU"](hidden_size=230)])
@torch.no_grad()
def test_a_stepper_follows_changes_of_the_thread_count(team, set_threads, make):
    module = make()
    stepper, x, outputs = recurra.Stepper(module, 2), inputs(module, 2, 6), []
    for step, threads in zip(x.unbind(1), [torch.get_num_threads()] * 3 + [1, 2, 6], strict=True):
        set_threads(threads)
        outputs.append(stepper(step))
    assert_near(torch.stack(outputs, 1), oracle.run(*in_float64(module, x))[0])


@pytest.mark.parametrize("threads", [1, 3])
@torch.no_grad()
def test_a_job_gets_as_many_threads_as_pytorch_has(monkeypatch, set_threads, threads):
    monkeypatch.setattr(planned, "CACHE", {})
    set_threads(threads)
    recurra.GRU(64, 64)(torch.randn(20, 12, 64))
    ((call,),) = planned.CACHE.values()
    assert max(step.threads for step in call.plan.calls) == threads
