import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.cases import CASES


# Compiling is slow, so the smaller cards get the cases that come nearest to their limits.
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (90, list(CASES)),
        (89, ["slstm-384-bfloat16", "sums-and-masks"]),
        (75, ["slstm-64-bfloat16", "slstm-64-float32"]),
    ],
    ids=["H100", "RTX 4090", "T4"],
)
def test_every_kernel_compiles_once_and_fits_in_shared_memory(capability, cases):
    pytest.importorskip("triton")
    from tests.gpu.compile_ahead import CARDS

    run = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_ahead", str(capability), *cases],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert [report["case"] for report in reports] == cases
    for report in reports:
        assert report["shared"] and max(report["shared"]) <= CARDS[capability].shared_memory, report
        assert report["recompiled"] == 0, report
