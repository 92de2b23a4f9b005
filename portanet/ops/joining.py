"""Ops that build a larger tensor out of copies."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive
from portanet.core.foreign import refuse_pytorch
from portanet.core.tensor import Axes, Tensor
from portanet.dtypes import DType
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.layout import Layout, Shape, dense, with_length
from portanet.ops.gathering import take_checked
from portanet.ops.logic import where
from portanet.ops.operands import as_axis, as_integers, as_shape, as_tensor, from_host, unify
from portanet.ops.operation import operation
from portanet.ops.primitives import (
    arranged,
    broadcast,
    cast,
    examples_first,
    insert,
    part,
    positions,
    ranges_of,
    reshape,
)
from portanet.ops.views import expand_dims


@Primitive
def _joined(*pieces: Node, axis: int, cuts: tuple[int, ...], order: tuple[int, ...] | None) -> Node:
    shape = with_length(pieces[0].shape, axis, cuts[-1])
    whole, order = nodes.undefined(pieces[0].dtype, shape), order or nodes.order_of(*pieces)
    found = nodes.adjoining(pieces, axis)
    if found and found.base.is_computed and found.layout == dense(shape, order) and found.nbytes == found.base.nbytes:
        return found
    for piece, ends in zip(pieces, pairwise(cuts), strict=True):
        whole = nodes.insert(whole, piece, partial(Layout.select, ranges=ranges_of(shape, axis, slice(*ends))), order)
    return whole if whole.layout.size else nodes.constant(0, whole.dtype, shape)


_joined.derivative_of_each(lambda grad, position, axis, cuts: part(grad, axis, slice(*cuts[position : position + 2])))
_joined.batching(lambda *pieces, axis, cuts, order: join(pieces, axis + 1, examples_first(order)))


def join(pieces: Sequence[Tensor], axis: int, order: tuple[int, ...] | None = None) -> Tensor:
    """`concat` for pieces that are known to fit."""
    return _joined(*pieces, axis=axis, cuts=(0, *accumulate(piece.shape[axis] for piece in pieces)), order=order)


def _pieces(name: str, arrays: Sequence[Tensor]) -> tuple[DType, Sequence[Tensor]]:
    if not isinstance(arrays, Sequence):
        refuse_pytorch(name, arrays)
        raise DTypeError(f"{name}: expected a list or a tuple of tensors, not {type(arrays).__name__}")
    if not arrays:
        raise ShapeError(f"{name}: there is nothing to join; pass at least one tensor")
    return unify(name, *arrays)


@operation()
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """The tensors end to end along `axis`. With None, they are flattened first."""
    dtype, pieces = _pieces("concat", arrays)
    if axis is None:
        pieces = [reshape(piece, (piece.size,)) for piece in pieces]
    first = pieces[0]
    axis = as_axis("concat", axis or 0, first.ndim)
    for piece in pieces:
        if piece.ndim != first.ndim or with_length(piece.shape, axis) != with_length(first.shape, axis):
            raise ShapeError(f"concat: the shapes {first.shape} and {piece.shape} may differ only along axis {axis}")
    return join([cast(piece, dtype) for piece in pieces], axis)


@operation()
def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Tensors of one shape, side by side along a new `axis`."""
    dtype, pieces = _pieces("stack", arrays)
    axis = as_axis("stack", axis, pieces[0].ndim + 1)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise ShapeError(f"stack: the shapes {pieces[0].shape} and {piece.shape} must be the same")
    return join([expand_dims(cast(piece, dtype), axis) for piece in pieces], axis)


@operation()
def tile(x: Tensor, repetitions: Sequence[int], /) -> Tensor:
    """The whole of `x` repeated along each axis. The shorter of its shape and `repetitions` is padded with ones."""
    x, counts = as_tensor("tile", x), as_shape("tile", repetitions)
    ndim = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape, strict=True))
    spaced = reshape(x, tuple([each for _, length in pairs for each in (1, length)]))
    copies = broadcast(spaced, tuple([each for pair in pairs for each in pair]))
    return reshape(copies, tuple([count * length for count, length in pairs]))


@operation()
def roll(x: Tensor, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """The elements moved `shift` places along `axis`, coming round at the end. With no axis, in row-major order."""
    x, shifts = as_tensor("roll", x), as_integers("roll", "a shift", shift)
    result = reshape(x, (x.size,) if axis is None else x.shape)
    axes = [as_axis("roll", each, result.ndim) for each in as_integers("roll", "an axis", 0 if axis is None else axis)]
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(f"roll: the shifts {shift} need one axis each, and the axes are {axis}")
    for along, places in zip(axes, shifts * len(axes), strict=False):
        if result.size and (cut := -places % result.shape[along]):
            result = _rotate(result, axis=along, cut=cut)
    return reshape(result, x.shape)


@Op
def _rotate(x: Tensor, *, axis: int, cut: int) -> Tensor:
    return join([part(x, axis, slice(cut, None)), part(x, axis, slice(cut))], axis)


_rotate.derivatives(
    x=lambda grad, like, axis, cut: _rotate(arranged(grad, like.layout.order), axis=axis, cut=grad.shape[axis] - cut)
)


@operation()
def pad(
    x: Tensor,
    /,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: float = 0,
) -> Tensor:
    """`x` with more elements at both ends of each axis, as NumPy's `pad`.

    `pad_width` is a number, a pair (before, after), or a pair for each axis.
    """
    x = as_tensor("pad", x)
    try:
        widths = tuple([as_shape("pad", pair) for pair in np.broadcast_to(pad_width, (x.ndim, 2)).tolist()])
    except ValueError:
        raise ShapeError(
            f"pad: {pad_width} does not pad the shape {x.shape}; pass a count that is not negative, a pair of them, "
            "or a pair for each axis"
        ) from None
    if mode == "constant":
        if np.ndim(constant_values):
            raise ArgumentError(f"pad: constant_values is {constant_values}, and must be one number")
        return _pad_with(x, from_host("pad", constant_values, x.dtype, x.device), widths=widths)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ArgumentError(f"pad: {mode!r} is not a mode; use constant, edge, reflect, symmetric or wrap")
    if any(length == 0 and any(pair) for length, pair in zip(x.shape, widths, strict=True)):
        raise ShapeError(f"pad: an empty axis of the shape {x.shape} has nothing to repeat; use the mode 'constant'")
    return _pad_by_repeating(x, widths=widths, mode=mode)


@Op
def _pad_with(x: Tensor, filler: Tensor, *, widths: tuple[Shape, ...]) -> Tensor:
    sides = list(zip(x.shape, widths, strict=True))
    canvas = broadcast(filler, tuple([before + length + after for length, (before, after) in sides]))
    return insert(canvas, x, ranges=tuple([range(before, before + length) for length, (before, _) in sides]))


@Op
def _pad_by_repeating(x: Tensor, *, widths: tuple[Shape, ...], mode: str) -> Tensor:
    x = reshape(x, x.shape)
    for axis, (length, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if not before + after:
            continue
        places = positions(before + length + after, x.device) - before
        if mode == "edge" or length == 1:
            places = where(places < 0, 0, where(places < length, places, length - 1))
        elif mode == "wrap":
            places = places % length
        else:  # there and back again, with the ends once or twice
            period = 2 * length - 2 * (mode == "reflect")
            places = places % period
            places = where(places < length, places, period - places - (mode == "symmetric"))
        x = take_checked(x, places, axis=axis)
    return x
