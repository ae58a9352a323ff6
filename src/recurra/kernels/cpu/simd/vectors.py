"""The vector as a Numba type, and the loops over rows that every kernel needs.

A row is a one-dimensional array whose elements are adjacent. Loads and stores stop at its end, so a loop such as
`for j in vectors(row)` needs no separate tail, and an empty row reads as zeros.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from recurra.kernels.cpu.numba_internals import WITHOUT_RUNTIME, ForInlining, cgutils
from recurra.kernels.cpu.simd import elementary
from recurra.kernels.cpu.simd.host import LANES
from recurra.kernels.cpu.simd.lanes import FLOAT, I32, I64, Lanes

Array = Any  # A Numba array; kernels are typed by Numba, from their entry's annotations.
OPTIONS = {**WITHOUT_RUNTIME, "error_model": "numpy"}
inlined = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, pipeline_class=ForInlining, **OPTIONS)
# Without its runtime Numba cannot return a view, so a function that does is spliced into its caller.
spliced = njit(inline="always", **OPTIONS)


class Vector(types.Type):
    """LANES float32 values."""


vector = Vector("recurra.Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(FLOAT, LANES))


def _as_lanes(context: Any, builder: Any, kind: Any, value: Any) -> Lanes:
    if kind == vector:
        return Lanes(builder, value)
    return Lanes.of(builder, context.cast(builder, value, kind, types.float32))


def _expose(function: Any, emit: Callable[..., Lanes], *signatures: tuple[Any, ...]) -> Any:
    """Let Numba code call `function` on vectors and numbers, by emitting `emit` in its place."""

    def result(*kinds: Any) -> Any:
        return vector if any(all(map(isinstance, kinds, signature)) for signature in signatures) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(*(_as_lanes(context, builder, *pair) for pair in zip(signature.args, values, strict=True))).value

    typers = [lambda x: result(x), lambda x, y: result(x, y), lambda x, y, z: result(x, y, z)]
    type_callable(function)(lambda _: typers[len(signatures[0]) - 1])
    for signature in signatures:
        lower_builtin(function, *signature)(lower)
    return function


def lanewise(function: Callable[..., Lanes], operands: int = 1) -> Any:
    """Make a function of `Lanes` callable on vectors in Numba code."""
    return _expose(function, function, (Vector,) * operands)


for _name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "iadd", "imul"):
    _operator = getattr(operator, _name)
    _expose(_operator, _operator, (Vector, Vector), (Vector, types.Number), (types.Number, Vector))
exp, logsigmoid, sigmoid = map(lanewise, (elementary.exp, elementary.logsigmoid, elementary.sigmoid))
where = _expose(elementary.where, elementary.where, (Vector, types.Type, types.Type))
splat = _expose(lambda number: number, lambda lanes: lanes, (types.Number,))


@lanewise
def lane_numbers(first: Lanes) -> Lanes:
    return first + first.wrap(ir.Constant(first.value.type, [float(lane) for lane in range(LANES)]))


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(Lanes(builder, values[0]).fold(1).value, I32(0))

    return types.float32(vector), build


def _at(context: Any, builder: Any, kind: Any, row: Any, index: Any) -> tuple[Any, Any, Any]:
    """The address of `row[index]`, how many elements are left from there, and whether they fill a vector."""
    fields = context.make_array(kind)(context, builder, row)
    left = builder.sub(builder.extract_value(fields.shape, 0), index)
    return builder.gep(fields.data, [index]), left, builder.icmp_signed(">=", left, I64(LANES))


@intrinsic
def load(_: Any, row: Any, index: Any) -> Any:
    """The vector at `row[index]`, with zeros past the row's end."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, left, full = _at(context, builder, row, *values)
        loaded = []
        with builder.if_else(full, likely=True) as branches:
            for branch, count in zip(branches, (None, left), strict=True):
                with branch:
                    if count is not None:  # A masked load is slow at an unmapped address, even if it reads nothing.
                        spare = cgutils.alloca_once(builder, pointer.type.pointee, LANES)
                        pointer = builder.select(builder.icmp_signed(">", left, I64(0)), pointer, spare)
                    loaded.append((Lanes.load(builder, pointer, count).value, builder.block))
        result = builder.phi(loaded[0][0].type)
        for pair in loaded:
            result.add_incoming(*pair)
        return result

    return vector(row, types.intp), build


@intrinsic
def store(_: Any, row: Any, index: Any, x: Any) -> Any:
    """Write a vector at `row[index]`, as far as the row goes."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, left, full = _at(context, builder, row, *values[:2])
        with builder.if_else(full, likely=True) as branches:
            for branch, count in zip(branches, (None, left), strict=True):
                with branch:
                    Lanes(builder, values[2]).store(pointer, count)

    return types.void(row, types.intp, vector), build


@inlined
def vectors(row: Array) -> range:
    """Where each vector of `row` starts."""
    return range(0, len(row), LANES)


@inlined
def fill(out: Array, number: float) -> None:
    for j in vectors(out):
        store(out, j, splat(number))


@inlined
def copy(out: Array, row: Array) -> None:
    for j in vectors(out):
        store(out, j, load(row, j))


@inlined
def add(out: Array, row: Array) -> None:
    for j in vectors(out):
        store(out, j, load(out, j) + load(row, j))


@inlined
def add_rows(out: Array, rows: Array) -> None:
    """Add the sum of `rows`, which is formed first so that `out` is rounded only once."""
    for j in vectors(out):
        sums = splat(0)
        for row in range(len(rows)):
            sums += load(rows[row], j)
        store(out, j, load(out, j) + sums)


@inlined
def scale(out: Array, row: Array, factor: float) -> None:
    for j in vectors(out):
        store(out, j, load(row, j) * factor)


@inlined
def multiply_rows(out: Array, left: Array, right: Array) -> None:
    for j in vectors(out):
        store(out, j, load(left, j) * load(right, j))


@inlined
def products(left: Array, right: Array) -> Any:
    """A vector whose `total` is the dot product of two rows."""
    result = splat(0)
    for j in vectors(left):
        result += load(left, j) * load(right, j)
    return result
