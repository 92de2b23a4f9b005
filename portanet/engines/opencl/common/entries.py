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
    """The word that is ordered as the element with these `bits` is. They may be a vector of words."""
    if dtype is bool_:
        return "min(bits, (word)1)"
    if dtype.kind == "uint":
        return "bits"
    sign = writer.dialect().literal(1 << (8 * dtype.itemsize - 1), word)
    if dtype.is_integer:
        return f"bits ^ {sign}"
    infinity = writer.dialect().literal(int.from_bytes(np.array(np.inf, dtype.numpy).tobytes(), "little"), word)
    # Arithmetic, since a branch on the sign is mispredicted half of the time: sign ± magnitude, or all ones for a NaN.
    magnitude, is_negative = f"(bits & ~{sign})", f"(bits >> {8 * dtype.itemsize - 1})"
    is_nan = f"(({infinity} - {magnitude}) >> {8 * word.itemsize - 1})"
    return f"({sign} + ({magnitude} ^ -{is_negative}) + {is_negative}) | -{is_nan}"


def put_results(writer: KernelWriter, lines: Lines, row: list[str], known_key: str = "") -> list[str]:
    """Statements that write the index and any value of the entry `found`, which has this `rank` in its row.

    With the element's `known_key`, its value is worked out where that is possible, which saves a read at random.
    """
    source, indices, *values = lines.operands
    place, origin = Point([*row, "rank"]), Point([*row, "(index_t)found.y"])
    statements = writer.store(indices, place, "found.y")
    for each in values:
        loaded = writer.load(source.as_bits(), origin)
        bits = _bits(source.dtype, known_key, loaded) if known_key else loaded
        statements += writer.store(each.as_bits(), place, bits)
    return statements


def _bits(dtype: DType, known: str, loaded: str) -> str:
    """The bits of the element whose key is `known`. The two zeros share a key, as do NaNs, so theirs are `loaded`."""
    sign = f"((word)1 << {8 * dtype.itemsize - 1})"
    if not dtype.is_float:
        return f"{known} ^ {sign}" if dtype.kind == "int" else known
    is_shared = f"{known} == {sign} || {known} == ~(word)0"
    return f"{is_shared} ? {loaded} : {known} > {sign} ? {known} - {sign} : {sign} + ({sign} - {known})"
