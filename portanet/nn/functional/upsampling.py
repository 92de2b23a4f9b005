"""Resampling at PyTorch's coordinates."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import float32, int64
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import Shape
from portanet.nn.functional.activations import widened
from portanet.ops.arithmetic import maximum, minimum
from portanet.ops.gathering import take_in_order
from portanet.ops.images import cubic_taps, in_fastest_order, lerp_along, weighted_taps
from portanet.ops.operands import as_integers, as_real, as_tensor, is_several, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import cast, positions, zero
from portanet.ops.rounding import floor

__all__ = ["interpolate"]

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"]

_RANKS = {
    "nearest": (3, 4, 5),
    "nearest-exact": (3, 4, 5),
    "linear": (3,),
    "bilinear": (4,),
    "bicubic": (4,),
    "trilinear": (5,),
}


@operation()
def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """(batch, channels, *lengths) resampled to `size`, or to floor(lengths · scale_factor), along one to three axes.

    With s = 1 / scale_factor, or in / out, new position i reads at floor(i · s) for "nearest", at floor((i + ½) · s)
    for "nearest-exact", and between the neighbours of (i + ½) · s − ½ for "linear", "bilinear" and "trilinear".
    "bicubic" fits a cubic to the four pixels around that place, and may overshoot. `align_corners` makes the place
    i · (in − 1) / (out − 1). `recompute_scale_factor` takes in / out for s in any case.
    """
    x = as_tensor("interpolate", input)
    if mode not in _RANKS:
        raise ArgumentError(f"interpolate: {mode!r} is not a supported mode; use one of {', '.join(_RANKS)}")
    if x.ndim not in _RANKS[mode]:
        raise ShapeError(
            f"interpolate: {mode!r} cannot resample the shape {x.shape}; pass (batch, channels) and then one length "
            "for 'linear', two for 'bilinear' and 'bicubic' or three for 'trilinear', or any of these for 'nearest'"
        )
    old = x.shape[2:]
    new, factors = _new_lengths(old, size, scale_factor)
    if min(*old, *new) < 1:
        raise ShapeError(f"interpolate: cannot resample the lengths {old} to {new}; each is at least 1")
    if factors is None or recompute_scale_factor:
        steps = [before / after for before, after in zip(old, new, strict=True)]
    else:
        # As in PyTorch, a fraction left over in the factor is ignored if the lengths are in one of these ratios.
        ratios = (1,) if mode.endswith("linear") else (1, 2) if (mode, x.ndim) == ("nearest", 4) else ()
        steps = [
            before / after if after / before in ratios else 1 / factor
            for before, after, factor in zip(old, new, factors, strict=True)
        ]
    if mode.startswith("nearest"):
        if align_corners is not None:
            raise ArgumentError(f"interpolate: {mode!r} has no corners to align; leave out align_corners")
        return _nearest(x, lengths=new, steps=tuple(steps), centre=0.0 if mode == "nearest" else 0.5)
    require("interpolate", x.dtype, FLOATS)
    if align_corners:
        steps = [(before - 1) / max(after - 1, 1) for before, after in zip(old, new, strict=True)]
    method = _cubic if mode == "bicubic" else _linear
    return method(x, lengths=new, steps=tuple(steps), centre=0.0 if align_corners else 0.5)


def _new_lengths(old: Shape, size: Any, scale_factor: Any) -> tuple[Shape, list[float] | None]:
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"interpolate: got size={size} and scale_factor={scale_factor}; pass exactly one of them")
    given = scale_factor if size is None else size
    each = list(given) if is_several(given) else [given] * len(old)
    if len(each) != len(old):
        raise ShapeError(f"interpolate: {given} does not fit the lengths {old}; pass one number, or one for each")
    if size is not None:
        return as_integers("interpolate", "a size", each), None
    factors = [as_real("interpolate", factor) for factor in each]
    if not all(0 < factor < math.inf for factor in factors):
        raise ArgumentError(f"interpolate: scale_factor={given} is not allowed; pass positive numbers")
    return tuple([math.floor(length * factor) for length, factor in zip(old, factors, strict=True)]), factors


@Op
def _nearest_pixels(like: Tensor, *, old: int, new: int, step: float, centre: float) -> Tensor:
    """Positions are rounded to `float32`, as PyTorch's are, which decides those that fall on a boundary."""
    return minimum(cast((cast(positions(new, like.device), float32) + centre) * step, int64), old - 1)


@Op
def _nearest(x: Tensor, *, lengths: Shape, steps: tuple[float, ...], centre: float) -> Tensor:
    result = widened(x) if x.dtype.is_float and x.requires_grad else x  # so that the gradient's sums round once
    for axis, (length, step) in enumerate(zip(lengths, steps, strict=True), 2):
        pixels = _nearest_pixels(zero(result, ()), old=x.shape[axis], new=length, step=step, centre=centre)
        result = take_in_order(result, pixels, axis=axis)
    return cast(result, x.dtype)


@Op
def _linear_taps(like: Tensor, *, old: int, new: int, step: float, centre: float) -> list[Tensor]:
    """The pixels on either side of each new one, and the weight of the second."""
    places = maximum((cast(positions(new, like.device), like.dtype) + centre) * step - centre, 0)
    first = minimum(cast(places, int64), old - 1)
    return [first, minimum(first + 1, old - 1), places - cast(first, like.dtype)]


@Op
def _linear(x: Tensor, *, lengths: Shape, steps: tuple[float, ...], centre: float) -> Tensor:
    result = widened(x)
    for axis, length in in_fastest_order(x, lengths):
        step = steps[axis - 2]
        taps = _linear_taps.several(zero(result, ()), old=x.shape[axis], new=length, step=step, centre=centre)
        result = lerp_along(result, *taps, axis=axis, step=step, centre=centre)
    return cast(result, x.dtype)


@Op
def _cubic_taps(like: Tensor, *, old: int, new: int, step: float, centre: float) -> list[Tensor]:
    places = (cast(positions(new, like.device), like.dtype) + centre) * step - centre
    return cubic_taps(cast(floor(places), int64), places - floor(places), old)


@Op
def _cubic(x: Tensor, *, lengths: Shape, steps: tuple[float, ...], centre: float) -> Tensor:
    result = widened(x)
    for axis, (length, step) in enumerate(zip(lengths, steps, strict=True), 2):
        pixels, weights = _cubic_taps.several(zero(result, ()), old=x.shape[axis], new=length, step=step, centre=centre)
        result = weighted_taps(result, pixels, weights, axis)
    return cast(result, x.dtype)
