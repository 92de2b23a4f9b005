"""Writes one kernel's statements, and collects the parameters that they need."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from portanet.dtypes import DType, int64
from portanet.engines.codegen.dialect import Dialect
from portanet.engines.codegen.expressions import expression
from portanet.engines.scalar import (
    Accumulator,
    Apply,
    Check,
    Constant,
    Index,
    Instruction,
    Load,
    Operand,
    Scalar,
    ScalarProgram,
    Store,
)
from portanet.layout import Strides

WORKSPACE = -1  # the slot of a kernel's workspace, which is always the last region


@dataclass(frozen=True)
class Point:
    """Where statements run: a coordinate for each axis, and `lanes` neighbours from there along `axis`."""

    coordinates: Sequence[str]
    lanes: int = 1
    axis: int = -1

    def moved(self, axis: int, coordinate: str) -> "Point":
        """The point with another coordinate on that axis."""
        return replace(self, coordinates=[*self.coordinates[:axis], coordinate, *self.coordinates[axis + 1 :]])


class Pointer(NamedTuple):
    name: str
    dtype: DType
    is_written: bool


class KernelWriter:
    """A specialized kernel has its sizes and strides as literals. Otherwise they are parameters, and its source serves
    many shapes.

    Once the body is written, `pointers` and `scalars` hold its parameters by slot, and `sizes` by name. With `hoist`,
    an operand that is the same at every point is read once, by a statement in `hoisted`, to go before any loop: a
    compiler cannot do that itself, as it must assume that any store might change the operand. For the same
    reason a schedule may load operands ahead of a program's statements, and name their registers in `preloaded`.

    With `shares_strides`, operands with equal strides have one set of parameters, so their index is calculated once.
    The source then serves only the layouts in which they are equal.
    """

    def __init__(self, dialect: Dialect, *, specialize: bool, hoist: bool, shares_strides: bool = False) -> None:
        self.specialize = specialize
        self.pointers: dict[int, Pointer] = {}
        self.scalars: dict[int, tuple[str, DType]] = {}
        self.sizes: dict[str, int] = {}
        self.hoisted: dict[str, str] = {}
        self.preloaded: dict[Operand, str] = {}
        self._dialect = dialect
        self._hoist = hoist
        self._owners: dict[Strides, str] | None = {} if shares_strides else None

    def dialect(self, lanes: int = 1) -> Dialect:
        return replace(self._dialect, lanes=lanes)

    def size(self, name: str, value: int) -> str:
        if self.specialize:
            return str(value)
        self.sizes[name] = value
        return name

    def load(self, operand: Operand, point: Point) -> str:
        name = self._pointer(operand.slot, "in", operand.dtype, is_written=False)
        return self.dialect(point.lanes).load(name, *self._address(name, operand.strides, point), operand.dtype)

    def store(self, operand: Operand, point: Point, register: str) -> list[str]:
        name = self._pointer(operand.slot, "out", operand.dtype, is_written=True)
        index, step = self._address(name, operand.strides, point)
        return self.dialect(point.lanes).store(name, index, step, operand.dtype, register)

    def index(self, operand: Operand, point: Point) -> str:
        """How many elements past its region's offset the element at `point` lies. The region becomes a parameter."""
        return self._address(
            self._pointer(operand.slot, "in", operand.dtype, is_written=False), operand.strides, point
        )[0]

    def address(self, operand: Operand, point: Point, *, is_written: bool = False) -> str:
        """A pointer to the element at `point`. It is to constant memory, unless the operand is written or stored."""
        name = self._pointer(operand.slot, "in", operand.dtype, is_written=is_written)
        return self._dialect.advance(name, self._address(name, operand.strides, point)[0])

    def pointer(self, slot: int, dtype: DType) -> str:
        """A pointer through which to read and write a region as `dtype`, whatever else the kernel takes it for."""
        name = self._pointer(slot, "out", dtype, is_written=True)
        return name if self.pointers[slot].dtype is dtype else self._dialect.reinterpret(name, dtype)

    def apply(self, primitive: str, dtype: DType, *args: str, lanes: int = 1) -> str:
        return expression(self.dialect(lanes), primitive, dtype, *args)

    def run(
        self, program: ScalarProgram, point: Point, *, accumulator: str = "", prefix: str = ""
    ) -> tuple[list[str], str]:
        """The program's statements at `point`, and its last register. `prefix` tells a kernel's programs apart.

        A program that holds a `Check` takes one lane, unless the dialect's `check` takes more.
        """
        lines, registers = self.statements(program, point, itertools.repeat(accumulator), prefix)
        return lines, registers[-1]

    def statements(
        self, program: ScalarProgram, point: Point, accumulators: Iterable[str], prefix: str
    ) -> tuple[list[str], list[str]]:
        """As `run`, with a value for each `Accumulator` in turn, and giving all the registers."""
        dialect, supplied = self.dialect(point.lanes), iter(accumulators)
        lines: list[str] = []
        registers: list[str] = []
        for number, instruction in enumerate(program.instructions):
            name = f"{prefix}{_label(instruction)}_{number}"
            match instruction:
                case Constant(dtype):
                    registers.append(dialect.literal(instruction.value, dtype))
                    continue
                case Store(operand, source):
                    lines += self.store(operand, point, registers[source])
                    registers.append(registers[source])
                    continue
                case Load(operand) if self._hoist and not any(operand.strides):
                    value = dialect.splat(self._read_once(operand), instruction.dtype)
                case Load(operand):
                    value = self.preloaded.get(operand) or self.load(operand, point)
                case Scalar(dtype, slot):
                    value = dialect.splat(self.scalars.setdefault(slot, (f"scalar{slot}", dtype))[0], dtype)
                case Index(strides):
                    value = dialect.ramp(*self._address(name, strides, point))
                case Accumulator():
                    value = next(supplied)
                case Apply(primitive, dtype, args):
                    given = program.instructions[args[-1]].dtype.arithmetic
                    if primitive == "cast":
                        value = dialect.convert(registers[args[0]], given, dtype)
                    else:
                        value = expression(dialect, primitive, given, *[registers[source] for source in args])
                case Check(holds, checked, code, slot):
                    fault_word = self._pointer(slot, "fault_word", int64, is_written=True)
                    lines += dialect.check(registers[holds], fault_word, registers[code], registers[checked])
                    value = dialect.select(registers[holds], registers[checked], dialect.literal(0, int64), int64)
            lines.append(dialect.declare(name, instruction.dtype.arithmetic, value))
            registers.append(name)
        return lines, registers

    def _read_once(self, operand: Operand) -> str:
        name = f"uniform{operand.slot}"
        value = self.load(replace(operand, strides=(0,)), Point(["0"]))
        self.hoisted[name] = self.dialect().declare(name, operand.dtype.arithmetic, value)
        return name

    def _pointer(self, slot: int, role: str, dtype: DType, *, is_written: bool) -> str:
        known = self.pointers.get(slot, Pointer("workspace" if slot == WORKSPACE else f"{role}{slot}", dtype, False))
        self.pointers[slot] = known._replace(is_written=known.is_written or is_written)
        return known.name

    def _address(self, owner: str, strides: Strides, point: Point) -> tuple[str, str]:
        """The index of the first lane's element, and the step between lanes."""
        along = point.axis % len(strides)
        owner = owner if self._owners is None else self._owners.setdefault(strides, owner)
        steps = [
            # Along the lanes, a broadcast or contiguous operand needs other code, not just another number.
            str(stride) if axis == along and stride in (0, 1) else self.size(f"{owner}_stride{axis}", stride)
            for axis, stride in enumerate(strides)
        ]
        terms = [
            coordinate if step == "1" else f"{coordinate} * {step}"
            for coordinate, step in zip(point.coordinates, steps, strict=True)
            if "0" not in (coordinate, step)
        ]
        return " + ".join(terms) or "0", steps[along]


def _label(instruction: Instruction) -> str:
    return instruction.primitive if isinstance(instruction, Apply) else type(instruction).__name__.lower()
