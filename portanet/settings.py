"""The `PORTANET_*` environment variables, read when they are needed."""

import os
from pathlib import Path
from typing import Literal

import platformdirs

from portanet.errors import ArgumentError

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def engine() -> str | None:
    return os.environ.get("PORTANET_ENGINE", "").strip() or None


def cache_dir() -> Path:
    """The folder for compiled kernels and downloads. It may not exist yet."""
    chosen = os.environ.get("PORTANET_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("portanet")


def mnist_url() -> str | None:
    """The folder on a web server to download MNIST from, in place of the default mirrors."""
    url = os.environ.get("PORTANET_MNIST_URL", "").strip()
    if url and not url.lower().startswith(("http://", "https://")):
        raise ArgumentError(f"PORTANET_MNIST_URL={url!r} is not understood; unset it or give an http(s):// address")
    return url or None


def jit_enabled() -> bool:
    return _SWITCH[_choice("PORTANET_JIT", *_SWITCH) or "1"]


def profile_at_exit() -> bool:
    return _SWITCH[_choice("PORTANET_PROFILE", *_SWITCH) or "0"]


def debug(topic: Literal["graph", "kernels"]) -> bool:
    return topic in (_choice("PORTANET_DEBUG", "graph", "kernels", "graph,kernels", "kernels,graph") or "")


def opencl_schedule() -> str | None:
    return _choice("PORTANET_OPENCL_SCHEDULE", "cpu", "gpu")


def opencl_subgroups() -> bool:
    return _SWITCH[_choice("PORTANET_OPENCL_SUBGROUPS", *_SWITCH) or "1"]


def opencl_matrix_units() -> bool:
    return _SWITCH[_choice("PORTANET_OPENCL_MATRIX_UNITS", *_SWITCH) or "1"]


def opencl_winograd() -> bool:
    return _SWITCH[_choice("PORTANET_OPENCL_WINOGRAD", *_SWITCH) or "1"]


def check() -> None:
    """Raise if a variable that engines read is not understood, which would otherwise look like a broken driver."""
    debug("kernels")
    opencl_schedule()
    opencl_subgroups()
    opencl_matrix_units()
    opencl_winograd()


def _choice(variable: str, *allowed: str) -> str | None:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in allowed:
        raise ArgumentError(f"{variable}={value!r} is not understood; unset it or use one of: {', '.join(allowed)}")
    return value or None
