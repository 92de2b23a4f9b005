"""The hardware and software of a run: what someone without the device needs in order to tune for it."""

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Place, opencl_device

# Settings that change speed. Folders and addresses are left out, as the JSON is meant to be passed on.
_VARIABLES = (
    "PORTANET_JIT", "PORTANET_OPENCL_MATRIX_UNITS", "PORTANET_OPENCL_SCHEDULE", "PORTANET_OPENCL_SUBGROUPS",
    "PORTANET_OPENCL_WINOGRAD", "PORTANET_PROFILE", "POCL_AFFINITY", "RUSTICL_ENABLE", "XLA_FLAGS",
)  # fmt: skip


def describe_host() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "processor": _processor(),
        "cores": cores,
        "load": os.getloadavg()[0] if hasattr(os, "getloadavg") else None,
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), "portanet": pn.__version__, "numpy": np.__version__},
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def is_busy(host: dict[str, Any]) -> bool:
    return bool((host["load"] or 0) > host["cores"] / 2)


def peak_memory() -> int:
    """The most bytes that this process has had in RAM."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is PeakWorkingSetSize
        this_process = ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return int(counters[1])
    # On Linux, getrusage would start from the parent's peak.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_device(place: Place) -> dict[str, Any]:
    info = {each.name: getattr(place.info, each.name) for each in fields(place.info)}
    info["optional_families"] = sorted(family.__name__ for family in place.info.optional_families)
    if device := opencl_device(place):
        import pyopencl as cl

        info["opencl"] = {
            "pyopencl": cl.VERSION_TEXT,
            "platform": _properties(device.platform, cl.platform_info),
            "device": _properties(device, cl.device_info),
        }
    return {"device": place.name, **info}


def _properties(subject: Any, keys: type) -> dict[str, Any]:
    """All that the driver will tell in plain values."""
    import pyopencl as cl

    found = {}
    for name in filter(str.isupper, dir(keys)):
        with suppress(cl.Error):  # most vendors' extensions are another vendor's
            value = subject.get_info(getattr(keys, name))
            if all(isinstance(each, int | str) for each in (value if isinstance(value, list) else [value])):
                found[name.lower()] = value
    return found


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
