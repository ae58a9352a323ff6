"""What runs on a GPU: `scan` and `mlstm` in Triton, the classic layers through `cudnn`, and CUDA `graphs`.

Nothing is imported here, so the last two also serve where Triton is missing.

Inside a kernel, lower-case arguments are pointers or run-time sizes and upper-case ones are fixed at compile time.
Every tensor is contiguous and aligned, and B and T are never specialised on. So widths and dtypes alone decide which
binary runs, and a check on a small input vouches for the binary that a large one gets.
"""
