"""mLSTM in chunks of time. Each thread takes whole heads of whole rows, and does all of a chunk's work in its cache.

Once the stabiliser is known the recurrence is linear, C' = keep·C + write·k vᵀ, with both factors at most 1. Within a
chunk the weight of step s at step t is write[s] times the keeps in between. Forming that by multiplication needs no
differences of logarithms, so a forget gate of −inf or −1e4 costs no accuracy. A chunk never crosses a reset.

A chunk's scores have a column for each query, so that normalising needs no sums across a vector. They have a row for
each key, after a first row for n, which acts as the key of all that came before the chunk.
"""

from recurra.kernels.cpu.mlstm.backward import backward
from recurra.kernels.cpu.mlstm.forward import forward

__all__ = ["backward", "forward"]
