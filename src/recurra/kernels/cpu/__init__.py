"""Fused kernels for CPUs, in Numba."""

from recurra.kernels.cpu import block_linear, causal_conv, linear, mlstm, norm, pointwise, scan

__all__ = ["block_linear", "causal_conv", "linear", "mlstm", "norm", "pointwise", "scan"]
