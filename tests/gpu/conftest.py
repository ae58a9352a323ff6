import os
import threading

import pytest
import torch

from recurra.nn.classic import on_gpu
from recurra.ops import backends, checks, first_use, gpu_route, planned


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where Triton's kernels run, made the default device."""
    if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs a GPU, or `-p tests.gpu.interpreter`")
    torch.set_default_device("cuda" if torch.cuda.is_available() else None)
    yield torch.get_default_device()
    torch.set_default_device(None)


@pytest.fixture
def unchecked(monkeypatch):
    """Route every device as a GPU, on which no kernel has been checked yet."""
    monkeypatch.setitem(backends._DEFAULTS, "cpu", "triton")
    monkeypatch.setattr(backends, "unavailable", {"cpu"})
    monkeypatch.setattr(checks, "ASYNCHRONOUS_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(on_gpu, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr(gpu_route, "CHECKED_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(planned, "CACHE", {})
    monkeypatch.setattr(gpu_route, "_obstacles", {})
    monkeypatch.setattr(gpu_route, "_warned", threading.Event())
    if not torch.cuda.is_available():
        # The interpreter takes as long again for each copy and each chunk.
        monkeypatch.setattr(first_use, "MOST_COPIES", 1)
        monkeypatch.setitem(first_use._OPERANDS, "mlstm", first_use._OPERANDS["mlstm"]._replace(steps=70))


@pytest.fixture
def without_cudnn(monkeypatch):
    """Give the classic layers' calls to the Triton scan."""
    monkeypatch.setattr(on_gpu, "operator_takes", lambda *_: False)
