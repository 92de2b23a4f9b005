"""Convolution in any number of dimensions, on operands that have been checked.

An image x is (batch, channels, *lengths), a weight is (features, channels / groups, *taps), and their convolution y is
(batch, features, *windows). Each of the three ops here makes one of these from the other two, by a contraction with the
windows of an image, and their derivatives are one another.
"""

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.ops.primitives import along, broadcast, cast, copy, permute, reshape, select, total, zero
from portanet.ops.products import contract
from portanet.ops.windows import Sweep, Sweeps, slide, unslide


@Op
def convolve(x: Tensor, weight: Tensor, bias: Tensor, *, sweeps: Sweeps, groups: int) -> Tensor:
    """y, with a bias for each feature."""
    batch, depth_axes = x.shape[0], 1 + len(sweeps)
    filters = _grouped(weight, 0, groups)
    patches = _patches(x, sweeps, groups)
    y = contract(broadcast(filters, (batch, *filters.shape)), patches, row_axes=1, depth_axes=depth_axes)
    return _biased(reshape(y, (batch, weight.shape[0], *[sweep.windows for sweep in sweeps])), bias)


@Op
def convolve_transposed(y: Tensor, weight: Tensor, bias: Tensor, *, sweeps: Sweeps, groups: int) -> Tensor:
    """x, with a bias for each channel."""
    (batch, features, *windows), (_, own_channels, *taps) = y.shape, weight.shape
    spatial = range(3, 3 + len(sweeps))
    filters = _grouped(weight, 0, groups)
    if all(sweep.stride == 1 for sweep in sweeps):  # it is a convolution, with the filters turned around
        flipped = select(filters, ranges=(*map(range, filters.shape[:3]), *[range(each)[::-1] for each in taps]))
        turned = copy(permute(flipped, axes=(0, 2, 1, *spatial)))
        turned = reshape(turned, (groups * own_channels, features // groups, *taps))
        return convolve(y, turned, bias, sweeps=tuple(map(_reversed, sweeps)), groups=groups)

    # Each window's share of each of its taps, which are then added up in their places, and only then rounded.
    wide = y.dtype.arithmetic
    filters, grouped = permute(cast(filters, wide), axes=(0, 2, *spatial, 1)), _grouped(cast(y, wide), 1, groups)
    shares = contract(broadcast(filters, (batch, *filters.shape)), grouped, row_axes=1 + len(taps), depth_axes=1)
    shares = reshape(shares, (batch, groups * own_channels, *taps, *windows))
    paired = [axis for tap in range(2, 2 + len(taps)) for axis in (tap + len(taps), tap)]
    return cast(_biased(unslide(permute(shares, axes=(0, 1, *paired)), sweeps), bias), y.dtype)


@Op
def _correlate(x: Tensor, y: Tensor, *, sweeps: Sweeps, groups: int) -> Tensor:
    """The weight."""
    count = len(sweeps)
    taps, windows = range(3, 3 + count), range(3 + count, 3 + 2 * count)
    patches = permute(_patches(x, sweeps, groups), axes=(1, 0, *windows, 2, *taps))
    features = permute(_grouped(y, 1, groups), axes=(1, 2, 0, *range(3, 3 + count)))
    weight = contract(features, patches, row_axes=1, depth_axes=1 + count)
    return reshape(weight, (y.shape[1], x.shape[1] // groups, *[sweep.taps for sweep in sweeps]))


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    return reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _patches(x: Tensor, sweeps: Sweeps, groups: int) -> Tensor:
    """(batch, groups, channels / groups, *taps, *windows), as a view."""
    paired = slide(_grouped(x, 1, groups), sweeps)
    return permute(paired, axes=(0, 1, 2, *range(4, paired.ndim, 2), *range(3, paired.ndim, 2)))


def _biased(x: Tensor, bias: Tensor) -> Tensor:
    return x + along(bias, 1, x.ndim)


def _reversed(sweep: Sweep) -> Sweep:
    before = (sweep.taps - 1) * sweep.dilation - sweep.before
    return sweep._replace(length=sweep.windows, windows=sweep.length, before=before)


def _to_image(y: Tensor, weight: Tensor, sweeps: Sweeps, groups: int) -> Tensor:
    return convolve_transposed(y, weight, zero(y, (groups * weight.shape[1],)), sweeps=sweeps, groups=groups)


def _to_features(x: Tensor, weight: Tensor, sweeps: Sweeps, groups: int) -> Tensor:
    return convolve(x, weight, zero(x, weight.shape[:1]), sweeps=sweeps, groups=groups)


def _to_bias(grad: Tensor) -> Tensor:
    return total(grad, axes=(0, *range(2, grad.ndim)))


convolve.derivatives(
    x=lambda grad, weight, sweeps, groups: _to_image(grad, weight, sweeps, groups),
    weight=lambda grad, x, sweeps, groups: _correlate(x, grad, sweeps=sweeps, groups=groups),
    bias=_to_bias,
)
convolve_transposed.derivatives(
    y=lambda grad, weight, sweeps, groups: _to_features(grad, weight, sweeps, groups),
    weight=lambda grad, y, sweeps, groups: _correlate(grad, y, sweeps=sweeps, groups=groups),
    bias=_to_bias,
)
_correlate.derivatives(
    x=lambda grad, y, sweeps, groups: _to_image(y, grad, sweeps, groups),
    y=lambda grad, x, sweeps, groups: _to_features(x, grad, sweeps, groups),
)
