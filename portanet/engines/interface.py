"""The interface that a device implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portanet.engines.specs import KernelSpec

INTERFACE_VERSION = 1

Buffer: TypeAlias = Any  # whatever the engine's `allocate` returns
Region: TypeAlias = tuple[Buffer, int]  # a buffer, and an offset into it in elements of the operand's dtype
Download: TypeAlias = tuple[Buffer, int, NDArray[np.uint8]]  # the arguments of `download`
Launch: TypeAlias = Callable[[Sequence[Region], Sequence[np.generic]], None]
Replay: TypeAlias = Callable[[Sequence[Buffer], Sequence[int], Sequence[np.generic]], None]


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What the core needs to know about a device."""

    name: str
    platform: str = ""
    kind: Literal["gpu", "accelerator", "cpu", "host", "simulator"] = "host"
    """Automatic choice prefers kinds in this order, and never takes a simulator."""
    priority: int = 0
    """Among devices of one kind, the highest is chosen."""
    integrated: bool = False
    """True for a GPU that shares the host's memory. Ranks are not spread over both such GPUs and discrete ones."""
    memory: int | None = None
    """Bytes in all, if limited."""
    max_buffer: int | None = None
    """Bytes in one buffer, if limited."""
    max_operands: int = 48
    """Fusion keeps a kernel's regions and scalars, together, to this many."""
    max_bindings: int | None = None
    """Fusion also keeps the different buffers behind those regions to this many, apart from any workspace."""
    in_place: bool = True
    """False if a launch must never read through one region a buffer that it writes through another."""
    optional_families: frozenset[type[KernelSpec]] = frozenset()
    """The specs that the engine compiles beyond the required five. The core decomposes the others."""
    float64: bool = True
    subnormals: bool = True
    """False if `float32` subnormals may flush to zero."""
    vector_lanes: int = 1
    """Over 1 if kernels are a few threads with vectors of so many `float32`, as on a CPU, and not a thread a point."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """A compiled spec."""

    name: str
    launch: Launch
    """Queues the kernel on regions and scalars, each in the order of the spec's slots."""
    workspace: int = 0
    """Bytes of scratch memory that the kernel wants, passed as one more region after the spec's."""


class Call(NamedTuple):
    """A launch in a sequence, which names its operands by their numbers among the sequence's."""

    kernel: Kernel
    regions: tuple[tuple[int, int], ...]
    """Each a buffer's number, and an offset to add to that buffer's own."""
    scalars: tuple[int, ...]


class ComputeEngine(ABC):
    """One device. Work may be queued, but takes effect in the order of the calls, from whichever thread.

    Constructing and describing an engine should be cheap: devices are listed far more often than they are used.
    """

    interface_version: ClassVar[int] = 1
    """The version of this interface that the engine was written for."""

    @abstractmethod
    def describe(self) -> DeviceInfo:
        """The device's name and limits."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer with any contents, freed when it is dropped. Raises `MemoryError` if there is no room."""

    @abstractmethod
    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        """Copy `data` to the start of `buffer`. The caller may change `data` as soon as this returns."""

    @abstractmethod
    def download(self, buffer: Buffer, start: int, out: NDArray[np.uint8]) -> None:
        """Fill `out` from byte `start` of `buffer`, after all queued work."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def compile(self, specs: Sequence[KernelSpec]) -> Sequence[Kernel]:
        """One kernel for each spec. They come together because one big build is faster than many small ones."""

    def download_all(self, downloads: Sequence[Download]) -> None:
        """`download` with each of these arguments. An engine that queues its work can wait just once for them all."""
        for each in downloads:
            self.download(*each)

    def start_launches(self) -> None:  # noqa: B027  (optional)
        """An op or a compiled call has made its last launch. An engine that holds launches back may start them now."""

    def release_staging(self) -> None:  # noqa: B027  (optional)
        """Free the memory that the engine keeps for its own reuse, such as for uploads. `empty_cache` calls this."""

    def sequence(self, calls: Sequence[Call]) -> Replay:
        """A function of `(buffers, offsets, scalars)` that makes the calls in order. It must keep no buffer alive.

        A program is replayed with mostly the same operands, so an engine can save on launching by overriding this.
        """

        def replay(buffers: Sequence[Buffer], offsets: Sequence[int], scalars: Sequence[np.generic]) -> None:
            for kernel, regions, numbers in calls:
                places = [(buffers[number], offsets[number] + offset) for number, offset in regions]
                kernel.launch(places, [scalars[number] for number in numbers])

        return replay

    def features(self) -> Mapping[str, str]:
        """What the engine makes of the device's optional hardware, in words for `portanet devices`, by name."""
        return {}

    def known_failures(self) -> Mapping[str, str]:
        """The conformance tests that this device is known to fail, each with the reason.

        A test is named as pytest names it, less the engine: `test_values[cbrt]`. `*` stands for any text. The run fails
        if such a test passes, or if a name fits no test.
        """
        return {}
