from importlib import import_module
from pathlib import Path

import pytest
from typer.testing import CliRunner


@pytest.fixture
def example(monkeypatch):
    """Import a recipe as Python does when it runs one."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return import_module


@pytest.fixture
def run(example):
    """Run a recipe's command line, and return what it printed."""

    def invoke(name, *arguments, status=0):
        result = CliRunner().invoke(example(name).app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return invoke
