"""Loops over shapes. They declare variables of type `index_t`, which the kernel defines as a signed integer."""

from collections.abc import Callable

from portanet.engines.codegen.text import block
from portanet.engines.codegen.writer import KernelWriter
from portanet.layout import Shape


def unravel(writer: KernelWriter, flat: str, shape: Shape, name: str) -> tuple[list[str], list[str]]:
    """Statements that turn the row-major position `flat` into coordinates `name0, name1, ...`, and those names."""
    lines = []
    for axis in reversed(range(1, len(shape))):
        length = writer.size(f"{name}{axis}_count", shape[axis])
        lines.append(f"const index_t {name}{axis} = {flat} % {length};")
        flat = f"{flat} / {length}"
    lines += [f"const index_t {name}0 = {flat};"] if shape else []
    return lines[::-1], [f"{name}{axis}" for axis in range(len(shape))]


def walk(
    writer: KernelWriter,
    shape: Shape,
    span: tuple[str, str],
    name: str,
    lanes: int,
    body: Callable[[list[str], int], list[str]],
) -> list[str]:
    """Run `body(coordinates, lanes)` over the row-major positions `span` of `shape`, a row at a time.

    Each row goes in vectors of `lanes`, then singly. `span` starts at a multiple of `lanes`, and ends at one or at the
    end of the shape.
    """
    begin, end = span
    at, column, stop = f"{name}_flat", f"{name}{len(shape) - 1}", f"{name}_stop"
    if len(shape) == 1:
        setup, coordinates = [f"index_t {column} = {begin};", f"const index_t {stop} = {end};"], [column]
    else:
        width = writer.size(f"{column}_count", shape[-1])
        setup, outer = unravel(writer, f"{at} / {width}", shape[:-1], name)
        coordinates = [*outer, column]
        setup += [
            f"index_t {column} = {at} % {width};",
            f"const index_t {stop} = {column} + {end} - {at} < {width} ? {column} + {end} - {at} : {width};",
            f"{at} += {stop} - {column};",
        ]
    has_vectors = lanes > 1 and not (writer.specialize and shape[-1] < lanes)
    has_singles = not (has_vectors and writer.specialize and shape[-1] % lanes == 0)
    row = setup
    if has_vectors:
        row += block(f"for (; {column} + {lanes} <= {stop}; {column} += {lanes})", body(coordinates, lanes))
    if has_singles:
        row += block(f"for (; {column} < {stop}; {column}++)", body(coordinates, 1))
    return row if len(shape) == 1 else block(f"for (index_t {at} = {begin}; {at} < {end};)", row)
