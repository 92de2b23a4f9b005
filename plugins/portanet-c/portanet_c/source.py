"""From a kernel's body to a C function, and how to call it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import portanet as pn
from portanet.engines.codegen import KernelWriter, block
from portanet_c.dialect import storage_type


@dataclass(frozen=True)
class Source:
    """A function `name(arguments, begin, end, thread)`, which does the items from `begin` to `end` of its work.

    `arguments` is a struct of 8-byte members: the sizes, the multiplier if any, the pointers, then the scalars.
    """

    name: str
    text: str
    items: int
    share: int
    """How many items a thread takes at a time."""
    sizes: tuple[int, ...]
    multiplies: pn.DType | None
    """The dtype whose `multiply.c` the function calls."""
    regions: tuple[tuple[int, int], ...]
    """Each pointer's slot, and the bytes in one of its elements."""
    scalars: tuple[tuple[int, pn.DType], ...]


@cache
def template(name: str) -> str:
    return (files(__package__) / "sources" / name).read_text(encoding="utf-8")


def function(
    name: str, writer: KernelWriter, body: Sequence[str], *, items: int, share: int, multiplies: pn.DType | None = None
) -> Source:
    """Put the arguments that `writer` collected in front of `body`."""
    members = [
        *(("index_t ", size) for size in writer.sizes),
        *([("multiplier *", "multiply")] if multiplies else []),
        *(
            (f"{'' if is_written else 'const '}{storage_type(dtype)} *", pointer)
            for pointer, dtype, is_written in writer.pointers.values()
        ),
        *((f"{passed_as(dtype)} ", scalar) for scalar, dtype in writer.scalars.values()),
    ]
    types = {scalar: f"{writer.dialect().type(dtype)} " for scalar, dtype in writer.scalars.values()}
    layout = block("const struct", [f"{kind}{member};" for kind, member in members])
    layout[-1] += " *const given = arguments;"
    copies = [f"{types.get(member, kind)}const {member} = given->{member};" for kind, member in members]
    head = "(const void *arguments, index_t begin, index_t end, index_t thread)"
    definition = "\n".join(block(head, [*layout, *copies, *writer.hoisted.values(), "", *body]))
    name += "_" + hashlib.sha256(definition.encode()).hexdigest()[:16]
    return Source(
        name=name,
        text=f"void {name}{definition}\n",
        items=items,
        share=share,
        sizes=tuple(writer.sizes.values()),
        multiplies=multiplies,
        regions=tuple((slot, pointer.dtype.itemsize) for slot, pointer in writer.pointers.items()),
        scalars=tuple((slot, dtype) for slot, (_, dtype) in writer.scalars.items()),
    )


def passed_as(dtype: pn.DType) -> pn.DType:
    """The 8-byte type that holds a scalar exactly."""
    return pn.float64 if dtype.is_float else pn.uint64 if dtype is pn.uint64 else pn.int64
