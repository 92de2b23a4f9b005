"""Quantized weights. A product sees them as a plain matrix, whose loader decodes each weight from its block."""

from dataclasses import replace
from typing import NamedTuple

import portanet as pn
from portanet.engines import BitField, BlockFormat, MatmulSpec, Operand, QuantizedMatmulSpec
from portanet.engines.codegen import KernelWriter, block


class Blocks(NamedTuple):
    """Weight number `row` · 2^`shift` + `place` of the plain matrix is at that place in that row of blocks."""

    slot: int
    format: BlockFormat
    pitch: int
    shift: int
    dtype: pn.DType

    def decoder(self, writer: KernelWriter) -> list[str]:
        """The function that stands in for the plain matrix's loader."""
        pointer, format = writer.pointers[self.slot].name, self.format
        shift, pitch = writer.size("row_shift", self.shift), writer.size("row_pitch", self.pitch)

        def element(at: str) -> str:
            return writer.dialect().load(pointer, f"block + {at}", "1", format.dtype)

        head = f"fn decode(index: index_t) -> {writer.dialect().type(self.dtype)}"
        lines = [
            f"let row = index >> u32({shift});",
            f"let place = u32(index - (row << u32({shift})));",
            f"let block = u32(row * {pitch}) + place / {format.length} * {format.size};",
        ]
        if not format.fields:
            return block(head, [*lines, f"return {writer.dialect().convert(element('0'), pn.float32, self.dtype)};"])
        byte = block("fn byte_of(block: u32, at: u32) -> u32", [f"return {element('at')};"])
        lines += [f"let i = place % {format.length};", *_decoding(format)]
        return byte + block(head, [*lines, f"return {writer.dialect().convert('weight', pn.float32, self.dtype)};"])


def as_plain(spec: QuantizedMatmulSpec) -> tuple[MatmulSpec, Blocks]:
    along, pitch = spec.depth, spec.b.strides[-1]
    if not spec.blocks_along_depth:
        along, pitch = spec.epilogue.shape[-1], spec.b.strides[-2]
    shift = along.bit_length()
    weights = Operand(spec.b.slot, spec.dtype, (0, 1, 1 << shift) if spec.blocks_along_depth else (0, 1 << shift, 1))
    plain = MatmulSpec(spec.a, weights, spec.depth, spec.epilogue)
    blocks = Blocks(spec.b.slot, spec.format, pitch, shift, spec.dtype)
    return replace(plain, specialize=spec.specialize, sizes_vary=spec.sizes_vary), blocks


def _decoding(format: BlockFormat) -> list[str]:
    """Statements that give `weight`, number `i` of its block, as `BlockFormat` defines it."""
    lines, width = [f"var code = {_field(format.fields[0])};"], format.fields[0].width
    for field in format.fields[1:]:
        lines.append(f"code |= {_field(field)} << {width};")
        width += field.width
    level = "extractBits(i32(code), 0u, 8u)" if width == 8 else f"i32(code) - {format.zero_point}"
    if format.levels:
        level = f"array{format.levels}[code]"
    lines.append(f"var scale = {'1f' if format.scale_at is None else _half(format.scale_at)};")
    if format.offset_at is not None:
        lines.append(f"var offset = {_half(format.offset_at)};")
    first, group = format.group_scales_at, f"i / {format.group}"
    if format.group_scales == "int8":
        lines.append(f"scale *= f32(extractBits(i32(byte_of(block, {first} + {group})), 0u, 8u));")
    elif format.group_scales == "six bits":
        own = "vec2({}, {})".format(*[f"byte_of(block, {first + apart} + {group} % 4)" for apart in (0, 4)])
        lines += [
            f"let own = {own};",
            f"let nibbles = (vec2(byte_of(block, {first + 8} + {group} % 4)) >> vec2(0u, 4u)) % 16;",
            f"let factors = vec2<f32>(select(own % 64, nibbles + own / 64 * 16, {group} >= 4));",
            "scale *= factors.x;",
            "offset *= -factors.y;",
        ]
    return [*lines, f"let weight = f32_opaque(scale) * f32({level}){'' if format.offset_at is None else ' + offset'};"]


def _field(field: BitField) -> str:
    byte = f"byte_of(block, {field.start} + i / {field.run * field.per_byte} * {field.run} + i % {field.run})"
    return f"extractBits({byte}, i / {field.run} % {field.per_byte} * {field.width}, {field.width})"


def _half(start: int) -> str:
    return f"from_float16(byte_of(block, {start}) | (byte_of(block, {start + 1}) << 8))"
