"""Makes PyTorch tensors on the device, and reads and writes them as portanet's."""

from math import prod
from typing import Any

import torch

import portanet as pn
from portanet_torch import deferral
from portanet_torch.dtypes import TORCH_DTYPES, portanet_dtype
from portanet_torch.memory import Memory
from portanet_torch.strides import Layout, covers, repeats, row_major

NAME = "portanet"
DEVICE = torch.device(NAME, 0)
ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""For redispatching to a kernel that touches only shapes and strides, and so serves any device."""

_new_tensor = torch._C._acc.create_empty_tensor
_new_storage = torch._C._construct_storage_from_data_pointer
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch

# Libraries tell storages apart by their addresses, so each gets a range of its own. No process can have memory there.
_FIRST_ADDRESS, _ADDRESSES, _ALIGNMENT = 1 << 62, 1 << 61, 256
_allotted = 0


def storage_for(memory: Memory) -> Any:
    global _allotted
    start = _allotted = (_allotted + (memory.nbytes // _ALIGNMENT + 1) * _ALIGNMENT) % _ADDRESSES
    storage: Any = _new_storage(_FIRST_ADDRESS + _ADDRESSES - start, DEVICE, memory.nbytes)
    storage.memory = memory
    return storage


def point_at(x: torch.Tensor, storage: Any, layout: Layout) -> torch.Tensor:
    _set_storage(ON_HOST, x, storage, layout[2], layout[0], layout[1])
    return x


def view_of(storage: Any, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    return point_at(_new_tensor((0,), dtype), storage, layout)


def allocate(layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    """It takes no memory until it is written."""
    return view_of(storage_for(Memory.unwritten(layout, portanet_dtype(dtype))), layout, dtype)


def wrap(value: pn.Tensor, layout: Layout | None = None) -> torch.Tensor:
    """A new tensor that takes `value` for its own, by default with row-major strides."""
    layout, dtype = layout or row_major(value.shape), value.dtype
    if covers(layout, size := prod(layout[0])):
        return view_of(storage_for(Memory(size * dtype.itemsize, dtype, layout, value)), layout, TORCH_DTYPES[dtype])
    x = allocate(layout, TORCH_DTYPES[dtype])
    write(x, value)
    return x


def memory_of(x: torch.Tensor) -> Memory:
    try:
        memory: Memory = x.untyped_storage().memory
    except AttributeError:
        if x.device != DEVICE:
            raise mixed_devices(x) from None
        raise RuntimeError("this tensor was made from an address, which means nothing on the portanet device") from None
    return memory


def layout_of(x: torch.Tensor) -> Layout:
    return x.shape, x.stride(), x.storage_offset()


def fills_its_storage(x: torch.Tensor) -> bool:
    return covers(layout_of(x), memory_of(x).nbytes // x.itemsize)


def read(x: torch.Tensor) -> pn.Tensor:
    """Its values. The caller must not write to them."""
    deferral.flush()
    return memory_of(x).read(layout_of(x), portanet_dtype(x.dtype))


def write(x: torch.Tensor, value: pn.Tensor) -> None:
    """`value` has the shape and dtype of `x`, and becomes its own."""
    deferral.flush()
    memory_of(x).write(layout_of(x), value)


def require_distinct_elements(x: torch.Tensor) -> None:
    if repeats(layout_of(x)) and x.numel():
        raise RuntimeError("this tensor is expanded, so its elements share memory; clone() it before writing to it")


def mixed_devices(other: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found {DEVICE} and {other.device}; "
        f'move the one of shape {tuple(other.shape)} with .to("{NAME}")'
    )
