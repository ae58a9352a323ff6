"""A pytest plugin (`-p tests.gpu.interpreter`) that runs Triton kernels on the CPU when there is no GPU.

The interpreter must be switched on before Triton is imported, which is why these tests get a process of their own.
"""

import dataclasses
import os
import threading

import numpy as np
import torch


def _switch_on():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    lock, launch = threading.Lock(), interpreter.GridExecutor.__call__

    def launch_alone(self, *args, **kwargs):
        """The interpreter keeps its grid in a global, and NumPy warns of infinities that a GPU takes in silence."""
        with lock, np.errstate(all="ignore"):
            return launch(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_alone
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # Computed, but read only to debug.
    # A launch has patched `triton.language` already. Doing so again in each helper takes most of the time.
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)


if not torch.cuda.is_available():
    _switch_on()
