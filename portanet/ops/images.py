"""Resampling of images."""

from collections.abc import Sequence
from math import floor, prod

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import int64, uint64
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import Layout, Shape, inverse, with_length
from portanet.ops import rounding
from portanet.ops.arithmetic import clip, maximum, minimum
from portanet.ops.gathering import add_at, take_checked, take_in_order
from portanet.ops.logic import where
from portanet.ops.operands import as_shape, as_tensor, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS, NUMBERS
from portanet.ops.primitives import along, broadcast, cast, permute, positions, reshape, total, zero
from portanet.ops.windows import sum_of_taps

_RANKS = {"nearest": (4, 5), "bilinear": (4,), "bicubic": (4,), "trilinear": (5,)}
# Along an axis of up to so many results, float32 rounding moves no place by as much as this part of a step.
_LONGEST_GATHERED, _SLACK = 1 << 16, 1 / 16
_SHARPNESS = -0.75  # the parameter a of Keys's cubic convolution, as PyTorch and OpenCV set it


@operation()
def resize(x: Tensor, /, out_shape: Sequence[int], mode: str = "bilinear") -> Tensor:
    """Images (batch, channels, height, width) resampled to `out_shape`: (height, width), or all four lengths.

    "nearest" reads pixel floor(dst · in / out). "bilinear" and "bicubic" use half-pixel centres, and clamp at the
    edges. "nearest" and "trilinear" take volumes, which have a depth before the height. Integer results are exact,
    truncated toward zero; "bicubic" overshoots, and takes only floats.
    """
    x, shape = as_tensor("resize", x), as_shape("resize", out_shape)
    if not isinstance(mode, str) or (mode := mode.lower()) not in _RANKS:
        raise ArgumentError(f"resize: {mode!r} is not a mode; use one of {', '.join(_RANKS)}")
    require("resize", x.dtype, FLOATS if mode == "bicubic" else NUMBERS)
    size = shape[2 - x.ndim :]
    if x.ndim not in _RANKS[mode] or len(size) != x.ndim - 2 or shape not in (size, x.shape[:2] + size):
        raise ShapeError(
            f"resize: {mode!r} cannot resize {x.shape} to {shape}; pass (batch, channels, height, width) and (height, "
            "width), or for 'trilinear' and 'nearest' a depth before each height"
        )
    if 0 in (*x.shape[2:], *size):
        raise ShapeError(f"resize: cannot resize {x.shape} to {shape}; a height and a width are at least 1")
    linear = _linear if x.dtype.is_float else _linear_integers
    return {"nearest": _nearest, "bicubic": _cubic}.get(mode, linear)(x, size=size)


