"""A caching allocator, like PyTorch's: freed buffers are kept for reuse, by size class. It also counts memory use."""

import gc
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from threading import RLock

from portanet.engines.interface import Buffer, ComputeEngine, DeviceInfo
from portanet.errors import OutOfMemoryError

_SMALLEST = 64
_ALWAYS_KEPT = 64 << 20


@dataclass(frozen=True)
class MemoryStats:
    """Bytes held by live buffers, their peak, and bytes kept for reuse."""

    in_use: int
    peak: int
    cached: int


class Storage:
    """A buffer on loan from a pool, to which it returns when dropped.

    `holders` counts the live values that read it: the sole holder may write in place.
    """

    __slots__ = ("__weakref__", "_pool", "buffer", "holders", "nbytes")

    def __init__(self, pool: "BufferPool", buffer: Buffer, nbytes: int) -> None:
        self._pool = pool
        self.buffer = buffer
        self.nbytes = nbytes
        self.holders = 0

    def __del__(self) -> None:
        if hasattr(self, "nbytes"):  # Ctrl-C may have come before `__init__`
            self._pool.give_back(self.buffer, self.nbytes)


class BufferPool:
    """An engine runs its work in order, so a buffer can be reused while the launches that read it are still queued."""

    def __init__(self, engine: ComputeEngine, info: DeviceInfo) -> None:
        self._engine = engine
        self._info = info
        self._idle: defaultdict[int, dict[int, Buffer]] = defaultdict(dict)  # by size, then by `id`
        # Every buffer, by `id`. One that only a garbage cycle held would be finalized with it, and come back dead.
        self._allocated: dict[int, Buffer] = {}
        self._lock = RLock()  # reentrant, because the garbage collector may give a buffer back at any moment
        self._in_use = self._peak = self._held = 0

    def take(self, nbytes: int, preferred: int = 0) -> Storage:
        """The idle buffer whose `id` is `preferred`, or else the one of this size that was given back last."""
        size = _size_class(nbytes)
        if self._info.max_buffer is not None and size > self._info.max_buffer:
            size = self._largest_buffer(nbytes, self._info.max_buffer)
        with self._lock:
            idle = self._idle[size]
            buffer = idle.pop(preferred, None)
            if buffer is None:
                buffer = idle.popitem()[1] if idle else self._allocate(size)
            self._in_use += size
            if self._in_use > self._peak:
                self._peak = self._in_use
        return Storage(self, buffer, size)

    def give_back(self, buffer: Buffer, size: int) -> None:
        with self._lock:
            self._in_use -= size
            self._idle[size][id(buffer)] = buffer

    def empty(self) -> None:
        """Free every idle buffer."""
        with self._lock:
            idle, self._idle = self._idle, defaultdict(dict)
            self._held -= sum(size * len(buffers) for size, buffers in idle.items())
            for each in chain(*idle.values()):
                self._allocated.pop(each, None)

    def stats(self) -> MemoryStats:
        with self._lock:
            return MemoryStats(self._in_use, self._peak, self._held - self._in_use)

    def reset_peak(self) -> None:
        with self._lock:
            self._peak = self._in_use

    def _largest_buffer(self, nbytes: int, limit: int) -> int:
        if nbytes > limit:
            raise OutOfMemoryError(
                f"a buffer of {nbytes:,} bytes is over the limit of {limit:,} for one buffer on {self._info.name}; "
                "use smaller tensors or a narrower dtype"
            )
        return limit

    def _allocate(self, size: int) -> Buffer:
        if self._held - self._in_use > max(2 * self._peak, _ALWAYS_KEPT):  # sizes keep changing: do not hoard them all
            self.empty()
        for _ in range(2):
            # Drivers allocate lazily and would fail at some later launch, so the limit is checked here.
            if self._info.memory is None or self._held + size <= self._info.memory:
                try:
                    buffer = self._engine.allocate(size)
                except MemoryError:
                    pass
                else:
                    self._held += size
                    self._allocated[id(buffer)] = buffer
                    return buffer
            gc.collect()  # a reference cycle may be all that holds a tensor
            self.empty()
            self._engine.synchronize()
        total = f" of {self._info.memory:,}" if self._info.memory else ""
        raise OutOfMemoryError(
            f"{self._info.name} has no room for {size:,} more bytes, with {self._in_use:,}{total} in use; "
            "use a smaller batch or model, or drop tensors that are no longer needed"
        )


@lru_cache(maxsize=1024)
def _size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that nearby shapes share buffers."""
    step = max(_SMALLEST, 1 << nbytes.bit_length() >> 4)
    return -(-nbytes // step) * step or step
