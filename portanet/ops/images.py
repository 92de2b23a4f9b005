"""Resampling of images."""

from collections.abc import Sequence

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import int64, uint64
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import Shape
from portanet.ops.arithmetic import maximum, minimum
from portanet.ops.gathering import take_checked
from portanet.ops.logic import where
from portanet.ops.operands import as_shape, as_tensor, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import NUMBERS
from portanet.ops.primitives import along, cast, positions

_HEIGHT, _WIDTH = 2, 3


@operation()
def resize(x: Tensor, /, out_shape: Sequence[int], mode: str = "bilinear") -> Tensor:
    """Images (batch, channels, height, width) resampled to `out_shape`: (height, width), or all four lengths.

    "nearest" reads pixel floor(dst · in / out). "bilinear" uses half-pixel centres, and clamps at the edges. Integer
    results are exact, truncated toward zero.
    """
    x, shape = as_tensor("resize", x), as_shape("resize", out_shape)
    require("resize", x.dtype, NUMBERS)
    if x.ndim != 4 or len(shape) not in (2, 4) or shape[:-2] not in ((), x.shape[:2]):
        raise ShapeError(
            f"resize: cannot resize {x.shape} to {shape}; pass (batch, channels, height, width) and (height, width)"
        )
    if 0 in (*x.shape[2:], *shape[-2:]):
        raise ShapeError(f"resize: cannot resize {x.shape} to {shape}; a height and a width are at least 1")
    if not isinstance(mode, str) or mode.lower() not in ("nearest", "bilinear"):
        raise ArgumentError(f"resize: {mode!r} is not a mode; use 'nearest' or 'bilinear'")
    method = _nearest if mode.lower() == "nearest" else _bilinear if x.dtype.is_float else _bilinear_integers
    return method(x, size=shape[-2:])


@Op
def _nearest(x: Tensor, *, size: Shape) -> Tensor:
    for axis, length in zip((_HEIGHT, _WIDTH), size, strict=True):
        x = take_checked(x, positions(length, x.device) * x.shape[axis] // length, axis=axis)
    return x


def _neighbours(x: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels on either side of each new centre, and how far it is past the first, in units of 1 / (2·length)."""
    centres = maximum((2 * positions(length, x.device) + 1) * x.shape[axis] - length, 0)
    first = centres // (2 * length)
    before, after = (take_checked(x, each, axis=axis) for each in (first, minimum(first + 1, x.shape[axis] - 1)))
    return before, after, along(centres % (2 * length), axis, 4)


@Op
def _blend(before: Tensor, after: Tensor, weight: Tensor) -> Tensor:
    """Between equal pixels the result is exactly that value, even an infinite one."""
    return where((weight == 0) | (before == after), before, (1 - weight) * before + weight * after)


_blend.derivatives(
    before=lambda grad, weight: grad * (1 - weight), after=lambda grad, weight: grad * weight, weight=None
)


@Op
def _bilinear(x: Tensor, *, size: Shape) -> Tensor:
    result = cast(x, x.dtype.arithmetic)
    for axis, length in zip((_HEIGHT, _WIDTH), size, strict=True):
        before, after, distance = _neighbours(result, axis, length)
        result = _blend(before, after, cast(distance, result.dtype) / (2 * length))
    return cast(result, x.dtype)


@Op
def _bilinear_integers(x: Tensor, *, size: Shape) -> Tensor:
    """The weights are whole multiples of 1 / scale. Pixels are split by `scale` first, so that no sum overflows."""
    scale = 4 * size[0] * size[1]
    wide = cast(x, uint64 if x.dtype.kind == "uint" else int64)

    def weighted(pixels: Tensor) -> Tensor:
        for axis, length in zip((_HEIGHT, _WIDTH), size, strict=True):
            before, after, distance = _neighbours(pixels, axis, length)
            weight = cast(distance, pixels.dtype)
            pixels = (2 * length - weight) * before + weight * after
        return pixels

    rest = weighted(wide % scale)
    floored = weighted(wide // scale) + rest // scale
    return cast(where((floored < 0) & (rest % scale != 0), floored + 1, floored), x.dtype)
