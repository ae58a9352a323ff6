"""The modes of PyTorch that decide whether the kernels may run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import get_num_threads, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling

from recurra.kernels.recording import recording
from recurra.kernels.reference.sequences import is_exporting
from recurra.ops.backends import requested_backend
from recurra.torch_internals import count_dispatch_modes, is_jit_tracing, is_transformed, may_autocast

type Tensors = Sequence[Any]  # Tensors, with None for those that are absent.
PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a tracer, an exporter or a dispatch mode wants to see PyTorch's own operators."""
    if is_compiling():
        return is_exporting()
    return is_jit_tracing() or (count_dispatch_modes() > 0 and recording.current is None)


def needs_plain_pytorch() -> bool:
    return is_transformed() or is_traced()


def cpu_mode() -> tuple[int, bool, bool] | None:
    """The settings that a CPU plan is made for, or None if this call may not use one."""
    if is_compiling() or count_dispatch_modes() or is_jit_tracing() or is_transformed():
        return None
    if requested_backend() not in (None, "cpu"):
        return None
    return get_num_threads(), is_grad_enabled(), may_autocast() and is_autocast_enabled("cpu")
