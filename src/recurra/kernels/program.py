"""Straight-line programs on rows of units: what the tracer produces and what the backends compile."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

REDUCTIONS = ("row_sum", "row_max")


class Program(NamedTuple):
    """Values are numbered: the inputs first, then one for each step.

    A step is `("constant", "0.5")` or a primitive and the numbers of its operands. The primitives are add, sub, mul,
    div, neg, abs, exp, expm1, log, log1p, logsigmoid, sigmoid, tanh, erf, sqrt, floor, maximum and minimum (which pass
    NaN on), lt, le and eq (which give 1 or 0) and where (which takes its second operand where the first is not 0).

    Two more give every unit of a row the same number: row_sum and row_max. A program that has them is for one `width`.
    """

    inputs: int
    steps: tuple[tuple[Any, ...], ...]
    outputs: tuple[int, ...]
    width: int | None = None

    def evaluate[T](self, inputs: Sequence[T], constant: Callable[[float], T], apply: Callable[..., T]) -> list[T]:
        """Run on values of any kind; `apply(primitive, *operands)` carries out one step."""
        values = list(inputs)
        for name, *operands in self.steps:
            if name == "constant":
                values.append(constant(float(operands[0])))
            else:
                values.append(apply(name, *(values[operand] for operand in operands)))
        return [values[output] for output in self.outputs]

    def users(self, value: int) -> list[tuple[Any, ...]]:
        """The steps that read `value`, with `("output",)` if it is returned."""
        return [step for step in self.steps if value in step[1:]] + [("output",)] * (value in self.outputs)


class Value:
    """A step and its operands, with arithmetic that builds further steps."""

    def __init__(self, name: str, *operands: Any) -> None:
        self.name = name
        self.operands: tuple[Any, ...] = operands if name in ("input", "constant") else tuple(map(as_value, operands))

    def equals(self, number: float) -> bool:
        return self.name == "constant" and float(self.operands[0]) == number

    def __add__(self, other: "Value | float") -> "Value":
        other = as_value(other)
        return other if self.equals(0) else self if other.equals(0) else Value("add", self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        other = as_value(other)
        return other if self.equals(1) else self if other.equals(1) else Value("mul", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return Value("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return Value("sub", other, self)

    def __truediv__(self, other: "Value | float") -> "Value":
        other = as_value(other)
        return self * 0.5 if other.equals(2) else Value("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return Value("div", other, self)

    def __neg__(self) -> "Value":
        return Value("neg", self)

    def __lt__(self, other: "Value | float") -> "Value":
        return Value("lt", self, other)

    def __le__(self, other: "Value | float") -> "Value":
        return Value("le", self, other)

    def __gt__(self, other: "Value | float") -> "Value":
        return Value("lt", other, self)

    def __ge__(self, other: "Value | float") -> "Value":
        return Value("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


def as_value(x: Value | float) -> Value:
    return x if isinstance(x, Value) else Value("constant", repr(float(x)))


def assemble(inputs: int, outputs: Sequence[Value], width: int | None = None) -> Program:
    """Number the steps that `outputs` depend on, each distinct step once."""
    steps: dict[tuple[Any, ...], int] = {}
    numbers: dict[Value, int] = {}

    def number(value: Value) -> int:
        if value.name == "input":
            return value.operands[0]
        if value not in numbers:
            operands = value.operands if value.name == "constant" else tuple(map(number, value.operands))
            numbers[value] = steps.setdefault((value.name, *operands), inputs + len(steps))
        return numbers[value]

    results = tuple(map(number, outputs))
    return Program(inputs, tuple(steps), results, width if any(step[0] in REDUCTIONS for step in steps) else None)
