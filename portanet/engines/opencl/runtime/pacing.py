"""Backpressure: keeps the host only a little ahead of the device.

Queued work cannot be taken back. So a loop that never reads a value must not queue without bound, and what it has
queued must be brief, or Ctrl-C would wait for it.
"""

import os
import time
from dataclasses import fields
from math import prod

import pyopencl as cl

from portanet.engines.optional_specs import (
    AttentionDropoutSpec,
    AttentionGradientSpec,
    AttentionSpec,
    BundleSpec,
    ContractionSpec,
    DepthwiseSpec,
    PaddedContractionSpec,
    QuantizedMatmulSpec,
    WinogradSpec,
)
from portanet.engines.scalar import ScalarProgram
from portanet.engines.specs import KernelSpec, MatmulSpec

_LONGEST_POLL = 3e-4  # seconds
_LAUNCHES_PER_BATCH = 512
_WORK_PER_BATCH = 1 << 25  # for each compute unit: some tens of milliseconds
_MULTIPLY_ADDS_PER_ELEMENT = 32  # which take about as long as one element's trip through memory


class Pacer:
    """Splits the queued work into batches, and keeps at most two in flight, so the device never idles."""

    def __init__(self, compute_units: int) -> None:
        self._batch_work = _WORK_PER_BATCH * compute_units
        self._left = self._batch_work
        self._least = self._batch_work // _LAUNCHES_PER_BATCH
        self._last_batch_end: cl.Event | None = None
        self._last: cl.Event | None = None
        self._work_since_idle = 0

    def note(self, event: cl.Event, work: int) -> None:
        """Count a command that was just queued, and passes over about `work` elements."""
        self._last = event
        self._work_since_idle += work
        self._left -= work if work > self._least else self._least
        if self._left <= 0:
            earlier, self._last_batch_end, self._left = self._last_batch_end, event, self._batch_work
            if earlier is not None:
                earlier.wait()

    def hides(self, work: int) -> bool:
        """Whether the device is busy with at least `work`, which hides a host copy. The same work counts once."""
        is_hidden = self._last is not None and self._work_since_idle >= work and not has_ended(self._last)
        self._work_since_idle = self._work_since_idle - work if is_hidden else 0
        return is_hidden


def wait_for(event: cl.Event) -> None:
    """Poll for a moment before sleeping, since to be woken takes as long as a small job does."""
    if hasattr(os, "sched_yield"):  # on a CPU, the device's threads need the core
        deadline = time.perf_counter() + _LONGEST_POLL
        while not has_ended(event) and time.perf_counter() < deadline:
            os.sched_yield()
    event.wait()


def has_ended(event: cl.Event) -> bool:
    """A command that failed has a negative status."""
    return bool(event.command_execution_status <= cl.command_execution_status.COMPLETE)


def work_of(spec: KernelSpec) -> int:
    """Roughly how long a launch takes, in elements passed over."""
    if isinstance(spec, BundleSpec):
        return sum(work_of(member.spec) for member in spec.members)
    parts = [getattr(spec, member.name) for member in fields(spec)]
    points = max(
        prod(getattr(each, "shape", ())) for each in (spec, *parts) if isinstance(each, KernelSpec | ScalarProgram)
    )
    match spec:
        case MatmulSpec(depth=depth) | QuantizedMatmulSpec(depth=depth):
            multiply_adds = points * depth
        case ContractionSpec(depth=axes) | PaddedContractionSpec(depth=axes):
            multiply_adds = points * prod(axes)
        case DepthwiseSpec(down=down, across=across, band=band):
            multiply_adds = points * (band * across.windows if band else down.taps * across.taps)
        case WinogradSpec(images=(count, _, _, channels), windows=windows):
            multiply_adds = 4 * count * prod(windows) * channels * prod(spec.epilogue.shape) // spec.epilogue.shape[-2]
        case (
            AttentionSpec(attention=given)
            | AttentionGradientSpec(attention=given)
            | AttentionDropoutSpec(attention=given)
        ):
            points = prod(given.batch) * given.queries * given.keys
            multiply_adds = points * (given.depth + given.value_depth)
        case _:
            multiply_adds = 0
    return points + multiply_adds // _MULTIPLY_ADDS_PER_ELEMENT
