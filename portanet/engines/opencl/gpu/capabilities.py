"""What a GPU can do beyond OpenCL 1.2."""

from dataclasses import dataclass
from typing import NamedTuple

import pyopencl as cl

from portanet.engines.opencl.gpu import units
from portanet.engines.opencl.gpu.units import Unit
from portanet.engines.opencl.runtime.description import lanes_of, vendor_of


class Subgroups(NamedTuple):
    """Each run of `size` work-items can trade registers, by `uint shuffle_xor(uint value, int mask)`.

    That gives the `value` of the work-item whose local id is this one's xor `mask`, which is below `size`. The whole
    run must reach the call.
    """

    size: int
    template: str
    attributes: tuple[str, ...] = ()


NVIDIA_SUBGROUPS = Subgroups(32, "gpu/shuffle_nvidia")
AMD_SUBGROUPS = Subgroups(32, "gpu/shuffle_amd")


def intel_subgroups(size: int) -> Subgroups:
    return Subgroups(size, "gpu/shuffle_intel", (f"intel_reqd_sub_group_size({size})",))


@dataclass(frozen=True)
class Capabilities:
    """The defaults ask for nothing."""

    name: str = ""
    vendor: str = "other"
    lanes: int = 64
    """Multiply-adds that a compute unit starts in a cycle."""
    fast_fma: bool = True
    """If not, `fma` may be emulated in software, and products use `mad`."""
    native_half: bool = False
    """Whether it has arithmetic on `half`. Sums are always `float32`, so only AMD's matrix units need it."""
    subgroups: Subgroups | None = None
    matrix_unit: Unit | None = None
    """For `float16` and `bfloat16`."""
    is_mesa: bool = False


# What the kernels are compiled for, and emulated as, where there is no such device.
EXAMPLES = {
    "sm_80": Capabilities("", "nvidia", 64, True, False, NVIDIA_SUBGROUPS, units.NVIDIA),
    "gfx1030": Capabilities("", "amd", 128, False, True, AMD_SUBGROUPS),
    "gfx1100": Capabilities("", "amd", 128, False, True, AMD_SUBGROUPS, units.RDNA3),
    "gfx1201": Capabilities("", "amd", 128, False, True, AMD_SUBGROUPS, units.RDNA4),
    "dg2": Capabilities("", "intel", 8, True, True, intel_subgroups(16), units.intel_unit(8)),
    "xe2": Capabilities("", "intel", 16, True, True, intel_subgroups(16), units.intel_unit(16)),
}


def claimed_by(device: cl.Device) -> Capabilities:
    """What the driver's answers suggest. Its subgroups and its matrix unit have yet to prove themselves."""
    name, extensions, vendor = device.name.strip(), device.extensions.split(), vendor_of(device)
    is_mesa, native_half = "mesa" in device.platform.vendor.lower(), "cl_khr_fp16" in extensions
    has_fma = bool(device.single_fp_config & cl.device_fp_config.FMA)
    subgroups, unit = None, None
    if "cl_nv_device_attribute_query" in extensions:
        generation = device.compute_capability_major_nv, device.compute_capability_minor_nv
        subgroups, unit = NVIDIA_SUBGROUPS, units.NVIDIA if generation >= (8, 0) else None
    elif vendor == "amd" and name.startswith("gfx") and not is_mesa:  # only AMD's own compiler has its builtins
        subgroups = AMD_SUBGROUPS
        unit = {"gfx11": units.RDNA3, "gfx12": units.RDNA4}.get(name[:5]) if native_half else None
    elif {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(extensions):
        # XMX needs the smallest subgroup size. pyopencl cannot query it, but only size 8 has the "split" extension.
        smallest = 8 if "cl_intel_subgroup_split_matrix_multiply_accumulate" in extensions else 16
        subgroups = intel_subgroups(16)
        unit = units.intel_unit(smallest) if "cl_intel_subgroup_matrix_multiply_accumulate" in extensions else None
    fast_fma = has_fma and not is_mesa and vendor not in ("amd", "qualcomm")  # where `mad` is never the slower
    return Capabilities(name, vendor, lanes_of(device), fast_fma, native_half, subgroups, unit, is_mesa)
