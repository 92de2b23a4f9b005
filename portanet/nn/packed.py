"""Ternary weights at two bits each."""

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, float64, uint8
from portanet.engines.block_formats import BLOCK_FORMATS
from portanet.nn.functional.ternary import quantized
from portanet.nn.quantized_weight import QuantizedWeight
from portanet.ops.gathering import take_checked
from portanet.ops.primitives import cast, insert, positions, ranges_of, reshape, total, zero
from portanet.ops.quantized import quantized_matmul

_TERNARY = BLOCK_FORMATS["ternary"]


class PackedWeight(QuantizedWeight):
    """What `pack_ternary` puts in the place of a weight of shape (out, in).

    `codes` is `uint8` of shape (out, ⌈in / 4⌉), where column 4j + k sets bit 2k of byte j if its q is +1, and bit
    2k + 1 if it is −1. `scale` is τ, of shape (out,).
    """

    codes: Tensor
    scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        codes, scale = _pack.several(weight)
        super().__init__(codes, _TERNARY.name, weight.shape[1])
        self.register_buffer("scale", scale)

    def _buffer_name(self) -> str:
        return "codes"

    def _rows(self, indices: Tensor | None, dtype: DType) -> Tensor:
        scale = self.scale if indices is None else take_checked(self.scale, indices, axis=0)
        return cast(super()._rows(indices, scale.dtype) * scale[..., None], dtype)

    def _affine(self, x: Tensor, *bias: Tensor) -> Tensor:
        return _packed_linear(x, self.codes, self.scale, *bias)


@Op
def _pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    signs, scale = quantized(weight)
    rows, columns = weight.shape
    width = _TERNARY.row_size(columns)
    padded = (rows, width * _TERNARY.length)
    signs = insert(zero(signs, padded), signs, ranges=ranges_of(padded, 1, slice(columns)))
    signs = reshape(signs, (rows, width, _TERNARY.length))
    plus = cast(1 << 2 * positions(_TERNARY.length, weight.device), uint8)  # each weight's bit for +1
    return total((signs > 0) * plus + (signs < 0) * (2 * plus), axes=(2,)), scale


@Op
def _packed_linear(x: Tensor, codes: Tensor, scale: Tensor, *bias: Tensor) -> Tensor:
    """As `F.bit_linear` does, it rounds only after scaling."""
    dtype = float64 if scale.dtype is float64 else x.dtype
    x, scale, *rest = (cast(each, dtype.arithmetic) for each in (x, scale, *bias))
    signed_sums = quantized_matmul(x, codes, format=_TERNARY, width=x.shape[-1], transposed=True)
    return cast(sum(rest, signed_sums * scale), dtype)
