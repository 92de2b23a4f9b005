"""OpenCL C 1.2, with no extension but `cl_khr_fp64` where `double` is asked for."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from portanet.dtypes import DType, bfloat16, bool_, float16, float32, float64, int32, int64, integer_type, uint8, uint16
from portanet.engines.codegen import Dialect, block

_STORAGE_TYPES = {
    "bool": "uchar",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "uint64": "ulong",
    "float16": "half",
    "bfloat16": "ushort",
    "float32": "float",
    "float64": "double",
}
_SUFFIXES = {"int32": "", "uint32": "u", "int64": "L", "uint64": "UL"}


def storage_type(dtype: DType) -> str:
    return _STORAGE_TYPES[dtype.name]


@dataclass(frozen=True)
class OpenCLDialect(Dialect):
    """A `bool` register is an `int`. As in the language's own comparisons, true is 1 in a scalar and −1 in a vector."""

    inlines_exp: bool = False
    """Whether `kernels/exp.cl` and `pow.cl` stand in for the driver's functions."""
    streams: bool = False
    """Whether stores of vectors are non-temporal, which saves reading each line before it is written."""
    deinterleaves: bool = False
    """Whether every second word, as pooling and strided convolutions read, is picked out of two whole vectors."""
    tests_alignment: bool = False
    """Whether a vector moves in one wide access if its address, in global memory, allows. A GPU's `vloadN` may not.

    Otherwise it moves by elements, since an optimizer would merge the wide access with a `vloadN` and lose it.
    """
    is_aligned: bool = False
    """Whether the address of a vector that is loaded is known to pass that test."""
    orders_longs_unsigned: bool = False
    """Whether they are compared with their sign bits flipped. Mesa 22 misorders a widened `int` and a constant."""

    @property
    def _n(self) -> str:
        return str(self.lanes) if self.lanes > 1 else ""

    def type(self, dtype: DType) -> str:
        return ("int" if dtype is bool_ else storage_type(dtype)) + self._n

    def literal(self, value: Any, dtype: DType) -> str:
        if dtype is bool_:
            return self.splat(str(int(value)), dtype)
        text = _float_literal(float(value), dtype) if dtype.is_float else _integer_literal(int(value), dtype)
        if self.lanes == 1:
            return f"({text})" if text.startswith(("-", "(")) else text
        return self.splat(text, dtype)

    def splat(self, scalar: str, dtype: DType) -> str:
        if self.lanes == 1:
            return scalar
        return f"(({self.type(dtype)})({'-' if dtype is bool_ else ''}{scalar}))"

    def lane(self, register: str, lane: int, dtype: DType) -> str:
        return f"({register}.s{lane:x} & 1)" if dtype is bool_ else f"{register}.s{lane:x}"

    def ramp(self, start: str, step: str) -> str:
        if self.lanes == 1:
            return start
        return f"(long)({start}) + (long){step} * ({self.type(int64)})({', '.join(map(str, range(self.lanes)))})"

    def load(self, pointer: str, index: str, step: str, dtype: DType) -> str:
        if self.lanes > 1 and step != "1":
            return self._load_strided(pointer, index, step, dtype)
        if dtype is float16:
            if self.lanes == 1:
                return f"vload_half(0, {pointer} + {index})"
            return f"from_half{self._n}({self._load_vector(f'(__global const ushort *){pointer} + {index}', uint16)})"
        raw = self._load_vector(f"{pointer} + {index}", dtype) if self.lanes > 1 else f"{pointer}[{index}]"
        if dtype is bfloat16:
            return f"from_bfloat{self._n}({raw})"
        return self.convert(raw, uint8, bool_) if dtype is bool_ else raw

    def store(self, pointer: str, index: str, step: str, dtype: DType, register: str) -> list[str]:
        if self.lanes > 1 and step != "1":
            single = OpenCLDialect()
            places = [(f"{index} + {lane} * {step}", self.lane(register, lane, dtype)) for lane in range(self.lanes)]
            return [line for place, value in places for line in single.store(pointer, place, step, dtype, value)]
        if dtype is float16:
            if self.lanes == 1:
                return [f"vstore_half_rte({register}, 0, {pointer} + {index});"]
            register, pointer = f"to_half{self._n}({register})", f"(__global ushort *){pointer}"
        elif dtype is bfloat16:
            register = f"to_bfloat{self._n}({register})"
        elif dtype is bool_:
            register = f"convert_uchar{self._n}({register} & 1)"
        if self.lanes == 1:
            return [f"{pointer}[{index}] = {register};"]
        if self.streams and dtype.itemsize >= 4:
            return [f"STREAM({self.type(dtype)}, vstore{self._n}, {register}, {pointer} + {index});"]
        if self.tests_alignment:
            return self._store_vector(f"{pointer} + {index}", uint16 if dtype is float16 else dtype, register)
        return [f"vstore{self._n}({register}, 0, {pointer} + {index});"]

    def vector_of(self, elements: list[str], dtype: DType) -> str:
        return f"{'-' if dtype is bool_ else ''}({self.type(dtype.arithmetic)})({', '.join(elements)})"

    def _load_strided(self, pointer: str, index: str, step: str, dtype: DType) -> str:
        single, vector = OpenCLDialect(), self.type(dtype.arithmetic)
        if step == "0":
            return self.splat(f"({single.load(pointer, index, step, dtype)})", dtype.arithmetic)
        each = [single.load(pointer, f"{index} + {lane} * {step}", step, dtype) for lane in range(self.lanes)]
        singly = self.vector_of(each, dtype)
        if not self.deinterleaves or dtype.itemsize != 4 or (step.isdigit() and step != "2"):
            return singly
        # The two overlap by one element, so that nothing past the last lane's is read.
        first, second = (self._load_vector(f"{pointer} + {index} + {at}", dtype) for at in (0, self.lanes - 1))
        return f"({step} == 2 ? ({vector})({first}.even, {second}.odd) : {singly})"

    def _load_vector(self, address: str, dtype: DType) -> str:
        if not self.tests_alignment:
            return f"vload{self._n}(0, {address})"
        vector = storage_type(dtype) + self._n
        elements = ", ".join(f"({address})[{lane}]" for lane in range(self.lanes))
        whole = f"*(__global const {vector} *)({address})"
        tested = f"((size_t)({address}) % sizeof({vector}) ? ({vector})({elements}) : {whole})"
        return whole if self.is_aligned else tested

    def _store_vector(self, address: str, dtype: DType, register: str) -> list[str]:
        vector = storage_type(dtype) + self._n
        elements = ", ".join(f"place[{lane}] = stored.s{lane:x}" for lane in range(self.lanes))
        return block(
            "",
            [
                f"const {vector} stored = {register};",
                f"__global {storage_type(dtype)} *place = {address};",
                f"if ((size_t)place % sizeof({vector})) {elements};",
                f"else *(__global {vector} *)place = stored;",
            ],
        )

    def convert(self, value: str, source: DType, target: DType) -> str:
        if source is target:
            return value
        if target is bool_:
            return self.compare(value, "!=", self.literal(0, source), source)
        if source is bool_:
            return self.convert(f"{value} & 1", int32, target.arithmetic) if target is not int32 else f"({value} & 1)"
        if target in (float16, bfloat16):
            narrow = ("half" if target is float16 else "bfloat") + self._n
            return f"from_{narrow}(to_{narrow}({self.convert(value, source, float32)}))"
        if source.is_float and target.is_integer:
            return self.saturate(value, source, target, f"convert_{self.type(target)}")
        return f"convert_{self.type(target)}({value})"

    def compare(self, left: str, operator: str, right: str, dtype: DType) -> str:
        if self.orders_longs_unsigned and dtype is int64 and operator not in ("==", "!="):
            left, right = (f"(as_ulong{self._n}({each}) ^ 1UL << 63)" for each in (left, right))
        comparison = f"{left} {operator} {right}"
        return comparison if self.lanes == 1 or dtype.itemsize == 4 else f"convert_int{self._n}({comparison})"

    def select(self, condition: str, chosen: str, otherwise: str, dtype: DType) -> str:
        is_byte = dtype.is_integer and dtype.itemsize == 1  # on which `?:` with a constant crashes Mesa's llvmpipe
        if self.lanes == 1 and not is_byte:
            return f"(({condition}) ? {chosen} : {otherwise})"
        mask = int32 if dtype is bool_ else integer_type(dtype.itemsize, signed=True)
        if dtype.itemsize == 8:  # of such vectors, Mesa's `select` always takes the first
            return f"bitselect({otherwise}, {chosen}, as_{self.type(dtype)}({self.convert(condition, int32, mask)}))"
        return f"select({otherwise}, {chosen}, {self.convert(condition, int32, mask)})"

    def call(self, function: str, dtype: DType, *args: str) -> str:
        if dtype is float64 and self.lanes > 4:  # with AVX-512, PoCL's `pow` and `fmod` mix up lanes, or never return
            half = OpenCLDialect(self.lanes // 2)
            low, high = (half.call(function, dtype, *[f"({arg}).{part}" for arg in args]) for part in ("lo", "hi"))
            return f"({self.type(dtype)})({low}, {high})"
        if self.inlines_exp and function in ("exp", "erf", "pow") and dtype is float32:
            return f"inline_{function}{self._n}({', '.join(args)})"
        whole = f"{function}({', '.join(args)})"
        if function == "tanh":  # PoCL's stops one unit short of ±1, which would leave a gradient that is never 0
            one, far = (self.literal(each, dtype) for each in (1, 10 if dtype is float32 else 20))
            return f"fabs({args[0]}) > {far} ? copysign({one}, {args[0]}) : {whole}"
        if function not in ("sin", "cos", "tan") or self.lanes == 1 or dtype is not float32:
            return whole
        # One huge angle in a vector makes PoCL reduce all its lanes in a way that spoils the small ones.
        each = ", ".join(f"{function}({self.lane(args[0], lane, dtype)})" for lane in range(self.lanes))
        return f"all(fabs({args[0]}) < 0x1p23f) ? {whole} : ({self.type(dtype)})({each})"

    def tail_loop(self, loop: list[str]) -> list[str]:
        """PoCL would vectorise it, which takes time to compile, and tests for overlap at the end of every row."""
        return ["#pragma clang loop vectorize(disable) unroll(disable)", *loop]

    def reinterpret(self, pointer: str, dtype: DType) -> str:
        return f"((__global {storage_type(dtype)} *){pointer})"

    def check(self, holds: str, fault_word: str, code: str, value: str) -> list[str]:
        if self.lanes == 1:
            return super().check(holds, fault_word, code, value)
        lines = []
        for lane in range(self.lanes):
            report = self.report_fault(fault_word, self.lane(code, lane, int32), self.lane(value, lane, int64))
            lines.append(f"if (!{self.lane(holds, lane, bool_)}) {report}")
        return self.branch(f"!all({holds})", lines)

    def report_fault(self, fault_word: str, code: str, value: str) -> str:
        return f"report_fault({fault_word}, {code}, {value});"


def _float_literal(value: float, dtype: DType) -> str:
    if math.isfinite(value):
        return f"{np.float32(value)!s}f" if dtype is float32 else repr(value)
    text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return text if dtype is float32 else f"(double){text}"


def _integer_literal(value: int, dtype: DType) -> str:
    if dtype.itemsize < 4:
        return f"({storage_type(dtype)}){value}"
    suffix = _SUFFIXES[dtype.name]
    if value < 0 and value == dtype.limits.min:  # its magnitude does not fit the type
        return f"{value + 1}{suffix} - 1"
    return f"{value}{suffix}"
