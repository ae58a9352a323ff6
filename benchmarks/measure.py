"""Time contenders side by side, after checking that they compute the same thing."""

import io
import statistics
import time
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

ROUNDS = 5
BURST_SECONDS = 0.04


@dataclass
class Result:
    """One comparison. `ours` and `theirs` are in `unit`, and smaller is better."""

    work: str
    peer: str
    case: str
    ours: float
    theirs: float
    unit: str = "ms"
    held_out: bool = False

    @property
    def ratio(self):
        return self.theirs / self.ours


def check_equal(ours, theirs, tolerance=1e-4):
    ours, theirs = (np.asarray(x.detach() if isinstance(x, torch.Tensor) else x, np.float64) for x in (ours, theirs))
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if not error < tolerance:
        raise AssertionError(f"the results differ by {error:.1e}")


def race(**contenders):
    """The median milliseconds of each function. They take turns, so that drift in the machine reaches all alike."""
    times = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for name, function in contenders.items():
            if turn > 1 and sum(times[name]) > 1:
                continue
            time.sleep(0.01)  # Lets the last contender's threads stop spinning.
            burst = []
            while sum(burst) < BURST_SECONDS or (turn == 0 and len(burst) < 2):
                start = time.perf_counter()
                function()
                burst.append(time.perf_counter() - start)
            times[name] += burst[1:] or burst  # The first call of a burst wakes threads and fills caches.
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def forward(function, *inputs):
    return torch.no_grad()(lambda: function(*inputs))


def train(function, *inputs, parameters=()):
    """Forward and backward, to the gradient of every input and parameter."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    wanted, incoming = [*inputs, *parameters], torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), wanted, incoming)


@cache
def matmul_rate():
    """Floating-point operations a millisecond, for the faster of PyTorch's BLAS and oneDNN on large matrices."""
    a, b, out = (torch.randn(1536, 1536) for _ in range(3))
    contenders = {"blas": lambda: torch.mm(a, b, out=out)}
    if torch.backends.mkldnn.is_available():
        blocked = a.to_mkldnn(), b.to_mkldnn()
        contenders["onednn"] = lambda: torch._C._nn.mkldnn_linear(*blocked)
    return 2 * 1536**3 / min(race(**contenders).values())


def in_onnx_runtime(module, *inputs, threads=None):
    """A function that runs the exported module on these inputs, and returns its flattened outputs."""
    import onnxruntime

    exported, options = io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(module, inputs, exported, dynamo=False)
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or its threads slow the next contender.
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), tree_leaves(inputs), strict=True)}
    return lambda: session.run(None, feed)


def with_held_out(tuned, held_out):
    """Each shape, and whether it is one that no kernel was tuned on."""
    return [(shape, False) for shape in tuned] + [(shape, True) for shape in held_out]
