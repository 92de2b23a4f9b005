"""From a kernel's body to a kernel, and from kernels to a program."""

import hashlib
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from portanet.engines.block_formats import BLOCK_FORMATS, BlockFormat
from portanet.engines.codegen import KernelWriter, block, fill
from portanet.engines.opencl.common.decoders import decoding_statements
from portanet.engines.opencl.common.dialect import storage_type

_ENGINE = "portanet.engines.opencl"
# The templates that are filled once for each vector width, and the patterns that find which widths a program uses.
_HELPERS = {
    "whole_vectors": re.compile(r"\bv(?:load|store)(\d+)\b"),
    "half": re.compile(r"\b(?:from|to)_(?:half|bfloat)(\d*)\("),
    "exp": re.compile(r"\binline_(?:exp|erf|pow)(\d*)\("),
    "pow": re.compile(r"\binline_pow(\d*)\("),
    "threefry": re.compile(r"\bthreefry(\d*)\("),
}
_DECODER = re.compile(r"\bdecode_(\w+)_(\d+)\(")
_DEFINED_MACRO = re.compile(r"^ *#define (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class KernelSource:
    """A kernel and how to launch it. It takes a pointer and an offset for each region, then scalars, then sizes."""

    name: str
    text: str
    regions: tuple[int, ...]
    scalars: tuple[int, ...]
    sizes: tuple[int, ...]
    argument_types: tuple[Any, ...]
    global_size: tuple[int, int]
    group_size: int
    preludes: tuple[str, ...] = ()
    """Definitions that it needs, which a program holds once for all its kernels."""
    writes: tuple[bool, ...] = ()
    """For each of the `regions`, whether it is written."""

    def as_function(self, first_parameters: str) -> str:
        """The text as a function that another kernel can call."""
        return (
            f"__attribute__((noinline)) void {self.name}({first_parameters},{self.text.partition(f'{self.name}(')[2]}"
        )

    @property
    def argument_bytes(self) -> int:
        return 8 * len(self.argument_types)


@cache
def template(name: str) -> str:
    """The text of `gpu/kernels/matmul.cl` for the name `gpu/matmul`."""
    part, stem = name.split("/")
    return (files(_ENGINE) / part / "kernels" / f"{stem}.cl").read_text(encoding="utf-8")


@cache
def digest_of_gpu_schedule() -> str:
    """A hash of the GPU's kernels, the Python that fills them in, and the default tiles."""
    folders = [files(_ENGINE) / name for name in ("common", "common/kernels", "gpu", "gpu/kernels")]
    folders += [files("portanet.engines.codegen") / name for name in ("", "gpu")]
    texts = [each.read_bytes() for folder in folders for each in folder.iterdir() if each.is_file()]
    return hashlib.sha256(b"\0".join(sorted(texts))).hexdigest()


def constants(**values: int) -> list[str]:
    """The lines of an `enum`, which unlike macros ends with its kernel."""
    return [f"{name} = {int(value)}," for name, value in values.items()]


def finish_kernel(
    name: str,
    writer: KernelWriter,
    body: Sequence[str],
    *,
    groups: tuple[int, int],
    group_size: int,
    index_type: str,
    preludes: Sequence[str] = (),
    attributes: Sequence[str] = (),
) -> KernelSource:
    """Put the parameters that `writer` collected in front of `body`. The macros that it defines end with it."""
    pointers = writer.pointers.values()
    parameters = [
        *(
            f"__global {'' if is_written else 'const '}{storage_type(dtype)} *{pointer}, const long {pointer}_offset"
            for pointer, dtype, is_written in pointers
        ),
        *(f"const {storage_type(dtype)} {scalar}" for scalar, dtype in writer.scalars.values()),
        *(f"const long {size}_given" for size in writer.sizes),
    ]
    preamble = [
        f"typedef {index_type} index_t;",
        *(f"const index_t {size} = {size}_given;" for size in writer.sizes),
        *(f"{pointer.name} += {pointer.name}_offset;" for pointer in pointers),
        *writer.hoisted.values(),
    ]
    ending = [f"#undef {macro}" for macro in dict.fromkeys(_DEFINED_MACRO.findall("\n".join(body)))]
    definition = "\n".join(block("(\n    " + ",\n    ".join(parameters) + "\n)", [*preamble, "", *body, *ending]))
    attributes = [f"reqd_work_group_size({group_size}, 1, 1)", *attributes]
    if group_size == 1:  # or Intel's compiler spends half its time vectorising across work-items that never come
        attributes.append("vec_type_hint(float4)")
    name += "_" + hashlib.sha256(f"{attributes}{preludes}{definition}".encode()).hexdigest()[:10]
    text = f"__kernel __attribute__(({', '.join(attributes)}))\nvoid {name}{definition}\n"
    return KernelSource(
        name=name,
        text=sys.intern(text),  # one copy, however many sizes it serves
        regions=tuple(writer.pointers),
        scalars=tuple(writer.scalars),
        sizes=tuple(writer.sizes.values()),
        argument_types=(
            *(None, np.int64) * len(pointers),
            *(dtype.numpy for _, dtype in writer.scalars.values()),
            *(np.int64,) * len(writer.sizes),
        ),
        global_size=(groups[0] * group_size, groups[1]),
        group_size=group_size,
        preludes=tuple(preludes),
        writes=tuple(each.is_written for each in pointers),
    )


def program_text(kernels: Collection[KernelSource]) -> str:
    """The kernels, after the pragmas and helper functions that they use."""
    preludes = dict.fromkeys(prelude for kernel in kernels for prelude in kernel.preludes)
    text = "\n".join([*preludes, *(kernel.text for kernel in kernels)])
    if decoders := [_decoder(BLOCK_FORMATS[name], int(lanes)) for name, lanes in sorted(set(_DECODER.findall(text)))]:
        text = "\n".join([template("common/decode_common"), *decoders, text])
    parts = ["#pragma OPENCL FP_CONTRACT OFF\n"]  # a fused kernel must round as its separate ops do
    if "double" in re.sub("//.*", "", text):  # a comment's word must not ask for an extension
        parts.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n")
    if "PREFETCH(" in text or "STREAM(" in text:
        parts.append(template("common/prefetch"))
    if "report_fault(" in text:
        parts.append(template("common/fault"))
    for name, call in _HELPERS.items():
        parts += [fill(template(f"common/{name}"), n=lanes) for lanes in sorted(set(call.findall(text)))]
    return "\n".join([*parts, text])


def _decoder(format: BlockFormat, lanes: int) -> str:
    sizes = {"lanes": lanes, "n": lanes if lanes > 1 else "", "length": format.length, "size": format.size}
    return fill(template("common/decode"), format=format.name, statements=decoding_statements(format, lanes), **sizes)
