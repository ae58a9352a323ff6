"""Running Python code in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def start(code, **environment):
    command = [sys.executable, "-c", code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=os.environ | environment, **pipes)


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()
