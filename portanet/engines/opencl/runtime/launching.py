"""Queues generated kernels: one spec's passes, or a whole sequence that runs again and again."""

from collections.abc import Callable, Sequence
from itertools import chain, compress
from operator import itemgetter, methodcaller, ne
from typing import Any, NamedTuple, cast

import numpy as np

from portanet.engines.interface import Buffer, Call, Region, Replay
from portanet.engines.opencl.common.source import KernelSource
from portanet.engines.opencl.runtime.invokers import sharing_invokers
from portanet.engines.opencl.runtime.queue import Built, KernelLaunch, Runtime

_RUNS_BEFORE_BINDING = 2  # binding a kernel costs as much as launching it some tens of times
_MOST_BOUND_IN_A_RUN = 256  # or a run of thousands of passes, as in an inverse, would stall
_bytes_of = methodcaller("tobytes")  # unlike the numbers, these tell −0 from 0 and equal themselves if NaN


class Passes:
    """The `launch` of one spec, which may queue several OpenCL kernels (passes) in turn."""

    def __init__(self, runtime: Runtime, passes: Sequence[tuple[Built, KernelSource]], work: int) -> None:
        self.passes, self._runtime = passes, runtime
        self.launches = [
            KernelLaunch(built.kernel, each.global_size, (each.group_size, 1), work) for built, each in passes
        ]
        self._pickers = [(picker(each.regions), picker(each.scalars), each.sizes) for _, each in passes]

    def __call__(self, regions: Sequence[Region], scalars: Sequence[np.generic]) -> None:
        def arguments(number: int) -> Sequence[Any]:
            pick_regions, pick_scalars, sizes = self._pickers[number]
            return *chain.from_iterable(pick_regions(regions)), *pick_scalars(scalars), *sizes

        with self._runtime.lock:
            self._runtime.launch(self.launches, arguments)


class _Operands(NamedTuple):
    """Where a pass finds its arguments among a sequence's."""

    regions: list[tuple[int, int]]
    scalars: list[int]
    sizes: tuple[int, ...]


class BoundSequence:
    """Calls of `Passes`. Each pass gets a kernel object of its own, whose arguments are set only when they change.

    From one training step to the next, little changes but the batch. Buffers are told apart by `id`, so as not to keep
    them alive, and an id means the same buffer only until another is allocated.
    """

    def __init__(self, runtime: Runtime, calls: Sequence[Call], unbound: Replay) -> None:
        self._runtime, self._unbound = runtime, unbound
        self._passes = [each for call in calls for each in passes_of(call).passes]
        self._launches = [each for call in calls for each in passes_of(call).launches]
        self._runs = self._bound = 0  # the passes from `_bound` on still share their kernel objects
        self._operands = [
            _Operands([call.regions[at] for at in each.regions], [call.scalars[at] for at in each.scalars], each.sizes)
            for call in calls
            for _, each in passes_of(call).passes
        ]
        by_buffer: dict[int, list[int]] = {}
        by_scalar: dict[int, list[int]] = {}
        for reader, operands in enumerate(self._operands):
            for number, _ in operands.regions:
                by_buffer.setdefault(number, []).append(reader)
            for number in operands.scalars:
                by_scalar.setdefault(number, []).append(reader)
        self._pick_buffers, self._pick_scalars = picker(tuple(by_buffer)), picker(tuple(by_scalar))
        # For each item of the `binding` list in `__call__`, the passes to rebind when it changes.
        self._readers = [range(len(self._operands)), *by_buffer.values(), *by_buffer.values(), *by_scalar.values()]
        self._unknown = self._binding = cast(list[object], [None] * len(self._readers))

    def __call__(self, buffers: Sequence[Buffer], offsets: Sequence[int], scalars: Sequence[np.generic]) -> None:
        if self._runs < _RUNS_BEFORE_BINDING:
            self._runs += 1
            self._unbound(buffers, offsets, scalars)
            return

        def arguments(number: int) -> Sequence[Any] | None:
            if number not in stale:
                return None
            regions, numbers, sizes = self._operands[number]
            places = [each for buffer, offset in regions for each in (buffers[buffer], offsets[buffer] + offset)]
            return *places, *[scalars[at] for at in numbers], *sizes

        binding = [
            self._runtime.allocations,
            *map(id, self._pick_buffers(buffers)),
            *self._pick_buffers(offsets),
            *map(_bytes_of, self._pick_scalars(scalars)),
        ]
        with self._runtime.lock:
            stale = set(chain.from_iterable(compress(self._readers, map(ne, binding, self._binding))))
            self._binding = self._unknown  # in case of an interrupt
            if self._bound < len(self._passes):
                stale.update(range(self._bound, len(self._passes)))
                self._bind_more()
            self._runtime.launch(self._launches, arguments)
            self._binding = binding

    def _bind_more(self) -> None:
        with sharing_invokers():
            for built, source in self._passes[self._bound : self._bound + _MOST_BOUND_IN_A_RUN]:
                own = Built.of(built.program, source).kernel
                self._launches[self._bound] = self._launches[self._bound]._replace(kernel=own)
                self._bound += 1


def in_turn(parts: Sequence[Replay]) -> Replay:
    def replay(buffers: Sequence[Buffer], offsets: Sequence[int], scalars: Sequence[np.generic]) -> None:
        for part in parts:
            part(buffers, offsets, scalars)

    return replay if len(parts) > 1 else parts[0]


def passes_of(call: Call) -> Passes:
    return cast(Passes, call.kernel.launch)


def picker(slots: tuple[int, ...]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes the items at `slots` from a sequence."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return lambda items: [items[slot] for slot in slots]
