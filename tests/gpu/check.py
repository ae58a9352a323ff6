"""What `make gpu-check` runs: `python -m tests.gpu.check [REPORT]` tests and times the kernels on this machine's card.

Each stage is a process with a time limit, so one that fails or hangs does not stop the rest. The limits add up to less
than ten minutes.
"""

import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

MOST_WORKERS = 14  # Each takes about a gigabyte of the card.


class Stage(NamedTuple):
    title: str
    arguments: list[str]
    seconds: int


def stages():
    pytest = ["pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    # Compiling takes most of the time, and it runs on the host's cores.
    workers = ["-n", str(min(os.cpu_count(), MOST_WORKERS))] if find_spec("xdist") else []
    large, ahead = "tests/gpu/test_large.py", "tests/gpu/test_compilation.py"
    suite = ["tests/contract", "tests/gpu", "--ignore", large, "--ignore", ahead]
    return [
        Stage("The contract and the kernels", [*pytest, *workers, *suite], 270),
        Stage("Large grids and arrays", [*pytest, large], 90),
        Stage("Speed", ["benchmarks.gpu"], 220),
    ]


def run(stage):
    """The stage's outcome, and all that it printed."""
    settings = {"RECURRA_TEST_BACKENDS": "triton", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(
        [sys.executable, "-m", *stage.arguments],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # So that its workers can be stopped with it.
    )
    try:
        output = process.communicate(timeout=stage.seconds)[0]
    except subprocess.TimeoutExpired:
        return "ran out of time", stop(process)
    except KeyboardInterrupt:
        stop(process)
        raise
    return "failed" if process.returncode else "passed", output


def stop(process):
    os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]


def write_report(path, heading, stages):
    """Run the stages, saving the report after each. Return whether all passed."""
    sections, outcomes = [f"# {heading}\n"], []
    for stage in stages:
        start = time.monotonic()
        outcome, output = run(stage)
        verdict = f"{stage.title}: {outcome} in {time.monotonic() - start:.0f} s"
        print(verdict, flush=True)
        outcomes.append(outcome)
        sections.append(f"## {verdict}\n\n```\n{output.strip()}\n```\n")
        path.write_text("\n".join(sections), encoding="utf-8")
    return set(outcomes) == {"passed"}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this check needs a CUDA GPU")
    report = Path(sys.argv[1] if sys.argv[1:] else "gpu-report.md")
    software = f"PyTorch {torch.__version__}, Triton {version('triton')}, cuDNN {torch.backends.cudnn.version()}"
    passed = write_report(report, f"{torch.cuda.get_device_name()}, {software}", stages())
    print(f"The report is in {report}.")
    sys.exit(not passed)
