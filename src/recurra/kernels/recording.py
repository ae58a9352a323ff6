"""The hooks through which a thread's work is followed, to be compiled or replayed later."""

import threading
from typing import Any

from torch import Tensor

from recurra.torch_internals import TorchDispatchMode

# These show Python what a tensor holds, and call no operator that a dispatch mode would see.
VALUE_READERS = (
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__repr__,
    Tensor.__format__,
    Tensor.data_ptr,
)


class LightDispatchMode(TorchDispatchMode):
    """A mode that sees each PyTorch operator, without the second that importing dynamo takes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _Recording(threading.local):
    def __init__(self) -> None:
        self.current: Any = None  # The recorder that this thread's operations are reported to.


recording = _Recording()
