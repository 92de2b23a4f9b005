"""Matrices that are stored in blocks of few bits a weight: decoding them, encoding them, and products with them.

`blocks` is (..., `format.row_size(width)`), for a matrix of (..., width). The ops trust their arguments.
"""

from math import prod

from portanet.compiler import nodes
from portanet.compiler.node_ops import Quantization
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import DType, float16, float32, int8, int32, uint8
from portanet.engines.block_formats import BitField, BlockFormat
from portanet.engines.optional_specs import QuantizedMatmulSpec
from portanet.ops.arithmetic import minimum
from portanet.ops.bits import bitcast_convert, shift_right, shifted_left, shifted_right
from portanet.ops.gathering import gather
from portanet.ops.joining import join
from portanet.ops.logic import where
from portanet.ops.primitives import broadcast, cast, merge_examples, part, positions_along, reshape
from portanet.ops.reductions import argmax, largest
from portanet.ops.rounding import floor


@Op
def decode(blocks: Tensor, *, format: BlockFormat, width: int, dtype: DType) -> Tensor:
    """The weights, worked out in `float32` and then rounded to `dtype`."""
    if not format.fields:
        return cast(blocks, dtype)
    *rows, row_size = blocks.shape
    blocks = reshape(blocks, (*rows, row_size // format.size, format.size))
    codes, bits = _field(blocks, format.fields[0], format.length), format.fields[0].width
    for field in format.fields[1:]:
        codes, bits = codes | shifted_left(_field(blocks, field, format.length), bits), bits + field.width
    levels = _looked_up(format.levels, codes) if format.levels else cast(codes, int8) - format.zero_point
    weights = reshape(cast(levels, float32), (*blocks.shape[:-1], format.length // format.group, format.group))
    if format.scale_at is not None:
        scale_factors, offset_factors = _group_factors(blocks, format)
        weights = _half(blocks, format.scale_at) * scale_factors * weights
        if format.offset_at is not None:
            weights = weights + _half(blocks, format.offset_at) * offset_factors
    return cast(part(reshape(weights, (*rows, prod(weights.shape[-3:]))), len(rows), slice(width)), dtype)


def _bytes(blocks: Tensor, start: int, count: int) -> Tensor:
    return part(blocks, blocks.ndim - 1, slice(start, start + count))


def _field(blocks: Tensor, field: BitField, length: int) -> Tensor:
    """(..., length), from blocks of (..., size)."""
    runs = (*blocks.shape[:-1], length // field.per_byte // field.run)
    packed = reshape(_bytes(blocks, field.start, length // field.per_byte), (*runs, 1, field.run))
    packed = broadcast(packed, (*runs, field.per_byte, field.run))
    shifts = broadcast(cast(positions_along(packed, -2) * field.width, uint8), packed.shape)
    return reshape(shift_right(packed, shifts) & (1 << field.width) - 1, (*blocks.shape[:-1], length))


def _looked_up(table: tuple[int, ...], codes: Tensor) -> Tensor:
    """`table[codes]` by bisection, since an op cannot upload a table."""
    if (half := len(table) // 2) == 0:
        return literal(table[0], int8, codes.device)
    return where(codes & half == 0, _looked_up(table[:half], codes), _looked_up(table[half:], codes))


def _half(blocks: Tensor, start: int) -> Tensor:
    """Each block's `float16` at byte `start`, as (..., 1, 1)."""
    return reshape(cast(bitcast_convert(_bytes(blocks, start, 2), float16), float32), (*blocks.shape[:-1], 1, 1))


def _group_factors(blocks: Tensor, format: BlockFormat) -> tuple[Tensor | int, Tensor | int]:
    """What each group multiplies its block's scale and offset by, as (..., groups, 1)."""
    start, groups = format.group_scales_at, format.length // format.group

    def as_factors(*pieces: Tensor) -> Tensor:
        return reshape(cast(join(pieces, blocks.ndim - 1), float32), (*blocks.shape[:-1], groups, 1))

    if format.group_scales is None:
        return 1, 1
    if format.group_scales == "int8":
        return as_factors(cast(_bytes(blocks, start, groups), int8)), 1
    scales, offsets, nibbles = (_bytes(blocks, start + at, 4) for at in (0, 4, 8))
    return (
        as_factors(scales & 63, nibbles & 15 | shifted_right(scales, 2) & 48),
        -as_factors(offsets & 63, shifted_right(nibbles, 4) | shifted_right(offsets, 2) & 48),
    )


@Op
def encode(weights: Tensor, *, format: BlockFormat) -> Tensor:
    """The blocks of "q8_0" or "q4_0" that llama.cpp would make, from (rows, width). Zeros fill a ragged last block."""
    rows, width = weights.shape
    count = -(-width // format.length)
    padding = literal(0, float32, weights.device, (rows, count * format.length - width))
    x = cast(weights, float32)
    x = reshape(join([x, padding], 1) if padding.size else x, (rows, count, format.length))
    if format.name == "q8_0":  # absmax: the largest magnitude becomes ±127
        scale = reshape(largest(abs(x), axes=(2,)), (rows, count, 1)) / 127
        scaled = x * where(scale == 0, 0, 1 / scale)
        nearest = floor(abs(scaled)) + cast(abs(scaled) - floor(abs(scaled)) >= 0.5, float32)  # ties away from zero
        codes = cast(cast(where(scaled < 0, -nearest, nearest), int8), uint8)
    else:  # the weight of largest magnitude becomes −8, so that the sign with a level to spare is the one that needs it
        scale = gather(x, argmax(abs(x), axis=2, keepdims=True), axis=2) / -8
        nibbles = cast(minimum(cast(x * where(scale == 0, 0, 1 / scale) + 8.5, int32), 15), uint8)
        codes = _bytes(nibbles, 0, 16) | shifted_left(_bytes(nibbles, 16, 16), 4)
    scale_bytes = reshape(bitcast_convert(cast(scale, float16), uint8), (rows, count, 2))
    return reshape(join([scale_bytes, codes], 2, (0, 1, 2)), (rows, count * format.size))


@Op
def quantized_matmul(x: Tensor, blocks: Tensor, *, format: BlockFormat, width: int, transposed: bool) -> Tensor:
    """x·Wᵀ if `transposed`, and otherwise x·W, for a W of (rows, width). Only `x` gets a gradient.

    An engine with `QuantizedMatmulSpec` decodes W as it multiplies. For any other, W is first decoded whole.
    """
    if QuantizedMatmulSpec not in x.device.info.optional_families or not blocks.size:
        return _by_decoding(x, blocks, format, width, transposed)
    rows = reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
    product = _kernel(rows, blocks, format=format, width=width, transposed=transposed)
    return reshape(product, (*x.shape[:-1], product.shape[1]))


quantized_matmul.derivatives(
    x=lambda grad, blocks, format, width, transposed: quantized_matmul(
        grad, blocks, format=format, width=width, transposed=not transposed
    ),
    blocks=None,
)


def _by_decoding(x: Tensor, blocks: Tensor, format: BlockFormat, width: int, transposed: bool) -> Tensor:
    weights = decode(blocks, format=format, width=width, dtype=x.dtype)
    return x @ (weights.mT if transposed else weights)


@Primitive
def _kernel(x: Node, blocks: Node, *, format: BlockFormat, width: int, transposed: bool) -> Node:
    layout = blocks.layout
    is_aligned = format.size % 2 or not (layout.offset % 2 or layout.strides[0] % 2)
    blocks = _with_contiguous_rows(blocks) if is_aligned else nodes.copy(blocks)
    return nodes.quantized_matmul(_with_contiguous_rows(x), blocks, width, Quantization(format, transposed))


def _with_contiguous_rows(matrix: Node) -> Node:
    return matrix if matrix.layout.strides[1] == 1 or matrix.shape[1] == 1 else nodes.copy(matrix)


@_kernel.batching
def _multiply_examples(
    x: Tensor, blocks: Tensor, *, format: BlockFormat, width: int, transposed: bool, mapped: tuple[bool, bool]
) -> Tensor:
    if mapped[1]:
        return _by_decoding(x, blocks, format, width, transposed)
    product = _kernel(merge_examples(x), blocks, format=format, width=width, transposed=transposed)
    return reshape(product, (*x.shape[:2], product.shape[1]))
