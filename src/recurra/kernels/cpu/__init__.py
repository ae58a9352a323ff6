"""Fused kernels for CPUs, in Numba."""
