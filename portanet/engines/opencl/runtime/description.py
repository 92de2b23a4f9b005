"""What an OpenCL device is, and how it ranks."""

import re
from typing import Literal

import pyopencl as cl

from portanet.engines.interface import DeviceInfo
from portanet.engines.specs import KernelSpec

_BYTES_PER_OPERAND = 21  # a pointer and an offset, and room to spare, since a kernel may take one operand twice
_MOST_OPERANDS = 128
_VENDORS = {  # by words in a device's own name for its vendor
    "nvidia": "nvidia",
    "amd": "amd|advanced micro",
    "intel": "intel",
    "apple": "apple",
    "qualcomm": "qualcomm",
    "arm": "arm",
}


def describe(device: cl.Device, families: frozenset[type[KernelSpec]]) -> DeviceInfo:
    return DeviceInfo(
        name=device.name.strip(),
        platform=device.platform.name.strip(),
        kind=kind_of(device),
        priority=_priority(device),
        integrated=kind_of(device) == "gpu" and not is_discrete(device),
        memory=device.global_mem_size,
        # NVIDIA's driver states the least that OpenCL allows, a quarter of memory, and allows more.
        max_buffer=device.global_mem_size if "NVIDIA" in device.platform.name else device.max_mem_alloc_size,
        max_operands=min(_MOST_OPERANDS, device.max_parameter_size // _BYTES_PER_OPERAND),
        optional_families=families,
        float64="cl_khr_fp64" in device.extensions.split(),
        subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
    )


def kind_of(device: cl.Device) -> Literal["gpu", "accelerator", "cpu", "simulator"]:
    if "oclgrind" in device.platform.name.lower() or "emulation" in device.platform.name.lower():
        return "simulator"
    if device.type & cl.device_type.CPU or is_software_gpu(device):
        return "cpu"
    return "gpu" if device.type & cl.device_type.GPU else "accelerator"


def runs_on_host_threads(device: cl.Device) -> bool:
    """Whether a work-group is plain code on one of the processor's threads."""
    return kind_of(device) == "cpu" and not is_software_gpu(device)


def is_software_gpu(device: cl.Device) -> bool:
    """Mesa's llvmpipe runs on the CPU, but has a GPU's compiler and execution model."""
    return "llvmpipe" in device.name.lower()


def is_discrete(device: cl.Device) -> bool:
    """Whether it has memory of its own, across a bus."""
    return kind_of(device) in ("gpu", "accelerator") and not device.host_unified_memory


def vendor_of(device: cl.Device) -> str:
    """Who made the GPU, whoever wrote the driver: a key of `_VENDORS`, or "other"."""
    vendor = "" if device.type & cl.device_type.CPU else device.vendor.lower()
    return next((name for name, words in _VENDORS.items() if re.search(rf"\b({words})\b", vendor)), "other")


def lanes_of(device: cl.Device) -> int:
    """The `float32` multiply-adds that one of a GPU's compute units starts in a cycle. No query tells."""
    extensions = device.extensions.split()
    match vendor_of(device):
        case "nvidia" if "cl_nv_device_attribute_query" in extensions:
            capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
            return 64 if capability in ((6, 0), (7, 0), (7, 2), (7, 5), (8, 0)) else 128
        case "amd":  # from RDNA on, AMD's own driver counts pairs of compute units, and names a device by its ISA
            return 128 if re.match(r"gfx1\d{3}", device.name) else 64
        case "intel":  # execution units doubled in width with Ponte Vecchio and Xe2, which brought this extension
            return 16 if "cl_intel_subgroup_2d_block_io" in extensions else 8
        case "nvidia" | "apple" | "qualcomm":
            return 128
        case _:
            return 32


def _priority(device: cl.Device) -> int:
    if kind_of(device) == "cpu":  # they all share one processor, and Intel's runtime compiles and launches fastest
        return -1 if is_software_gpu(device) else int("Intel" in device.platform.name)
    peak = device.max_compute_units * lanes_of(device) * device.max_clock_frequency
    return int(is_discrete(device) << 32) + int(peak)
