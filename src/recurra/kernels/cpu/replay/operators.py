"""PyTorch's operators as plans, for the parts of a module that are not recurra's own."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recurra.kernels.cpu import norm
from recurra.kernels.cpu.dense import project
from recurra.kernels.cpu.gathering import gather, widened
from recurra.kernels.cpu.planner import Planner
from recurra.kernels.cpu.pointwise import apply_program
from recurra.kernels.cpu.runtime.frames import Floats1, Floats2
from recurra.kernels.cpu.runtime.kernel import kernel
from recurra.kernels.cpu.runtime.team import Team, share
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.vectors import load, splat, total, vectors
from recurra.kernels.lowering import Unfusable
from recurra.kernels.program import Program
from recurra.kernels.tracing import trace_forward

_REDUCE_WORK = 8  # What an element costs, in multiplications of a matrix product.


@kernel
def _reduce_rows(team: Team, largest: bool, scale: float, x: Floats2, out: Floats1) -> None:
    for row in share(team, len(x)):
        if largest:
            best = x[row, 0]
            for value in x[row]:
                best = value if value > best or math.isnan(value) else best
            out[row] = best
        else:
            sums = splat(0)
            for j in vectors(x[row]):
                sums += load(x[row], j)
            out[row] = total(sums) * scale


def _reduction(kind: str) -> Callable[..., None]:
    def plan(planner: Planner, out: View, x: View, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> None:
        reduced = sorted(axis % x.ndim for axis in dim or range(x.ndim))
        kept, width = [axis for axis in range(x.ndim) if axis not in reduced], x.numel() // out.numel()
        rows = planner.reshape(widened(planner, x).permute(*kept, *reduced), (out.numel(), width))
        threads, scale = planner.threads_for(_REDUCE_WORK * x.numel()), 1 / width if kind == "mean" else 1.0
        planner.call(_reduce_rows, threads, kind == "amax", scale, rows, out.reshaped((out.numel(),)))

    return plan


def _addmm(
    planner: Planner, out: View, bias: View | None, x: View, weight: View, beta: int = 1, alpha: int = 1
) -> None:
    if beta != 1 or alpha != 1 or (bias and bias.shape not in (out.shape[1:], (1, out.shape[1]))):
        raise Unfusable("a scaled matrix product")
    project(planner, widened(planner, x), weight, bias and widened(planner, bias), None, out)


def _cat(planner: Planner, out: View, parts: Sequence[View], dim: int = 0) -> None:
    start, before = 0, (slice(None),) * (dim % out.ndim)
    for part in (part for part in parts if part.numel()):
        planner.copy(out[(*before, slice(start, start + part.shape[dim]))], widened(planner, part))
        start += part.shape[dim]


def _stack(planner: Planner, out: View, parts: Sequence[View], dim: int = 0) -> None:
    dim %= out.ndim
    _cat(planner, out, [part[(*(slice(None),) * dim, None)] for part in parts], dim)


def _copy(planner: Planner, out: View, source: View, *_: Any, **__: Any) -> None:
    planner.copy(out, widened(planner, source).expand(out.shape))


def _embedding(planner: Planner, out: View, table: View, ids: View, *_: Any, **__: Any) -> None:
    rows = ids.reshaped((ids.numel(),))
    if rows is None or table.strides[1] != 1:
        raise Unfusable("an embedding of strided ids")
    gather(planner, planner.rows(out), table, rows)


def _layer_norm(
    planner: Planner, out: View, x: View, shape: Sequence[int], weight: View, bias: View | None, eps: float
) -> None:
    width = math.prod(shape)
    rows, gain = planner.reshape(widened(planner, x), (x.numel() // width, width)), widened(planner, weight)
    shift = bias and planner.reshape(widened(planner, bias), (width,))
    (y,), _ = norm.forward(planner, False, 1, True, eps, rows, planner.reshape(gain, (width,)), shift)
    planner.copy(out, planner.reshape(y, out.shape))


# Each takes the planner, the contiguous view of the first result, and the operator's arguments with views for tensors.
PLANNED: dict[str, Callable[..., None]] = {
    "addmm": _addmm,
    "mm": lambda planner, out, x, weight: _addmm(planner, out, None, x, weight),
    "cat": _cat,
    "stack": _stack,
    "clone": _copy,
    "copy": lambda planner, out, _, source, *__: _copy(planner, out, source),
    "embedding": _embedding,
    "native_layer_norm": _layer_norm,
    **{kind: _reduction(kind) for kind in ("sum", "mean", "amax")},
}


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """For weights along axis 1."""
    trailing = (1,) * (x.ndim - 2)
    x = x if weight is None else x * weight.view(-1, *trailing)
    return x if bias is None else x + bias.view(-1, *trailing)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> Any:
    if training:
        raise Unfusable("the statistics of a batch")
    return _affine(_affine(_affine(x, None, -mean), (variance + eps).rsqrt(), None), weight, bias)


def _group_norm(x: Tensor, weight: Any, bias: Any, rows: int, channels: int, size: int, groups: int, eps: float) -> Any:
    width = channels * size // groups
    normed = torch.nn.functional.layer_norm(x.reshape(rows, groups, width), (width,), eps=eps)
    return _affine(normed.view(x.shape), weight, bias)


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if order not in (1, 2):
        raise Unfusable(f"a norm of order {order}")
    return x.abs().sum(dim, keepdim) if order == 1 else x.square().sum(dim, keepdim).sqrt()


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


# These give the first result by simpler operators, which the recorder then follows.
COMPOSED: dict[str, Callable[..., Tensor]] = {
    "native_batch_norm": _batch_norm,
    "native_group_norm": _group_norm,
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "linalg_vector_norm": _vector_norm,
    "_log_softmax": _log_softmax,
    "_softmax": lambda *args: _log_softmax(*args).exp(),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
}


class _Operand:
    """Stands for a tensor among an operator's arguments. A mask is held as ones and zeros."""

    FLOAT, MASK = object(), object()


@cache
def _program(operator: Any, arguments: tuple, keywords: tuple[str, ...]) -> Program:
    def function(values: Sequence[Tensor]) -> list[Tensor]:
        given = iter(values)
        filled = [
            next(given) if item is _Operand.FLOAT else next(given) != 0 if item is _Operand.MASK else item
            for item in arguments
        ]
        positional = len(filled) - len(keywords)
        result = operator(*filled[:positional], **dict(zip(keywords, filled[positional:], strict=True)))
        return [result[0] if isinstance(result, tuple) else result]

    return trace_forward(function, sum(item is _Operand.FLOAT or item is _Operand.MASK for item in arguments))


def pointwise_program(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
    """The program of an operator's tensors. Raises `Unfusable` if it is not pointwise."""
    arguments = [
        (_Operand.MASK if item.dtype == torch.bool else _Operand.FLOAT) if isinstance(item, Tensor) else item
        for item in (*args, *kwargs.values())
    ]
    try:
        return _program(operator, tuple(arguments), tuple(kwargs))
    except (IndexError, RuntimeError, TypeError) as error:  # Its arguments speak of axes or sizes.
        raise Unfusable(str(operator)) from error


def pointwise(planner: Planner, out: View, program: Program, operands: Sequence[View]) -> None:
    apply_program(planner, program, out if out.ndim else out[None], [widened(planner, x) for x in operands])
