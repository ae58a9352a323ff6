"""How kernels read the lengths of padded rows."""

from recurra.kernels.cpu.simd.vectors import Array, inlined


@inlined
def length_of(lengths: Array, row: int, steps: int) -> int:
    """How many steps of a row are real. Bounded here too, as a compiled graph may check the lengths later."""
    return min(max(lengths[row], 0), steps) if lengths.size else steps
