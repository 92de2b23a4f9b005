"""Reading an image at any points, as a spatial transformer or a warp by optical flow does.

Each point is a weighted sum of the pixels around it, its taps.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod
from operator import and_, mul
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from portanet.core.dispatch import Op
from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, int64
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import Shape
from portanet.ops import rounding
from portanet.ops.arithmetic import clip
from portanet.ops.gathering import add_at, gather
from portanet.ops.images import cubic_slopes, cubic_weights
from portanet.ops.joining import stack
from portanet.ops.logic import where
from portanet.ops.operands import as_shape, as_tensor, require, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import along, broadcast, cast, part, positions, reshape, total, zero
from portanet.ops.windows import sum_of_taps

__all__ = ["affine_grid", "grid_sample"]

Mode: TypeAlias = Literal["bilinear", "nearest", "bicubic"]
PaddingMode: TypeAlias = Literal["zeros", "border", "reflection"]

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}  # along each axis


@operation(compute="nothing")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: Mode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """y[n, c, p] = input[n, c] interpolated at the point grid[n, p].

    (batch, channels, height, width) with a grid (batch, rows, columns, 2) gives (batch, channels, rows, columns).
    Volumes have one more axis in all three, and points of 3 coordinates; "bilinear" is then trilinear, and there is no
    "bicubic". A point is (x, y[, z]), the last axis first. Along a length l, the coordinate g lies at pixel
    ((g + 1) · l − 1) / 2, or with `align_corners` at (g + 1) · (l − 1) / 2. Beyond the image there are "zeros", its
    "border" pixels, or its "reflection" about g = ±1.
    """
    dtype, (x, grid) = unify("grid_sample", input, grid)
    for each in x, grid:
        require("grid_sample", each.dtype, FLOATS)
    for option, value, allowed in ("mode", mode, Mode), ("padding_mode", padding_mode, PaddingMode):
        if value not in get_args(allowed):
            raise ArgumentError(f"grid_sample: {option} is {value!r}; use one of {', '.join(get_args(allowed))}")
    if x.ndim not in (4, 5) or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise ShapeError(
            f"grid_sample: an input of shape {x.shape} does not fit a grid of {grid.shape}; pass (batch, channels, "
            "height, width) and (batch, rows, columns, 2), or for volumes one more axis in each and 3 coordinates"
        )
    if 0 in x.shape[2:]:
        raise ShapeError(f"grid_sample: an input of shape {x.shape} has no pixel to read; each length is at least 1")
    if mode == "bicubic" and x.ndim == 5:
        raise ArgumentError("grid_sample: mode is 'bicubic', which is for images; use 'bilinear' for volumes")
    return _sample(x, grid, method=_Method(mode, padding_mode, bool(align_corners), dtype))[0]


class _Method(NamedTuple):
    mode: str
    padding: str
    aligned: bool
    dtype: DType

    def padded(self, place: Tensor, length: int) -> tuple[Tensor, Tensor | float]:
        """The place whose value the padding repeats at `place`, and its derivative."""
        if self.padding == "zeros":
            return place, 1.0
        slope: Tensor | float = 1.0
        if self.padding == "reflection":
            mirror, span = (0.0, max(length - 1, 1)) if self.aligned else (-0.5, length)
            phase = abs(place - mirror) % (2 * span)
            slope = where((phase > span) == (place < mirror), 1.0, -1.0)
            place = where(phase > span, 2 * span - phase, phase) + mirror
        # Unlike `clip`, this sends NaN to a pixel, and gives no gradient at the border itself.
        is_within = (place > 0) & (place < length - 1)
        return where(is_within, place, where(place > 0, length - 1, zero(place))), where(is_within, slope, 0.0)


class _Axis(NamedTuple):
    """The taps along one of the image's axes. Each tensor broadcasts to (batch, 1, taps, points)."""

    pixels: Tensor
    is_inside: Tensor
    weights: Tensor | float
    slopes: Tensor | float
    """The weights' derivatives by the grid's coordinate."""


