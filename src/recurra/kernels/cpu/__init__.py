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
