"""How arguments reach a kernel: as a frame of 64-bit words, laid out by the annotations of its parameters.

A number takes one word. An array takes its address, its shape and its strides in elements. An array of too low a rank
gains leading axes, as in broadcasting, and None arrives as an array of no elements.
"""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from recurra.kernels.cpu.simd.lanes import I64
from recurra.kernels.cpu.simd.tiles import Grid

WORDS = types.CPointer(types.int64)
_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.int64: types.int64,
    torch.bool: types.boolean,
}


class Layout(NamedTuple):
    """What a kernel expects of an array. A tensor that differs is copied to fit."""

    rank: int
    dtype: torch.dtype = torch.float32
    adjacent: bool = True  # Whether the last axis must have stride 1.


Floats1 = Annotated[Any, Layout(1)]
Floats2 = Annotated[Any, Layout(2)]
Floats3 = Annotated[Any, Layout(3)]
Floats4 = Annotated[Any, Layout(4)]
Strided2 = Annotated[Any, Layout(2, adjacent=False)]
Strided3 = Annotated[Any, Layout(3, adjacent=False)]
Strided4 = Annotated[Any, Layout(4, adjacent=False)]
Narrow3 = Annotated[Any, Layout(3, torch.bfloat16, adjacent=False)]
Integers1 = Annotated[Any, Layout(1, torch.int64)]
Integers2 = Annotated[Any, Layout(2, torch.int64)]
Flags2 = Annotated[Any, Layout(2, torch.bool, adjacent=False)]

Matrices = Annotated[Any, list]  # Any number of Floats2, to be read with `matrix_at`.

Kind = Any  # A Layout; the type int, bool, float or list; or a NamedTuple of integers.
_TABLE = Layout(2, torch.int64)  # A list arrives as a table, each row of which is a matrix's frame.
_MATRIX = Layout(2)


def kind_of(annotation: Any) -> Kind:
    return annotation.__metadata__[0] if hasattr(annotation, "__metadata__") else annotation


def _format(kind: Kind) -> str:
    kind = _TABLE if kind is list else kind
    if isinstance(kind, Layout):
        return "q" * (1 + 2 * kind.rank)
    return "d" if kind is float else "q" * len(getattr(kind, "_fields", "1"))


def frame_format(kinds: Sequence[Kind]) -> str:
    """The frame's format, as `struct` spells it."""
    return "".join(map(_format, kinds))


def frame_values(kinds: Sequence[Kind], arguments: Sequence[Any], alive: list[Any]) -> list[Any]:
    """The words of a frame. The tensors that they point into are added to `alive`."""
    words: list[Any] = []
    for kind, value in zip(kinds, arguments, strict=True):
        if type(kind) is not Layout:
            if kind is list:
                alive.append(table := array("q", frame_values([_MATRIX] * len(value), value, alive)))
                words += (table.buffer_info()[0], len(value), 5, 5, 1)
            elif isinstance(value, tuple):
                words += value
            else:
                words.append(value)
            continue
        rank, dtype, adjacent = kind
        if value is None:
            words += (0,) * (1 + 2 * rank)
            continue
        if value.dtype is not dtype:
            value = value.to(dtype)
        shape, strides = value.shape, value.stride()
        if adjacent and strides[-1] != 1:
            value = value.clone(memory_format=torch.contiguous_format)
            strides = value.stride()
        alive.append(value)
        missing = rank - len(strides)
        if missing:
            words += (value.data_ptr(), *(1,) * missing, *shape, *(0,) * missing, *strides)
        else:
            words += (value.data_ptr(), *shape, *strides)
    return words


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, Layout):
        return types.Array(_ELEMENTS[kind.dtype], kind.rank, "A")
    if hasattr(kind, "_fields"):
        return types.NamedUniTuple(types.int64, len(kind._fields), kind)
    return {int: types.int64, bool: types.boolean, float: types.float32}[kind]


def _read(context: Any, builder: Any, words: Iterator[Any], kind: Kind) -> Any:
    if kind is float:
        return builder.fptrunc(builder.bitcast(next(words), ir.DoubleType()), ir.FloatType())
    if kind in (int, bool):
        return context.cast(builder, next(words), types.int64, _numba_type(kind))
    if not isinstance(kind, Layout):
        return context.make_tuple(builder, _numba_type(kind), [next(words) for _ in kind._fields])
    view, size = context.make_array(_numba_type(kind))(context, builder), I64(kind.dtype.itemsize)
    data = builder.inttoptr(next(words), view.data.type)
    shape = [builder.and_(next(words), I64(2**62 - 1)) for _ in range(kind.rank)]  # Tells LLVM it is not negative.
    strides = [builder.mul(next(words), size) for _ in range(kind.rank)]
    populate_array(view, data, shape, [*strides[:-1], size if kind.adjacent else strides[-1]], size, None)
    return view._getvalue()


def _words(builder: Any, frame: Any) -> Iterator[Any]:
    return (builder.load(builder.gep(frame, [I64(index)])) for index in itertools.count())


def frame_reader(kinds: Sequence[Kind]) -> Any:
    """An intrinsic that turns a frame into the tuple of its arguments."""
    kinds = [_TABLE if kind is list else kind for kind in kinds]
    result = types.BaseTuple.from_types([_numba_type(kind) for kind in kinds])

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = _words(builder, values[0])
        return context.make_tuple(builder, result, [_read(context, builder, words, kind) for kind in kinds])

    return intrinsic(lambda _, frame: (result(WORDS), build))


@intrinsic
def matrix_at(_: Any, matrices: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        frame = Grid(context, builder, matrices, values[0]).at(values[1])
        return _read(context, builder, _words(builder, frame), _MATRIX)

    return _numba_type(_MATRIX)(matrices, types.intp), build


@intrinsic
def matrix_from(_: Any, address: Any, rows: Any, columns: Any) -> Any:
    """The contiguous matrix at an address."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _read(context, builder, iter([*values, values[2], I64(1)]), _MATRIX)

    return _numba_type(_MATRIX)(*[types.int64] * 3), build


def write_frame(context: Any, builder: Any, kinds: Sequence[Kind], given: Sequence[Any], values: Sequence[Any]) -> Any:
    """Build a frame on the stack, for one kernel's call of another. Arrays left out at the end are absent."""
    words = []
    for kind, actual, value in itertools.zip_longest(kinds, given, values, fillvalue=types.none):
        if kind is float:
            words.append(builder.bitcast(context.cast(builder, value, actual, types.float64), I64))
        elif not isinstance(kind, Layout):
            words.append(context.cast(builder, value, actual, types.int64))
        elif actual == types.none:
            words += [I64(0)] * (1 + 2 * kind.rank)
        else:
            view, missing = context.make_array(actual)(context, builder, value), kind.rank - actual.ndim
            shift = I64(kind.dtype.itemsize.bit_length() - 1)
            strides = [builder.ashr(stride, shift) for stride in cgutils.unpack_tuple(builder, view.strides)]
            shape = cgutils.unpack_tuple(builder, view.shape)
            # Slicing moves the null address of an absent array, so it is known by having no elements.
            address = builder.select(cgutils.is_null(builder, view.nitems), I64(0), builder.ptrtoint(view.data, I64))
            words += [address, *[I64(1)] * missing, *shape, *[I64(0)] * missing, *strides]
    frame = cgutils.alloca_once(builder, I64, size=len(words))
    for index, word in enumerate(words):
        builder.store(word, builder.gep(frame, [I64(index)]))
    return frame
