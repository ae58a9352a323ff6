"""Compiling, caching, launching and replaying kernels."""
