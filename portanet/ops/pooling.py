"""Pooling over the last axes, on checked operands. A tap is a position in a window, and a winner is its argmax."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from math import inf, prod

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive, needs_gradient
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import bool_, int8, int16, int32
from portanet.engines.axis_specs import (
    AveragePoolGradientSpec,
    AveragePoolSpec,
    MaxPoolGradientSpec,
    MaxPoolSpec,
    PoolSpec,
    Sliding,
)
from portanet.engines.device import Device
from portanet.engines.scalar import Operand
from portanet.layout import Axes, Shape, dense
from portanet.ops.arithmetic import add, maximum, minimum
from portanet.ops.logic import where
from portanet.ops.primitives import (
    along,
    broadcast,
    cast,
    copy,
    order_of,
    permute,
    positions,
    reshape,
    spread,
    total,
    with_examples_merged,
)
from portanet.ops.reductions import is_extreme, largest, smallest
from portanet.ops.windows import FEW_TAPS, Stencil, Stencils, each_tap, slide, unslide

_FEWEST_LANES = 4


def _windowed(pooled: Shape, stencils: Stencils) -> tuple[Shape, tuple[int, ...]]:
    """The shape of the windows that pool to this one, and its axes of taps."""
    shape = (*pooled[: -len(stencils)], *[each for stencil in stencils for each in (stencil.windows, stencil.taps)])
    return shape, tuple(range(len(pooled) - len(stencils) + 1, len(shape), 2))


def _are_few(stencils: Stencils) -> bool:
    return prod(stencil.taps for stencil in stencils) <= FEW_TAPS


def _padded_low(x: Tensor, stencils: Stencils) -> Tensor:
    return slide(x, stencils, -inf if x.dtype.is_float else int(x.dtype.limits.min))


def _is_not_padding(stencils: Stencils, device: Device) -> Tensor:
    return slide(literal(True, bool_, device, tuple([stencil.length for stencil in stencils])), stencils, False)


def _tap_numbers(shape: Shape, axes: tuple[int, ...], device: Device) -> Tensor:
    taps = tuple([length if axis in axes else 1 for axis, length in enumerate(shape)])
    return broadcast(reshape(positions(prod(taps), device), taps), shape)


def _has_kernel(
    family: type[PoolSpec], x: Tensor, stencils: Stencils, order: Axes | None = None, *, is_training: bool = False
) -> bool:
    """`order` is the image's, if that is not `x`. A kernel's vectors hold channels, and a map's run along rows.

    Training would take so many maps that a kernel is faster even with narrow vectors.
    """
    info, channels_are_last = x.device.info, (order or order_of(x))[-1] == 1
    fits = x.size > 0 and len(stencils) <= 2 and prod(stencil.taps for stencil in stencils) <= PoolSpec.MOST_TAPS
    lanes = min(info.vector_lanes, _FEWEST_LANES) if is_training else info.vector_lanes
    fills_vectors = channels_are_last and x.shape[1] % lanes == 0 and x.dtype.arithmetic.itemsize == 4
    suits = (info.vector_lanes == 1 or fills_vectors) and not _are_small_tiles(stencils)
    return family in info.optional_families and fits and suits


def _are_small_tiles(stencils: Stencils) -> bool:
    """Such windows are a reshape of the image, so pooling them is a map, which unlike a kernel fuses."""
    is_tiled = [
        (each.stride, each.dilation, each.before, each.span) == (each.taps, 1, 0, each.length) for each in stencils
    ]
    return all(is_tiled) and _are_few(stencils)


@Primitive
def _kernel(
    *inputs: Node,
    family: Callable[..., PoolSpec],
    stencils: Stencils,
    gradient_order: Axes | None = None,
    with_winners: bool = False,
    **options: object,
) -> list[Node]:
    """A pooled result in the input's memory order, or a gradient in `gradient_order`. `options` go to the spec."""
    leading, is_gradient = inputs[0].shape[:2], gradient_order is not None
    shape = (*leading, *[stencil.length if is_gradient else stencil.windows for stencil in stencils])
    layout = dense(shape, gradient_order or inputs[0].layout.order)
    lacking = 2 - len(stencils)  # a sequence is an image of one row
    both = (Stencil(1, 1, 1),) * lacking + stencils
    sizes = (*leading, *[each.length for each in both]), *[Sliding(*each[1:]) for each in both]

    def build(*given: Operand) -> PoolSpec:
        flat = [replace(each, strides=each.strides[:2] + (0,) * lacking + each.strides[2:]) for each in given]
        return family(*sizes, *([flat[-1], *flat[:-1]] if is_gradient else flat), **options)

    winners = [int8 if prod(stencil.taps for stencil in stencils) < 128 else int16] if with_winners else []
    return nodes.kernel(build, inputs, [(dtype, layout) for dtype in (inputs[0].dtype, *winners)])


