"""Which of Triton, cuDNN and the reference takes a call on a GPU. Neither kernel runs before it has passed a check."""

import operator
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.arguments import head_width, scan_arguments
from recurra.kernels.gpu import cudnn
from recurra.kernels.gpu.launching import ON_CHIP_BYTES, head_bytes
from recurra.kernels.traced import Traced, TracedCell
from recurra.ops import first_use
from recurra.ops.backends import kernels, requested_backend

CHECKED_DEVICES = ("cuda",)  # Not Triton's interpreter, which is there to be tested.
_obstacles: dict[tuple[str, first_use.Signature], Exception | None] = {}
_warned: set[str] = set()
_lock = threading.RLock()


def gpu_route(operation: str, options: tuple, tensors: Sequence[Any], training: bool) -> str:
    """The backend for this call. If the user asked for "triton", a failed check raises and cuDNN is never chosen."""
    if operation not in first_use.LAYOUTS:
        return "reference"
    x, insist = tensors[0], requested_backend() == "triton"
    if x.device.type not in CHECKED_DEVICES:
        return "triton"
    candidates = ["triton"]
    if operation == "scan" and not (insist or torch.compiler.is_compiling()):
        scan, inputs = scan_arguments(options, tensors)
        if cudnn.accepts(scan, inputs):
            on_chip = head_bytes(scan.cell, head_width(scan, inputs), x.dtype) <= ON_CHIP_BYTES
            triton_leads = inputs.projection is None and (on_chip or x.shape[1] == 1)
            candidates = ["triton", "cudnn"] if triton_leads else ["cudnn", "triton"]
    signature = _signature(operation, options, tensors, training)
    for backend in candidates:
        if _passes(backend, signature, insist):
            return backend
    return "reference"


def is_too_wide(cell: TracedCell, width: int, x: Tensor) -> bool:
    """Whether a layer's weights do not fit on chip, and its cell or dtype keeps it off the route through cuDNN."""
    return head_bytes(cell, width, x.dtype) > ON_CHIP_BYTES and not cudnn.has_layer(cell, x)


def _signature(operation: str, options: tuple, tensors: Sequence[Any], training: bool) -> tuple:
    """The fields of a `first_use.Signature`. `operator.index` makes `torch.compile` fix a size."""
    layout, x = first_use.LAYOUTS[operation], tensors[0]
    end = layout.sequences + layout.weights
    skipped = [2] * layout.sequences + [0] * layout.weights + [2, 2] + [1] * (len(tensors) - end - 2)
    described = [
        None if tensor is None else (tensor.dtype, tuple([operator.index(size) for size in tensor.shape[skip:]]))
        for tensor, skip in zip(tensors, skipped, strict=True)
    ]
    cell = options[0].key if isinstance(options[0], Traced) else ""
    settings = [_setting(option) for option in options[1 if cell else 0 :]]
    return operation, cell, tuple(settings), tuple(described), not x.shape[1] > 1, training, x.device


def _setting(option: Any) -> Any:
    if isinstance(option, float):  # The gradient clip. Any will do for a trial, if it bites.
        return 0.5 if option else 0.0
    return option if isinstance(option, bool) else operator.index(option)


def _passes(backend: str, fields: tuple, insist: bool) -> bool:
    key = backend, first_use.Signature(*fields)
    if key not in _obstacles:
        if key[1].device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # A check waits for the card, which would end the capture.
        with _lock:
            if key not in _obstacles:
                _obstacles[key] = _obstacle(*key)
    obstacle = _obstacles[key]
    if obstacle is None:
        return True
    lines = str(obstacle).strip().splitlines() or [""]
    message = f"recurra's {backend} {key[1].operation} kernel is unusable here ({type(obstacle).__name__}: {lines[-1]})"
    if insist:
        raise RuntimeError(message) from obstacle
    if backend not in _warned:
        _warned.add(backend)
        warnings.warn(f"{message}; such calls take a slower path", stacklevel=4)
    return False


# As in `recurra.ops.backends`: `torch.compile` runs this while tracing and keeps the answer.
_passes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _obstacle(backend: str, signature: first_use.Signature) -> Exception | None:
    try:
        first_use.check(kernels(backend, signature.operation), signature)
    except torch.OutOfMemoryError:
        raise  # It says nothing of the kernel, and the reference would need more.
    except Exception as error:  # A missing package or C compiler, a compiler's error, too little shared memory.
        return error.with_traceback(None)  # The frames hold the trial's tensors.
    return None
