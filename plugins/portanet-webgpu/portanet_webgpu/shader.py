"""From a kernel's statements to a WGSL module, and the arguments that it takes."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import portanet as pn
from portanet.engines import KernelSpec, Operand
from portanet.engines.codegen import KernelWriter, Point, fill, fits_32_bits
from portanet_webgpu import library
from portanet_webgpu.accessors import Binding, loader, storer
from portanet_webgpu.dialect import WgslDialect, register_type
from portanet_webgpu.quantized import Blocks

_ACCESS = re.compile(r"\b(load|store)_([a-z0-9]+)_(?:from|to)_(\w+)\(")
_FAULT = re.compile(r"\breport_fault_to_(\w+)\(")
_STRUCT_CODES = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}


class ShaderWriter(KernelWriter):
    """Its sizes are read straight from the arguments, so that any function of the module can use them."""

    def __init__(self, spec: KernelSpec, blocks: Blocks | None) -> None:
        super().__init__(WgslDialect(), specialize=spec.specialize, hoist=False)
        self.blocks = blocks

    def load(self, operand: Operand, point: Point) -> str:
        is_quantized = self.blocks and operand.slot == self.blocks.slot
        return f"decode({self.index(operand, point)})" if is_quantized else super().load(operand, point)

    def size(self, name: str, value: int) -> str:
        text = super().size(name, value)
        return text if self.specialize else f"arguments.{text}"


class Code(NamedTuple):
    """A module less its bindings, which depend on which of a launch's regions share a buffer."""

    text: str
    pointers: tuple[str, ...]

    def bound(self, numbers: Sequence[int]) -> tuple[str, list[Binding]]:
        """The module and its bindings, if each pointer uses the binding of that number. They count from 1."""
        number_of = dict(zip(self.pointers, numbers, strict=True))
        found = dict.fromkeys(_ACCESS.findall(self.text))
        accesses = [(verb, getattr(pn, dtype), pointer) for verb, dtype, pointer in found]
        faults = set(_FAULT.findall(self.text))
        stores = [(number_of[pointer], dtype) for verb, dtype, pointer in accesses if verb == "store"]
        atomic = {number for number, dtype in stores if dtype.itemsize < 4} | {number_of[each] for each in faults}
        written = atomic | {number for number, _ in stores}
        bindings = {number: Binding(number, number in written, number in atomic) for number in sorted(set(numbers))}
        lines = [each.declaration() for each in bindings.values()]
        for verb, dtype, pointer in accesses:
            lines += (loader if verb == "load" else storer)(pointer, dtype, bindings[number_of[pointer]])
        lines += [
            fill(library.template("fault"), pointer=each, buffer=bindings[number_of[each]].name) for each in faults
        ]
        text = "\n".join([*lines, self.text])
        return "\n".join([*library.used_by(text), text]), list(bindings.values())


@dataclass(frozen=True)
class Shader:
    """A kernel and how to launch it. Its `arguments` are a zero, the `sizes`, each region's offset, and the scalars."""

    code: Code
    groups: int
    regions: tuple[int, ...]
    scalars: tuple[int, ...]
    sizes: tuple[int, ...]
    arguments: struct.Struct


def shader(
    spec: KernelSpec,
    writer: KernelWriter,
    body: Sequence[str],
    *,
    groups: tuple[int, int],
    group_size: int,
    declarations: Sequence[str] = (),
) -> Shader:
    """`body` as an entry point, with the indices that a `Draft` expects, after the module's own `declarations`."""
    if isinstance(writer, ShaderWriter) and writer.blocks and writer.blocks.slot in writer.pointers:
        declarations = [*declarations, *writer.blocks.decoder(writer)]
    index = "i32" if fits_32_bits(spec) else "i64"
    sizes = {**writer.sizes, "groups_across": groups[0], "groups_down": groups[1]}
    members = {
        "zero": "u32",
        **dict.fromkeys(sizes, index),
        **{f"{each.name}_offset": "i32" for each in writer.pointers.values()},
        **{name: "u32" if dtype is pn.bool else register_type(dtype) for name, dtype in writer.scalars.values()},
    }
    text = fill(
        library.template("kernel"),
        index=index,
        members=[f"{name}: {kind}," for name, kind in members.items()],
        declarations=list(declarations),
        group_size=group_size,
        name=spec.name,
        scalars=[f"let {name} = {register_type(dtype)}(arguments.{name});" for name, dtype in writer.scalars.values()],
        body=list(body),
    )
    return Shader(
        Code(text, tuple(each.name for each in writer.pointers.values())),
        groups=groups[0] * groups[1],
        regions=tuple(writer.pointers),
        scalars=tuple(writer.scalars),
        sizes=tuple(sizes.values()),
        arguments=struct.Struct("".join(_STRUCT_CODES[kind] for kind in members.values())),  # aligned as WGSL's are
    )
