"""A vector whose arithmetic emits LLVM instructions, so that vector code reads as ordinary Python."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from recurra.kernels.cpu.numba_internals import cgutils
from recurra.kernels.cpu.simd.host import LANES

FLOAT, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def integers(values: Sequence[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, len(values)), list(values))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _repeat(builder: ir.IRBuilder, scalar: ir.Value, width: int) -> ir.Value:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, integers([0] * width))


def _first_lanes(builder: ir.IRBuilder, count: ir.Value, width: int) -> ir.Value:
    return builder.icmp_signed("<", integers(range(width)), _repeat(builder, builder.trunc(count, I32), width))


def _arithmetic(instruction: str, reflected: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        return self.wrap(getattr(self.builder, instruction)(left.value, right.value, flags=["contract"]))

    return method


def _comparison(symbol: str) -> Callable[["Lanes", Any], "Lanes"]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        holds = self.builder.fcmp_ordered(symbol, self.value, self.like(other).value)
        return self.wrap(self.builder.select(holds, self.like(1).value, self.like(0).value))

    return method


class Lanes:
    """A float32 vector in a function that is being built. Comparisons give 1 or 0, which LLVM folds into masks."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value, self.width = builder, value, value.type.count

    @classmethod
    def of(cls, builder: ir.IRBuilder, scalar: float | ir.Value, width: int = LANES) -> "Lanes":
        """A number, known now or at run time, in every lane."""
        if isinstance(scalar, ir.Value):
            return cls(builder, _repeat(builder, scalar, width))
        return cls(builder, ir.Constant(ir.VectorType(FLOAT, width), [float(np.float32(scalar))] * width))

    @classmethod
    def load(cls, builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value = None, width: int = LANES) -> "Lanes":
        """Read float32 or bfloat16 values. Given a `count`, the lanes past it are 0 and their memory is not touched."""
        element = pointer.type.pointee
        kind = ir.VectorType(element, width)
        pointer = builder.bitcast(pointer, kind.as_pointer())
        if count is None:
            value = builder.load(pointer, align=2)
        else:
            name = f"llvm.masked.load.v{width}{'i16' if element == I16 else 'f32'}.p0"
            value = call(builder, name, kind, pointer, I32(2), _first_lanes(builder, count, width), kind(None))
        if element == I16:
            widened = builder.shl(builder.zext(value, ir.VectorType(I32, width)), integers([16] * width))
            value = builder.bitcast(widened, ir.VectorType(FLOAT, width))
        return cls(builder, value)

    def store(self, pointer: ir.Value, count: ir.Value = None) -> None:
        pointer = self.builder.bitcast(pointer, self.value.type.as_pointer())
        if count is None:
            self.builder.store(self.value, pointer, align=4)
        else:
            mask = _first_lanes(self.builder, count, self.width)
            call(
                self.builder, f"llvm.masked.store.v{self.width}f32.p0", ir.VoidType(), self.value, pointer, I32(4), mask
            )

    def wrap(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def like(self, other: Any) -> "Lanes":
        return other if isinstance(other, Lanes) else Lanes.of(self.builder, other, self.width)

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        operands = [self.value, *(self.like(other).value for other in others)]
        return self.wrap(call(self.builder, f"llvm.{name}.v{self.width}f32", self.value.type, *operands))

    def select(self, chosen: Any, otherwise: Any) -> "Lanes":
        holds = self.builder.fcmp_unordered("!=", self.value, self.like(0).value)
        return self.wrap(self.builder.select(holds, self.like(chosen).value, self.like(otherwise).value))

    def shuffle(self, lanes: Sequence[int], other: "Lanes | None" = None) -> "Lanes":
        """Pick lanes by number; those of `other` follow this vector's."""
        return self.wrap(self.builder.shuffle_vector(self.value, (other or self).value, integers(lanes)))

    def fold(self, width: int, combine: Callable[["Lanes", "Lanes"], "Lanes"] = operator.add) -> "Lanes":
        """Add the upper half to the lower, or `combine` the two otherwise, until `width` lanes are left."""
        half = self.width // 2
        if half < width:
            return self
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.width))).fold(width, combine)

    def first(self, count: ir.Value | None, otherwise: float) -> "Lanes":
        """The first `count` lanes, or all of them, with `otherwise` in the rest."""
        if count is None:
            return self
        inside = _first_lanes(self.builder, count, self.width)
        return self.wrap(self.builder.select(inside, self.value, self.like(otherwise).value))

    def bitwise(self, instruction: str, operand: int) -> "Lanes":
        """Apply an integer instruction to the bits of each lane."""
        bits = self.builder.bitcast(self.value, ir.VectorType(I32, self.width))
        result = getattr(self.builder, instruction)(bits, integers([operand] * self.width))
        return self.wrap(self.builder.bitcast(result, self.value.type))

    def __neg__(self) -> "Lanes":
        return self.wrap(self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs")

    __add__, __radd__ = _arithmetic("fadd"), _arithmetic("fadd", True)
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", True)
    __mul__, __rmul__ = _arithmetic("fmul"), _arithmetic("fmul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", True)
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))
