"""Buffers are NumPy byte arrays, and every launch runs at once."""

import platform
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from portanet.engines.cpu.kernels import build
from portanet.engines.interface import Buffer, ComputeEngine, DeviceInfo, Kernel
from portanet.engines.specs import KernelSpec


class CpuEngine(ComputeEngine):
    """Runs kernels with NumPy on the host's processor."""

    def describe(self) -> DeviceInfo:
        return DeviceInfo(name=f"{platform.machine()} processor", platform=f"NumPy {np.__version__}")

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > np.iinfo(np.intp).max:
            raise MemoryError
        return np.empty(nbytes, np.uint8)

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        buffer[: data.size] = data

    def download(self, buffer: Buffer, start: int, out: NDArray[np.uint8]) -> None:
        out[:] = buffer[start : start + out.size]

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def compile(self, specs: Sequence[KernelSpec]) -> Sequence[Kernel]:
        return [build(spec) for spec in specs]
