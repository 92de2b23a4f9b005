"""Ops that rearrange a tensor. They copy nothing, but for a reshape that no strides can describe."""

from collections.abc import Sequence
from math import prod

from portanet.core.tensor import Axes, Tensor
from portanet.errors import ArgumentError, ShapeError
from portanet.ops import primitives
from portanet.ops.operands import (
    as_axes,
    as_axis,
    as_integer,
    as_integers,
    as_shape,
    as_tensor,
    common_shape,
)
from portanet.ops.operation import operation


@operation()
def reshape(x: Tensor, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The elements of `x`, in row-major order, in `shape`. One length may be −1, to be worked out."""
    x, given = as_tensor("reshape", x), as_integers("reshape", "each length in a shape", shape)
    known = prod(length for length in given if length != -1)
    lengths = tuple([x.size // known if length == -1 and known else length for length in given])
    if given.count(-1) > 1 or prod(lengths) != x.size or min(lengths, default=0) < 0:
        raise ShapeError(
            f"reshape: the {x.size} elements of shape {x.shape} do not fill the shape {given}; "
            "the lengths must multiply to that, with at most one of them −1"
        )
    if copy is False and x._live()._value.layout.reshape(lengths) is None:
        raise ArgumentError(f"reshape: this view of shape {x.shape} takes a copy to be {lengths}; leave out copy=False")
    return primitives.reshape(x, lengths)


@operation()
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    x = as_tensor("permute_dims", x)
    order = as_axes("permute_dims", axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"permute_dims: the axes {axes} must name each of the {x.ndim} axes of shape {x.shape}")
    return primitives.permute(x, axes=order)


@operation()
def matrix_transpose(x: Tensor, /) -> Tensor:
    """(..., m, n) → (..., n, m)."""
    return swapaxes(matrices("matrix_transpose", x), -2, -1)


def matrices(name: str, x: Tensor) -> Tensor:
    x = as_tensor(name, x)
    if x.ndim < 2:
        raise ShapeError(f"{name}: the shape {x.shape} has fewer than two axes, so it holds no matrix")
    return x


@operation()
def transpose(x: Tensor, /) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"T: a tensor of shape {x.shape} is not a matrix; use mT, or permute")
    return swapaxes(x, 0, 1)


@operation()
def swapaxes(x: Tensor, axis1: int, axis2: int, /) -> Tensor:
    first, second = as_axis("swapaxes", axis1, x.ndim), as_axis("swapaxes", axis2, x.ndim)
    return primitives.permute(x, axes=tuple([{first: second, second: first}.get(i, i) for i in range(x.ndim)]))


@operation()
def flatten(x: Tensor, start: int, end: int, /) -> Tensor:
    first, last = (as_axis("flatten", axis, max(x.ndim, 1)) for axis in (start, end))
    if first > last:
        raise ShapeError(f"flatten: the start, axis {start}, comes after the end, axis {end}")
    return primitives.reshape(x, (*x.shape[:first], prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@operation()
def broadcast_to(x: Tensor, /, shape: Sequence[int]) -> Tensor:
    """`x` repeated along new leading axes, and along its axes of length one, to fill `shape`."""
    x = as_tensor("broadcast_to", x)
    return primitives.broadcast(
        primitives.reshape(x, x.shape), fitted("broadcast_to", x, as_shape("broadcast_to", shape))
    )


def fitted(name: str, x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape`, once it is known that `x` broadcasts to it."""
    if x.ndim > len(shape) or any(
        given not in (1, length) for given, length in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ShapeError(
            f"{name}: the shape {x.shape} does not broadcast to {shape}; counting from the last axis, each length must "
            "be equal or 1"
        )
    return shape


@operation()
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with a new axis of length one at each position `axis` of the result."""
    x = as_tensor("expand_dims", x)
    ndim = x.ndim + len(as_integers("expand_dims", "an axis", axis))
    added, lengths = as_axes("expand_dims", axis, ndim), iter(x.shape)
    return primitives.reshape(x, tuple([1 if position in added else next(lengths) for position in range(ndim)]))


@operation()
def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    """`x` without the given axes, which have length one."""
    x = as_tensor("squeeze", x)
    dropped = as_axes("squeeze", axis, x.ndim)
    if any(x.shape[position] != 1 for position in dropped):
        raise ShapeError(f"squeeze: only axes of length one can go, and axis {axis} of shape {x.shape} is not")
    return primitives.reshape(x, tuple([length for at, length in enumerate(x.shape) if at not in dropped]))


@operation()
def squeeze_ones(x: Tensor, /) -> Tensor:
    return primitives.reshape(x, tuple([length for length in x.shape if length != 1]))


@operation()
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """`x` with the axes `source` at the positions `destination`, and the others in their order."""
    x = as_tensor("moveaxis", x)
    moved, places = as_axes("moveaxis", source, x.ndim), as_axes("moveaxis", destination, x.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis: the source {source} and the destination {destination} must be equally many")
    others, placed = (axis for axis in range(x.ndim) if axis not in moved), dict(zip(places, moved, strict=True))
    return primitives.permute(x, axes=tuple([placed[at] if at in placed else next(others) for at in range(x.ndim)]))


@operation()
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """`x` reversed along `axis`, by default along all."""
    x = as_tensor("flip", x)
    axes = as_axes("flip", axis, x.ndim)
    ranges = tuple([range(length)[:: -1 if at in axes else 1] for at, length in enumerate(x.shape)])
    return primitives.select(x, ranges=ranges)


@operation()
def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Each tensor broadcast to the shape that they have in common."""
    tensors = [as_tensor("broadcast_arrays", each) for each in arrays]
    shape = common_shape("broadcast_arrays", *[each.shape for each in tensors])
    return tuple([broadcast_to(each, shape) for each in tensors])


@operation()
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """The elements `x[..., i, i + offset]` of (..., m, n)."""
    x, offset = matrices("diagonal", x), as_integer("diagonal", "offset", offset)
    order = primitives.order_of(x)
    if order.index(x.ndim - 1) < order.index(x.ndim - 2):  # by columns, which flattening would copy
        x, offset = x.mT, -offset
    *batch, rows, columns = x.shape
    start, count = max(offset, -offset * columns), max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    flat = primitives.reshape(x, (*batch, rows * columns))
    return primitives.part(flat, len(batch), slice(start, start + count * (columns + 1), columns + 1))
