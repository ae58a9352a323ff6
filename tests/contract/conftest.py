import pytest


@pytest.fixture(autouse=True)
def on_each_backend(backend):
    """Every test here runs on every backend."""