def _axis(coordinate: Tensor, tap: Tensor, length: int, method: _Method) -> _Axis:
    scale = (length - method.aligned) / 2
    place = (coordinate + 1) * scale - (0 if method.aligned else 0.5)
    weights: Tensor | float
    slopes: Tensor | float
    if method.mode == "bicubic":  # the taps are padded, not the point
        first = rounding.floor(place)
        pixels, _ = method.padded(first + (tap - 1), length)
        weights, slopes = cubic_weights(place - first, tap), cubic_slopes(place - first, tap) * scale
    elif method.mode == "bilinear":
        place, slope = method.padded(place, length)
        first = rounding.floor(place)
        pixels, weights = first + tap, where(tap == 0, 1 - (place - first), place - first)
        slopes = (2 * tap - 1) * slope * scale
    else:
        pixels, weights, slopes = rounding.round(method.padded(place, length)[0]), 1.0, 0.0
    return _Axis(clip(cast(pixels, int64), 0, length - 1), (pixels >= 0) & (pixels < length), weights, slopes)


class _Taps:
    """Where the points of a grid read an image. Values at the taps are (batch, channels, taps, points)."""

    def __init__(self, image: Shape, grid: Tensor, method: _Method) -> None:
        (batch, channels, *lengths), each, self._wide = image, _TAPS[method.mode], method.dtype.arithmetic
        count, points = each ** len(lengths), prod(grid.shape[1:-1])
        self.shape, self._flat = (batch, channels, count, points), (batch, channels, prod(lengths))
        numbers, grid = along(positions(count, grid.device), 2, 4), reshape(grid, (batch, points, len(lengths)))
        self.axes = []  # in the order of a point's coordinates
        for at, length in enumerate(reversed(lengths)):
            coordinate = reshape(cast(part(grid, 2, slice(at, at + 1)), self._wide), (batch, 1, 1, points))
            self.axes.append(_axis(coordinate, cast(numbers // each**at % each, self._wide), length, method))
        offsets = self.axes[-1].pixels
        for axis, length in zip(self.axes[-2::-1], lengths[1:], strict=True):
            offsets = offsets * length + axis.pixels
        self._indices = broadcast(reshape(offsets, (batch, 1, count * points)), (batch, channels, count * points))
        self._is_inside = reduce(and_, [axis.is_inside for axis in self.axes])

    def read(self, x: Tensor) -> Tensor:
        return self._values(x, reshape(self._indices, self.shape), self._is_inside)

    def interpolate(self, x: Tensor) -> Tensor:
        """The sum of the taps' values times their weights."""
        if self.shape[2] == 1:
            return self.read(x)

        def term(indices: Tensor, is_inside: Tensor, weights: Tensor) -> Tensor:
            return self._values(x, indices, is_inside) * weights

        parts = reshape(self._indices, self.shape), self._is_inside, self.weights()
        return sum_of_taps(term, *[broadcast(each, self.shape) for each in parts], axes=(2,), gathers=True)

    def _values(self, x: Tensor, indices: Tensor, is_inside: Tensor) -> Tensor:
        flat = reshape(indices, (*indices.shape[:2], prod(indices.shape[2:])))
        found = gather(cast(reshape(x, self._flat), self._wide), flat, axis=2)
        return where(is_inside, reshape(found, indices.shape), 0)

    def add_up(self, values: Tensor) -> Tensor:
        """The transpose of `read`, as (batch, channels, pixels)."""
        updates = reshape(broadcast(where(self._is_inside, values, 0), self.shape), self._indices.shape)
        return add_at(zero(updates, self._flat), self._indices, updates, axis=2)

    def weights(self, sloped: _Axis | None = None) -> Any:
        """The taps' weights, or their derivatives along the axis `sloped`."""
        return reduce(mul, [axis.slopes if axis is sloped else axis.weights for axis in self.axes])


def _grid_sample(x: Tensor, grid: Tensor, *, method: _Method) -> list[Tensor]:
    sums = _Taps(x.shape, grid, method).interpolate(x)
    return [reshape(cast(sums, method.dtype), (*x.shape[:2], *grid.shape[1:-1]))]


def _grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *, method: _Method) -> list[Tensor]:
    taps = _Taps(x.shape, grid, method)
    grad = reshape(cast(grad, method.dtype.arithmetic), (*x.shape[:2], 1, taps.shape[-1]))
    grad_x = reshape(cast(taps.add_up(grad * taps.weights()), x.dtype), x.shape)
    if method.mode == "nearest":
        return [grad_x, zero(grid)]
    by_weight = (taps.read(x) * grad).sum(1, keepdims=True)
    grad_grid = stack([total(by_weight * taps.weights(axis), axes=(1, 2)) for axis in taps.axes], axis=-1)
    return [grad_x, reshape(cast(grad_grid, grid.dtype), grid.shape)]


_sample = Fused(_grid_sample, _grid_sample_backward)


@operation(compute="nothing")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` whose point for the pixel at (x, y[, z]) is theta[n] · (x, y[, z], 1).

    `theta` (batch, 2, 3) and a `size` (batch, channels, height, width) give (batch, height, width, 2). For volumes,
    (batch, 3, 4) and a size with a depth give (batch, depth, height, width, 3). Along a length l, pixel i is at
    (2·i + 1 − l) / l, or with `align_corners` at (2·i + 1 − l) / (l − 1).
    """
    theta, shape = as_tensor("affine_grid", theta), as_shape("affine_grid", size)
    require("affine_grid", theta.dtype, FLOATS)
    if len(shape) not in (4, 5) or theta.shape != (shape[0], len(shape) - 2, len(shape) - 1) or 0 in shape[2:]:
        raise ShapeError(
            f"affine_grid: a theta of shape {theta.shape} does not fit the size {shape}; pass (batch, 2, 3) and "
            "(batch, channels, height, width), or (batch, 3, 4) and a size with a depth, with lengths of at least 1"
        )
    return _affine_grid(theta, lengths=shape[2:], aligned=bool(align_corners))


def _homogeneous(like: Tensor, lengths: Shape, aligned: bool) -> Tensor:
    """Each pixel's (x, y[, z], 1), as (*lengths, 1, coordinates + 1)."""
    rank, wide = len(lengths), like.dtype.arithmetic
    column = along(positions(rank + 1, like.device), rank + 1, rank + 2)
    points = cast(column == rank, wide)
    for axis, length in enumerate(lengths):
        centres = cast(2 * positions(length, like.device) + (1 - length), wide) / max(length - aligned, 1)
        points = where(column == rank - 1 - axis, along(centres, axis, rank + 2), points)
    return points


@Op
def _affine_grid(theta: Tensor, *, lengths: Shape, aligned: bool) -> Tensor:
    spaced = reshape(cast(theta, theta.dtype.arithmetic), (len(theta), *(1,) * len(lengths), *theta.shape[1:]))
    return cast(total(spaced * _homogeneous(theta, lengths, aligned), axes=(spaced.ndim - 1,)), theta.dtype)


@Op
def _to_theta(grad: Tensor, *, lengths: Shape, aligned: bool) -> Tensor:
    """The transpose of `_affine_grid`."""
    terms = reshape(cast(grad, grad.dtype.arithmetic), (*grad.shape, 1)) * _homogeneous(grad, lengths, aligned)
    return cast(total(terms, axes=tuple(range(1, 1 + len(lengths)))), grad.dtype)


_affine_grid.derivatives(theta=lambda grad, lengths, aligned: _to_theta(grad, lengths=lengths, aligned=aligned))
_to_theta.derivatives(x=lambda grad, lengths, aligned: _affine_grid(grad, lengths=lengths, aligned=aligned))
