"""The hooks through which a thread's work is followed, to be compiled or replayed later."""

import threading
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class LightDispatchMode(TorchDispatchMode):
    """A mode that sees each PyTorch operator, without the second that importing dynamo takes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _Recording(threading.local):
    def __init__(self) -> None:
        self.current: Any = None  # The recorder that this thread's kernel calls are reported to.


recording = _Recording()
