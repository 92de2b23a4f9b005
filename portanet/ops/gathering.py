"""Reads and writes at indices that a tensor holds, along one axis."""

from math import prod

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor, TensorLike
from portanet.core.transfer import needs_values
from portanet.dtypes import int64
from portanet.errors import ArgumentError, IndexingError, ShapeError
from portanet.layout import inverse, with_length
from portanet.ops.faults import check
from portanet.ops.logic import where
from portanet.ops.operands import as_axis, as_integer, as_tensor, common_shape, on_device_of, require, result_dtype
from portanet.ops.operation import operation
from portanet.ops.pointwise import INTEGERS, NUMBERS
from portanet.ops.primitives import (
    along,
    broadcast,
    cast,
    insert,
    order_of,
    permute,
    positions,
    positions_along,
    reshape,
    select,
    zero,
)
from portanet.ops.views import fitted


@Primitive
def gather(x: Node, indices: Node, *, axis: int) -> Node:
    """`x[..., indices[..., i, ...], ...]`. The indices are `int64`, in range, and as long as `x` on the other axes."""
    return nodes.gather(x, indices, axis)


@gather.batching
def _gather_examples(x: Tensor, indices: Tensor, *, axis: int, mapped: tuple[bool, bool]) -> Tensor:
    if mapped[0]:
        return gather(x, indices if mapped[1] else broadcast(indices, (len(x), *indices.shape)), axis=axis + 1)
    # The examples' indices go end to end, so that the gradient of a table that they share is one table.
    beside = (*range(1, axis + 1), 0, *range(axis + 1, indices.ndim))
    moved = permute(indices, axes=beside)
    found = gather(x, reshape(moved, with_length(x.shape, axis, prod(moved.shape[axis : axis + 2]))), axis=axis)
    return permute(reshape(found, moved.shape), axes=inverse(beside))


_scatter = Primitive(nodes.scatter).batched_along_axis()


