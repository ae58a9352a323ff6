"""What runs on a GPU: the `operations` in Triton, and CUDA `graphs`.

Triton is not imported here, so the graphs also serve where it is missing.

Inside a kernel, lower-case arguments are pointers or run-time sizes and upper-case ones are fixed at compile time.
Every tensor is contiguous and aligned, and B and T are never specialised on. So widths and dtypes alone decide which
binary runs, and a check on a small input vouches for the binary that a large one gets.
"""
