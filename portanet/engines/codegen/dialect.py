"""What differs between C-like languages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from portanet.dtypes import DType


@dataclass(frozen=True)
class Dialect(ABC):
    """Spells expressions on registers of `lanes` values each. Arguments and results are source text."""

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

    def saturate(self, value: str, source: DType, target: DType, truncate: str) -> str:
        """The `cast` of a float to an integer, from `truncate`, the language's own conversion.

        Compilers and drivers differ at NaN and at the limits, so that is given only values in range.
        """
        limits = target.limits
        lowest, too_high = (self.literal(limit, source) for limit in (limits.min, limits.max + 1))
        is_low, is_high = self.compare(value, "<", lowest, source), self.compare(value, ">=", too_high, source)
        is_inside = f"({self.compare(value, '>=', lowest, source)}) & ({self.compare(value, '<', too_high, source)})"
        result = f"{truncate}({self.select(is_inside, value, self.literal(0, source), source)})"
        result = self.select(is_low, self.literal(limits.min, target), result, target)
        return self.select(is_high, self.literal(limits.max, target), result, target)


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
