"""What the sorts share. They sort entries, each of two unsigned words: a key, and its element's position."""

import numpy as np

from portanet.dtypes import DType, bool_
from portanet.engines.axis_specs import SortSpec
from portanet.engines.codegen import KernelWriter, Point
from portanet.engines.codegen.lines import Lines, word_for


def of(spec: SortSpec) -> tuple[Lines, DType]:
    """The rows of the source, the indices and any values, and the word of their entries."""
    lines = Lines.along(spec.axis, spec.shape, spec.source, *filter(None, (spec.indices, spec.values)))
    return lines, word_for(max(lines.length, 256**spec.source.dtype.itemsize))


def key(writer: KernelWriter, dtype: DType, word: DType) -> str:
    """The word that is ordered as the element with these `bits` is."""
    if dtype is bool_:
        return "bits != 0"
    if dtype.kind == "uint":
        return "bits"
    sign = writer.dialect().literal(1 << (8 * dtype.itemsize - 1), word)
    if dtype.is_integer:
        return f"bits ^ {sign}"
    infinity = writer.dialect().literal(int.from_bytes(np.array(np.inf, dtype.numpy).tobytes(), "little"), word)
    return f"(bits & ~{sign}) > {infinity} ? ~(word)0 : bits < {sign} ? {sign} + bits : {sign} - (bits - {sign})"


def put_results(writer: KernelWriter, lines: Lines, row: list[str]) -> list[str]:
    """Statements that write the index and any value of the entry `found`, which has this `rank` in its row."""
    source, indices, *values = lines.operands
    place, origin = Point([*row, "rank"]), Point([*row, "(index_t)found.y"])
    statements = writer.store(indices, place, "found.y")
    for each in values:
        statements += writer.store(each.as_bits(), place, writer.load(source.as_bits(), origin))
    return statements
