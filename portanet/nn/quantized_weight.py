"""A matrix that stays in its blocks."""

from typing import TYPE_CHECKING

from portanet.core.tensor import Tensor
from portanet.dtypes import DType, DTypeLike, as_dtype, float32
from portanet.engines.block_formats import BLOCK_FORMATS, BlockFormat
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.nn.module import Module
from portanet.ops.creation import asarray
from portanet.ops.gathering import take_checked
from portanet.ops.operands import as_integer
from portanet.ops.quantized import decode, quantized_matmul

__all__ = ["QuantizedWeight"]


class QuantizedWeight(Module):
    """A frozen matrix of (rows, `width`), which `F.linear` and `F.embedding` take in the place of a weight.

    `format` is a GGUF type in lower case, such as "q4_k", and `blocks` holds each row as a GGUF file does: `uint8` of
    (rows, bytes in a row), or for "f32", "f16" and "bf16", that dtype. `width` is by default all that the blocks hold.
    The buffer is named after the format, so a saved state loads only into a weight of that format.
    """

    ndim = 2

    def __init__(self, blocks: Tensor, format: str, width: int | None = None) -> None:
        if format not in BLOCK_FORMATS:
            raise ArgumentError(f"QuantizedWeight: {format!r} is not a format; use one of {', '.join(BLOCK_FORMATS)}")
        self.format, stored, blocks = format, BLOCK_FORMATS[format], asarray(blocks).detach()
        if blocks.dtype is not stored.dtype:
            raise DTypeError(f"QuantizedWeight: blocks of {format} are {stored.dtype}, not {blocks.dtype}")
        if blocks.ndim == 2 and width is None:
            width = blocks.shape[1] // stored.size * stored.length
        if blocks.ndim != 2 or blocks.shape[1] != stored.row_size(as_integer("QuantizedWeight", "width", width)):
            raise ShapeError(
                f"QuantizedWeight: the shape {blocks.shape} is not (rows, elements in a row) for a width of {width}; "
                f"{format} takes {stored.size} elements for each {stored.length} weights"
            )
        self.shape: tuple[int, int] = blocks.shape[0], int(width or 0)
        self.register_buffer(self._buffer_name(), blocks)

    @property
    def blocks(self) -> Tensor:
        blocks: Tensor = getattr(self, self._buffer_name())
        return blocks

    def dequantize(self, dtype: DTypeLike = float32) -> Tensor:
        """The whole matrix as floats."""
        return self._rows(None, as_dtype(dtype))

    if not TYPE_CHECKING:  # which would then take any misspelt name

        def __getattr__(self, name):
            is_of_tensors = hasattr(Tensor, name) and not name.startswith("_")
            advice = "; call dequantize() for a tensor, or leave this layer out of nn.quantize's targets"
            raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}{advice * is_of_tensors}")

    def extra_repr(self) -> str:
        return f"shape={self.shape}, format={self.format}"

    def _buffer_name(self) -> str:
        return self.format

    @property
    def _format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.format]

    def _rows(self, indices: Tensor | None, dtype: DType) -> Tensor:
        """The rows at indices that are in range, or with None, all. No others are decoded."""
        blocks = self.blocks if indices is None else take_checked(self.blocks, indices, axis=0)
        return decode(blocks, format=self._format, width=self.shape[1], dtype=dtype)

    def _affine(self, x: Tensor, *bias: Tensor) -> Tensor:
        """x·Wᵀ + bias, in the dtype of x."""
        return sum(bias, quantized_matmul(x, self.blocks, format=self._format, width=self.shape[1], transposed=True))
