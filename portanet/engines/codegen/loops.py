"""Loops over shapes."""

from collections.abc import Callable

from portanet.engines.codegen.writer import KernelWriter
from portanet.layout import Shape


def unravel(writer: KernelWriter, flat: str, shape: Shape, name: str) -> tuple[list[str], list[str]]:
    """Statements that turn the row-major position `flat` into coordinates `name0, name1, ...`, and those names."""
    dialect, lines = writer.dialect(), []
    for axis in reversed(range(1, len(shape))):
        length = writer.size(f"{name}{axis}_count", shape[axis])
        lines.append(dialect.declare_index(f"{name}{axis}", f"{flat} % {length}"))
        flat = f"{flat} / {length}"
    lines += [dialect.declare_index(f"{name}0", flat)] if shape else []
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
    dialect, (begin, end) = writer.dialect(), span
    coordinates = [f"{name}{axis}" for axis in range(len(shape))]
    column, stop, left = coordinates[-1], f"{name}_stop", f"{name}_left"
    has_vectors = lanes > 1 and not (writer.specialize and shape[-1] < lanes)
    has_singles = not (has_vectors and writer.specialize and shape[-1] % lanes == 0)
    row = []
    if has_vectors:
        row += dialect.loop(column, None, f"{column} + {lanes} <= {stop}", str(lanes), body(coordinates, lanes))
    if has_singles:
        singly = dialect.loop(column, None, f"{column} < {stop}", "1", body(coordinates, 1))
        row += dialect.tail_loop(singly) if has_vectors else singly
    if len(shape) == 1:
        return [dialect.declare_index(column, begin, varies=True), dialect.declare_index(stop, end), *row]

    # Only the first row's coordinates take divisions. From there they count up, as an odometer does.
    setup, first = unravel(writer, f"({begin})", shape, f"{name}_first")
    starts = zip([*coordinates, left], [*first, f"{end} - ({begin})"], strict=True)
    setup += [dialect.declare_index(each, start, varies=True) for each, start in starts]
    *lengths, width = [writer.size(f"{name}_first{axis}_count", shape[axis]) for axis in range(1, len(shape))]
    advance = [dialect.assign(coordinates[0], f"{coordinates[0]} + 1")]
    for each, length in zip(coordinates[1:], lengths, strict=False):
        carry = dialect.branch(f"{each} == {length}", [dialect.assign(each, "0"), *advance])
        advance = [dialect.assign(each, f"{each} + 1"), *carry]
    cut_row = [
        dialect.declare_index(stop, dialect.least(f"{column} + {left}", width)),
        dialect.assign(left, f"{left} - ({stop} - {column})"),
    ]
    return dialect.scope(setup + dialect.repeat(f"{left} > 0", [*cut_row, *row, *advance, dialect.assign(column, "0")]))
