"""Average pooling to a size that does not divide the image's, so that windows differ in length and may overlap."""

from functools import partial, reduce
from operator import mul

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.engines.device import Device
from portanet.layout import inverse
from portanet.ops.arithmetic import add, minimum
from portanet.ops.gathering import take_in_order
from portanet.ops.images import in_fastest_order
from portanet.ops.joining import join
from portanet.ops.logic import where
from portanet.ops.primitives import (
    along,
    arranged,
    cast,
    kept_shape,
    order_of,
    part,
    permute,
    positions,
    reshape,
    total,
)
from portanet.ops.windows import FEW_TAPS


@Op
def uneven_average_pool(x: Tensor, *, sizes: tuple[int, ...]) -> Tensor:
    """Window t of n along an axis of length l runs from ⌊t·l / n⌋ up to ⌈(t + 1)·l / n⌉."""
    areas = _window_areas(x, x.shape[-len(sizes) :], sizes)
    return cast(_window_sums(cast(x, x.dtype.arithmetic), sizes=sizes) / areas, x.dtype)


@Op
def _uneven_average_pool_gradient(grad: Tensor, *, lengths: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    shares = cast(grad, grad.dtype.arithmetic) / _window_areas(grad, lengths, grad.shape[-len(lengths) :])
    return cast(_window_sums(arranged(shares, order), sizes=lengths), grad.dtype)


uneven_average_pool.derivatives(
    x=lambda grad, like, sizes: _uneven_average_pool_gradient(
        grad, lengths=like.layout.shape[-len(sizes) :], order=like.layout.order
    )
)


def _windows(length: int, count: int) -> list[tuple[int, int]]:
    return [(t * length // count, -(-(t + 1) * length // count)) for t in range(count)]


def _bounds(length: int, count: int, device: Device) -> tuple[Tensor, Tensor]:
    """The starts and stops of `_windows`, on the device."""
    turns = positions(count, device)
    return turns * length // count, ((turns + 1) * length + count - 1) // count


def _window_areas(like: Tensor, lengths: tuple[int, ...], sizes: tuple[int, ...]) -> Tensor:
    bounds = enumerate(map(partial(_bounds, device=like.device), lengths, sizes), like.ndim - len(sizes))
    return reduce(mul, [along(stops - starts, axis, like.ndim) for axis, (starts, stops) in bounds])


@Op
def _window_sums(x: Tensor, *, sizes: tuple[int, ...]) -> Tensor:
    """Element i is in window t just if t is in window i of the sums from n back to l, so those are the transpose."""
    order, axes = order_of(x), in_fastest_order(x, sizes)  # the result keeps the order in memory
    x = permute(x, axes=order)
    for axis, count in axes:
        x = _window_sums_along(x, order.index(axis), count)
    return permute(x, axes=inverse(order))


def _window_sums_along(x: Tensor, axis: int, count: int) -> Tensor:
    length = x.shape[axis]
    if count <= min(length, FEW_TAPS):
        windows = [part(x, axis, slice(*each)) for each in _windows(length, count)]
        return join([reshape(total(each, axes=(axis,)), kept_shape(x.shape, (axis,))) for each in windows], axis)
    if length <= FEW_TAPS:
        turns = along(positions(count, x.device), axis, x.ndim)
        reached = [(start <= turns) & (turns < stop) for start, stop in _windows(count, length)]
        return reduce(add, [where(each, part(x, axis, slice(i, i + 1)), 0) for i, each in enumerate(reached)])
    starts, stops = _bounds(length, count, x.device)
    places = reshape(starts, (count, 1)) + positions(-(-length // count) + 1, x.device)
    is_inside = reshape(places < reshape(stops, (count, 1)), places.shape + (1,) * (x.ndim - 1 - axis))
    return total(where(is_inside, take_in_order(x, minimum(places, length - 1), axis=axis), 0), axes=(axis + 1,))


_window_sums.derivatives(
    x=lambda grad, like, sizes: _window_sums(arranged(grad, like.layout.order), sizes=like.layout.shape[-len(sizes) :])
)
