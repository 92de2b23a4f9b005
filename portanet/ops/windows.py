"""Sliding windows as strided views (unfold), and their transpose (fold, or col2im), for convolution and pooling."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import gcd, prod
from operator import add
from typing import NamedTuple, TypeAlias

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive, View
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.engines.optional_specs import GatherMapSpec
from portanet.layout import Layout, contiguous, with_length
from portanet.ops.primitives import cast, insert, part, ranges_of, reshape, select, total, zero

FEW_TAPS = 9
"""So many are combined one by one. That is a map, which fuses, and vectorises where so short a reduction would not."""


class Stencil(NamedTuple):
    """Along an axis of `length`, tap i of window t lies at t · stride + i · dilation − before.

    There are `windows` of `taps` each. A place outside the axis is padding.
    """

    length: int
    windows: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        """The length that the windows cover, with the padding."""
        return (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1


Stencils: TypeAlias = tuple[Stencil, ...]


def slide(x: Tensor, stencils: Stencils, padding: float = 0) -> Tensor:
    """The windows over the last axes of `x`: each of those becomes two, (windows, taps). Only padding takes a copy."""
    x = _crop_or_pad(x, [(-stencil.before, stencil.span) for stencil in stencils], padding)
    for later, stencil in zip(reversed(range(len(stencils))), stencils, strict=True):
        x = _unfold(x, axis=x.ndim - 1 - later, stencil=stencil)
    return x


def unslide(x: Tensor, stencils: Stencils) -> Tensor:
    """The transpose of `slide`: each element is the sum of the taps that lie on it."""
    for axis, stencil in enumerate(stencils, x.ndim - 2 * len(stencils)):
        x = _fold(x, axis=axis, stencil=stencil)
    return _crop_or_pad(x, [(stencil.before, stencil.length) for stencil in stencils], 0)


def each_tap(windows: Tensor, axes: tuple[int, ...]) -> list[Tensor]:
    """Each tap of all the windows, in row-major order."""
    shape = tuple([length for axis, length in enumerate(windows.shape) if axis not in axes])
    choices = [
        [range(tap, tap + 1) for tap in range(length)] if axis in axes else [range(length)]
        for axis, length in enumerate(windows.shape)
    ]
    return [reshape(select(windows, ranges=ranges), shape) for ranges in product(*choices)]


def sum_of_taps(term: Callable[..., Tensor], *operands: Tensor, axes: tuple[int, ...], gathers: bool = False) -> Tensor:
    """Σ term(*operands) over `axes`. A few taps are a map, unless `term` `gathers` and the engine cannot fuse that."""
    can_fuse = not gathers or GatherMapSpec in operands[0].device.info.optional_families
    if can_fuse and 0 < prod(operands[0].shape[axis] for axis in axes) <= FEW_TAPS:
        return reduce(add, map(term, *[each_tap(each, axes) for each in operands]))
    return total(term(*operands), axes=axes)


def _crop_or_pad(x: Tensor, frames: Sequence[tuple[int, int]], padding: float) -> Tensor:
    """Take (start, length) from each of the last axes, with `padding` wherever that reaches past an end."""
    frames = [*[(0, length) for length in x.shape[: x.ndim - len(frames)]], *frames]
    kept = [range(max(start, 0), min(start + size, end)) for (start, size), end in zip(frames, x.shape, strict=True)]
    inside, shape = select(x, ranges=tuple(kept)), tuple([size for _, size in frames])
    if inside.shape == shape:
        return inside
    places = [range(each.start - start, each.stop - start) for each, (start, _) in zip(kept, frames, strict=True)]
    return insert(literal(padding, x.dtype, x.device, shape), inside, ranges=tuple(places))


def _windows(layout: Layout, *, axis: int, stencil: Stencil) -> Layout:
    shape, step = with_length(layout.shape, axis, stencil.windows, stencil.taps), layout.strides[axis]
    if 0 in shape:
        return contiguous(shape)
    steps = step * stencil.stride * (stencil.windows > 1), step * stencil.dilation * (stencil.taps > 1)
    return Layout(shape, with_length(layout.strides, axis, *steps), layout.offset)


_unfold = View(_windows).batched_along_axis()


@Primitive
def _insert_taps(target: Node, windows: Node, *, axis: int, stencil: Stencil, first: int) -> Node:
    """`target` with the taps from number `first` on in their places, which must not overlap."""
    taps = slice(first, first + windows.shape[axis + 1])

    def locate(whole: Layout) -> Layout:
        place = _windows(whole, axis=axis, stencil=stencil)
        return place.select(ranges_of(place.shape, axis + 1, taps))

    order = tuple([each - (each > axis) for each in windows.layout.order if each != axis + 1])
    return nodes.insert(target, windows, locate, order)


_insert_taps.batched_along_axis()


@Op
def _fold(x: Tensor, *, axis: int, stencil: Stencil) -> Tensor:
    shape = (*x.shape[:axis], stencil.span, *x.shape[axis + 2 :])
    if stencil.taps == stencil.stride and stencil.dilation == 1:  # the windows tile the axis
        return reshape(x, shape)
    apart = stencil.stride // gcd(stencil.stride, stencil.dilation)  # this many consecutive taps never overlap
    first, *others = [
        _insert_taps(zero(x, shape), part(x, axis + 1, slice(tap, tap + apart)), axis=axis, stencil=stencil, first=tap)
        for tap in range(0, stencil.taps, apart)
    ]
    wide = x.dtype.arithmetic
    return cast(sum([cast(each, wide) for each in others], cast(first, wide)), x.dtype) if others else first


_unfold.derivatives(x=lambda grad, axis, stencil: _fold(grad, axis=axis, stencil=stencil))
_fold.derivatives(x=lambda grad, axis, stencil: _unfold(grad, axis=axis, stencil=stencil))
