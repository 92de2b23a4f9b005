"""Writes the OpenCL function that decodes a few weights of a `BlockFormat`: see `kernels/decode.cl`."""

from portanet.engines.block_formats import BitField, BlockFormat

_ONE_PERMUTE = 16  # the lanes of an AVX-512 register, in which one instruction looks up a table of as many floats


def decoding_statements(format: BlockFormat, lanes: int) -> list[str]:
    n = str(lanes) if lanes > 1 else ""
    low, *high = format.fields
    lines = [f"const uint{n} bits = {_bits(low, lanes)};", *_scale_and_offset(format)]
    if low.width == 4 and lanes == _ONE_PERMUTE and all(each.width == 1 for each in high):

        def look_up(first_code: int) -> str:
            levels = format.levels or [first_code + code - format.zero_point for code in range(16)]
            return f"LOOK_UP({_affine(format, f'(float16){tuple(levels)}', 'float16')}, bits)"

        if not high:
            return [*lines, f"return {look_up(0)};"]
        # Adding is faster than a second look-up, but with an offset it would round twice.
        raised = "lower + 16 * scale" if format.offset_at is None else look_up(16)
        return [*lines, f"const float16 lower = {look_up(0)};", f"return {_where_set(high[0], raised, 'lower')};"]
    code = f"bits & {_mask(low)}"
    code += "".join(f" | ({_bits(each, lanes)} & {_mask(each)}) << {low.width}" for each in high)
    if format.levels:
        level = _looked_up(format.levels, "bits", n)
    elif low.width == 8:
        level = f"as_char{n}({_run_of_bytes(low, lanes)})"
    else:
        level = f"as_int{n}({code}) - {format.zero_point}"
    return [*lines, f"return {_affine(format, f'convert_float{n}({level})', f'float{n}')};"]


def _affine(format: BlockFormat, level: str, vector: str) -> str:
    """scale · level is exact wherever there is an offset, so `fma` gives the bits of a product and a sum."""
    if format.offset_at is not None:
        return f"fma({level}, ({vector})scale, ({vector})offset)"
    return level if format.scale_at is None else f"{level} * scale"


def _bits(field: BitField, lanes: int) -> str:
    """A `uint` for each of the weights from `i` on, with its field in the lowest bits."""
    n = str(lanes) if lanes > 1 else ""
    if field.run >= lanes:  # a byte each, all with one shift
        return f"convert_uint{n}({_run_of_bytes(field, lanes)}) >> {_shift(field)}"
    shifts = ", ".join(str(lane * field.width) for lane in range(lanes))
    return f"(uint{n})({_word(field, lanes)}) >> (uint{n})({shifts})"


def _mask(field: BitField) -> int:
    return (1 << field.width) - 1


def _where_set(bit: BitField, chosen: str, otherwise: str) -> str:
    """For sixteen lanes."""
    if bit.run == 1:
        return f"BY_MASK(*(__global const ushort *)({_address(bit)}), {chosen}, {otherwise})"
    return f"(convert_uint16({_run_of_bytes(bit, 16)}) & 1u << {_shift(bit)}) != 0 ? {chosen} : {otherwise}"


def _address(field: BitField) -> str:
    return f"block + {field.start} + i / {field.run * field.per_byte} * {field.run} + i % {field.run}"


def _shift(field: BitField) -> str:
    return f"i / {field.run} % {field.per_byte} * {field.width}"


def _run_of_bytes(field: BitField, lanes: int) -> str:
    """They are read in pairs, which is all that a block's alignment allows, since a GPU would read them singly."""
    if lanes == 1:
        return f"*({_address(field)})"
    return f"as_uchar{lanes}(vload{lanes // 2}(0, (__global const ushort *)({_address(field)})))"


def _word(field: BitField, lanes: int) -> str:
    """The bits of all the lanes, for a field in which neighbouring weights share a byte."""
    count = -(-lanes // field.per_byte)
    word = " | ".join(f"(uint)({_address(field)})[{at}] << {8 * at}" for at in range(count))
    return word if lanes >= field.per_byte else f"({word}) >> {_shift(field)}"


def _looked_up(table: tuple[int, ...], code: str, n: str) -> str:
    """Four levels fit in a word. Selecting a word and shifting is faster on a GPU than an indexed read."""

    def word(levels: tuple[int, ...]) -> str:
        if (half := len(levels) // 2) > 2:
            return f"(({code} & {half}) != 0 ? {word(levels[half:])} : {word(levels[:half])})"
        return f"(uint{n}){int.from_bytes(bytes(level % 256 for level in levels), 'big'):#010x}u"

    return f"as_int{n}({word(table)} << ({code} & 3) * 8) >> 24"


def _scale_and_offset(format: BlockFormat) -> list[str]:
    lines, factors, group = [], {}, f"i / {format.group}"
    if format.group_scales == "int8":
        factors["scale"] = f" * (char)block[{format.group_scales_at} + {group}]"
    elif format.group_scales == "six bits":
        lines = [
            f"__global const uchar *factors = block + {format.group_scales_at} + {group} % 4;",
            f"const int s = {group} < 4 ? factors[0] & 63 : (factors[8] & 15) | (factors[0] >> 2 & 48);",
            f"const int m = {group} < 4 ? factors[4] & 63 : factors[8] >> 4 | (factors[4] >> 2 & 48);",
        ]
        factors = {"scale": " * s", "offset": " * -m"}
    for name, at in {"scale": format.scale_at, "offset": format.offset_at}.items():
        if at is not None:
            lines.append(f"const float {name} = HALF_AT(block + {at}){factors.get(name, '')};")
    return lines