@_kernel.batching
def _pool_examples(*inputs: Tensor, **params: Hashable) -> list[Tensor]:
    return with_examples_merged(_kernel, *inputs, **params)


def _in_two_passes(
    x: Tensor, stencils: Stencils, first: Callable[..., Tensor], second: Callable[..., Tensor]
) -> Tensor:
    """Pool a volume as images, which the kernels take: each plane by `first`, and then through the planes by `second`.

    In this order, the first of tied maxima is still the first in row-major order.
    """
    (batch, channels, depth, *plane), windows = x.shape, [stencil.windows for stencil in stencils]
    if order_of(x)[-1] == 1:  # with the channels last, the depth merges with the batch without a copy
        swap = partial(permute, axes=(0, 2, 1, 3, 4))
        planes = first(reshape(swap(x), (batch * depth, channels, *plane)), stencils=stencils[1:])
        planes = swap(reshape(planes, (batch, depth, channels, *windows[1:])))
    else:
        planes = first(reshape(x, (batch, channels * depth, *plane)), stencils=stencils[1:])
    area = prod(windows[1:])
    pooled = second(reshape(planes, (batch, channels, depth, area)), stencils=(stencils[0], Stencil(area, area, 1)))
    return reshape(pooled, (batch, channels, *windows))


@Op
def _maxima(x: Tensor, *, stencils: Stencils) -> Tensor:
    if _has_kernel(MaxPoolSpec, x, stencils):
        return _kernel(x, family=MaxPoolSpec, stencils=stencils)
    windows, (_, axes) = _padded_low(x, stencils), _windowed(x.shape, stencils)
    return reduce(maximum, each_tap(windows, axes)) if _are_few(stencils) else largest(windows, axes=axes)


@Op
def _maxima_and_winners(x: Tensor, *, stencils: Stencils) -> list[Tensor]:
    if _has_kernel(MaxPoolSpec, x, stencils, is_training=True):
        return _kernel.several(x, family=MaxPoolSpec, stencils=stencils, with_winners=True)
    maxima = _maxima(x, stencils=stencils)
    return [maxima, _winners(x, maxima, stencils)]


def _winners(x: Tensor, out: Tensor, stencils: Stencils) -> Tensor:
    """The number of the first tap in each window that holds its maximum."""
    windows, (shape, axes) = _padded_low(x, stencils), _windowed(x.shape, stencils)
    count = prod(stencil.taps for stencil in stencils)
    is_real = broadcast(_is_not_padding(stencils, x.device), shape)  # or padding would win a window of −∞
    if not _are_few(stencils):
        has_won = is_extreme(windows, out, axes) & is_real
        return smallest(where(has_won, _tap_numbers(shape, axes, x.device), count), axes=axes)
    winners = literal(count, int32, x.device)
    for number, (tap, real) in reversed(
        list(enumerate(zip(each_tap(windows, axes), each_tap(is_real, axes), strict=True)))
    ):
        winners = where(((tap == out) | (tap != tap)) & real, number, winners)
    return cast(winners, int8)


@Op
def _max_pool_gradient(grad: Tensor, winners: Tensor, *, stencils: Stencils) -> Tensor:
    has_kernel = _has_kernel(MaxPoolGradientSpec, grad, stencils, order_of(winners), is_training=True)
    if has_kernel and not needs_gradient([grad]):
        return _kernel(grad, winners, family=MaxPoolGradientSpec, stencils=stencils, gradient_order=order_of(winners))
    shape, axes = _windowed(grad.shape, stencils)
    has_won = spread(winners, shape, axes) == _tap_numbers(shape, axes, grad.device)
    return unslide(where(has_won, spread(grad, shape, axes), 0), stencils)


def max_pool(x: Tensor, *, stencils: Stencils) -> Tensor:
    if len(stencils) == 3:
        return _in_two_passes(x, stencils, max_pool, max_pool)
    if not needs_gradient([x._live()]):
        return _maxima(x, stencils=stencils)
    return _attach_gradient(x, *_maxima_and_winners.several(x, stencils=stencils), stencils=stencils)


