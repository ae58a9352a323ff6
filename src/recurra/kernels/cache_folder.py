"""Where compiled code is kept between processes."""

import os
from pathlib import Path


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(os.environ.get("RECURRA_CACHE_DIR") or Path(base) / "recurra")
