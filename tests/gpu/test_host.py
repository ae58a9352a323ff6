"""What the host does around a GPU's kernels: waiting for them, and checking what they cannot."""

import pytest
import torch

import recurra
from recurra.ops import checks

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_lengths_are_read_once_for_a_whole_network(monkeypatch):
    model = recurra.LanguageModel(9, recurra.xLSTM(8, 3, slstm_at=[0, 2], num_heads=2))
    ids, lengths, reads, unwrap = torch.randint(9, (2, 5)), torch.tensor([5, 2]), [], torch.func.debug_unwrap
    monkeypatch.setattr(checks, "ASYNCHRONOUS_DEVICES", ("cpu",))
    monkeypatch.setattr(torch.func, "debug_unwrap", lambda x: (reads.append(x), unwrap(x))[1])
    with recurra.use_backend("reference"):
        model(ids, lengths=lengths)
        assert len(reads) == 1
        lengths[1] = 6
        with pytest.raises(ValueError, match="between 0 and 5"):
            model(ids, lengths=lengths)


def test_checked_lengths_are_checked_again_for_a_shorter_input(monkeypatch):
    monkeypatch.setattr(checks, "ASYNCHRONOUS_DEVICES", ("cpu",))
    lengths = checks.check_lengths([5, 2], torch.empty(2, 5))
    with pytest.raises(ValueError, match="between 0 and 4"):
        checks.check_lengths(lengths, torch.empty(2, 4))


@needs_gpu
@pytest.mark.filterwarnings("error:recurra's")
def test_a_training_step_never_waits_for_the_card(device):
    network, x = recurra.xLSTM(64, 2, slstm_at=[1]), torch.randn(3, 20, 64)
    network(x, lengths=[20, 3, 9])[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        network(x, lengths=[20, 3, 9])[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@torch.no_grad()
def test_a_user_can_capture_a_call_with_lengths(device):
    network, x, lengths = recurra.xLSTM(384, 2, slstm_at=[1]), torch.randn(3, 20, 384), torch.tensor([20, 3, 9])
    network(x, lengths=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = network(x, lengths=lengths)[0]
    lengths.copy_(torch.tensor([1, 20, 7]))
    graph.replay()
    torch.testing.assert_close(y, network(x, lengths=lengths)[0])


@needs_gpu
def test_a_bad_token_id_leaves_the_card_usable(device):
    model = recurra.LanguageModel(9, recurra.GRU(4, 4))
    stepper = recurra.Stepper(model)
    for _ in range(3):
        stepper(torch.tensor([1]))
    for call in (lambda: model(torch.tensor([[1, 9]])), lambda: stepper(torch.tensor([-1]))):
        with pytest.raises(ValueError, match="between 0 and 8"):
            call()
    assert model(torch.tensor([[1, 8]]))[0].isfinite().all()
