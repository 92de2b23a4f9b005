"""Convolution in any number of dimensions, on operands that have been checked.

An image x is (batch, channels, *lengths), a weight is (features, channels / groups, *taps), and their convolution y is
(batch, features, *windows). Each of the three ops here makes one of these from the other two, as a matrix product with
the image's patches: an implicit GEMM if the engine has contractions, else im2col. 3×3 filters go by Winograd's
algorithm, and depthwise ones by direct loops, on an engine that has those. The three ops' derivatives are one another.

In memory, images are channels last (NHWC) and weights features last (HWIO), whatever their shapes say. A patch is then
a few contiguous runs, and the ops after a convolution vectorise over channels however small the image is.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import gcd, prod

from portanet.compiler import nodes
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor
from portanet.dtypes import float32
from portanet.engines.axis_specs import Sliding
from portanet.engines.optional_specs import ContractionSpec, DepthwiseSpec, PaddedContractionSpec, WinogradSpec
from portanet.layout import Axes, inverse
from portanet.ops.primitives import (
    along,
    arranged,
    broadcast,
    cast,
    insert,
    merge_examples,
    order_of,
    permute,
    reshape,
    select,
    total,
    zero,
)
from portanet.ops.products import Windows, contract, contract_padded
from portanet.ops.windows import Stencil, Stencils, slide, sum_of_taps, unslide

_FEWEST_CHANNELS_FOR_PHASES, _MOST_PHASES = 16, 8  # or col2im, which has one wide product, is faster
_FEWEST_FILTERS_FOR_VECTORS = 8
_WINDOWS_IN_A_BAND = 256  # of a depthwise gradient, whose pixels then stay in a cache from tap to tap


def weight_order(ndim: int) -> Axes:
    """A weight that lies in this order, (*taps, channels, features), is not copied at each use."""
    return (*range(2, ndim), 1, 0)


@Op
def convolve(x: Tensor, weight: Tensor, bias: Tensor, *, stencils: Stencils, groups: int) -> Tensor:
    """y, with a bias for each feature."""
    shape = (x.shape[0], *[stencil.windows for stencil in stencils], weight.shape[0])
    if groups > 1 and weight.shape[1] == 1:
        if _suits_depthwise_kernel(x, len(weight), stencils, groups):
            y = _by_depthwise_kernel(x, weight, stencils, is_gradient=False)
        else:
            y = _depthwise(_patches(x, stencils, groups), _filters(weight, groups), len(stencils))
        y = cast(reshape(y, shape) + cast(bias, y.dtype), x.dtype)
    else:
        y = _multiply_patches(x, weight, stencils, groups)
        # The bias is added in the product's kernel, so that a half-precision sum is rounded once.
        y = reshape(_groups_last(y + reshape(cast(bias, y.dtype), (groups, 1, y.shape[-1]))), shape)
    return _channels_first(y)


@Op
def convolve_transposed(y: Tensor, weight: Tensor, bias: Tensor, *, stencils: Stencils, groups: int) -> Tensor:
    """x, with a bias for each channel."""
    (batch, features, *windows), (_, group_channels, *taps) = y.shape, weight.shape
    count, filters = len(stencils), _grouped(weight, 0, groups)
    spatial = range(3, 3 + count)
    if all(stencil.stride == 1 for stencil in stencils):  # it is a convolution, with the filters flipped
        flipped = select(filters, ranges=(*map(range, filters.shape[:3]), *[range(each)[::-1] for each in taps]))
        flipped_weight = permute(flipped, axes=(0, 2, 1, *spatial))
        flipped_weight = flipped_weight if _has_padded_kernel(y) else arranged(flipped_weight, (*spatial, 2, 0, 1))
        flipped_weight = reshape(flipped_weight, (groups * group_channels, features // groups, *taps))
        return convolve(y, flipped_weight, bias, stencils=tuple(map(_reversed, stencils)), groups=groups)

    overlaps = any(stencil.taps > stencil.stride for stencil in stencils)
    is_wide = group_channels >= _FEWEST_CHANNELS_FOR_PHASES or _is_channelwise(len(bias), features, groups)
    if overlaps and is_wide and prod(each.stride for each in stencils) <= _MOST_PHASES:
        return _phase_by_phase(y, weight, bias, stencils, groups)

    # A matrix product gives each window's contribution to each tap. col2im sums those, and only then are they rounded.
    wide = y.dtype.arithmetic
    filters = permute(cast(filters, wide), axes=(0, 1, *spatial, 2))
    columns = contract(_pixels(cast(y, wide), groups), filters, row_axes=1, depth_axes=1)
    columns = reshape(columns, (groups, batch, *windows, *taps, group_channels))
    paired = [axis for window in range(2, 2 + count) for axis in (window, window + count)]
    columns = permute(columns, axes=(1, *paired, 0, columns.ndim - 1))
    x = unslide(_channels_first(reshape(columns, (*columns.shape[:-2], groups * group_channels))), stencils)
    return cast(x + along(bias, 1, x.ndim), y.dtype)


def _phase_by_phase(y: Tensor, weight: Tensor, bias: Tensor, stencils: Stencils, groups: int) -> Tensor:
    """Polyphase decomposition: the pixels that lie whole strides apart get some of the taps, with a stride of 1."""
    x = broadcast(along(bias, 1, y.ndim), (len(y), len(bias), *[stencil.length for stencil in stencils]))
    for phases in product(*map(_phases, stencils)):
        pixels, taps, parts = zip(*phases, strict=True)
        some_taps = select(weight, ranges=(*map(range, weight.shape[:2]), *taps))
        piece = convolve_transposed(y, some_taps, bias, stencils=parts, groups=groups)
        x = insert(x, piece, ranges=(*map(range, x.shape[:2]), *pixels), order=(0, *range(2, x.ndim), 1))
    return x


def _phases(whole: Stencil) -> Iterator[tuple[range, range, Stencil]]:
    """For each phase that some tap reaches: its pixels, its taps, and how those slide over these."""
    common = gcd(whole.stride, whole.dilation)
    for first in range(min(whole.stride // common, whole.taps)):
        shift, phase = divmod(first * whole.dilation - whole.before, whole.stride)
        pixels, taps = range(phase, whole.length, whole.stride), range(first, whole.taps, whole.stride // common)
        if pixels:
            yield pixels, taps, Stencil(len(pixels), whole.windows, len(taps), 1, whole.dilation // common, -shift)


@Op
def _correlate(x: Tensor, y: Tensor, *, stencils: Stencils, groups: int) -> Tensor:
    """The weight's gradient, from an image x and a cotangent y."""
    count, pixels = len(stencils), _pixels(y, groups)
    places, within = range(1, 2 + count), range(2 + count, 3 + 2 * count)
    pixels = reshape(pixels, (groups, x.shape[0], *[stencil.windows for stencil in stencils], pixels.shape[-1]))
    if _suits_depthwise_kernel(x, y.shape[1], stencils, groups):
        weight = cast(_by_depthwise_kernel(x, y, stencils, is_gradient=True), x.dtype)
    elif groups > 1 and x.shape[1] == groups:
        spaced = reshape(pixels, (*pixels.shape[:-1], *(1,) * count, pixels.shape[-1]))
        weight = cast(_summed_products(_patches(x, stencils, groups), spaced, tuple(places)), x.dtype)
    elif _suits_winograd(x, y.shape[1], stencils, groups):
        weight = _groups_last(_by_winograd(x, pixels, stencils, groups, is_gradient=True))
    else:
        weight = _groups_last(_contract_patches(x, stencils, groups, (0, *within, *places), pixels))
    weight = reshape(weight, (*[stencil.taps for stencil in stencils], x.shape[1] // groups, y.shape[1]))
    return permute(weight, axes=inverse(weight_order(weight.ndim)))


def _multiply_patches(x: Tensor, weight: Tensor, stencils: Stencils, groups: int) -> Tensor:
    """(groups, batch · windows, features / groups)."""
    if _suits_winograd(x, len(weight), stencils, groups):
        return _by_winograd(x, _filters(arranged(weight, weight_order(4)), groups), stencils, groups, is_gradient=False)
    count = len(stencils)
    axes, filters = tuple(range(3 + 2 * count)), _filters(weight, groups)
    if _has_padded_kernel(x) and order_of(x) == order_of(weight) == tuple(range(x.ndim)):
        # Both lie channels first, so the depth runs that way, and neither is copied.
        axes = (*axes[: 2 + count], axes[-1], *axes[2 + count : -1])
        filters = permute(_grouped(weight, 0, groups), axes=(0, *range(2, 3 + count), 1))
    return _contract_patches(x, stencils, groups, axes, filters)


def _suits_winograd(x: Tensor, features: int, stencils: Stencils, groups: int) -> bool:
    """Its transforms are repaid only by enough channels and features, and its 2×2 results by enough windows."""
    is_plain = all(each.stride == each.dilation == 1 and each.windows > 2 for each in stencils)
    is_3x3 = is_plain and [each.taps for each in stencils] == [3, 3]
    is_wide = min(x.shape[1], features) >= groups * WinogradSpec.FEWEST
    has_kernel = WinogradSpec in x.device.info.optional_families and x.dtype.arithmetic is float32
    return has_kernel and is_3x3 and is_wide and x.size > 0


_winograd = Primitive(nodes.winograd).batched_as_it_is()


def _by_winograd(x: Tensor, b: Tensor, stencils: Stencils, groups: int, *, is_gradient: bool) -> Tensor:
    images = permute(_grouped(_channels_last(x), 1, groups), axes=(1, 0, 3, 4, 2))
    windows, padding = zip(*[(each.windows, each.before) for each in stencils], strict=True)
    return _winograd(images, b, windows=windows, padding=padding, is_gradient=is_gradient)


def _has_padded_kernel(x: Tensor) -> bool:
    return x.size > 0 and {ContractionSpec, PaddedContractionSpec} <= x.device.info.optional_families


def _contract_patches(x: Tensor, stencils: Stencils, groups: int, axes: Axes, b: Tensor) -> Tensor:
    """The contraction of `_patches`, with its axes in this order, and `b`."""
    count = len(stencils)
    if not _has_padded_kernel(x):
        return contract(permute(_patches(x, stencils, groups), axes=axes), b, row_axes=1 + count, depth_axes=1 + count)
    group_channels = x.shape[1] // groups
    shape = (groups, len(x), *[each.windows for each in stencils], *[each.taps for each in stencils], group_channels)
    # Along each of the image's axes, how far a step along some of the patches' axes goes.
    moves = [{1: 1}, {0: group_channels, len(shape) - 1: 1}]
    moves += [{2 + at: stencil.stride, 2 + count + at: stencil.dilation} for at, stencil in enumerate(stencils)]
    steps = [tuple([move.get(axis, 0) * (length > 1) for axis, length in enumerate(shape)]) for move in moves]
    windows = Windows(shape, (0, 0, *[-stencil.before for stencil in stencils]), tuple(steps))
    return contract_padded(x, b, windows=windows.permute(axes), row_axes=1 + count, depth_axes=1 + count)


def _is_channelwise(channels: int, features: int, groups: int) -> bool:
    """Whether it is depthwise, and so goes in vectors of channels. With many filters a channel, those fill a vector."""
    return channels == groups > 1 and features < _FEWEST_FILTERS_FOR_VECTORS * groups


def _suits_depthwise_kernel(x: Tensor, features: int, stencils: Stencils, groups: int) -> bool:
    has_kernel = DepthwiseSpec in x.device.info.optional_families and x.dtype.is_float and x.size > 0
    return has_kernel and len(stencils) <= 2 and _is_channelwise(x.shape[1], features, groups)


_depthwise_sums = Primitive(nodes.depthwise).batched_as_it_is()


def _by_depthwise_kernel(x: Tensor, b: Tensor, stencils: Stencils, *, is_gradient: bool) -> Tensor:
    """(windows, features) if `b` is the weight, or if it is the cotangent, (taps, features)."""
    down, across = (Stencil(1, 1, 1), *stencils)[-2:]  # a signal is an image of one row
    features, pixels = b.shape[1] if is_gradient else len(b), _as_pixels(x)
    for_each_filter = broadcast(reshape(pixels, (*pixels.shape, 1)), (*pixels.shape, features // x.shape[1]))
    images = reshape(for_each_filter, (len(x), down.length, across.length, features))
    sliding = {"down": Sliding(*down[1:]), "across": Sliding(*across[1:])}
    if not is_gradient:
        filters = permute(arranged(b, weight_order(b.ndim)), axes=weight_order(b.ndim))
        return _depthwise_sums(images, reshape(filters, (down.taps, across.taps, features)), **sliding, band=None)
    taps, cotangents = down.taps * across.taps, reshape(_as_pixels(b), (len(b), down.windows, across.windows, features))
    band = -(-max(_WINDOWS_IN_A_BAND, 8 * taps) // across.windows)  # so that the bands' sums take little memory
    sums = _depthwise_sums(images, cotangents, **sliding, band=band)
    return total(reshape(sums, (len(sums) // taps, taps, features)), axes=(0,))


def _depthwise(patches: Tensor, filters: Tensor, count: int) -> Tensor:
    """With one channel a group there is no matrix to multiply: it is a sum over the taps, for vectors of channels."""
    spaced = reshape(filters, (filters.shape[0], *(1,) * (1 + count), *filters.shape[1:-2], filters.shape[-1]))
    return _summed_products(patches, spaced, tuple(range(2 + count, 2 + 2 * count)))


def _summed_products(a: Tensor, b: Tensor, axes: Axes) -> Tensor:
    """Σ a · b over `axes` in wide arithmetic, for operands that broadcast, with the groups moved last but one."""
    order, shape = (*range(1, a.ndim - 1), 0, a.ndim - 1), (*a.shape[:-1], b.shape[-1])
    a, b = [permute(broadcast(each, shape), axes=order) for each in (a, b)]
    return sum_of_taps(_wide_product, a, b, axes=tuple([axis - 1 for axis in axes]))


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    return cast(a, a.dtype.arithmetic) * cast(b, b.dtype.arithmetic)


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    return reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _groups_last(product: Tensor) -> Tensor:
    return permute(product, axes=(1, 0, 2))


def _channels_last(x: Tensor) -> Tensor:
    return arranged(x, (0, *range(2, x.ndim), 1))


def _as_pixels(x: Tensor) -> Tensor:
    """(batch, *lengths, channels), contiguous."""
    return permute(_channels_last(x), axes=(0, *range(2, x.ndim), 1))


def _channels_first(x: Tensor) -> Tensor:
    return permute(x, axes=(0, x.ndim - 1, *range(1, x.ndim - 1)))


def _patches(x: Tensor, stencils: Stencils, groups: int) -> Tensor:
    """(groups, batch, *windows, *taps, channels / groups), as a view."""
    paired = _grouped(slide(_channels_last(x), stencils), 1, groups)
    return permute(paired, axes=(1, 0, *range(3, paired.ndim, 2), *range(4, paired.ndim, 2), 2))


def _pixels(y: Tensor, groups: int) -> Tensor:
    """(groups, batch · windows, features / groups)."""
    pixels = _as_pixels(y)
    return permute(reshape(pixels, (prod(pixels.shape[:-1]), groups, y.shape[1] // groups)), axes=(1, 0, 2))


def _filters(weight: Tensor, groups: int) -> Tensor:
    """(groups, *taps, channels / groups, features / groups)."""
    is_readable = _has_padded_kernel(weight) and order_of(weight)[-1] < 2  # in runs of features, or of channels
    grouped = _grouped(weight if is_readable else arranged(weight, weight_order(weight.ndim)), 0, groups)
    return permute(grouped, axes=(0, *range(3, grouped.ndim), 2, 1))


def _reversed(stencil: Stencil) -> Stencil:
    before = (stencil.taps - 1) * stencil.dilation - stencil.before
    return stencil._replace(length=stencil.windows, windows=stencil.length, before=before)


def _to_image(y: Tensor, weight: Tensor, stencils: Stencils, groups: int) -> Tensor:
    return convolve_transposed(y, weight, zero(y, (groups * weight.shape[1],)), stencils=stencils, groups=groups)


def _to_features(x: Tensor, weight: Tensor, stencils: Stencils, groups: int) -> Tensor:
    return convolve(x, weight, zero(x, weight.shape[:1]), stencils=stencils, groups=groups)


def _to_bias(grad: Tensor) -> Tensor:
    return total(grad, axes=(0, *range(2, grad.ndim)))


convolve.derivatives(
    x=lambda grad, weight, stencils, groups: _to_image(grad, weight, stencils, groups),
    weight=lambda grad, x, stencils, groups: _correlate(x, grad, stencils=stencils, groups=groups),
    bias=_to_bias,
)
convolve_transposed.derivatives(
    y=lambda grad, weight, stencils, groups: _to_features(grad, weight, stencils, groups),
    weight=lambda grad, y, stencils, groups: _correlate(grad, y, stencils=stencils, groups=groups),
    bias=_to_bias,
)
_correlate.derivatives(
    x=lambda grad, y, stencils, groups: _to_image(y, grad, stencils, groups),
    y=lambda grad, x, stencils, groups: _to_features(x, grad, stencils, groups),
)


def _convolve_examples(
    op: Op, x: Tensor, weight: Tensor, bias: Tensor, *, mapped: tuple[bool, ...], stencils: Stencils, groups: int
) -> Tensor | None:
    """Examples that share the filters are one larger batch. Otherwise each is one of a batch of matrix products."""
    if any(mapped[1:]):
        return None
    y = op(merge_examples(x), weight, bias, stencils=stencils, groups=groups)
    return reshape(y, (*x.shape[:2], *y.shape[1:]))


convolve.batching(partial(_convolve_examples, convolve))
convolve_transposed.batching(partial(_convolve_examples, convolve_transposed))
