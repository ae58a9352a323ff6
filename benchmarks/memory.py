"""A process's peak memory, on Linux or macOS. It imports no PyTorch."""

import re
import resource
import sys
from pathlib import Path


def peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux a child's `ru_maxrss` starts at its parent's peak.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
