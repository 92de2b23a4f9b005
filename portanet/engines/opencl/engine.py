"""An OpenCL device as a `ComputeEngine`."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import ClassVar, Self

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from portanet import settings
from portanet.engines.disk_cache import DiskCache
from portanet.engines.interface import Buffer, Call, ComputeEngine, DeviceInfo, Download, Kernel, Replay
from portanet.engines.opencl.common.schedule import OpenCLSchedule
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.opencl.common.spares import Spares
from portanet.engines.opencl.cpu.schedule import CpuSchedule
from portanet.engines.opencl.gpu.capabilities import claimed_by
from portanet.engines.opencl.gpu.probes import Probes
from portanet.engines.opencl.gpu.products import ProductTiles
from portanet.engines.opencl.gpu.proving import FEATURES, MATRIX_UNITS, Prover, features_for
from portanet.engines.opencl.gpu.schedule import GpuSchedule
from portanet.engines.opencl.runtime.description import describe, runs_on_host_threads
from portanet.engines.opencl.runtime.drivers import find_devices
from portanet.engines.opencl.runtime.launching import BoundSequence, Passes, in_turn
from portanet.engines.opencl.runtime.merging import FEWEST_STEPS, MergingSequence
from portanet.engines.opencl.runtime.pacing import work_of
from portanet.engines.opencl.runtime.queue import Runtime, identity_of
from portanet.engines.opencl.runtime.user_kernels import Function, UserKernelSpec, user_kernel
from portanet.engines.optional_specs import (
    AttentionGradientSpec,
    AttentionSpec,
    CholeskySpec,
    ContractionSpec,
    RowSpec,
    TriangularSolveSpec,
)
from portanet.engines.specs import KernelSpec
from portanet.engines.tuning import Case, Tiles
from portanet.lru import LruCache

# Never add to these: any other family does work that existing subclasses expect to see as other specs.
_SUBCLASS_FAMILIES = frozenset(
    {RowSpec, ContractionSpec, AttentionSpec, AttentionGradientSpec, CholeskySpec, TriangularSolveSpec}
)


class OpenCLEngine(ComputeEngine):
    """Generates, builds and launches OpenCL C kernels on one device."""

    keeps_all_families: ClassVar[bool] = False
    """Whether a subclass that overrides `replacement` or `compile` also gets bundles, padded contractions and so on."""

    def __init__(self, device: cl.Device, queue: cl.CommandQueue | None = None) -> None:
        self.device = device
        self._given_queue = queue
        self._functions: LruCache[tuple[str, str], Function] = LruCache(256)
        self._spares = Spares()
        self._argument_limit: int = device.max_parameter_size
        identity, self._schedule = identity_of(device), _schedule_for(device)
        self._tuning = DiskCache("tuning", "\n".join([*identity, type(self._schedule).__name__]))
        self._case = Case()
        self._stored_tiles: dict[Case, Tiles | None] = {}
        self._prover = Prover(claimed_by(device), DiskCache("verdicts", "\n".join(identity)))

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.device, self._given_queue)

    @property
    def queue(self) -> cl.CommandQueue:
        return self.runtime.queue

    @classmethod
    def on_every_device(cls) -> list[Self]:
        """An engine for each OpenCL device: the factory to register for a subclass."""
        return [cls(device) for device in find_devices()]

    def replacement(self, spec: KernelSpec) -> Kernel | None:
        """A subclass returns its own kernel for the specs that it takes over, and None for the rest."""
        return None

    def function(self, source: str, name: str) -> Function:
        """The `__kernel` `name` of `source`, built. Call it with its arguments, `global_size=` and `local_size=`."""
        return self._functions.get((source, name)) or self._functions.put(
            (source, name), Function(self.runtime, source, name)
        )

    def tuning_cases(self) -> Mapping[Case, Self]:
        """For each kind of product that has tiles of its own, this engine with its tuning methods turned to that."""
        cases = {case: self._clone() for case in self._proven(FEATURES).tuning_cases}
        for case, clone in cases.items():
            clone._case = case
        return cases

    def filling_results(self, dtype: str) -> int:
        schedule = self._proven(FEATURES)
        if not isinstance(schedule, GpuSchedule):
            return 0
        tiles = schedule.tuned(ProductTiles, Case(dtype, "large"))
        return schedule.multiprocessors * tiles.rows * tiles.columns

    def remembered(self, case: Case) -> Tiles | None:
        stored = self._tuning.get(_tuning_key(case))
        choices = self._equipped([MATRIX_UNITS] if case.dtype == "float16" else []).tile_choices(case) if stored else ()
        return next((each for each in choices if repr(each).encode() == stored), None)

    def tile_choices(self) -> Sequence[Tiles]:
        return self._proven(FEATURES).tile_choices(self._case)

    def with_tiles(self, tiles: Tiles) -> Self:
        """They serve every class of shape, so that what is timed is sure to be these."""
        clone = self._clone()
        forced = {case: tiles for case in self._proven(FEATURES).tuning_cases if case.dtype == self._case.dtype}
        clone._schedule = replace(self._schedule, tiles={**self._schedule.tiles, **forced})
        return clone

    def remember(self, tiles: Tiles) -> bool:
        # The default is not spelt out, or it would outlive a later release's better one.
        stored = b"" if tiles == self.tile_choices()[0] else repr(tiles).encode()
        self._tuning.put(_tuning_key(self._case), stored)
        return self._tuning.get(_tuning_key(self._case)) == stored

    def features(self) -> Mapping[str, str]:
        if not isinstance(self._schedule, GpuSchedule):
            return {}
        return self._prover.verdicts(self._schedule, FEATURES, Probes(self, self._compile))

    def describe(self) -> DeviceInfo:
        kind, families = type(self), self._schedule.families
        takes_over = kind.replacement is not OpenCLEngine.replacement or kind.compile is not OpenCLEngine.compile
        if takes_over and not self.keeps_all_families:
            families &= _SUBCLASS_FAMILIES
        lanes = self._schedule.lanes if isinstance(self._schedule, CpuSchedule) else 1
        return replace(describe(self.device, families), vector_lanes=lanes)

    def allocate(self, nbytes: int) -> Buffer:
        """An override must call this: sequences tell by its count when a buffer's `id` may have passed to another."""
        return self.runtime.allocate(nbytes)

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        self.runtime.upload(buffer, data)

    def download(self, buffer: Buffer, start: int, out: NDArray[np.uint8]) -> None:
        self.runtime.download([(buffer, start, out)])

    def download_all(self, downloads: Sequence[Download]) -> None:
        self.runtime.download(downloads)

    def synchronize(self) -> None:
        self.runtime.finish()

    def release_staging(self) -> None:
        if "runtime" in vars(self):  # an unused device needs no context
            self.runtime.release_staging()

    def compile(self, specs: Sequence[KernelSpec]) -> Sequence[Kernel]:
        taken = [
            user_kernel(spec, self, self.runtime) if isinstance(spec, UserKernelSpec) else self.replacement(spec)
            for spec in specs
        ]
        others = [spec for spec, kernel in zip(specs, taken, strict=True) if kernel is None]
        generated = iter(self._compile(others, self._proven(features_for(others))))
        return [kernel or next(generated) for kernel in taken]

    def sequence(self, calls: Sequence[Call]) -> Replay:
        if isinstance(self._schedule, CpuSchedule) and runs_on_host_threads(self.device) and len(calls) >= FEWEST_STEPS:
            return MergingSequence(self.runtime, calls, self._launch_by_launch, self._schedule.compute_units)
        return self._launch_by_launch(calls)

    def _launch_by_launch(self, calls: Sequence[Call]) -> Replay:
        parts: list[Replay] = []
        for is_generated, grouped in groupby(calls, lambda call: isinstance(call.kernel.launch, Passes)):
            run = list(grouped)
            plain = super().sequence(run)
            parts.append(BoundSequence(self.runtime, run, plain) if is_generated and len(run) > 2 else plain)
        return in_turn(parts)

    def _clone(self) -> Self:
        clone = copy(self)
        clone.runtime = self.runtime
        return clone

    def _equipped(self, features: Collection[str]) -> OpenCLSchedule:
        if not features or not isinstance(self._schedule, GpuSchedule):
            return self._schedule
        return self._prover.equip(self._schedule, features, Probes(self, self._compile))

    def _proven(self, features: Collection[str]) -> OpenCLSchedule:
        """The schedule, with those of these features that pass their probes, and with its stored tiles."""
        schedule = self._equipped(features)
        for case in schedule.tuning_cases:
            if case not in self._stored_tiles:
                self._stored_tiles[case] = self.remembered(case)
        stored_tiles = {case: tiles for case in schedule.tuning_cases if (tiles := self._stored_tiles[case])}
        return replace(schedule, tiles={**stored_tiles, **schedule.tiles})

    def _compile(self, specs: Sequence[KernelSpec], schedule: OpenCLSchedule) -> list[Kernel]:
        written = [self._write(spec, schedule) for spec in specs]
        spares = self._spares.due(specs, [sources for sources, _ in written], schedule)
        spares = [each for each in spares if each.argument_bytes <= self._argument_limit]
        built = iter(self.runtime.build([source for sources, _ in written for source in sources] + spares))
        kernels: dict[KernelSpec, Kernel] = {}
        too_wide: dict[int, list[KernelSpec]] = {}
        for spec, (sources, workspace) in zip(specs, written, strict=True):
            passes = [(next(built), source) for source in sources]
            # A kernel that uses many registers runs in smaller groups than its device does, which only building tells.
            limit = min(self.runtime.max_group_size(each.kernel) for each, _ in passes)
            if any(source.group_size > limit for source in sources):
                too_wide.setdefault(limit, []).append(spec)
            else:
                kernels[spec] = Kernel(spec.name, Passes(self.runtime, passes, work_of(spec)), workspace)
        for limit, again in too_wide.items():
            kernels.update(zip(again, self._compile(again, replace(schedule, max_group_size=limit)), strict=True))
        return [kernels[spec] for spec in specs]

    def _write(self, spec: KernelSpec, schedule: OpenCLSchedule) -> tuple[list[KernelSource], int]:
        sources, workspace = schedule.kernels(spec)
        if any(source.argument_bytes > self._argument_limit for source in sources):  # too many strides to pass
            return schedule.kernels(replace(spec, specialize=True, sizes_vary=False))
        return sources, workspace


def _tuning_key(case: Case) -> str:
    return "tiles" if case == Case() else f"tiles for {case.shape} {case.dtype}"


def _schedule_for(device: cl.Device) -> OpenCLSchedule:
    suited = "cpu" if runs_on_host_threads(device) else "gpu"
    limits = (
        device.max_compute_units,
        4 * min(max(device.native_vector_width_float, 4), 16),
        device.local_mem_size,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
    )
    if (settings.opencl_schedule() or suited) == "cpu":
        return CpuSchedule(*limits)
    return GpuSchedule(*limits, capabilities=replace(claimed_by(device), subgroups=None, matrix_unit=None))
