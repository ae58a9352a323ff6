"""`RECURRA_TEST_BACKENDS` names the backends that tests with a `backend` fixture run on."""

import os

import pytest
import torch

import recurra

BACKENDS = os.environ.get("RECURRA_TEST_BACKENDS", "reference,cpu").split(",")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The backend in use. New tensors are made on its device."""
    on_card = request.param == "triton" and torch.cuda.is_available()
    torch.set_default_device("cuda" if on_card else None)
    with recurra.use_backend(request.param):
        yield request.param
    torch.set_default_device(None)


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def like_windows(tmp_path, monkeypatch):
    """What Windows would have refused to do in `tmp_path`."""
    from tests.windows import enforce_file_rules  # It needs more than a GPU host may have installed.

    return enforce_file_rules(tmp_path, monkeypatch)
