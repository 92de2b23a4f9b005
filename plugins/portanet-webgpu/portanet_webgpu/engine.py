"""One adapter as a `ComputeEngine`."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from portanet.engines import ComputeEngine, DeviceInfo, Kernel, KernelSpec, Region
from portanet_webgpu.adapters import FLOAT64, INT64, Adapter
from portanet_webgpu.queue import Pipeline, Queue
from portanet_webgpu.schedule import FAMILIES, WgslSchedule
from portanet_webgpu.shader import Shader

# WebGPU does not tell how large a GPU is. These are the work-groups that fill a middling one.
_CONCURRENT_GROUPS = {"DiscreteGPU": 64, "IntegratedGPU": 16}


class WebGpuEngine(ComputeEngine):
    interface_version = 1

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._opening = adapter, threading.Lock()
        self._opened: Queue | None = None
        groups = _CONCURRENT_GROUPS.get(adapter.info["adapter_type"], os.cpu_count() or 1)
        self._schedule = WgslSchedule(adapter.limits, groups)

    @property
    def queue(self) -> Queue:
        """The adapter is opened at its first use, so that listing it is cheap."""
        with self._opening:
            self._opened = self._opened or Queue(self._adapter)
            return self._opened

    def describe(self) -> DeviceInfo:
        (_, limits, features), info = self._adapter, self._adapter.info
        kind: Literal["cpu", "gpu"] = "cpu" if info["adapter_type"] == "CPU" else "gpu"
        return DeviceInfo(
            name=info["device"],
            platform=f"{info['backend_type']} {info['description']}".strip(),
            kind=kind,
            priority=2 * (INT64 in features) + (info["adapter_type"] == "DiscreteGPU"),
            integrated=info["adapter_type"] == "IntegratedGPU",
            max_buffer=limits.buffer_bytes,
            max_bindings=limits.max_storage_buffers_per_shader_stage - 1,  # the workspace takes one
            optional_families=FAMILIES,
            float64=FLOAT64 in features,
            subnormals=False,
        )

    def features(self) -> Mapping[str, str]:
        limits = self._adapter.limits
        return {"bindings": f"{limits.max_storage_buffers_per_shader_stage} of up to {limits.buffer_bytes >> 20:,} MiB"}

    def allocate(self, nbytes: int) -> Any:
        return self.queue.allocate(nbytes)

    def upload(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        self.queue.upload(buffer, data)

    def download(self, buffer: Any, start: int, out: NDArray[np.uint8]) -> None:
        self.queue.download(buffer, start, out)

    def synchronize(self) -> None:
        self.queue.finish()

    def start_launches(self) -> None:
        if self._opened:
            self._opened.flush()

    def compile(self, specs: Sequence[KernelSpec]) -> list[Kernel]:
        written = [(spec.name, *self._schedule.kernels(spec)) for spec in specs]
        return [Kernel(name, _Launcher(self.queue, shaders), workspace) for name, shaders, workspace in written]


class _Launcher:
    """Launches a spec's shaders in turn.

    WebGPU forbids binding a buffer twice if it is written, as an update in place would. So the regions that share a
    buffer share a binding, and a shader is built when a launch has shown which those are.
    """

    def __init__(self, queue: Queue, shaders: Sequence[Shader]) -> None:
        self._queue = queue
        self._passes: list[tuple[Shader, dict[tuple[int, ...], Pipeline]]] = [(each, {}) for each in shaders]

    def __call__(self, regions: Sequence[Region], scalars: Sequence[np.generic]) -> None:
        for shader, pipelines in self._passes:
            places, bindings = [regions[slot] for slot in shader.regions], dict[Any, int]()
            numbers = tuple([bindings.setdefault(buffer, len(bindings) + 1) for buffer, _ in places])
            if numbers not in pipelines:
                pipelines[numbers] = self._queue.pipeline(shader.code, numbers)
            offsets, given = [offset for _, offset in places], [scalars[slot].item() for slot in shader.scalars]
            arguments = shader.arguments.pack(0, *shader.sizes, *offsets, *given)
            self._queue.launch(pipelines[numbers], list(bindings), arguments, shader.groups)
