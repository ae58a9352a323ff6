"""Whether Triton or the reference takes a call on a GPU. No kernel runs before it has passed a check."""

import operator
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from recurra.kernels.gpu.launching import allows_tf32
from recurra.kernels.traced import Traced
from recurra.ops import first_use
from recurra.ops.backends import kernels, requested_backend
from recurra.torch_internals import constant_to_dynamo

CHECKED_DEVICES = ("cuda",)  # Not Triton's interpreter, which is there to be tested.
_FUSED_BY_COMPILER = ("causal_conv", "norm", "pointwise")
_obstacles: dict[tuple[first_use.Signature, bool], Exception | None] = {}
_warned = threading.Event()
_lock = threading.RLock()


def gpu_route(operation: str, options: tuple, tensors: Sequence[Any], training: bool) -> str:
    """The backend for this call. If the user asked for "triton", a failed check raises."""
    if operation not in first_use.OPERATIONS or (operation in _FUSED_BY_COMPILER and torch.compiler.is_compiling()):
        return "reference"
    if tensors[0].device.type not in CHECKED_DEVICES:
        return "triton"
    signature = _signature(operation, options, tensors, training)
    return "triton" if _passes(signature, requested_backend() == "triton") else "reference"


def _signature(operation: str, options: tuple, tensors: Sequence[Any], training: bool) -> tuple:
    """The fields of a `first_use.Signature`. `operator.index` makes `torch.compile` fix a size."""
    operands, x = first_use.operands_of(operation, options), tensors[0]
    described = [
        None if tensor is None else (tensor.dtype, tuple([operator.index(size) for size in tensor.shape[skip:]]))
        for tensor, skip in zip(tensors, operands.free_axes(len(tensors)), strict=True)
    ]
    program = options[0].key if options and isinstance(options[0], Traced) else ""
    settings = [_setting(option) for option in options[1 if program else 0 :]]
    single_step = False
    if operands.recurrent and x.shape[1] == 1:  # A branch makes `torch.compile` settle the comparison.
        single_step = True
    return operation, program, tuple(settings), tuple(described), single_step, training, x.device


def _setting(option: Any) -> Any:
    if isinstance(option, float):  # A gradient clip or a norm's epsilon. Any will do for a trial, if it bites.
        return 0.5 if option else 0.0
    return option if isinstance(option, bool) else operator.index(option)


@constant_to_dynamo
def _passes(fields: tuple, insist: bool) -> bool:
    call = first_use.Signature(*fields)
    key = call, allows_tf32()
    if key not in _obstacles:
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # A check waits for the card, which would end the capture.
        with _lock:
            if key not in _obstacles:
                _obstacles[key] = _obstacle(call)
    obstacle = _obstacles[key]
    if obstacle is None:
        return True
    lines = str(obstacle).strip().splitlines() or [""]
    message = f"recurra's triton {call.operation} kernel is unusable here ({type(obstacle).__name__}: {lines[-1]})"
    if insist:
        raise RuntimeError(message) from obstacle
    if not _warned.is_set():
        _warned.set()
        warnings.warn(f"{message}; such calls take a slower path", stacklevel=4)
    return False


def _obstacle(call: first_use.Signature) -> Exception | None:
    try:
        first_use.check(kernels("triton", call.operation), call)
    except torch.OutOfMemoryError:
        raise  # It says nothing of the kernel, and the reference would need more.
    except Exception as error:  # A missing package or C compiler, a compiler's error, too little shared memory.
        if call.device.type == "cuda":
            torch.cuda.synchronize(call.device)  # Raises if the kernel has left no working card to fall back on.
        return error.with_traceback(None)  # The frames hold the trial's tensors.
    return None
