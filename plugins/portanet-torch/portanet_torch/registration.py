"""Gives PyTorch the device."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_OF_AN_ACCELERATOR = """
    empty_cache max_memory_allocated memory_allocated memory_reserved reset_peak_memory_stats synchronize
"""


def register() -> None:
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise ImportError(f"PyTorch has room for one outside device, and {taken} has taken it; do not import that one")
    torch.utils.rename_privateuse1_backend("portanet")  # the modules below name the device as they load
    from portanet_torch import autocast, device, kernels, storages

    _setup_privateuseone_for_python_backend("portanet", device)
    kernels.register()
    autocast.register()
    storages.register()
    # PyTorch now takes this device for its accelerator, but would ask an allocator in C++ for these.
    for name in _OF_AN_ACCELERATOR.split():
        setattr(torch.accelerator, name, getattr(device, name))
