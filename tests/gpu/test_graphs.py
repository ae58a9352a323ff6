import itertools
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch

import recurra
from recurra.kernels.gpu import graphs


def outputs_with(monkeypatch, capture):
    """Five steps of a running sum, with `capture(step, total)` in the place of CUDA's, and the warnings they gave."""
    x, total = torch.zeros(()), torch.zeros(())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(graphs, "_capture", lambda step, device: capture(step, total))
    run = graphs.replayed(lambda: total.add_(x).clone(), [total])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return [(x.fill_(value), run().item())[1] for value in range(1, 6)], len(caught)


def test_a_faithful_graph_takes_over_without_losing_or_repeating_a_step(monkeypatch):
    replays = []
    found = outputs_with(monkeypatch, lambda step, total: lambda: (replays.append(1), step())[1])
    assert found == ([1, 3, 6, 10, 15], 0) and len(replays) == 4


def refused(step, total):
    raise RuntimeError("operation not permitted when stream is capturing")


def stale_input(step, total):
    return lambda: total.add_(1).clone()


def state_not_written(step, total):
    return lambda: total + 2


@pytest.mark.parametrize("capture", [refused, stale_input, state_not_written])
def test_a_bad_graph_costs_one_warning_and_no_step(monkeypatch, capture):
    assert outputs_with(monkeypatch, capture) == ([1, 3, 6, 10, 15], 1)


def test_live_graphs_never_share_a_stream(monkeypatch):
    class Graph:
        pass

    turns = itertools.count()
    monkeypatch.setattr(graphs, "_graphs", weakref.WeakValueDictionary())
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda _, priority: SimpleNamespace(cuda_stream=(next(turns) % 32, priority))
    )
    lasting = Graph()
    taken = graphs._unshared_stream(lasting, "cuda")
    assert all(graphs._unshared_stream(Graph(), "cuda") != taken for _ in range(100))
    others = [Graph() for _ in range(63)]
    assert len({graphs._unshared_stream(graph, "cuda").cuda_stream for graph in others} - {taken.cuda_stream}) == 63
    with pytest.raises(RuntimeError, match="64 other graphs"):
        graphs._unshared_stream(Graph(), "cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:recurra's", "error:the step")
def test_stepper_on_a_gpu_equals_the_whole_sequence():
    model = recurra.LanguageModel(50, recurra.xLSTM(64, 2, slstm_at=[1])).cuda().eval()
    ids, stepper = torch.randint(50, (3, 8), device="cuda"), recurra.Stepper(model, 3)
    found = torch.stack([stepper(token) for token in ids.unbind(1)], 1)
    torch.testing.assert_close(found, model(ids)[0], rtol=1e-4, atol=1e-4)
