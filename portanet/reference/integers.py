"""Integer arithmetic, done exactly in Python and then wrapped into the dtype."""

from collections.abc import Callable

import numpy as np

from portanet.reference import Array


def _exactly(function: Callable[..., int]) -> Callable[..., Array]:
    """Apply `function(width, *elements)` to arrays of one dtype."""

    def apply(*operands: Array) -> Array:
        dtype, points = operands[0].dtype, np.broadcast(*operands)
        width = 8 * dtype.itemsize
        wrapped = [function(width, *map(int, elements)) % 2**width for elements in points]
        return np.array(wrapped, f"u{dtype.itemsize}").view(dtype).reshape(points.shape)

    return apply


def _power(width: int, base: int, exponent: int) -> int:
    if exponent < 0 and abs(base) != 1:
        return 0
    return pow(base, abs(exponent), 1 << width)


power = _exactly(_power)
floor_divide = _exactly(lambda width, x, y: x // y if y else 0)
remainder = _exactly(lambda width, x, y: x % y if y else 0)
left_shift = _exactly(lambda width, x, count: x << count if 0 <= count < width else 0)
right_shift = _exactly(lambda width, x, count: x >> (count if 0 <= count < width else width))
logical_right_shift = _exactly(lambda width, x, count: x % 2**width >> count if 0 <= count < width else 0)
clz = _exactly(lambda width, x: width - (x % 2**width).bit_length())
popc = _exactly(lambda width, x: (x % 2**width).bit_count())
