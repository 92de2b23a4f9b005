"""Stands in for what only C++ can give PyTorch, such as allocators."""

from typing import Any

import torch

import portanet as pn
from portanet_torch.library import implement
from portanet_torch.memory import Memory
from portanet_torch.strides import row_major
from portanet_torch.table import find
from portanet_torch.tensors import NAME, storage_for


def register() -> None:
    on_other_devices: Any = torch.UntypedStorage.__new__

    def new_storage(cls: Any, *args: Any, device: Any = None, **options: Any) -> Any:
        """`deepcopy` and `torch.load` make storages, and with no allocator PyTorch would crash."""
        if device is None or torch.device(device).type != NAME:
            return on_other_devices(cls, *args, **({} if device is None else {"device": device}), **options)
        if args and not isinstance(args[0], int):
            return on_other_devices(cls, *args).to(device=device)
        return storage_for(Memory.unwritten(row_major(args or (0,)), pn.uint8))

    storage_class: Any = torch.UntypedStorage
    storage_class.__new__ = staticmethod(new_storage)
    storage_class._write_file, storage_class._set_from_file = _write_file, _set_from_file
    # Scripts ask for pinned memory whatever the device. portanet stages its uploads by itself, so any memory will do.
    implement(find("_pin_memory"), lambda x, device=None: x.clone(), "CPU")
    # Otherwise `Module.to` would make new parameters, which unties shared ones and leaves an optimizer with the old.
    for key in "AutogradPrivateUse1", "PrivateUse1":
        implement(find("_has_compatible_shallow_copy_type"), _can_swap_storages, key)
    implement(find("_copy_from"), torch.library.fallthrough_kernel, "Negative")  # or resolving that bit would recurse


def _can_swap_storages(x: torch.Tensor, other: torch.Tensor) -> bool:
    return all(each.layout is torch.strided and each.device.type in ("cpu", NAME) for each in (x, other))


def _write_file(storage: Any, *args: Any) -> Any:
    """`pickle` uses these two. PyTorch's own would go by the storage's address."""
    return torch._C.StorageBase._write_file(storage.cpu() if storage.device.type == NAME else storage, *args)


def _set_from_file(storage: Any, *args: Any) -> Any:
    if storage.device.type != NAME:
        return torch._C.StorageBase._set_from_file(storage, *args)
    return storage.copy_(_set_from_file(torch.UntypedStorage(storage.nbytes()), *args))