@Op
def _attach_gradient(x: Tensor, maxima: Tensor, winners: Tensor, *, stencils: Stencils) -> Tensor:
    """Returns `maxima`, with the derivative of `max_pool(x)`. Only `winners` is saved."""
    return maxima


_attach_gradient.derivatives(
    x=lambda grad, winners, stencils: _max_pool_gradient(grad, winners, stencils=stencils), maxima=None, winners=None
)


def _counts(like: Tensor, stencils: Stencils, counts_padding: bool) -> Tensor | int:
    """How many taps of each window lie on the axes, or on them and their padding."""
    counts: Tensor | int = 1
    for axis, stencil in enumerate(stencils, like.ndim - len(stencils)):
        low, high = (
            (0, stencil.length + 2 * stencil.before)
            if counts_padding
            else (stencil.before, stencil.before + stencil.length)
        )
        if low == 0 and stencil.span <= high:
            counts = counts * stencil.taps
        else:
            starts = along(positions(stencil.windows, like.device), axis, like.ndim) * stencil.stride
            counts = counts * (minimum(starts + stencil.taps, high) - maximum(starts, low))
    return counts


def _is_global(stencils: Stencils) -> bool:
    """One window of everything is a plain mean, which fuses with the ops around it."""
    return all(stencil.windows == 1 and stencil.taps == stencil.length and not stencil.before for stencil in stencils)


def average_pool(x: Tensor, *, stencils: Stencils, counts_padding: bool, divisor: int | None) -> Tensor:
    pool = _average_volumes if len(stencils) == 3 and not _is_global(stencils) else _average_pool
    return pool(x, stencils=stencils, counts_padding=counts_padding, divisor=divisor)


@Op
def _average_volumes(x: Tensor, *, stencils: Stencils, counts_padding: bool, divisor: int | None) -> Tensor:
    """A window's count is the product of those along each axis. Halves are rounded after the second pass alone."""
    first, second = [
        partial(_average_pool, counts_padding=counts_padding, divisor=each) for each in (divisor and 1, divisor)
    ]
    return cast(_in_two_passes(cast(x, x.dtype.arithmetic), stencils, first, second), x.dtype)


@Op
def _average_pool(x: Tensor, *, stencils: Stencils, counts_padding: bool, divisor: int | None) -> Tensor:
    if _has_kernel(AveragePoolSpec, x, stencils) and not _is_global(stencils):
        return _kernel(x, family=AveragePoolSpec, stencils=stencils, counts_padding=counts_padding, divisor=divisor)
    windows, (_, axes), wide = slide(x, stencils), _windowed(x.shape, stencils), x.dtype.arithmetic
    if _are_few(stencils):
        sums = reduce(add, [cast(tap, wide) for tap in each_tap(windows, axes)])
    else:
        sums = total(cast(windows, wide), axes=axes)
    return cast(sums / (divisor or _counts(sums, stencils, counts_padding)), x.dtype)


@Op
def _average_pool_gradient(
    grad: Tensor, *, stencils: Stencils, counts_padding: bool, divisor: int | None, order: Axes
) -> Tensor:
    has_kernel = _has_kernel(AveragePoolGradientSpec, grad, stencils, order, is_training=True)
    if has_kernel and not (_is_global(stencils) or needs_gradient([grad])):
        options = {"counts_padding": counts_padding, "divisor": divisor}
        return _kernel(grad, family=AveragePoolGradientSpec, stencils=stencils, gradient_order=order, **options)
    shares = cast(grad, grad.dtype.arithmetic) / (divisor or _counts(grad, stencils, counts_padding))
    windows = spread(shares, *_windowed(grad.shape, stencils))
    if _are_small_tiles(stencils):  # or the reshape would copy them in row-major order
        leading = grad.ndim - len(stencils)
        pairs = [[axis] if axis < leading else [2 * axis - leading, 2 * axis - leading + 1] for axis in order]
        windows = copy(windows, order=tuple(chain(*pairs)))
    return cast(unslide(windows, stencils), grad.dtype)


_average_pool.derivatives(
    x=lambda grad, like, stencils, counts_padding, divisor: _average_pool_gradient(
        grad, stencils=stencils, counts_padding=counts_padding, divisor=divisor, order=like.layout.order
    )
)
