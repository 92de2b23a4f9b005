"""The engine under test, and how much is asked of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch
from zlib import crc32

import numpy as np
import pytest

import portanet as pn
from portanet import dtypes
from portanet.conformance.drawing import SearchPlan
from portanet.conformance.layouts import LAYOUTS, POISON
from portanet.conformance.record import Mode, Record
from portanet.core.placement import as_device
from portanet.dtypes import DType, float32, float64
from portanet.engines.pool import Storage


@contextmanager
def poisoned(engine: str) -> Iterator[pn.Device]:
    """Use the engine, with every buffer filled with NaN as it leaves the pool, so that an unwritten element shows."""
    device = as_device(engine)
    take = device.pool.take

    def take_poisoned(nbytes: int, preferred: int = 0) -> Storage:
        storage = take(nbytes, preferred)
        device.engine.upload(storage.buffer, np.full(storage.nbytes, POISON, np.uint8))
        return storage

    with pn.use_engine(device), patch.object(device.pool, "take", take_poisoned):
        yield device


@dataclass(frozen=True)
class Subject:
    """An engine that compiles pays for each new kernel, so a quick run gives it a few variants of each op."""

    engine: str
    device: pn.Device
    thorough: bool = False

    @property
    def is_quick(self) -> bool:
        return self.device.info.kind != "host" and not self.thorough

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(dtype for dtype in dtypes.ALL if dtype is not float64 or self.device.info.float64)

    def require(self, dtype: DType) -> None:
        if dtype not in self.dtypes:
            pytest.skip(f"{self.engine} declares that it has no {dtype}")

    def value_plans(self, record: Record) -> list[SearchPlan]:
        taken = self._taken(record.dtypes)
        if self.is_quick and record.brief:
            return [replace(self.pinned(self._seed(record), float32, "contiguous", 8), fixed_sizes=True)]
        if self.is_quick and record.costly:
            return [self.pinned(self._seed(record), float32, "contiguous", 8)]
        if self.is_quick:  # a hash of the op's name picks one dtype and one layout
            turn = crc32(record.name.encode())
            return [self.pinned(record.name, taken[turn % len(taken)], LAYOUTS[turn // 64 % len(LAYOUTS)], 8)]
        if self.thorough:
            crossed = [self.pinned(record.name, dtype, layout, 6) for dtype in taken for layout in LAYOUTS]
            return [self.free(record.name, taken, 300), *crossed]
        rotated = [self.pinned(record.name, dtype, LAYOUTS[at % len(LAYOUTS)], 2) for at, dtype in enumerate(taken)]
        return [self.free(record.name, taken, 16), *rotated]

    def compiled_plans(self, record: Record) -> list[SearchPlan]:
        if self.is_quick:
            dtype = float32 if float32 in record.dtypes else record.dtypes[-1]
            return [replace(self.pinned(self._seed(record), dtype, "contiguous", 4), fixed_sizes=True)]
        return [self.free(record.name, record.dtypes, 60 if self.thorough else 4)]

    def derivatives(self, record: Record) -> list[tuple[Mode, int]]:
        """The modes and orders to check. The rules are the same on every engine, and only their kernels differ."""
        if self.is_quick:
            return [("eager", 1)]
        return [(mode, order) for mode in record.modes for order in (1, 2)]

    def gradient_plans(self, record: Record, mode: Mode) -> list[SearchPlan]:
        plans = [replace(self.pinned(self._seed(record), float32, "contiguous", 1), fixed_sizes=True)]
        if self.thorough or (mode == "eager" and not self.is_quick):
            plans.append(self.free(record.name, [float64, float32], 30 if self.thorough else 4))
        return [replace(plan, smooth=True) for plan in plans]

    def transform_modes(self, record: Record) -> list[Mode]:
        return ["eager"] if self.is_quick else [mode for mode in record.modes if mode != "symbolic"]

    def batchings(self, record: Record) -> list[tuple[tuple[int | None, ...], Mode]]:
        """The `in_axes` to repeat over an op's inputs, with a mode. An op's rule may depend on which are mapped."""
        if self.thorough:
            every = [(0,), (-1,), (0, None), (None, 0), (0, None, None), (None, -1, None), (None, None, 0)]
            return [(in_axes, mode) for in_axes in every for mode in self.transform_modes(record)]
        if self.is_quick:
            return [((0, None, None), "eager")]
        return [((0, None, None), "eager"), ((None, -1), "eager"), ((0,), "compiled")]

    def batched_plans(self, record: Record, mode: Mode) -> list[SearchPlan]:
        return (
            self.compiled_plans(record)
            if not self.is_quick
            else [replace(each, examples=1) for each in self.compiled_plans(record)]
        )

    def free(self, name: str, among: Sequence[DType], examples: int) -> SearchPlan:
        return SearchPlan(name, self._taken(among), examples, self.dtypes)

    def pinned(self, name: str, dtype: DType, layout: str, examples: int) -> SearchPlan:
        return SearchPlan(f"{name} {dtype} {layout}", (dtype,), examples, self.dtypes, pinned=True, layout=layout)

    def _seed(self, record: Record) -> str:
        return "costly" if record.costly and self.is_quick else record.name

    def _taken(self, among: Sequence[DType]) -> tuple[DType, ...]:
        return tuple(dtype for dtype in among if dtype in self.dtypes)
