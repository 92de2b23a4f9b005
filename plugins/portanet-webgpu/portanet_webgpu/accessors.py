"""The functions through which a shader reads and writes its buffers, each of which is an array of 32-bit words.

A word holds four bytes or two halves. Neighbours that share one may be written at the same time, so such a store is an
atomic exclusive-or that changes only its own bits.
"""

from typing import NamedTuple

import portanet as pn
from portanet.engines.codegen import block
from portanet_webgpu.dialect import register_type


class Binding(NamedTuple):
    number: int
    is_written: bool
    is_atomic: bool

    @property
    def name(self) -> str:
        return f"buffer{self.number}"

    def declaration(self) -> str:
        access, word = "read_write" if self.is_written else "read", "atomic<u32>" if self.is_atomic else "u32"
        return f"@group(0) @binding({self.number}) var<storage, {access}> {self.name}: array<{word}>;"

    def read(self, word: str) -> str:
        return f"atomicLoad(&{self.name}[{word}])" if self.is_atomic else f"{self.name}[{word}]"

    def write(self, word: str, bits: str) -> str:
        return f"atomicStore(&{self.name}[{word}], {bits});" if self.is_atomic else f"{self.name}[{word}] = {bits};"


def loader(pointer: str, dtype: pn.DType, binding: Binding) -> list[str]:
    if dtype.itemsize == 8:
        bits = f"u64({binding.read('2 * at')}) | (u64({binding.read('2 * at + 1')}) << 32u)"
    else:
        bits = binding.read("at" if dtype.itemsize == 4 else _word(dtype))
    number = register_type(dtype)
    value = f"bitcast<{register_type(pn.uint32 if dtype.is_float and dtype.itemsize < 4 else dtype)}>({bits})"
    if dtype.itemsize < 4:
        value = f"extractBits({bits if dtype is pn.bool else value}, {_field(dtype)})"
        value = f"{value} != 0u" if dtype is pn.bool else f"from_{dtype}({value})" if dtype.is_float else value
    return block(f"fn load_{dtype}_from_{pointer}(index: i32) -> {number}", [_locate(pointer), f"return {value};"])


def storer(pointer: str, dtype: pn.DType, binding: Binding) -> list[str]:
    if dtype.itemsize == 8:
        halves = binding.write("2 * at", "u32(bits)"), binding.write("2 * at + 1", "u32(bits >> 32u)")
        lines = ["let bits = bitcast<u64>(value);", *halves]
    elif dtype.itemsize == 4:
        lines = [binding.write("at", "bitcast<u32>(value)")]
    else:
        bits = f"to_{dtype}(value)" if dtype.is_float else "u32(value)"
        lines = [
            f"let before = {binding.read(_word(dtype))};",
            f"atomicXor(&{binding.name}[{_word(dtype)}], before ^ insertBits(before, {bits}, {_field(dtype)}));",
        ]
    head = f"fn store_{dtype}_to_{pointer}(index: i32, value: {register_type(dtype)})"
    return block(head, [_locate(pointer), *lines])


def _locate(pointer: str) -> str:
    return f"let at = u32(arguments.{pointer}_offset + index);"


def _word(dtype: pn.DType) -> str:
    return f"at / {4 // dtype.itemsize}"


def _field(dtype: pn.DType) -> str:
    """The first bit of element `at` in its word, and its width."""
    return f"at % {4 // dtype.itemsize} * {8 * dtype.itemsize}, {8 * dtype.itemsize}"
