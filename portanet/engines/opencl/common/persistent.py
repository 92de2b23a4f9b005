"""Writes `kernels/persistent.cl`, which explains itself, and the table of steps that it runs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portanet.dtypes import as_dtype
from portanet.engines.codegen import block, fill
from portanet.engines.opencl.common.dialect import storage_type
from portanet.engines.opencl.common.source import KernelSource, constants, template

BUFFERS = 120  # with the table, they fit the 1,024 bytes of arguments that every device takes

# The table's head, in words. Each counter has a cache line to itself.
_HEAD = {"TICKETS": 0, "THREADS": 1, "NEXT": 16, "DONE": 32, "DEPARTED": 48, "FIRST_STEP": 64}
_STEP = ["LENGTH", "KERNEL", "BEGIN", "END", "READY_AT", "WIDTH", "ARGUMENTS"]
_PATIENCE = 1 << 15  # turns of the waiting loop: up to a millisecond
_IDS = [f"#undef get_{kind}_id\n#define get_{kind}_id(axis) ((axis) ? item_y : item_x)" for kind in ("global", "group")]


class Step(NamedTuple):
    """A launch, with its operands as a `Call` numbers them."""

    source: KernelSource
    regions: list[tuple[int, int]]
    scalars: list[int]


def can_be_a_step(source: KernelSource) -> bool:
    """Only a kernel can declare local memory."""
    return source.group_size == 1 and "__local" not in source.text


def persistent_kernel(sources: Sequence[KernelSource]) -> KernelSource:
    """The kernel that can run steps of these. Their order gives them their numbers."""
    names = [f"buffer{number}" for number in range(BUFFERS)]
    body = fill(
        template("common/persistent"),
        constants=constants(**_HEAD, **{name: at for at, name in enumerate(_STEP)}, PATIENCE=_PATIENCE),
        buffers=", ".join(names),
        cases=[f"case {number}: {_call(source)}; break;" for number, source in enumerate(sources)],
    )
    name = "persistent_" + hashlib.sha256(" ".join(each.name for each in sources).encode()).hexdigest()[:10]
    parameters = ", ".join(["__global long *table", *(f"__global uchar *{each}" for each in names)])
    head = f"__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float4)))\nvoid {name}({parameters})"
    functions = [each.as_function("const size_t item_x, const size_t item_y") for each in sources]
    text = "\n".join([*_IDS, *functions, *block(head, body.splitlines())])
    preludes = tuple(prelude for each in sources for prelude in each.preludes)
    return KernelSource(name, text, (), (), (), (None,) * (1 + BUFFERS), (1, 1), 1, preludes)


def _call(source: KernelSource) -> str:
    def argument(at: int, kind: Any) -> str:
        if kind is None:
            return f"buffers[given[{at}]]"
        return f"given[{at}]" if kind is np.int64 else f"*(__global const {storage_type(as_dtype(kind))} *)&given[{at}]"

    arguments = [argument(at, kind) for at, kind in enumerate(source.argument_types)]
    return f"{source.name}(x, y, {', '.join(arguments)})"


@dataclass
class Table:
    """The words of a launch's table, and where those go that may change from one launch to the next."""

    words: NDArray[np.int64]
    buffers: list[int]
    """The numbers, among the sequence's, of those that the kernel is given."""
    offset_places: list[int]
    offset_buffers: list[int]
    scalar_places: list[int]
    scalars: list[int]

    @classmethod
    def of(cls, steps: Sequence[Step], kernel_numbers: dict[str, int], threads: int) -> "Table":
        words, slots = [0] * _HEAD["FIRST_STEP"], dict[int, int]()
        table = cls(np.zeros(0, np.int64), [], [], [], [], [])
        tickets = ready_at = 0
        touched, written = set[int](), set[int]()  # in this phase
        for source, regions, scalars in steps:
            touches = {buffer for buffer, _ in regions}
            writes = {buffer for (buffer, _), is_written in zip(regions, source.writes, strict=True) if is_written}
            if touches & written or writes & touched:
                ready_at, touched, written = tickets, set(), set()
            touched, written, count = touched | touches, written | writes, prod(source.global_size)
            length = len(_STEP) - 1 + len(source.argument_types)
            words += [length, kernel_numbers[source.name], tickets, tickets + count, ready_at, source.global_size[0]]
            for buffer, offset in regions:
                words += [slots.setdefault(buffer, len(slots)), offset]
                table.offset_places.append(len(words) - 1)
                table.offset_buffers.append(buffer)
            table.scalar_places += range(len(words), len(words) + len(scalars))
            table.scalars += scalars
            words += [0] * len(scalars) + list(source.sizes)
            tickets += count
        words[_HEAD["TICKETS"]], words[_HEAD["THREADS"]] = tickets, threads
        table.words, table.buffers = np.array(words, np.int64), list(slots)
        return table

    def filled(self, offsets: Sequence[int], scalars: Sequence[np.generic]) -> NDArray[np.int64]:
        words = self.words.copy()
        words[self.offset_places] += [offsets[buffer] for buffer in self.offset_buffers]
        bits = b"".join(scalars[number].tobytes().ljust(8, b"\0") for number in self.scalars)
        words[self.scalar_places] = np.frombuffer(bits, np.int64)
        return words
