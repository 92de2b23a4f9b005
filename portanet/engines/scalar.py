"""Scalar programs: what a kernel does at each point of a shape.

A program is a list of instructions. Each defines one register, numbered by its position, and reads only earlier ones.
`float16` and `bfloat16` are storage types: a load widens them to `float32`, a store rounds, and only a `cast` names
them, meaning "round to this precision and stay in `float32`".
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from portanet.dtypes import DType, int64, integer_type
from portanet.layout import Shape, Strides

# A reduction is named after the primitive that combines two terms.
Reduction: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]

# Each primitive, with the kinds of dtype that it is given. docs/engine-interface.md defines their results.
_FLOAT = ("float",)
_NUMBER = ("int", "uint", "float")
_INTEGER = ("int", "uint")
_BITS = ("bool", "int", "uint")
_ANY = ("bool", "int", "uint", "float")
PRIMITIVES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["add", "subtract", "multiply", "negative", "abs"], _NUMBER),
    **dict.fromkeys(["divide", "fmod", "floor", "rint", "copysign", "pow", "sqrt", "cbrt", "hypot", "erf"], _FLOAT),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "log2", "log10"], _FLOAT),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "atan2"], _FLOAT),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], _FLOAT),
    **dict.fromkeys(["quotient", "shift_left", "shift_right"], _INTEGER),
    **dict.fromkeys(["and", "or", "xor", "not"], _BITS),
    **dict.fromkeys(["maximum", "minimum", "equal", "not_equal", "less", "less_equal", "where", "cast"], _ANY),
}


@dataclass(frozen=True, slots=True)
class Operand:
    """An array in a buffer: its element at `point` is `dot(point, strides)` elements past region `slot`'s offset."""

    slot: int
    dtype: DType
    strides: Strides

    def as_bits(self) -> "Operand":
        """The same memory as unsigned integers, for elements that are only moved."""
        return replace(self, dtype=integer_type(self.dtype.itemsize, signed=False))


@dataclass(frozen=True, slots=True)
class Load:
    """The operand's element at this point."""

    operand: Operand

    @property
    def dtype(self) -> DType:
        return self.operand.dtype.arithmetic


@dataclass(frozen=True, slots=True)
class Store:
    """Write register `source` to the operand. A program's stores come last, and may overwrite what it loaded."""

    operand: Operand
    source: int

    @property
    def dtype(self) -> DType:
        return self.operand.dtype


@dataclass(frozen=True, slots=True)
class Scalar:
    """The number at position `slot` of the launch's scalars."""

    dtype: DType
    slot: int


@dataclass(frozen=True, slots=True)
class Constant:
    """A number, kept as its bytes so that NaN equals itself and −0 differs from 0."""

    dtype: DType
    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype.numpy)[0]


@dataclass(frozen=True, slots=True)
class Index:
    """`dot(point, strides)`, as an `int64`."""

    strides: Strides
    dtype: DType = int64


@dataclass(frozen=True, slots=True)
class Accumulator:
    """In an epilogue, the finished reduction or matrix product at this point. In a gather map, the next lookup."""

    dtype: DType


@dataclass(frozen=True, slots=True)
class Combine:
    """In a `RowSpec` alone: register `source` combined over all the points of this point's row, in any fixed order."""

    reduction: Reduction
    dtype: DType
    source: int


@dataclass(frozen=True, slots=True)
class Apply:
    """A primitive applied to registers. `dtype` is the result's."""

    primitive: str
    dtype: DType
    args: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Check:
    """Register `value` where register `holds` is true, and elsewhere zero and a fault.

    Region `slot` is the fault word, two `int64`. While the first is zero, a fault sets it to register `code`
    (a positive `int32`) and the second to `value`. Of several faults in one launch, any one may be kept.
    """

    holds: int
    value: int
    code: int
    slot: int
    dtype: DType = int64


Instruction: TypeAlias = Load | Store | Scalar | Constant | Index | Accumulator | Combine | Apply | Check


def sources(instruction: Instruction) -> tuple[int, ...]:
    """The registers that an instruction reads."""
    match instruction:
        case Apply(args=args):
            return args
        case Store(source=source) | Combine(source=source):
            return (source,)
        case Check(holds, value, code):
            return holds, value, code
    return ()


def renumbered(instruction: Instruction, numbers: Mapping[int, int] | Sequence[int]) -> Instruction:
    """The instruction, reading register `numbers[n]` wherever it read register n."""
    match instruction:
        case Apply(args=args):
            return replace(instruction, args=tuple([numbers[each] for each in args]))
        case Store(source=source) | Combine(source=source):
            return replace(instruction, source=numbers[source])
        case Check(holds, value, code):
            return replace(instruction, holds=numbers[holds], value=numbers[value], code=numbers[code])
    return instruction


@dataclass(frozen=True, slots=True)
class ScalarProgram:
    """Instructions to run at every point of `shape`, in any order. `shape` has at least one axis and one point."""

    shape: Shape
    instructions: tuple[Instruction, ...]

    def strides(self) -> Iterator[Strides]:
        """The strides of each load, store and index, in order."""
        for instruction in self.instructions:
            if isinstance(instruction, Load | Store):
                yield instruction.operand.strides
            elif isinstance(instruction, Index):
                yield instruction.strides

    def over(self, shape: Shape, strides: list[Strides]) -> Self:
        """This program over another shape, with replacements for what `strides()` yields."""
        fresh = iter(strides)

        def restride(instruction: Instruction) -> Instruction:
            if isinstance(instruction, Load | Store):
                return replace(instruction, operand=replace(instruction.operand, strides=next(fresh)))
            return Index(next(fresh)) if isinstance(instruction, Index) else instruction

        return replace(self, shape=shape, instructions=tuple(map(restride, self.instructions)))
