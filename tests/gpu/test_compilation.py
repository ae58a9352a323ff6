import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.cases import CASES


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_once_and_fits_in_shared_memory(capability):
    pytest.importorskip("triton")
    run = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_ahead", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert [report["case"] for report in reports] == list(CASES)
    for report in reports:
        assert report["shared"] and max(report["shared"]) <= 99 * 1024, report
        assert report["recompiled"] == 0, report
