"""How quantized weights lie in memory, as data from which an engine can write its decoder.

All but `ternary` are the types of llama.cpp's GGUF files. Source: github.com/ggml-org/llama.cpp, ggml/src/ggml-common.h
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from portanet.dtypes import DType, bfloat16, float16, float32, uint8


class BitField(NamedTuple):
    """`width` bits of each weight in a block, from byte `start` on.

    `run` consecutive weights take the lowest bits of `run` consecutive bytes, the next `run` take the bits above those,
    and so on until the bytes are full. With a width of 4 and a run of 2, the weights 0 to 7 lie like this:

                    byte   0   1   2   3
        bits 4 to 7        2   3   6   7
        bits 0 to 3        0   1   4   5
    """

    start: int
    width: int
    run: int

    @property
    def per_byte(self) -> int:
        return 8 // self.width


@dataclass(frozen=True, slots=True)
class BlockFormat:
    """A row of weights is a run of blocks, each of which holds `length` weights in `size` elements of `dtype`.

        weight = scale · level + offset, in float32

    A weight's *code* is its `fields` joined, the first lowest. Its *level* is `levels[code]`, or with no such table,
    the code less `zero_point`. A code of 8 bits is signed. With no fields, a block is one float, which is the weight.
    """

    name: str
    length: int
    size: int
    fields: tuple[BitField, ...] = ()
    _: KW_ONLY
    dtype: DType = uint8
    zero_point: int = 0
    levels: tuple[int, ...] = ()
    scale_at: int | None = None
    """The byte at which the block's scale is, as a `float16`. Without one it is 1."""
    offset_at: int | None = None
    """Likewise for the offset, which is otherwise 0."""
    group_scales: Literal["int8", "six bits"] | None = None
    """Factors for each group of weights in a block, from byte `group_scales_at` on, as the K-quants have.

    "int8" is a signed factor of the scale for each 16 weights. "six bits" is a factor s of the scale and a factor −m of
    the offset for each 32. Of its 12 bytes, j and 4 + j hold s and m of group j < 4 in their low six bits. Byte 8 + j
    holds the low four bits of s and then of m for group 4 + j, whose high two are the top of bytes j and 4 + j.
    """
    group_scales_at: int = 0

    @property
    def group(self) -> int:
        """The weights that share a scale."""
        return {None: self.length, "int8": 16, "six bits": 32}[self.group_scales]

    def row_size(self, weights: int) -> int:
        """The elements in a row of so many weights. Its last block may be partly unused."""
        return -(-weights // self.length) * self.size

    def __repr__(self) -> str:
        return self.name


def _nibbles(start: int, run: int = 16) -> BitField:
    return BitField(start, 4, run)


_FIFTH_BITS_OF_Q5_K, _TOP_BITS_OF_Q6_K = BitField(16, 1, 32), BitField(128, 2, 32)
_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

BLOCK_FORMATS = {
    each.name: each
    for each in (
        BlockFormat("f32", 1, 1, dtype=float32),
        BlockFormat("f16", 1, 1, dtype=float16),
        BlockFormat("bf16", 1, 1, dtype=bfloat16),
        BlockFormat("q8_0", 32, 34, (BitField(2, 8, 32),), scale_at=0),
        BlockFormat("q4_0", 32, 18, (_nibbles(2),), zero_point=8, scale_at=0),
        BlockFormat("q4_1", 32, 20, (_nibbles(4),), scale_at=0, offset_at=2),
        BlockFormat("q5_0", 32, 22, (_nibbles(6), BitField(2, 1, 1)), zero_point=16, scale_at=0),
        BlockFormat("q5_1", 32, 24, (_nibbles(8), BitField(4, 1, 1)), scale_at=0, offset_at=2),
        BlockFormat("iq4_nl", 32, 18, (_nibbles(2),), levels=_NONLINEAR, scale_at=0),
        BlockFormat(
            "q4_k", 256, 144, (_nibbles(16, 32),),
            scale_at=0, offset_at=2, group_scales="six bits", group_scales_at=4,
        ),
        BlockFormat(
            "q5_k", 256, 176, (_nibbles(48, 32), _FIFTH_BITS_OF_Q5_K),
            scale_at=0, offset_at=2, group_scales="six bits", group_scales_at=4,
        ),
        BlockFormat(
            "q6_k", 256, 210, (_nibbles(0, 64), _TOP_BITS_OF_Q6_K),
            zero_point=32, scale_at=208, group_scales="int8", group_scales_at=192,
        ),
        BlockFormat("ternary", 4, 1, (BitField(0, 2, 1),), levels=(0, 1, -1, 0)),
    )
}  # fmt: skip
GGUF_TYPES = [name for name in BLOCK_FORMATS if name != "ternary"]
