"""The modes of PyTorch that decide whether the kernels may run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import get_num_threads, is_autocast_enabled, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from recurra.kernels.recording import recording
from recurra.kernels.reference.sequences import is_exporting
from recurra.ops.backends import requested_backend

type Tensors = Sequence[Any]  # Tensors, with None for those that are absent.
PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a tracer, an exporter or a dispatch mode wants to see PyTorch's own operators."""
    if is_compiling():
        return is_exporting()
    return _is_tracing() or (_len_torch_dispatch_stack() > 0 and recording.current is None)


def needs_plain_pytorch() -> bool:
    return is_transformed() or is_traced()


def cpu_mode() -> tuple[int, bool, bool] | None:
    """The settings that a CPU plan is made for, or None if this call may not use one."""
    if is_compiling() or _len_torch_dispatch_stack() or _is_tracing() or is_transformed():
        return None
    if requested_backend() not in (None, "cpu"):
        return None
    return get_num_threads(), is_grad_enabled(), _is_any_autocast_enabled() and is_autocast_enabled("cpu")
