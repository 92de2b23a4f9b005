"""Making tensors and views, and copying between them and the host."""

from functools import partial
from typing import Any

import torch

import portanet as pn
from portanet_torch import deferral
from portanet_torch.device import on_engine, set_device
from portanet_torch.dtypes import as_array, portanet_dtype
from portanet_torch.strides import Layout, extent, row_major
from portanet_torch.table import direct, find
from portanet_torch.tensors import (
    ON_HOST,
    allocate,
    fills_its_storage,
    layout_of,
    memory_of,
    point_at,
    read,
    require_distinct_elements,
    storage_for,
    write,
)

for _name in "as_strided.default", "view.default", "_reshape_alias.default", "unfold.default", "is_set_to.default":
    direct(_name)(partial(find(_name).redispatch, ON_HOST))


@direct("empty.memory_format", "empty_strided.default")
def _empty(*sizes: Any, device: Any = None, pin_memory: bool | None = None, **options: Any) -> torch.Tensor:
    set_device(device)
    meta = (torch.empty_strided if len(sizes) == 2 else torch.empty)(*sizes, device="meta", **options)
    return allocate((tuple(meta.shape), meta.stride(), 0), meta.dtype)


@direct("set_.source_Storage_storage_offset")
def _set(x: torch.Tensor, storage: Any, offset: int, shape: list[int], strides: Any = ()) -> torch.Tensor:
    if storage.device != x.device:
        raise RuntimeError(f"set_: a tensor on {x.device} cannot take a storage on {storage.device}")
    return _fitted(x, storage, (tuple(shape), tuple(strides) or row_major(tuple(shape))[1], offset))


@direct("set_.source_Storage")
def _set_whole(x: torch.Tensor, storage: Any) -> torch.Tensor:
    return _set(x, storage, 0, [storage.nbytes() // x.itemsize])


@direct("set_.source_Tensor")
def _set_like(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return _set(x, other.untyped_storage(), int(other.storage_offset()), list(other.shape), other.stride())


@direct("set_.default")
def _set_empty(x: torch.Tensor) -> torch.Tensor:
    return _set_like(x, x.new_empty(0))


@direct("resize_.default")
def _resize(x: torch.Tensor, shape: list[int], memory_format: Any = None) -> torch.Tensor:
    if tuple(shape) == x.shape and memory_format is None:
        return x
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return _fitted(x, x.untyped_storage(), (tuple(shape), strides, int(x.storage_offset())))


def _fitted(x: torch.Tensor, storage: Any, layout: Layout) -> torch.Tensor:
    """A storage cannot grow. A larger one with the same memory takes its place, so that other views still alias it."""
    if (nbytes := extent(layout) * x.itemsize) > storage.nbytes():
        deferral.flush()
        memory = memory_of(point_at(x, storage, row_major((0,))))
        memory.resize(max(nbytes, memory.nbytes))
        storage, smaller = storage_for(memory), storage
        storage.smaller = smaller  # `deferral` takes a memory to be in use while its storage is
    return point_at(x, storage, layout)


@direct("_local_scalar_dense")
def _item(x: torch.Tensor) -> Any:
    return read(x).reshape(-1)[0].item() if x.ndim else read(x).item()


@direct("_to_copy")
def _to_copy(x: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """PyTorch's own would ask for pinned memory if it is `non_blocking`."""
    return _copy(torch.ops.aten.empty_like.default(x, **options), x)


@direct("_copy_from.default")
def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return _copy(target, source)


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if target.is_meta:
        return target
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if source.is_neg() or target.is_neg():  # a lazy sign, which PyTorch leaves to the copy
        plain_source, plain_target = (torch._neg_view(x) if x.is_neg() else x for x in (source, target))
        _copy(plain_target, plain_source if source.is_neg() == target.is_neg() else -plain_source)
        return target
    if target.is_cpu:
        return target.copy_(_download(source))
    require_distinct_elements(target)
    if source.is_cpu:
        with on_engine():
            write(target, pn.asarray(as_array(source.to(target.dtype).expand(target.shape))))
        return target
    value = read(source.expand(target.shape) if source.shape != target.shape else source)
    # Sharing a buffer costs nothing, but a slice would keep all of it alive.
    is_whole = source.shape == target.shape and fills_its_storage(source)
    dtype = portanet_dtype(target.dtype)
    converted = value.copy() if is_whole and dtype is value.dtype else _copied(value, dtype=dtype)
    del value
    write(target, converted)
    return target


@pn.fuse
def _copied(x: pn.Tensor, *, dtype: pn.DType) -> pn.Tensor:
    if x.dtype.is_float and dtype.is_integer and dtype.itemsize < 8:  # PyTorch wraps where portanet would saturate
        x = pn.astype(x, pn.int64)
    return pn.where(
        pn.ones((), dtype=pn.bool), pn.astype(x, dtype), False
    )  # unlike `astype`, this always makes a new buffer


def _download(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(read(x).numpy()).to(x.dtype)


@direct("as_strided_scatter")
def _as_strided_scatter(x: torch.Tensor, source: torch.Tensor, *layout: Any) -> torch.Tensor:
    copy = point_at(x.new_empty(0), x.untyped_storage().clone(), layout_of(x))
    copy.as_strided(*layout).copy_(source)
    return copy


direct("_efficientzerotensor")(lambda shape, **options: torch.zeros(shape, **options))


@direct("record_stream.default")
def _record_stream(x: torch.Tensor, stream: Any) -> None:
    """There is one queue, so nothing can overtake a use of `x`."""


@direct("_assert_async.default", "_assert_async.msg")
def _assert_async(x: torch.Tensor, message: str = "a tensor that was asserted to be true is false") -> None:
    if not x.item():
        raise RuntimeError(message)
