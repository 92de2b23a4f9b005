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
    coordinates = [f"{name}{axis}" for axis in range(len(shape))]
    column, stop, left = coordinates[-1], f"{name}_stop", f"{name}_left"
    has_vectors = lanes > 1 and not (writer.specialize and shape[-1] < lanes)
    has_singles = not (has_vectors and writer.specialize and shape[-1] % lanes == 0)
    row = []
    if has_vectors:
        row += block(f"for (; {column} + {lanes} <= {stop}; {column} += {lanes})", body(coordinates, lanes))
    if has_singles:
        row += block(f"for (; {column} < {stop}; {column}++)", body(coordinates, 1))
    if len(shape) == 1:
        return [f"index_t {column} = {begin};", f"const index_t {stop} = {end};", *row]

    # Only the first row's coordinates take divisions. From there they count up, as an odometer does.
    setup, first = unravel(writer, f"({begin})", shape, f"{name}_first")
    setup += [f"index_t {each} = {start};" for each, start in zip(coordinates, first, strict=True)]
    *lengths, width = [writer.size(f"{name}_first{axis}_count", shape[axis]) for axis in range(1, len(shape))]
    advance = [f"{coordinates[0]}++;"]
    for coordinate, length in zip(coordinates[1:], lengths, strict=False):
        advance = block(f"if (++{coordinate} == {length})", [f"{coordinate} = 0;", *advance])
    cut_row = [
        f"const index_t {stop} = {column} + {left} < {width} ? {column} + {left} : {width};",
        f"{left} -= {stop} - {column};",
    ]
    rows = block(f"for (index_t {left} = {end} - ({begin}); {left} > 0; {column} = 0)", cut_row + row + advance)
    return block("", setup + rows)
