"""How `make` sets up an environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    return lambda *arguments: subprocess.run(["make", *arguments], cwd=tmp_path, capture_output=True, text=True)


def test_an_old_python_is_refused_in_plain_words_before_anything_is_made(make, tmp_path):
    (tmp_path / "old.py").write_text(
        "import sys; sys.version, sys.version_info = '3.9.6 (default)', (3, 9, 6); exec(sys.argv[2])"
    )
    done = make("demo", f"PYTHON={sys.executable} old.py")
    assert done.returncode and "needs Python 3.14 or later, and this is 3.9.6" in done.stderr
    assert not (tmp_path / ".venv-demo").exists()


def test_an_environment_that_was_left_unfinished_is_made_afresh(make):
    assert "-m venv --clear .venv-demo" in make("--dry-run", "demo").stdout
