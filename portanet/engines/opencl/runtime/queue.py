"""One device's context and queue: builds programs, launches kernels and moves bytes."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from portanet.engines.codegen import show_source
from portanet.engines.disk_cache import DiskCache
from portanet.engines.interface import Download
from portanet.engines.opencl.common.source import KernelSource, program_text
from portanet.engines.opencl.runtime.buffers import allocator_for
from portanet.engines.opencl.runtime.description import is_discrete
from portanet.engines.opencl.runtime.failures import create_kernel, driver_failure, failure
from portanet.engines.opencl.runtime.pacing import Pacer, wait_for
from portanet.engines.opencl.runtime.uploading import CopyingUploader, PinnedUploader
from portanet.errors import EngineError
from portanet.layout import Shape
from portanet.lru import LruCache

# A driver may hold commands back until a flush. So each call ends with one, and a long one flushes as it goes.
_FIRST_FLUSH, _LAUNCHES_PER_FLUSH = 4, 32

_building = threading.Lock()  # a build changes the warning filters, which all threads share
_drivers_process: int | None = None
_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


def refuse_forks() -> None:
    """Call as the drivers load. Their threads do not survive a fork, so a child that used any device would hang."""
    global _drivers_process
    _drivers_process = _drivers_process or os.getpid()


def _drain_queues() -> None:
    """A child that inherited unfinished work would wait for it as it exits, for ever."""
    if os.getpid() == _drivers_process:
        for runtime in list(_runtimes):
            runtime.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_drain_queues)


def identity_of(device: cl.Device) -> list[str]:
    """The device and driver versions that key a cached binary or tuning."""
    return [device.platform.version, device.name, device.version, device.driver_version]


class Built(NamedTuple):
    program: cl.Program
    kernel: cl.Kernel

    @classmethod
    def of(cls, program: cl.Program, source: KernelSource) -> "Built":
        kernel = create_kernel(program, source.name)
        kernel.set_arg_types(source.argument_types)  # or pyopencl guesses, at 20 µs a number
        return cls(program, kernel)


class KernelLaunch(NamedTuple):
    kernel: cl.Kernel
    global_size: Shape
    local_size: Shape
    work: int


class Runtime:
    def __init__(self, device: cl.Device, queue: cl.CommandQueue | None = None) -> None:
        refuse_forks()
        self.check_process()
        self._device = device
        # In Intel's runtime, a queue does not keep its context alive.
        try:
            self.context = cl.Context([device]) if queue is None else queue.context
            self.queue = cl.CommandQueue(self.context) if queue is None else queue
            self._pacer = Pacer(device.max_compute_units)
            self._uploader = (
                PinnedUploader(self.queue) if is_discrete(device) else CopyingUploader(self.queue, self._pacer)
            )
        except cl.Error as error:
            raise failure(device, "opening the device", error) from error
        _runtimes.add(self)
        # Division and square roots may otherwise be a few units in the last place off.
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-std=CL1.2", "-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])]
        self._binaries = DiskCache("opencl", "\n".join([*identity_of(device), *self._options]))
        self._built: LruCache[str, Built] = LruCache(4096)
        self.lock = threading.Lock()  # a kernel's arguments are shared between threads
        self.allocations = self.kernels_built = 0
        self._allocator = allocator_for(self.queue)
        self._uploading = threading.Lock()

    def build(self, sources: Sequence[KernelSource]) -> list[Built]:
        """Build, as one program, those of the kernels that are new."""
        self.check_process()
        by_name = {source.name: source for source in sources}
        names = [source.name for source in sources]
        return self._built.get_all(names, lambda missing: self._build([by_name[name] for name in missing]))

    def build_source(self, text: str) -> cl.Program:
        """A user's program. It is not cached, because only one built from source tells its kernels' parameters."""
        self.check_process()
        show_source(text)
        with _building, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            try:
                return self._from_source(text, [*self._options, "-cl-kernel-arg-info"])
            except cl.Error as error:
                raise EngineError(f"the OpenCL source does not build on {self._device.name}: {error}") from None

    def enqueue(
        self, kernel: cl.Kernel, arguments: Sequence[Any], global_size: Shape, local_size: Shape | None
    ) -> None:
        """Queue a user's kernel."""
        self.check_process()
        with self.lock:
            try:
                for position, argument in enumerate(arguments):
                    kernel.set_arg(position, argument)
                event = cl.enqueue_nd_range_kernel(self.queue, kernel, global_size, local_size)
                self._pacer.note(event, prod(global_size))
                self.queue.flush()
            except cl.Error as error:
                raise failure(self._device, f"launching {kernel.function_name}", error) from error

    def copy(self, target: Any, source: Any, start: int, nbytes: int) -> cl.Event:
        """Queue a copy from byte `start` of one buffer to the start of another."""
        self.check_process()
        try:
            with self.lock:
                event = cl.enqueue_copy(self.queue, target, source, src_offset=start, byte_count=nbytes)
                self._pacer.note(event, nbytes // 4)
                self.queue.flush()
                return event
        except cl.Error as error:
            raise failure(self._device, f"copying {nbytes:,} bytes", error) from error

    def max_group_size(self, kernel: cl.Kernel) -> int:
        return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device))

    def launch(self, launches: Sequence[KernelLaunch], arguments: Callable[[int], Sequence[Any] | None]) -> None:
        """Queue each launch, with `arguments(its number)`, or if that is None, with those it had. Hold the `lock`."""
        self.check_process()
        queue, enqueue, keep_pace = self.queue, cl.enqueue_nd_range_kernel, self._pacer.note
        flush_at, last = _FIRST_FLUSH - 1, len(launches) - 1
        for number, (kernel, global_size, local_size, work) in enumerate(launches):
            try:
                if (given := arguments(number)) is not None:
                    kernel.set_args(*given)
                keep_pace(enqueue(queue, kernel, global_size, local_size), work)
                if number == flush_at or number == last:  # noqa: SIM109  (no tuple is built for each launch)
                    queue.flush()
                    flush_at += _LAUNCHES_PER_FLUSH
            except cl.Error as error:
                raise failure(self._device, f"launching {kernel.function_name}", error) from error

    def allocate(self, nbytes: int) -> cl.Buffer:
        self.check_process()
        try:
            buffer = self._allocator.allocate(nbytes)
            self.allocations += 1
        except cl.Error as error:
            self.release_staging()  # for the pool's next try
            raise MemoryError(str(error)) from error
        return buffer

    def small_buffer(self, data: NDArray[Any]) -> cl.Buffer:
        """A buffer of the engine's own, with these contents."""
        try:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
        except cl.Error as error:
            raise failure(self._device, f"uploading {data.nbytes:,} bytes", error) from error

    def release_staging(self) -> None:
        self.check_process()
        try:
            with self._uploading:
                self._uploader.release()
        except cl.Error as error:
            raise failure(self._device, "waiting", error) from error

    def upload(self, buffer: cl.Buffer, data: NDArray[np.uint8]) -> None:
        self.check_process()
        try:
            with self._uploading:
                self._uploader.upload(buffer, data)
        except cl.Error as error:
            raise failure(self._device, f"uploading {data.size:,} bytes", error) from error

    def download(self, downloads: Sequence[Download]) -> None:
        """The queue is in order, so only the last is waited for."""
        self.check_process()
        events = []  # dropping one would wait for it
        try:
            for buffer, start, out in downloads:
                events.append(cl.enqueue_copy(self.queue, out, buffer, src_offset=start, is_blocking=False))
            self._wait_for(events[-1:])
        except cl.Error as error:
            raise failure(self._device, f"downloading {out.size:,} bytes", error) from error

    def finish(self) -> None:
        self.check_process()
        try:
            self._wait_for([cl.enqueue_marker(self.queue)])  # rusticl's clFinish passes over what has been flushed
        except cl.Error as error:
            raise failure(self._device, "waiting", error) from error

    def check_process(self) -> None:
        if os.getpid() != _drivers_process:
            raise EngineError(
                "a forked process cannot use its parent's OpenCL device; "
                "start workers with multiprocessing.get_context('spawn')"
            )

    def _wait_for(self, events: Sequence[cl.Event]) -> None:
        self.queue.flush()
        for event in events:
            wait_for(event)

    def _build(self, sources: Sequence[KernelSource]) -> list[Built]:
        self.kernels_built += len(sources)
        text = program_text(sources)
        show_source(text)
        # Some drivers report every success as a warning.
        with _building, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            if binary := self._binaries.get(text):
                with suppress(cl.Error, EngineError):  # the driver no longer takes it
                    program = cl.Program(self.context, [self._device], [binary])
                    program.build(self._options, [self._device])
                    return [Built.of(program, source) for source in sources]
            try:
                program = self._from_source(text, self._options)
            except cl.Error as error:
                raise driver_failure(self._device, "building a kernel", error) from error
        built = [Built.of(program, source) for source in sources]
        if self._allocator.has_room_for_binaries():
            binaries: Any = program.get_info(cl.program_info.BINARIES)
            self._binaries.put(text, max(binaries, key=len))  # an adopted context's other devices have none
        return built

    def _from_source(self, text: str, options: list[str]) -> cl.Program:
        program = cl.Program(self.context, text)
        program.build(options, [self._device], cache_dir=False)  # type: ignore[arg-type]  # pyopencl need keep no second copy
        return program
