"""The host's processor as a `ComputeEngine`. Every launch runs at once."""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

import portanet as pn
from portanet.engines import ComputeEngine, DeviceInfo, Kernel, KernelSpec, Region
from portanet.errors import EngineError
from portanet_c.product import Tiling, multiplier_text
from portanet_c.schedule import CSchedule
from portanet_c.source import Source, passed_as, template
from portanet_c.toolchain import Toolchain

_ALIGNMENT = 64  # a cache line, and the widest vector
_STRUCT_CODES = {pn.float64: "d", pn.int64: "q", pn.uint64: "Q"}


class Memory:
    """Aligned bytes, and their address."""

    __slots__ = ("address", "contents")

    def __init__(self, nbytes: int) -> None:
        if nbytes > sys.maxsize - _ALIGNMENT:
            raise MemoryError
        spare = np.empty(nbytes + _ALIGNMENT, np.uint8)
        self.contents = spare[-spare.ctypes.data % _ALIGNMENT :]
        self.address: int = self.contents.ctypes.data


class CEngine(ComputeEngine):
    """Writes, builds and calls C functions."""

    interface_version = 1

    def __init__(self) -> None:
        if os.name != "posix" or struct.calcsize("P") != 8:
            raise EngineError("it needs a 64-bit Unix, such as Linux; use the engine 'cpu'")
        self._toolchain = Toolchain()
        self._tiling = Tiling.for_processor(self._toolchain.macros)
        self._multipliers: dict[pn.DType, ctypes.CDLL] = {}
        # By function. A library is unloaded once portanet has dropped the last kernel that calls into it.
        self._libraries: WeakValueDictionary[str, ctypes.CDLL] = WeakValueDictionary()
        try:
            self._threads = self._toolchain.library(template("threads.c"), "-fopenmp")
        except EngineError:  # the compiler has no OpenMP
            self._threads = self._toolchain.library(template("threads.c"))
        self._schedule = CSchedule(self._threads.most_threads(), self._tiling)
        os.register_at_fork(after_in_child=self._threads.note_fork)

    def describe(self) -> DeviceInfo:
        threads = self._schedule.threads
        return DeviceInfo(
            name=f"{platform.machine()} processor, {threads} thread{'s' * (threads > 1)}",
            platform=" ".join([self._toolchain.name, self._toolchain.macros.get("__VERSION__", "").strip('"')]),
            kind="cpu",
        )

    def allocate(self, nbytes: int) -> Memory:
        return Memory(nbytes)

    def upload(self, buffer: Memory, data: NDArray[np.uint8]) -> None:
        buffer.contents[: data.size] = data

    def download(self, buffer: Memory, start: int, out: NDArray[np.uint8]) -> None:
        out[:] = buffer.contents[start : start + out.size]

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def compile(self, specs: Sequence[KernelSpec]) -> list[Kernel]:
        written = [self._schedule.kernels(spec) for spec in specs]
        libraries = self._build([source for sources, _ in written for source in sources])
        return [
            Kernel(spec.name, _in_turn([self._call(each, libraries[each.name]) for each in sources]), workspace)
            for spec, (sources, workspace) in zip(specs, written, strict=True)
        ]

    def _build(self, sources: Sequence[Source]) -> dict[str, ctypes.CDLL]:
        """Each function's library. Those that are new go into one, since starting the compiler is half of its time."""
        libraries = {each.name: known for each in sources if (known := self._libraries.get(each.name))}
        if missing := {each.name: each.text for each in sources if each.name not in libraries}:
            libraries |= dict.fromkeys(missing, self._toolchain.library("\n".join(missing.values())))
            self._libraries.update(libraries)
        return libraries

    def _multiplier(self, dtype: pn.DType) -> ctypes.CDLL:
        if dtype not in self._multipliers:
            built = self._toolchain.library(multiplier_text(dtype, self._tiling), "-ffp-contract=fast")
            self._multipliers.setdefault(dtype, built)  # another thread's may be in use by now
        return self._multipliers[dtype]

    def _call(self, source: Source, library: ctypes.CDLL) -> "_Call":
        multiplier = [_address(self._multiplier(source.multiplies), "multiply")] if source.multiplies else []
        launch = [_address(library, source.name), source.items, source.share, self._schedule.threads]
        return _Call(self._threads.launch, [*launch, *source.sizes, *multiplier], source, library)


class _Call:
    """Fills in a `struct launch` and the kernel's arguments. A training step makes dozens, so it does little else."""

    def __init__(self, run: Callable[[bytes], object], fixed: list[int], source: Source, library: ctypes.CDLL) -> None:
        self._run, self._fixed, self._regions = run, fixed, source.regions
        self._library = library  # to keep it loaded
        self._scalars = [slot for slot, _ in source.scalars]
        codes = [_STRUCT_CODES[passed_as(dtype)] for _, dtype in source.scalars]
        self._pack = struct.Struct(f"={len(fixed) + len(source.regions)}q{''.join(codes)}").pack

    def __call__(self, regions: Sequence[Region], scalars: Sequence[np.generic]) -> None:
        pointers = [regions[slot][0].address + regions[slot][1] * itemsize for slot, itemsize in self._regions]
        self._run(self._pack(*self._fixed, *pointers, *[scalars[slot].item() for slot in self._scalars]))


def _in_turn(calls: Sequence[_Call]) -> Callable[[Sequence[Region], Sequence[np.generic]], None]:
    def launch(regions: Sequence[Region], scalars: Sequence[np.generic]) -> None:
        for call in calls:
            call(regions, scalars)

    return launch if len(calls) > 1 else calls[0]


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, name))
