"""The vector unit that Numba compiles for."""

import os
import platform

import llvmlite.binding as llvm
import numba
from numba import config

from recurra.kernels.cpu.numba_internals import get_host_cpu_features

# Older releases address strided arrays in a way that LLVM miscompiles for AMD's CPUs, with no error. Conda and
# `pip install --no-deps` bypass the bound in the package's metadata.
if tuple(map(int, numba.__version__.split(".")[:2])) < (0, 67):
    raise ImportError(f"numba {numba.__version__} can give wrong results; install numba 0.67 or later")

CPU = config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

_flags = FEATURES.split(",")
# LLVM splits or joins vectors to fit the hardware, so the tests can ask for any width on any machine.
LANES = int(os.environ.get("RECURRA_LANES") or (16 if "+avx512f" in _flags else 8 if "+avx" in _flags else 4))
MULTIPLIES_BFLOAT16 = not {"+avx512bf16", "+bf16"}.isdisjoint(_flags)
REGISTERS = 16 if IS_X86 and LANES < 16 else 32

# A product's tile has 6 rows, and as many vectors as leave registers for its operands.
TILE_ROWS = 6
TILE_VECTORS = REGISTERS // 8
PANEL = TILE_VECTORS * LANES