@Op
def add_at(target: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    """`target` with `updates` added where `gather` would read."""
    working = target.dtype.arithmetic  # so that a half-precision sum is rounded once
    summed = _scatter(cast(target, working), indices, cast(updates, working), axis=axis, accumulate=True)
    return cast(summed, target.dtype)


@Op
def put_at(target: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    """`target` with `updates` where `gather` would read. Of duplicates, the last wins."""
    return _scatter(target, indices, updates, axis=axis, accumulate=False)


@Op
def _updates_gradient(grad: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """Of several updates to one index, only the last was kept, so only it gets the gradient."""
    order = broadcast(positions_along(indices, axis), indices.shape)
    winners = put_at(zero(order, grad.shape), indices, order, axis=axis)
    return where(gather(winners, indices, axis=axis) == order, gather(grad, indices, axis=axis), 0)


gather.derivatives(
    x=lambda grad, indices, like, axis: add_at(zero(grad, like.layout.shape), indices, grad, axis=axis), indices=None
)
add_at.derivatives(
    target=lambda grad: grad, indices=None, updates=lambda grad, indices, axis: gather(grad, indices, axis=axis)
)
put_at.derivatives(
    target=lambda grad, indices, axis: put_at(grad, indices, zero(grad, indices.shape), axis=axis),
    indices=None,
    updates=lambda grad, indices, axis: _updates_gradient(grad, indices, axis=axis),
)


def in_range(indices: Tensor, length: int) -> Tensor:
    wide = cast(indices, int64)  # the upper half of uint64 turns negative
    return (wide < length) & (wide >= (0 if indices.dtype.kind == "uint" else -length))


@Op
def checked(indices: Tensor, *, name: str, length: int) -> Tensor:
    """The indices as `int64` counted from the front. One that is out of range faults."""
    message = out_of_range(name, "{}", length)
    if length == 0 and indices.size:
        raise IndexingError(message.format("any"))
    safe = check(in_range(indices, length), cast(indices, int64), message=message)
    return where(safe < 0, safe + length, safe)


@Op
def one_of(labels: Tensor, *, count: int, things: str, subject: str) -> Tensor:
    """The labels as `int64`. They do not count from the end, so any outside 0 to `count` − 1 faults."""
    remedy = f"use 0 to {count - 1}" if count else "there are none"
    message = f"{subject} {{}} is not one of the {count} {things}; {remedy}"
    if count == 0 and labels.size:
        raise IndexingError(message.format("given"))
    wide = cast(labels, int64)
    return check((wide >= 0) & (wide < count), wide, message=message)


def out_of_range(name: str, index: object, length: int) -> str:
    remedy = f"use {-length} to {length - 1}" if length else "it is empty"
    return f"{name}: index {index} is out of range for an axis of length {length}; {remedy}"


def as_indices(name: str, x: Tensor, indices: Tensor) -> Tensor:
    """An integer tensor on the device of `x`."""
    dtype = result_dtype([indices])
    require(name, dtype, INTEGERS)
    return on_device_of(name, x, indices, dtype)


@operation()
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, which the indices' own axes replace. A vector needs no axis."""
    x = as_tensor("take", x)
    if axis is None and x.ndim != 1:
        raise ShapeError(f"take: a tensor of shape {x.shape} needs an axis; pass axis=")
    axis = as_axis("take", axis or 0, x.ndim)
    return take_checked(x, checked(as_indices("take", x, indices), name="take", length=x.shape[axis]), axis=axis)


@Op
def take_checked(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    everywhere = broadcast(along(indices, axis, x.ndim), with_length(x.shape, axis, prod(indices.shape)))
    return reshape(gather(x, everywhere, axis=axis), with_length(x.shape, axis, *indices.shape))


def take_in_order(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """`take_checked`, with the result in the memory order of `x`. An image that lies channels last stays so."""
    order, extra = order_of(x), indices.ndim - 1
    taken = take_checked(permute(x, axes=order), indices, axis=order.index(axis))
    spread_out = [range(each + extra * (each > axis), each + extra * (each >= axis) + 1) for each in order]
    return permute(taken, axes=inverse(tuple([each for axes in spread_out for each in axes])))


@operation()
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """`out[..., i, ...] = x[..., indices[..., i, ...], ...]`. The other axes broadcast."""
    x = as_tensor("take_along_axis", x)
    indices, axis = as_indices("take_along_axis", x, indices), as_axis("take_along_axis", axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"take_along_axis: indices of shape {indices.shape} need as many axes as x, of {x.shape}")
    others = common_shape("take_along_axis", with_length(x.shape, axis, 1), with_length(indices.shape, axis, 1))
    safe = checked(indices, name="take_along_axis", length=x.shape[axis])
    x, safe = (broadcast(each, with_length(others, axis, each.shape[axis])) for each in (x, safe))
    return gather(x, safe, axis=axis)


@operation()
def scatter_add(x: Tensor, indices: Tensor, updates: TensorLike, /, axis: int = 0) -> Tensor:
    """`x` with each `updates[..., i, ...]` added at `[..., indices[..., i, ...], ...]`, in order, in the dtype of `x`.

    `indices` has as many axes as `x`, and is no longer on the others. `updates` broadcasts to its shape.
    """
    x = as_tensor("scatter_add", x)
    require("scatter_add", x.dtype, NUMBERS)
    indices, axis = as_indices("scatter_add", x, indices), as_axis("scatter_add", axis, x.ndim)
    lengths = zip(with_length(indices.shape, axis, 0), x.shape, strict=False)
    if indices.ndim != x.ndim or any(used > length for used, length in lengths):
        raise ShapeError(
            f"scatter_add: indices of shape {indices.shape} do not fit in {x.shape}, but along axis {axis}"
        )
    updates = on_device_of("scatter_add", x, updates, x.dtype)
    return _scatter_add(x, indices, broadcast(updates, fitted("scatter_add", updates, indices.shape)), axis=axis)


@Op
def _scatter_add(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    safe = checked(indices, name="scatter_add", length=x.shape[axis])
    covered = with_length(indices.shape, axis, x.shape[axis])
    if covered == x.shape:
        return add_at(x, safe, cast(updates, x.dtype), axis=axis)
    ranges = tuple(map(range, covered))
    return insert(x, add_at(select(x, ranges=ranges), safe, cast(updates, x.dtype), axis=axis), ranges=ranges)


@operation()
def one_hot(x: Tensor, /, num_classes: int = -1) -> Tensor:
    """`int64` of shape (..., num_classes): 1 at each element's class, else 0. −1 takes one more than the largest."""
    x, num_classes = as_tensor("one_hot", x), as_integer("one_hot", "num_classes", num_classes)
    require("one_hot", x.dtype, INTEGERS)
    if num_classes == -1:
        needs_values("one_hot without num_classes", x, "pass num_classes")
        num_classes = int(x.max()) + 1
    if num_classes <= 0:
        raise ArgumentError(f"one_hot: there cannot be {num_classes} classes; pass a positive num_classes")
    return _one_hot(x, count=num_classes)


@Op
def _one_hot(x: Tensor, *, count: int) -> Tensor:
    classes = one_of(x, count=count, things="classes", subject="one_hot:")
    return cast(reshape(classes, (*x.shape, 1)) == positions(count, x.device), int64)
