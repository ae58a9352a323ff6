"""Fused kernels for CPUs, in Numba."""

from recurra.kernels.cpu import (
    block_linear,
    causal_conv,
    linear,
    mlstm,
    mlstm_heads,
    norm,
    pointwise,
    query_key_value,
    scan,
    stack,
)
from recurra.torch_internals import LACKED_BY_KERNELS

if LACKED_BY_KERNELS:
    raise ImportError(f"this release of PyTorch lacks {LACKED_BY_KERNELS}")

__all__ = [
    "block_linear",
    "causal_conv",
    "linear",
    "mlstm",
    "mlstm_heads",
    "norm",
    "pointwise",
    "query_key_value",
    "scan",
    "stack",
]
