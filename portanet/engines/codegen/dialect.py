"""What differs between languages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from portanet.dtypes import DType, bool_
from portanet.engines.codegen.text import block


@dataclass(frozen=True)
class Dialect(ABC):
    """Spells statements, and expressions on registers of `lanes` values each. Arguments and results are source text.

    What is not abstract is spelt as in C. An *index* is a signed integer that counts or addresses, of the type
    `index_t`. Outside a dialect, the kit writes only names, and infix arithmetic and comparisons of indices.
    """

    lanes: int = 1

    @abstractmethod
    def type(self, dtype: DType) -> str:
        """The type of a register."""

    @abstractmethod
    def literal(self, value: Any, dtype: DType) -> str:
        """Exactly `value`, in every lane."""

    @abstractmethod
    def splat(self, scalar: str, dtype: DType) -> str:
        """A one-lane register's value in every lane."""

    @abstractmethod
    def lane(self, register: str, lane: int, dtype: DType) -> str:
        """One lane of a register, as a one-lane register."""

    @abstractmethod
    def ramp(self, start: str, step: str) -> str:
        """The `int64` values `start + lane * step`."""

    @abstractmethod
    def load(self, pointer: str, index: str, step: str, dtype: DType) -> str:
        """The elements `pointer[index + lane * step]`, widened to their arithmetic type."""

    @abstractmethod
    def store(self, pointer: str, index: str, step: str, dtype: DType, register: str) -> list[str]:
        """Statements that write a register where `load` would read it."""

    @abstractmethod
    def convert(self, value: str, source: DType, target: DType) -> str:
        """The `cast` primitive."""

    @abstractmethod
    def compare(self, left: str, operator: str, right: str, dtype: DType) -> str:
        """A comparison of two `dtype` registers, as a `bool` register."""

    @abstractmethod
    def select(self, condition: str, chosen: str, otherwise: str, dtype: DType) -> str:
        """`chosen` where the `bool` register `condition` holds."""

    @abstractmethod
    def call(self, function: str, dtype: DType, *args: str) -> str:
        """A function of C's math library, by its name for `double`."""

    @abstractmethod
    def report_fault(self, fault_word: str, code: str, value: str) -> str:
        """A statement that records a fault, unless one is recorded."""

    def check(self, holds: str, fault_word: str, code: str, value: str) -> list[str]:
        """Statements that report a fault unless `holds`. These are for one lane."""
        return self.branch(self.negate("!", holds, bool_), [self.report_fault(fault_word, code, value)])

    def operate(self, left: str, operator: str, right: str, dtype: DType) -> str:
        """One of C's `+ - * / & | ^ << >>` on two `dtype` registers."""
        return f"{left} {operator} {right}"

    def negate(self, operator: str, value: str, dtype: DType) -> str:
        """C's `-` of a float, `~` of an integer, or `!` of a `bool`."""
        return f"{operator}{value}"

    def saturate(self, value: str, source: DType, target: DType, truncate: str) -> str:
        """The `cast` of a float to an integer, from `truncate`, the language's own conversion.

        Compilers and drivers differ at NaN and at the limits, so that is given only values in range.
        """
        limits = target.limits
        lowest, too_high = (self.literal(limit, source) for limit in (limits.min, limits.max + 1))
        is_low, is_high = self.compare(value, "<", lowest, source), self.compare(value, ">=", too_high, source)
        above, below = self.compare(value, ">=", lowest, source), self.compare(value, "<", too_high, source)
        is_inside = self.operate(f"({above})", "&", f"({below})", bool_)
        result = f"{truncate}({self.select(is_inside, value, self.literal(0, source), source)})"
        result = self.select(is_low, self.literal(limits.min, target), result, target)
        return self.select(is_high, self.literal(limits.max, target), result, target)

    # Indices and pointers

    def to_index(self, integer: str) -> str:
        """A one-lane integer register as an index."""
        return f"(index_t)({integer})"

    def choose(self, condition: str, chosen: str, otherwise: str) -> str:
        """One of two indices."""
        return f"({condition} ? {chosen} : {otherwise})"

    def least(self, first: str, second: str) -> str:
        """The lesser of two indices."""
        return self.choose(f"{first} < {second}", first, second)

    def both(self, first: str, second: str) -> str:
        """Of two conditions. The second is evaluated only if the first holds."""
        return f"{first} && {second}"

    def either(self, first: str, second: str) -> str:
        """Of two conditions. The second is evaluated only if the first fails."""
        return f"{first} || {second}"

    def element(self, array: str, index: str) -> str:
        """Of an array of registers, or one in local memory, to read or to assign."""
        return f"{array}[{index}]"

    def advance(self, pointer: str, index: str) -> str:
        """The pointer to `pointer[index]`."""
        return f"{pointer} + {index}"

    def reinterpret(self, pointer: str, dtype: DType) -> str:
        """A pointer to the same place, for numbers of 32 or 64 bits."""
        return f"(({self.type(dtype)} *){pointer})"

    # Statements

    def declare(self, name: str, dtype: DType, value: str, *, varies: bool = False) -> str:
        """A register. It may be assigned again only if it `varies`."""
        return f"{'' if varies else 'const '}{self.type(dtype)} {name} = {value};"

    def declare_index(self, name: str, value: str, *, varies: bool = False) -> str:
        return f"{'' if varies else 'const '}index_t {name} = {value};"

    def declare_array(self, name: str, dtype: DType, length: int) -> str:
        """Registers with no value yet."""
        return f"{self.type(dtype)} {name}[{length}];"

    def assign(self, variable: str, value: str) -> str:
        return f"{variable} = {value};"

    def scope(self, body: Sequence[str]) -> list[str]:
        """The statements, whose names end with them."""
        return block("", body)

    def branch(self, condition: str, body: Sequence[str], otherwise: Sequence[str] = ()) -> list[str]:
        return block(f"if ({condition})", body) + (block("else", otherwise) if otherwise else [])

    def repeat(self, condition: str, body: Sequence[str]) -> list[str]:
        """`body`, while the condition holds."""
        return block(f"while ({condition})", body)

    def loop(
        self, counter: str, start: str | None, condition: str, step: str, body: Sequence[str], *, unroll: int = 1
    ) -> list[str]:
        """`repeat`, adding `step` to an index after each turn. A `start` declares that index. `unroll` is a hint."""
        first = ";" if start is None else self.declare_index(counter, start, varies=True)
        hint = [f"#pragma unroll {unroll}"] if unroll > 1 else []
        return hint + block(f"for ({first} {condition}; {counter} += {step})", body)

    def tail_loop(self, loop: list[str]) -> list[str]:
        """`loop` as one that takes what is left over from whole vectors, and so has few turns."""
        return loop

    def unrolled(self, counter: str, count: int, body: Sequence[str]) -> list[str]:
        """`body` for each `counter` from 0 to `count` − 1, which the compiler must see as a constant."""
        return ["#pragma unroll", *self.loop(counter, "0", f"{counter} < {count}", "1", body)]


@dataclass(frozen=True)
class ScalarDialect(Dialect):
    """The start of a dialect with no vector types, whose schedule asks for one lane at a time."""

    def splat(self, scalar: str, dtype: DType) -> str:
        return scalar

    def lane(self, register: str, lane: int, dtype: DType) -> str:
        return register

    def ramp(self, start: str, step: str) -> str:
        return start

    def compare(self, left: str, operator: str, right: str, dtype: DType) -> str:
        return f"{left} {operator} {right}"

    def select(self, condition: str, chosen: str, otherwise: str, dtype: DType) -> str:
        return f"(({condition}) ? {chosen} : {otherwise})"
