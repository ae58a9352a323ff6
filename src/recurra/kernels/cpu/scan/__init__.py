"""One scan for every cell. It knows a cell only by the address of its program.

Each thread takes whole tasks, a head and a slice of the batch, for all of time. A task keeps one record for each real
step of each row, ordered by step and then by row, longest row first. So the rows that are still running are always
the first ones, padding costs nothing, and the records of several steps form one matrix. Products that do not depend on
the previous step are taken for such a block at a time, while it is in the cache.
"""

from recurra.kernels.cpu.scan.backward import backward, plan_backward
from recurra.kernels.cpu.scan.forward import empty_tape, forward, plan_forward
from recurra.kernels.cpu.scan.layout import accepts

__all__ = ["accepts", "backward", "empty_tape", "forward", "plan_backward", "plan_forward"]
