"""Finds the adapters, and says what the engine may use of each."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import wgpu

from portanet.errors import ArgumentError, EngineError

INT64, FLOAT64 = "shader-int64", "shader-f64"


class Limits(NamedTuple):
    """WebGPU's limits that bear on compute shaders, by its names. The defaults are what every adapter has."""

    max_buffer_size: int = 1 << 28
    max_storage_buffer_binding_size: int = 1 << 27
    max_storage_buffers_per_shader_stage: int = 8
    max_compute_workgroup_storage_size: int = 16384
    max_compute_invocations_per_workgroup: int = 256
    max_compute_workgroup_size_x: int = 256
    max_compute_workgroups_per_dimension: int = 65535
    min_uniform_buffer_offset_alignment: int = 256

    @property
    def buffer_bytes(self) -> int:
        """A buffer is bound whole, in words, and its bytes are counted in an `i32`."""
        return min(self.max_buffer_size, self.max_storage_buffer_binding_size, (1 << 31) - 1) // 8 * 8

    @property
    def group_size(self) -> int:
        most = min(256, self.max_compute_invocations_per_workgroup, self.max_compute_workgroup_size_x)
        return 1 << (most.bit_length() - 1)


class Adapter(NamedTuple):
    handle: Any
    limits: Limits
    features: frozenset[str]

    @property
    def info(self) -> Mapping[str, Any]:
        return dict(self.handle.info)

    def open(self) -> Any:
        """A `wgpu` device, which enforces these limits."""
        if INT64 not in self.features:
            raise EngineError(
                f"this {self.info['backend_type']} adapter lacks {INT64}, which portanet's indices need; "
                "update its driver, or choose another device"
            )
        return self.handle.request_device_sync(
            required_features=sorted(self.features), required_limits=self.limits._asdict()
        )


def find_adapters() -> list[Adapter]:
    setting = os.environ.get("PORTANET_WEBGPU_LIMITS", "").strip().lower() or "adapter"
    if setting not in ("adapter", "default"):
        raise ArgumentError(f"PORTANET_WEBGPU_LIMITS={setting!r} is not understood; unset it or use adapter or default")
    adapters = [_described(each, setting == "default") for each in wgpu.gpu.enumerate_adapters_sync()]
    if not adapters:
        raise EngineError("it found no adapter; install a Vulkan driver (on Debian, `apt install mesa-vulkan-drivers`)")
    return adapters


def _described(handle: Any, has_default_limits: bool) -> Adapter:
    if has_default_limits:
        return Adapter(handle, Limits(), frozenset(handle.features & {INT64}))
    limits = Limits(*[handle.limits[name.replace("_", "-")] for name in Limits._fields])
    return Adapter(handle, limits, frozenset(handle.features & {INT64, FLOAT64}))
