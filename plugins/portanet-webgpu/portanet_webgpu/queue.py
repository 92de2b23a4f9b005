"""An opened adapter: its buffers, its pipelines, and the launches that wait to be submitted."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

from portanet.engines import uninterrupted
from portanet.engines.codegen import round_up, show_source
from portanet.errors import EngineError, OutOfMemoryError
from portanet_webgpu.accessors import Binding
from portanet_webgpu.adapters import Adapter
from portanet_webgpu.shader import Code

_MOST_WAITING = 1024  # launches and small uploads
_WORTH_SUBMITTING = 64  # work-groups. Fewer take less time than a submission, so they wait for company.
_ARGUMENT_WINDOW = 16384  # the bytes that a shader sees from its own arguments on
_ARGUMENT_BYTES = 1 << 20
_MOST_BIND_GROUPS = 16384
_MOST_IN_FLIGHT = 64 << 20  # bytes on their way to the device. Beyond this the host waits, or they would pile up.


class Pipeline:
    """A built shader, and the layout of its bindings."""

    def __init__(self, handle: Any, layout: Any) -> None:
        self.handle, self.layout = handle, layout


class _Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    arguments_at: int
    across: int
    down: int


class _Copy(NamedTuple):
    """A small upload, which travels among the arguments."""

    start: int
    buffer: Any
    nbytes: int


class Queue:
    """Launches gather until a `flush` or until the host needs the device, and then go in one submission.

    Their arguments go with them in one uniform buffer, each at a dynamic offset. So a bind group depends only on its
    storage buffers, and is kept until any buffer is freed.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._name, self._limits = adapter.info["device"], adapter.limits
        self._lock, self._process = threading.RLock(), os.getpid()
        self._waiting: list[_Dispatch | _Copy] = []
        self._arguments = bytearray()
        self._waiting_groups = self._in_flight = 0
        self._layouts: dict[tuple[bool, ...], Any] = {}
        self._bind_groups: dict[tuple[int, ...], Any] = {}
        self._pipelines: weakref.WeakValueDictionary[tuple[Code, tuple[int, ...]], Pipeline]
        self._pipelines = weakref.WeakValueDictionary()
        with self._doing("opening"):
            self._device = adapter.open()
            self._uniform = self._device.create_buffer(
                size=_ARGUMENT_BYTES + _ARGUMENT_WINDOW, usage="UNIFORM|COPY_SRC|COPY_DST"
            )
        self._marker = self.allocate(4)

    def allocate(self, nbytes: int) -> Any:
        with self._doing(f"allocating {nbytes:,} bytes"):
            buffer = self._device.create_buffer(size=round_up(max(nbytes, 1), 4), usage="STORAGE|COPY_SRC|COPY_DST")
        weakref.finalize(buffer, self._bind_groups.clear)  # or they would keep its memory
        return buffer

    def upload(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        words = data if data.size % 4 == 0 else np.pad(data, (0, -data.size % 4))
        with self._doing(f"uploading {data.size:,} bytes"):
            if words.size <= _ARGUMENT_WINDOW:
                self._enqueue(_Copy(self._stage(words.tobytes()), buffer, words.size))
            else:
                self._submit()  # a write would overtake what is waiting
                self._write(buffer, words)
                self._limit_what_is_in_flight()

    @uninterrupted  # or wgpu may be left holding a lock
    def download(self, buffer: Any, start: int, out: NDArray[np.uint8]) -> None:
        skipped = start % 4
        with self._doing(f"downloading {out.size:,} bytes"):
            self._submit()
            words = self._device.queue.read_buffer(buffer, start - skipped, round_up(skipped + out.size, 4))
            self._in_flight = 0
        out[:] = np.frombuffer(words, np.uint8, out.size, skipped)

    def flush(self) -> None:
        if self._waiting_groups >= _WORTH_SUBMITTING:
            with self._doing("launching"):
                self._submit()
                self._limit_what_is_in_flight()

    def finish(self) -> None:
        """A read tells if the device was lost, where WebGPU's notice that work is done does not."""
        self.download(self._marker, 0, np.empty(4, np.uint8))

    def pipeline(self, code: Code, numbers: tuple[int, ...]) -> Pipeline:
        """The code built with its pointers in the bindings of these numbers."""
        with self._doing("building a shader"):
            if (known := self._pipelines.get((code, numbers))) is None:
                text, bindings = code.bound(numbers)
                show_source(text)
                layout = self._layout(bindings)
                handle = self._device.create_compute_pipeline(
                    layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                    compute={"module": self._device.create_shader_module(code=text)},
                )
                known = self._pipelines[code, numbers] = Pipeline(handle, layout)
            return known

    def launch(self, pipeline: Pipeline, buffers: Sequence[Any], arguments: bytes, groups: int) -> None:
        most = self._limits.max_compute_workgroups_per_dimension
        down = -(-groups // most)
        if down > most or len(arguments) > _ARGUMENT_WINDOW:
            raise EngineError(f"a kernel is too large for {self._name}; use smaller tensors, or fewer axes")
        key = (id(pipeline.layout), *map(id, buffers))
        with self._doing("launching"):
            bind_group = self._bind_groups.get(key) or self._bind(key, pipeline.layout, buffers)
            self._waiting_groups += groups
            self._enqueue(_Dispatch(pipeline.handle, bind_group, self._stage(arguments), -(-groups // down), down))

    def _stage(self, data: bytes) -> int:
        """Where the data will lie in the uniform buffer."""
        start = len(self._arguments)
        self._arguments += data + bytes(-len(data) % self._limits.min_uniform_buffer_offset_alignment)
        return start

    def _enqueue(self, command: _Dispatch | _Copy) -> None:
        self._waiting.append(command)
        if len(self._waiting) >= _MOST_WAITING or len(self._arguments) > _ARGUMENT_BYTES:
            self._submit()
            self._limit_what_is_in_flight()

    @uninterrupted  # or the launches could be lost, or run twice
    def _submit(self) -> None:
        if not self._waiting:
            return
        encoder = self._device.create_command_encoder()
        for kind, commands in groupby(self._waiting, type):
            (self._encode_copies if kind is _Copy else self._encode_pass)(encoder, commands)
        self._write(self._uniform, bytes(self._arguments))
        self._device.queue.submit([encoder.finish()])
        self._in_flight += len(self._waiting) * _ARGUMENT_WINDOW  # about what a driver holds for a launch
        self._waiting, self._arguments, self._waiting_groups = [], bytearray(), 0

    def _encode_copies(self, encoder: Any, copies: Iterable[Any]) -> None:
        for start, buffer, nbytes in copies:
            encoder.copy_buffer_to_buffer(self._uniform, start, buffer, 0, nbytes)

    def _encode_pass(self, encoder: Any, dispatches: Iterable[Any]) -> None:
        compute = encoder.begin_compute_pass()
        for pipeline, bind_group, arguments_at, across, down in dispatches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bind_group, [arguments_at])
            compute.dispatch_workgroups(across, down)
        compute.end()

    def _write(self, buffer: Any, data: bytes | NDArray[np.uint8]) -> None:
        self._device.queue.write_buffer(buffer, 0, data)
        self._in_flight += max(len(data), _ARGUMENT_WINDOW)

    def _limit_what_is_in_flight(self) -> None:
        if self._in_flight > _MOST_IN_FLIGHT:
            self.finish()

    def _layout(self, bindings: Sequence[Binding]) -> Any:
        if len(bindings) > (most := self._limits.max_storage_buffers_per_shader_stage):
            raise EngineError(f"a kernel needs {len(bindings)} buffers, and {self._name} binds only {most}")
        key = tuple(each.is_written for each in bindings)
        if key not in self._layouts:
            kinds = [{"type": "storage" if is_written else "read-only-storage"} for is_written in key]
            entries = enumerate([{"type": "uniform", "has_dynamic_offset": True}, *kinds])
            self._layouts[key] = self._device.create_bind_group_layout(
                entries=[{"binding": number, "visibility": "COMPUTE", "buffer": kind} for number, kind in entries]
            )
        return self._layouts[key]

    def _bind(self, key: tuple[int, ...], layout: Any, buffers: Sequence[Any]) -> Any:
        if len(self._bind_groups) >= _MOST_BIND_GROUPS:
            self._bind_groups.clear()
        resources = enumerate([{"buffer": self._uniform, "size": _ARGUMENT_WINDOW}, *buffers])
        entries = [{"binding": number, "resource": resource} for number, resource in resources]
        made = self._bind_groups[key] = self._device.create_bind_group(layout=layout, entries=entries)
        return made

    @contextmanager
    def _doing(self, what: str) -> Iterator[None]:
        """Takes the lock, and turns wgpu's errors into portanet's."""
        if os.getpid() != self._process:
            raise EngineError("a forked process cannot use its parent's WebGPU device; start workers with 'spawn'")
        try:
            with self._lock:
                yield
        except wgpu.GPUOutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{self._name} ran out of memory while {what}; use a smaller batch or model"
            ) from error
        except EngineError:
            raise
        except (wgpu.GPUError, RuntimeError) as error:
            if "device is lost" in str(error):
                raise EngineError(
                    f"{self._name} was lost, with its tensors, as when a driver resets a GPU that is busy for too "
                    "long; start the program again, perhaps with a smaller batch"
                ) from error
            raise EngineError(f"{self._name} failed while {what}: {' '.join(str(error).split())}") from error
