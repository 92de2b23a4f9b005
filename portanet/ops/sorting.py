"""Sorting and searching. Sorting is stable, and NaN counts as the largest value."""

from functools import partial
from typing import Literal, NamedTuple

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive
from portanet.core.tensor import Tensor, TensorLike
from portanet.core.transfer import literal
from portanet.dtypes import int64
from portanet.engines.axis_specs import SortSpec
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import contiguous, with_length
from portanet.ops.arithmetic import minimum
from portanet.ops.gathering import add_at, as_indices, checked, gather
from portanet.ops.logic import where
from portanet.ops.operands import as_axis, as_integer, as_tensor, unify
from portanet.ops.operation import operation
from portanet.ops.primitives import broadcast, cast, copy, part, positions_along, reshape, step_number, zero


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    return (x < y) | ((y != y) & (x == x)) if x.dtype.is_float else x < y


@Primitive
def _kernel(x: Node, *, axis: int, count: int, descending: bool, with_values: bool) -> list[Node]:
    layout = contiguous(with_length(x.shape, axis, count))
    results = [(int64, layout), (x.dtype, layout)] if with_values else [(int64, layout)]
    return nodes.kernel(partial(SortSpec, x.shape, axis, count, descending), [x], results)


_kernel.batched_along_axis()


def _has_kernel(x: Tensor) -> bool:
    return SortSpec in x.device.info.optional_families and x.size > 0


def sorting_order(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    if _has_kernel(x):
        return _kernel(x, axis=axis, count=x.shape[axis], descending=descending, with_values=False)
    return _bitonic_argsort(x, axis=axis, descending=descending)


def first_in_order(x: Tensor, *, axis: int, count: int, descending: bool) -> TopK:
    """The first `count` of `x` in order."""
    if _has_kernel(x) and count:
        indices, values = _kernel.several(x, axis=axis, count=count, descending=descending, with_values=True)
        return TopK(_gathered(x, indices, values, axis=axis), indices)
    indices = part(sorting_order(x, axis=axis, descending=descending), axis, slice(count))
    return TopK(gather(x, indices, axis=axis), indices)


@Op
def _gathered(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor:
    """Returns `values`, which a kernel computed, with the derivative of `gather(x, indices)`."""
    return values


_gathered.derivatives(
    x=lambda grad, indices, like, axis: add_at(zero(grad, like.layout.shape), indices, grad, axis=axis),
    indices=None,
    values=None,
)


@Op
def _bitonic_argsort(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    """Bitonic sort, in the form where every comparator puts the lesser first, so any length works without padding.

    Each element carries its original position, which breaks ties and is the result.
    """
    length, places = x.shape[axis], positions_along(x, axis)
    keys, origins = copy(x), copy(broadcast(places, x.shape))
    for merge in range(1, max(length - 1, 0).bit_length() + 1):
        for mask in [2**merge - 1, *[2**bit for bit in reversed(range(merge - 1))]]:
            mirrored = places ^ step_number(mask, x.device)
            partners = broadcast(where(mirrored < length, mirrored, places), x.shape)
            other_keys, other_origins = gather(keys, partners, axis=axis), gather(origins, partners, axis=axis)
            mine, theirs = (other_keys, keys) if descending else (keys, other_keys)
            other_is_first = _precedes(theirs, mine) | (~_precedes(mine, theirs) & (other_origins < origins))
            swaps = other_is_first == (places < partners)
            keys, origins = where(swaps, other_keys, keys), where(swaps, other_origins, origins)
    return origins


_bitonic_argsort.derivatives(x=None)


@operation()
def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The `int64` positions that sort `x` along `axis`. Equal elements keep their order, whatever `stable` is."""
    x = as_tensor("argsort", x)
    return sorting_order(x, axis=as_axis("argsort", axis, x.ndim), descending=bool(descending))


@operation()
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` in order along `axis`."""
    x = as_tensor("sort", x)
    axis = as_axis("sort", axis, x.ndim)
    return first_in_order(x, axis=axis, count=x.shape[axis], descending=bool(descending)).values


@operation()
def topk(x: Tensor, k: int, /, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` largest, or smallest, `values` along `axis` and their `indices`, always in order from the extreme."""
    x, k = as_tensor("topk", x), as_integer("topk", "k", k)
    axis = as_axis("topk", axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"topk: cannot take {k} of the {x.shape[axis]} elements along axis {axis}")
    return first_in_order(x, axis=axis, count=k, descending=bool(largest))


@Op
def count_before(ordered: Tensor, values: Tensor, *, with_equals: bool) -> Tensor:
    """For (..., n) in order and (..., m), how many of a row come before each value: a branchless binary search."""
    length, last = ordered.shape[-1], ordered.ndim - 1
    counts = copy(literal(0, int64, values.device, values.shape))
    for bit in reversed(range(length.bit_length())):
        tried = counts + step_number(2**bit, values.device)
        element = gather(ordered, minimum(tried, length) - 1, axis=last)
        is_before = ~_precedes(values, element) if with_equals else _precedes(element, values)
        counts = where((tried <= length) & is_before, tried, counts)
    return counts


count_before.derivatives(ordered=None, values=None)


@operation()
def searchsorted(
    x1: Tensor, x2: TensorLike, /, *, side: Literal["left", "right"] = "left", sorter: Tensor | None = None
) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: before its equals, or after them on the "right".

    If `x1` is not sorted, `sorter` holds the positions that sort it.
    """
    dtype, (ordered, values) = unify("searchsorted", x1, x2)
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: {side!r} is not a side; use 'left' or 'right'")
    if ordered.ndim != 1:
        raise ShapeError(f"searchsorted: x1 has shape {ordered.shape}, and must be a vector")
    if sorter is not None:
        sorter = as_indices("searchsorted", ordered, sorter)
        if sorter.shape != ordered.shape:
            raise ShapeError(
                f"searchsorted: sorter has shape {sorter.shape}, and must have that of x1, {ordered.shape}"
            )
        ordered = gather(ordered, checked(sorter, name="searchsorted", length=ordered.size), axis=0)
    flat = reshape(cast(values, dtype), (values.size,))
    return reshape(count_before(cast(ordered, dtype), flat, with_equals=side == "right"), values.shape)
