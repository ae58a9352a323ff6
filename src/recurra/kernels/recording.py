"""The hook through which a thread's kernel calls are noted, to be replayed later."""

import threading
from typing import Any


class _Recording(threading.local):
    def __init__(self) -> None:
        self.current: Any = None


recording = _Recording()
