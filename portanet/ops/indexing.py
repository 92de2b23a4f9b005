"""`x[key]` and `x[key] = value`."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

from portanet.core import lost_writes
from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import bool_
from portanet.errors import IndexingError, ShapeError
from portanet.layout import Shape, inverse, with_length
from portanet.ops import writes
from portanet.ops.creation import asarray
from portanet.ops.gathering import checked, gather, in_range, put_at, take_checked
from portanet.ops.logic import where
from portanet.ops.operands import common_shape, on_device_of, result_dtype
from portanet.ops.operation import operation
from portanet.ops.primitives import along, broadcast, cast, copy, insert, order_of, permute, reshape, select
from portanet.ops.reductions import smallest
from portanet.ops.subscripts import Key, is_mask, parse_key
from portanet.ops.views import fitted


@operation()
def get_item(x: Tensor, key: Any) -> Tensor:
    parsed, indices = parse_key(x, key)
    view = reshape(select(x, ranges=parsed.ranges), parsed.shape)
    result = _pick(view, *indices, axes=parsed.indexed_axes, destination=parsed.destination) if indices else view
    result._taken_from = lost_writes.INDEXING
    return result


@Op
def _pick(view: Tensor, *indices: Tensor, axes: tuple[int, ...], destination: int) -> Tensor:
    merged, _ = _merge_axes(view, axes, destination)
    return take_checked(merged, _flat_index(view.shape, axes, indices), axis=destination)


def set_item(x: Tensor, key: Any, value: Any, *, may_skip: bool = True) -> None:
    value = asarray(value, dtype=x.dtype, device=x.device) if isinstance(value, list | tuple) else value
    result_dtype([value])
    value = on_device_of("assignment", x, value, x.dtype)
    if is_mask(key) and key.shape == x.shape[: key.ndim] and value.ndim <= x.ndim - key.ndim:
        # Every picked place gets the same, so they need not be counted, and this works under jit.
        writes.overwrite(x, _filled, on_device_of("index", x, key, bool_), value, may_skip=may_skip)
    else:
        parsed, indices = parse_key(x, key)
        writes.overwrite(x, _assigned, value, *indices, may_skip=may_skip, key=parsed)


@Op
def _filled(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    spread = reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
    return where(spread, _stretched(cast(value, x.dtype), x.shape[mask.ndim :]), x)


@Op
def _assigned(x: Tensor, value: Tensor, *indices: Tensor, key: Key) -> Tensor:
    is_whole = key.ranges == tuple(map(range, x.shape))
    value = cast(value, x.dtype)
    if indices:
        view = reshape(x if is_whole else select(x, ranges=key.ranges), key.shape)
        value = _put(view, value, indices, key)
    updates = reshape(_stretched(value, key.shape), tuple(map(len, key.ranges)))
    if not is_whole:
        return insert(x, updates, ranges=key.ranges)
    return updates if updates._value.layout.is_contiguous and indices else copy(updates, order=order_of(x))


def _put(view: Tensor, value: Tensor, indices: Sequence[Tensor], key: Key) -> Tensor:
    axis = key.destination
    merged, order = _merge_axes(view, key.indexed_axes, axis)
    flat = _flat_index(view.shape, key.indexed_axes, indices)
    shape = with_length(merged.shape, axis, flat.size)
    updates = reshape(_stretched(value, with_length(merged.shape, axis, *flat.shape)), shape)
    everywhere = broadcast(along(flat, axis, merged.ndim), shape)
    # A bad index was replaced by zero. Rather than write there, the whole assignment writes back what it found.
    checks = [in_range(each, view.shape[at]) for each, at in zip(indices, key.indexed_axes, strict=True)]
    all_valid = reduce(Tensor.__and__, [smallest(each, axes=tuple(range(each.ndim))) for each in checks])
    updates = where(all_valid, updates, gather(merged.detach(), everywhere, axis=axis))
    written = put_at(merged, everywhere, updates, axis=axis)
    return permute(reshape(written, tuple([view.shape[each] for each in order])), axes=inverse(order))


def _stretched(value: Tensor, shape: Shape) -> Tensor:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = reshape(value, value.shape[1:])
    return broadcast(value, fitted("assignment", value, shape))


def _merge_axes(view: Tensor, axes: tuple[int, ...], destination: int) -> tuple[Tensor, tuple[int, ...]]:
    """The view with the indexed axes merged into one at `destination`, and the order that brought them together."""
    others = [axis for axis in range(view.ndim) if axis not in axes]
    order = (*others[:destination], *axes, *others[destination:])
    lengths = [view.shape[axis] for axis in others]
    lengths.insert(destination, prod(view.shape[axis] for axis in axes))
    return reshape(permute(view, axes=order), tuple(lengths)), order


def _flat_index(shape: Shape, axes: tuple[int, ...], indices: Sequence[Tensor]) -> Tensor:
    """The indices into several axes as one index into those axes merged."""
    try:
        common_shape("index", *[each.shape for each in indices])
    except ShapeError as error:
        raise IndexingError(str(error)) from None
    flat, *others = (checked(each, name="index", length=shape[axis]) for each, axis in zip(indices, axes, strict=True))
    for each, axis in zip(others, axes[1:], strict=True):
        flat = flat * shape[axis] + each
    return flat
