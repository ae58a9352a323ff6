"""Turn one step of a whole module into a single plan.

The step is run once, on example tensors, while a recorder follows it. Each of recurra's operations writes its usual
plan into the recorder's planner, and so does each of PyTorch's operators that `operators` can spell in kernels. Work
that reads neither the input nor the state concerns the weights alone, and is done once unless they may change.

Everything that a step computes is kept in float32, also in a bfloat16 module, whose large matrices stay as they are.
"""

from recurra.kernels.cpu.replay.recorder import Unrecordable
from recurra.kernels.cpu.replay.step import RecordedStep

__all__ = ["RecordedStep", "Unrecordable"]
