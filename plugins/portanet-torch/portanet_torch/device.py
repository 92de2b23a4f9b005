"""`torch.portanet`: what `torch.cuda` is to CUDA. There is one device: portanet's default at its first use."""

import json
import secrets
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

import portanet as pn
from portanet_torch import deferral

generator = pn.Generator(secrets.randbits(63))
_initialized = True  # or `checkpoint` would not save the generator's state


@cache
def chosen() -> pn.Device:
    """It is kept, since autograd's thread does not see this one's `pn.use_engine`."""
    torch.backends.mha.set_fastpath_enabled(False)  # that path needs nested tensors
    return pn.asarray(0).device


def on_engine() -> AbstractContextManager[Any]:
    """A `with` block in which portanet makes its tensors on this device."""
    return pn.use_engine(chosen())


def is_available() -> bool:
    """True, since portanet's `cpu` engine runs everywhere."""
    return True


def is_initialized() -> bool:
    return bool(chosen.cache_info().currsize)


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if (device if isinstance(device, int | None) else torch.device(device).index) not in (None, -1, 0):
        raise RuntimeError(f"there is no portanet device {device}; PORTANET_ENGINE chooses what portanet:0 is")


def device(device: Any) -> AbstractContextManager[None]:
    set_device(device)
    return nullcontext()


def get_device_name(device: Any = None) -> str:
    set_device(device)
    return chosen().info.name


def synchronize(device: Any = None) -> None:
    """Wait for all the work that is queued, and raise any error in it, such as a bad index."""
    set_device(device)
    deferral.flush()
    pn.synchronize(chosen())


# Memory, in bytes


def _memory(device: Any) -> Any:
    set_device(device)
    deferral.flush()
    return pn.memory_stats(chosen())


def memory_allocated(device: Any = None) -> int:
    return int(_memory(device).in_use)


def max_memory_allocated(device: Any = None) -> int:
    return int(_memory(device).peak)


def memory_reserved(device: Any = None) -> int:
    """What tensors hold, and what is kept for reuse."""
    return memory_allocated(device) + int(_memory(device).cached)


def reset_peak_memory_stats(device: Any = None) -> None:
    _memory(device)
    pn.reset_peak_memory(chosen())


def empty_cache() -> None:
    deferral.flush()
    pn.empty_cache(chosen())


# Random numbers


def manual_seed(seed: int) -> None:
    deferral.flush()
    generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def _is_in_bad_fork() -> bool:
    return False


def get_rng_state(device: Any = None) -> torch.Tensor:
    set_device(device)
    deferral.flush()
    return torch.tensor(list(json.dumps(generator.get_state()).encode()), dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    set_device(device)
    deferral.flush()
    generator.set_state(json.loads(bytes(new_state.tolist())))


# Autocast


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported() -> bool:
    return True
