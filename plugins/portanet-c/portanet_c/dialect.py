"""C, as GCC and Clang take it. It names no header, because reading them would double the time that a kernel takes."""

import math
from dataclasses import dataclass
from typing import Any

import portanet as pn
from portanet.engines.codegen import ScalarDialect

_HALVES = (pn.float16, pn.bfloat16)
_NO_PAYLOAD = '""'


def storage_type(dtype: pn.DType) -> str:
    """`sources/prelude.h` names the types as portanet does."""
    return "uint16" if dtype in _HALVES else "uint8" if dtype is pn.bool else dtype.name


@dataclass(frozen=True)
class CDialect(ScalarDialect):
    """One value a register. The schedule writes loops that the compiler can turn into vectors."""

    def type(self, dtype: pn.DType) -> str:
        return "int32" if dtype is pn.bool else dtype.name

    def literal(self, value: Any, dtype: pn.DType) -> str:
        if not dtype.is_float:
            # Unsigned, since the lowest int64 has no literal: the cast wraps.
            return str(int(value)) if dtype is pn.bool else f"(({dtype}){int(value)}ull)"
        number = float(value)
        if math.isfinite(number):
            return f"(({dtype}){number!r})"
        sign = "-" if math.copysign(1, number) < 0 else ""
        return f"({sign}{self.call('nan', dtype, _NO_PAYLOAD) if math.isnan(number) else self.call('inf', dtype)})"

    def load(self, pointer: str, index: str, step: str, dtype: pn.DType) -> str:
        element = f"{pointer}[{index}]"
        if dtype in _HALVES:
            return f"from_{dtype}({element})"
        return f"({element} != 0)" if dtype is pn.bool else element

    def store(self, pointer: str, index: str, step: str, dtype: pn.DType, register: str) -> list[str]:
        return [f"{pointer}[{index}] = {f'to_{dtype}({register})' if dtype in _HALVES else register};"]

    def convert(self, value: str, source: pn.DType, target: pn.DType) -> str:
        if source is target:
            return value
        if target is pn.bool:
            return f"({value} != 0)"
        if target in _HALVES:
            return f"from_{target}(to_{target}({value}))"
        if source.is_float and target.is_integer:
            return self.saturate(value, source, target, f"({target})")
        return f"({target})({value})"

    def call(self, function: str, dtype: pn.DType, *args: str) -> str:
        return f"__builtin_{function}{'f' if dtype is pn.float32 else ''}({', '.join(args)})"

    def report_fault(self, fault_word: str, code: str, value: str) -> str:
        return f"report_fault({fault_word}, {code}, {value});"