@Op
def _nearest(x: Tensor, *, size: Shape) -> Tensor:
    for axis, length in enumerate(size, 2):
        x = take_in_order(x, positions(length, x.device) * x.shape[axis] // length, axis=axis)
    return x


def in_fastest_order(x: Tensor, size: Shape) -> list[tuple[int, int]]:
    """Each axis to resample, and its new length. The last is slow, so it takes its turn while the array is small."""
    axes = list(enumerate(size, x.ndim - len(size)))
    return axes if prod(size) <= prod(x.shape[-len(size) :]) else axes[::-1]


@Op
def _neighbours(like: Tensor, *, old: int, new: int) -> list[Tensor]:
    """The pixels on either side of each new centre, and how far it is past the first, in units of 1 / (2·new)."""
    centres = maximum((2 * positions(new, like.device) + 1) * old - new, 0)
    first = centres // (2 * new)
    return [first, minimum(first + 1, old - 1), cast(centres % (2 * new), like.dtype)]


@Op
def lerp_along(
    x: Tensor, first: Tensor, second: Tensor, weight: Tensor, *, axis: int, step: float, centre: float
) -> Tensor:
    """(1 − weight[i]) · x[..., first[i], ...] + weight[i] · x[..., second[i], ...].

    Those are the pixels on either side of the place (i + centre) · step − centre, or at an edge, the nearest. Between
    equal pixels the result is exactly that value, even an infinite one.
    """
    before, after = (take_in_order(x, each, axis=axis) for each in (first, second))
    weight = along(weight, axis, x.ndim)
    return where((weight == 0) | (before == after), before, (1 - weight) * before + weight * after)


def _readers(
    first: Tensor, second: Tensor, weight: Tensor, length: int, step: float, centre: float
) -> tuple[Tensor, Tensor]:
    """The results of `lerp_along` that may read each pixel, and its weights in them. Both are (taps, length)."""
    count, pixels = len(first), positions(length, first.device)
    taps = min(floor(2 / step + 2 * _SLACK) + 1, count) if step else count
    lowest = (cast(pixels, weight.dtype) + (centre - 1)) * (1 / step if step else 0) - (centre + _SLACK)
    readers = clip(cast(rounding.ceil(lowest), int64), 0, count - taps) + along(positions(taps, first.device), 0, 2)
    before, after, share = (take_in_order(each, readers, axis=0) for each in (first, second, weight))
    return readers, where(before == pixels, 1 - share, 0) + where(after == pixels, share, 0)


def _gathered_from(grad: Tensor, readers: Tensor, weights: Tensor, axis: int) -> Tensor:
    before, after = (1,) * axis, (1,) * (grad.ndim - 1 - axis)

    def term(places: Tensor, shares: Tensor) -> Tensor:
        found = take_checked(grad, reshape(places, places.shape[axis : places.ndim - len(after)]), axis=axis)
        return where(shares == 0, 0, found * shares)

    tables = [reshape(each, before + each.shape + after) for each in (readers, weights)]
    return sum_of_taps(term, *tables, axes=(axis,), gathers=True)


@Op
def _lerp_gradient(
    grad: Tensor, first: Tensor, second: Tensor, weight: Tensor, *, like: Layout, axis: int, step: float, centre: float
) -> Tensor:
    """Each pixel gathers from its readers, if it can tell which they are. That takes fewer passes than a scatter."""
    grad, length, axis = permute(grad, axes=like.order), like.shape[axis], like.order.index(axis)
    if len(first) <= _LONGEST_GATHERED:
        sums = _gathered_from(grad, *_readers(first, second, weight, length, step, centre), axis)
    else:
        sums = zero(grad, with_length(grad.shape, axis, length))
        for pixels, share in (first, 1 - weight), (second, weight):
            places = broadcast(along(pixels, axis, grad.ndim), grad.shape)
            sums = add_at(sums, places, grad * along(share, axis, grad.ndim), axis=axis)
    return permute(sums, axes=inverse(like.order))


lerp_along.derivatives(
    x=lambda grad, first, second, weight, like, axis, step, centre: _lerp_gradient(
        grad, first, second, weight, like=like.layout, axis=axis, step=step, centre=centre
    ),
    first=None,
    second=None,
    weight=None,
)


@Op
def _linear(x: Tensor, *, size: Shape) -> Tensor:
    result = cast(x, x.dtype.arithmetic)
    for axis, length in in_fastest_order(x, size):
        first, second, distance = _neighbours.several(zero(result, ()), old=x.shape[axis], new=length)
        weight, step = distance / (2 * length), x.shape[axis] / length
        result = lerp_along(result, first, second, weight, axis=axis, step=step, centre=0.5)
    return cast(result, x.dtype)


@Op
def _linear_integers(x: Tensor, *, size: Shape) -> Tensor:
    """The weights are whole multiples of 1 / scale. Pixels are split by `scale` first, so that no sum overflows."""
    scale = prod(2 * length for length in size)
    wide = cast(x, uint64 if x.dtype.kind == "uint" else int64)

    def weighted(pixels: Tensor) -> Tensor:
        for axis, length in enumerate(size, 2):
            *sides, distance = _neighbours.several(zero(pixels, ()), old=x.shape[axis], new=length)
            before, after = (take_in_order(pixels, each, axis=axis) for each in sides)
            weight = along(distance, axis, x.ndim)
            pixels = (2 * length - weight) * before + weight * after
        return pixels

    rest = weighted(wide % scale)
    floored = weighted(wide // scale) + rest // scale
    return cast(where((floored < 0) & (rest % scale != 0), floored + 1, floored), x.dtype)


def _distances(fraction: Tensor, tap: Tensor) -> Tensor:
    return where(tap < 2, fraction + (1 - tap), (tap - 1) - fraction)


def cubic_weights(fraction: Tensor, tap: Tensor) -> Tensor:
    """The weights of taps 0 to 3, for a place that is `fraction` of the way from tap 1 to tap 2."""
    a, d = _SHARPNESS, _distances(fraction, tap)
    return where((tap == 1) | (tap == 2), ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2))


def cubic_slopes(fraction: Tensor, tap: Tensor) -> Tensor:
    """The derivatives of `cubic_weights` by the fraction."""
    a, d = _SHARPNESS, _distances(fraction, tap)
    slopes = where((tap == 1) | (tap == 2), (3 * (a + 2) * d - 2 * (a + 3)) * d, a * (d - 2) * (3 * d - 4))
    return where(tap < 2, slopes, -slopes)


def cubic_taps(first: Tensor, fraction: Tensor, length: int) -> list[Tensor]:
    """The pixels and their weights, both (4, places), for places that lie `fraction` past the pixels `first`."""
    tap = reshape(positions(4, first.device), (4, 1))
    return [clip(first + (tap - 1), 0, length - 1), cubic_weights(fraction, cast(tap, fraction.dtype))]


def weighted_taps(x: Tensor, pixels: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Σ weights[t, i] · x[..., pixels[t, i], ...] over t."""
    spaced = reshape(weights, weights.shape + (1,) * (x.ndim - 1 - axis))
    return total(take_in_order(x, pixels, axis=axis) * spaced, axes=(axis,))


@Op
def _exact_cubic_taps(like: Tensor, *, old: int, new: int) -> list[Tensor]:
    centres = (2 * positions(new, like.device) + 1) * old - new
    return cubic_taps(centres // (2 * new), cast(centres % (2 * new), like.dtype) / (2 * new), old)


@Op
def _cubic(x: Tensor, *, size: Shape) -> Tensor:
    result = cast(x, x.dtype.arithmetic)
    for axis, length in enumerate(size, 2):
        pixels, weights = _exact_cubic_taps.several(zero(result, ()), old=x.shape[axis], new=length)
        result = weighted_taps(result, pixels, weights, axis)
    return cast(result, x.dtype)
