"""How arguments reach a kernel: as a frame of 64-bit words, laid out by the annotations of its parameters.

A number takes one word. An array takes its address, its shape and its strides in elements. An array of too low a rank
gains leading axes, as in broadcasting, and None arrives as an array of no elements.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from recurra.kernels.cpu.numba_internals import array_value, cgutils
from recurra.kernels.cpu.runtime.views import View
from recurra.kernels.cpu.simd.lanes import I64
from recurra.kernels.cpu.simd.tiles import Grid

WORDS = types.CPointer(types.int64)
_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,
    torch.int64: types.int64,
    torch.bool: types.boolean,
}


class ArrayKind(NamedTuple):
    """What a kernel expects of an array."""

    rank: int
    dtype: torch.dtype = torch.float32
    adjacent: bool = True  # Whether the last axis must have stride 1.


Floats1 = Annotated[Any, ArrayKind(1)]
Floats2 = Annotated[Any, ArrayKind(2)]
Floats3 = Annotated[Any, ArrayKind(3)]
Floats4 = Annotated[Any, ArrayKind(4)]
Strided2 = Annotated[Any, ArrayKind(2, adjacent=False)]
Strided3 = Annotated[Any, ArrayKind(3, adjacent=False)]
Strided4 = Annotated[Any, ArrayKind(4, adjacent=False)]
Narrow2 = Annotated[Any, ArrayKind(2, torch.bfloat16)]
Narrow3 = Annotated[Any, ArrayKind(3, torch.bfloat16, adjacent=False)]
Integers1 = Annotated[Any, ArrayKind(1, torch.int64, adjacent=False)]
Integers2 = Annotated[Any, ArrayKind(2, torch.int64)]
Integers3 = Annotated[Any, ArrayKind(3, torch.int64)]
Flags2 = Annotated[Any, ArrayKind(2, torch.bool, adjacent=False)]

# These two are written into the frame, after the other arguments.
Matrices = Annotated[Any, list]  # Any number of Floats2, to be read with `matrix_at`.
Numbers = Annotated[Any, tuple]  # Any number of Python floats.

Kind = Any  # An ArrayKind; the type int, bool, float, list or tuple; or a NamedTuple of integers.
_IN_FRAME = {list: ArrayKind(2, torch.int64), tuple: ArrayKind(1, torch.float64)}
_MATRIX, _MATRIX_WORDS = ArrayKind(2), 5


def kind_of(annotation: Any) -> Kind:
    return annotation.__metadata__[0] if hasattr(annotation, "__metadata__") else annotation


def _array_words(rank: int, view: View | None) -> tuple[Any, ...]:
    if view is None:
        return (0,) * (1 + 2 * rank)
    missing = rank - len(view.shape)
    assert missing >= 0
    return (view, *(1,) * missing, *view.shape, *(0,) * missing, *view.strides)


def _float_words(*numbers: float) -> tuple[int, ...]:
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


def frame_words(kinds: Sequence[Kind], arguments: Sequence[Any]) -> list[Any]:
    """The words of a frame. Views, kernels and dynamic extents stand in for addresses and values yet to come."""
    words: list[Any] = []
    appendices = []
    for kind, value in zip(kinds, arguments, strict=True):
        if type(kind) is ArrayKind:
            words += _array_words(kind.rank, value)
        elif kind is list:
            appendices.append((len(words), [word for matrix in value for word in _array_words(2, matrix)]))
            words += (0, len(value), _MATRIX_WORDS, _MATRIX_WORDS, 1)
        elif kind is tuple:
            appendices.append((len(words), list(_float_words(*value))))
            words += (0, len(value), 1)
        elif kind is float:
            words += _float_words(value)
        else:
            words += value if isinstance(value, tuple) else (value,)
    for position, appendix in appendices:
        words[position] = len(words)
        words += appendix
    return words


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, ArrayKind):
        return types.Array(_ELEMENTS[kind.dtype], kind.rank, "A")
    if hasattr(kind, "_fields"):
        return types.NamedUniTuple(types.int64, len(kind._fields), kind)
    return {int: types.int64, bool: types.boolean, float: types.float32}[kind]


def _read(context: Any, builder: Any, words: Iterator[Any], kind: Kind) -> Any:
    if kind is float:
        return builder.fptrunc(builder.bitcast(next(words), ir.DoubleType()), ir.FloatType())
    if kind in (int, bool):
        return context.cast(builder, next(words), types.int64, _numba_type(kind))
    if not isinstance(kind, ArrayKind):
        return context.make_tuple(builder, _numba_type(kind), [next(words) for _ in kind._fields])
    array, size = _numba_type(kind), I64(kind.dtype.itemsize)
    data = builder.inttoptr(next(words), context.get_data_type(array.dtype).as_pointer())
    shape = [builder.and_(next(words), I64(2**62 - 1)) for _ in range(kind.rank)]  # Tells LLVM it is not negative.
    strides = [builder.mul(next(words), size) for _ in range(kind.rank)]
    return array_value(context, builder, array, data, shape, [*strides[:-1], size] if kind.adjacent else strides, size)


def _words(builder: Any, frame: Any) -> Iterator[Any]:
    return (builder.load(builder.gep(frame, [I64(index)])) for index in itertools.count())


def frame_reader(kinds: Sequence[Kind]) -> Any:
    """An intrinsic that turns a frame into the tuple of its arguments."""
    result = types.BaseTuple.from_types([_numba_type(_IN_FRAME.get(kind, kind)) for kind in kinds])

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words, arguments = _words(builder, values[0]), []
        for kind in kinds:
            if kind in _IN_FRAME:  # In place of an address it has a position in the frame.
                address = builder.ptrtoint(builder.gep(values[0], [next(words)]), I64)
                arguments.append(_read(context, builder, itertools.chain([address], words), _IN_FRAME[kind]))
            else:
                arguments.append(_read(context, builder, words, kind))
        return context.make_tuple(builder, result, arguments)

    return intrinsic(lambda _, frame: (result(WORDS), build))


@intrinsic
def matrix_at(_: Any, matrices: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        frame = Grid(context, builder, matrices, values[0]).at(values[1])
        return _read(context, builder, _words(builder, frame), _MATRIX)

    return _numba_type(_MATRIX)(matrices, types.intp), build


def write_frame(context: Any, builder: Any, kinds: Sequence[Kind], given: Sequence[Any], values: Sequence[Any]) -> Any:
    """Build a frame on the stack, for one kernel's call of another. Arguments left out at the end are absent, or 0."""
    words = []
    for kind, actual, value in itertools.zip_longest(kinds, given, values, fillvalue=types.none):
        if kind is float:
            words.append(builder.bitcast(context.cast(builder, value, actual, types.float64), I64))
        elif not isinstance(kind, ArrayKind):
            words.append(I64(0) if actual == types.none else context.cast(builder, value, actual, types.int64))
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
