"""WGSL, with wgpu's 64-bit types. The functions that it calls are in `shaders/`, or are `accessors`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import portanet as pn
from portanet.engines.codegen import ScalarDialect

_HALVES = pn.float16, pn.bfloat16


def register_type(dtype: pn.DType) -> str:
    """Narrow integers are held in 32 bits, extended as their signedness says."""
    return "bool" if dtype is pn.bool else f"{dtype.kind[0]}{max(8 * dtype.itemsize, 32)}"


@dataclass(frozen=True)
class WgslDialect(ScalarDialect):
    """A compiler may take it that no float is NaN or infinite, and may regroup and fuse arithmetic. So each float
    operation's left operand and result go through `opaque`, which `shaders/floats.wgsl` explains.
    """

    def type(self, dtype: pn.DType) -> str:
        return register_type(dtype)

    def literal(self, value: Any, dtype: pn.DType) -> str:
        """A number is a function's result, since an overflow or a NaN in a constant expression would not compile."""
        if dtype is pn.bool:
            return "true" if value else "false"
        if not dtype.is_float:
            return f"{self.type(dtype)}_number({int(value) % (1 << 8 * max(dtype.itemsize, 4)):#x}{_suffix(dtype)})"
        bits = int(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}"))
        return f"{self.type(dtype)}_from_bits({bits:#x}{_suffix(dtype)} /* {float(value):.7g} */)"

    def ramp(self, start: str, step: str) -> str:
        return f"i64({start}) + i64(arguments.zero)"  # as `shaders/bits.wgsl` widens

    def load(self, pointer: str, index: str, step: str, dtype: pn.DType) -> str:
        return f"load_{dtype}_from_{pointer}(i32({index}))"

    def store(self, pointer: str, index: str, step: str, dtype: pn.DType, register: str) -> list[str]:
        return [f"store_{dtype}_to_{pointer}(i32({index}), {register});"]

    def convert(self, value: str, source: pn.DType, target: pn.DType) -> str:
        if source is target:
            return value
        if target is pn.bool:
            return f"({self.compare(value, '!=', self.literal(0, source), source)})"
        if target in _HALVES:
            return f"from_{target}(to_{target}({self.convert(value, source, pn.float32)}))"
        if source.is_float and target.is_integer:
            return self.saturate(value, source, target, self.type(target))
        if source is pn.bool:  # wgpu converts those only to 32 bits
            value = f"u32({value})"
        if target.is_integer and source.itemsize < target.itemsize == 8:
            value = f"{register_type(pn.int32 if source.kind == 'int' else pn.uint32)}_widened({value})"
        converted = f"{self.type(target)}({self._opaque(value, source)})"
        return f"extractBits({converted}, 0u, {8 * target.itemsize}u)" if target.itemsize < 4 else converted

    def compare(self, left: str, operator: str, right: str, dtype: pn.DType) -> str:
        if operator == "!=":  # which is false of a NaN on Vulkan
            return f"!({self.compare(left, '==', right, dtype)})"
        return f"({self._opaque(left, dtype)} {operator} {right})"

    def select(self, condition: str, chosen: str, otherwise: str, dtype: pn.DType) -> str:
        return f"select({otherwise}, {chosen}, {condition})"

    def operate(self, left: str, operator: str, right: str, dtype: pn.DType) -> str:
        if operator in ("<<", ">>"):
            right = f"u32({right})"
        if dtype is pn.bool and operator == "^":
            operator = "!="
        if dtype.is_float and operator == "/":
            return self._opaque(self.call("divide", dtype, self._opaque(left, dtype), right), dtype)
        return self._opaque(f"({self._opaque(left, dtype)} {operator} {right})", dtype)

    def negate(self, operator: str, value: str, dtype: pn.DType) -> str:
        if dtype.is_float:
            return self.call("negative", dtype, value)
        if dtype.kind == "uint":  # the bits above a narrow one stay clear
            return self.operate(value, "^", self.literal(dtype.limits.max, dtype), dtype)
        return f"{operator}{value}"

    def call(self, function: str, dtype: pn.DType, *args: str) -> str:
        return f"{self.type(dtype)}_{function}({', '.join(args)})"

    def report_fault(self, fault_word: str, code: str, value: str) -> str:
        return f"report_fault_to_{fault_word}(u32({code}), {value});"

    def to_index(self, integer: str) -> str:
        return f"index_t({integer})"

    def choose(self, condition: str, chosen: str, otherwise: str) -> str:
        return f"select(index_t({otherwise}), index_t({chosen}), {condition})"

    def element(self, array: str, index: str) -> str:
        return f"{array}[i32({index})]"

    def reinterpret(self, pointer: str, dtype: pn.DType) -> str:
        return pointer  # each load and store names its dtype

    def declare(self, name: str, dtype: pn.DType, value: str, *, varies: bool = False) -> str:
        return f"{'var' if varies else 'let'} {name}: {self.type(dtype)} = {value};"

    def declare_index(self, name: str, value: str, *, varies: bool = False) -> str:
        return f"{'var' if varies else 'let'} {name}: index_t = {value};"

    def declare_array(self, name: str, dtype: pn.DType, length: int) -> str:
        return f"var {name}: array<{self.type(dtype)}, {length}>;"

    def loop(
        self, counter: str, start: str | None, condition: str, step: str, body: Sequence[str], *, unroll: int = 1
    ) -> list[str]:
        return super().loop(counter, start, condition, step, body)  # WGSL has no hint

    def unrolled(self, counter: str, count: int, body: Sequence[str]) -> list[str]:
        """Written out, since wgpu adds a guard to every loop that keeps drivers from unrolling it."""
        return [line for turn in range(count) for line in self.scope([f"const {counter} = {turn};", *body])]

    def _opaque(self, value: str, dtype: pn.DType) -> str:
        return self.call("opaque", dtype, value) if dtype.is_float else value


def _suffix(dtype: pn.DType) -> str:
    return "lu" if dtype.itemsize == 8 else "u"
