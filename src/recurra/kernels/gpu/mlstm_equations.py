# mypy: allow-untyped-defs
"""`recurra.equations.mlstm` as Triton functions."""

import triton
import triton.language as tl

from recurra.equations import mlstm
from recurra.kernels.gpu.arithmetic import maximum


# The interpreter replaces the members of `tl` as a kernel starts, so they are looked up only when they are called.
@triton.jit
def _abs(x):
    return tl.abs(x)


@triton.jit
def _where(condition, chosen, otherwise):
    return tl.where(condition, chosen, otherwise)


@triton.jit
def _unchanged(x):
    return x


_equations = mlstm.compiled_with(
    triton.jit,
    tl=tl,
    Tensor=tl.tensor,
    EPSILON=tl.constexpr(mlstm.EPSILON),
    abs=_abs,
    constant=_unchanged,
    maximum=maximum,
    where=_where,
)
stabiliser, gate = _equations.stabiliser, _equations.gate
divisor, divisor_slope = _equations.divisor, _equations.divisor_slope
