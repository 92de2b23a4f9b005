"""On a CPU, runs of small kernels in a sequence that keeps coming back become launches of one persistent kernel."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from portanet.engines.interface import Buffer, Call, Replay
from portanet.engines.opencl.common.persistent import BUFFERS, Step, Table, can_be_a_step, persistent_kernel
from portanet.engines.opencl.runtime.launching import Passes, in_turn, passes_of, picker
from portanet.engines.opencl.runtime.queue import Built, KernelLaunch, Runtime

_MOST_THREADS = 16  # more would only contend for the counters
_MOST_WORK = 1 << 20  # of a step: beside more, a launch costs next to nothing
_MOST_WORK_IN_A_LAUNCH = 1 << 24  # or Ctrl-C would wait for it
_SHORTEST_RUN, FEWEST_STEPS = 8, 32
_STEPS_WORTH_A_BUILD = 64  # for each kernel, which is compiled again


class MergingSequence:
    """Replays calls as `unmerged` would, until they have run often enough to be worth merging. No result changes."""

    def __init__(
        self, runtime: Runtime, calls: Sequence[Call], unmerged: Callable[[Sequence[Call]], Replay], threads: int
    ) -> None:
        self._runtime, self._unmerged, self._threads = runtime, unmerged, min(threads, _MOST_THREADS)
        self._runs = list(_runs_of(calls))
        sources = [
            each for is_merged, run in self._runs if is_merged for call in run for _, each in passes_of(call).passes
        ]
        self._sources = list({each.name: each for each in sources}.values())
        is_worthwhile = len(sources) >= FEWEST_STEPS
        self._replays_left = max(_STEPS_WORTH_A_BUILD * len(self._sources) // len(sources), 2) if is_worthwhile else -1
        self._replay = unmerged(calls)

    def __call__(self, buffers: Sequence[Buffer], offsets: Sequence[int], scalars: Sequence[np.generic]) -> None:
        if self._replays_left == 0:
            self._replay = self._merged()
        self._replays_left -= 1
        self._replay(buffers, offsets, scalars)

    def _merged(self) -> Replay:
        (built,) = self._runtime.build([persistent_kernel(self._sources)])
        numbers = {each.name: number for number, each in enumerate(self._sources)}
        parts: list[Replay] = []
        for is_merged, grouped in groupby(self._runs, lambda run: run[0]):
            runs = [run for _, run in grouped]
            if is_merged:
                parts += [_PersistentLaunch(self._runtime, built, run, numbers, self._threads) for run in runs]
            else:
                parts.append(self._unmerged([call for run in runs for call in run]))
        return in_turn(parts)


class _PersistentLaunch:
    def __init__(
        self, runtime: Runtime, built: Built, calls: Sequence[Call], kernel_numbers: dict[str, int], threads: int
    ) -> None:
        steps = [
            Step(each, [call.regions[at] for at in each.regions], [call.scalars[at] for at in each.scalars])
            for call in calls
            for _, each in passes_of(call).passes
        ]
        self._runtime, self._table = runtime, Table.of(steps, kernel_numbers, threads)
        self._launches = [KernelLaunch(built.kernel, (threads, 1), (1, 1), sum(map(_work, calls)))]
        self._pick_buffers, self._pick_scalars = picker(tuple(self._table.buffers)), picker(tuple(self._table.scalars))
        self._unused = (None,) * (BUFFERS - len(self._table.buffers))
        self._uploaded: tuple[object, Buffer] = None, None

    def __call__(self, buffers: Sequence[Buffer], offsets: Sequence[int], scalars: Sequence[np.generic]) -> None:
        wanted = self._pick_buffers(offsets), [each.tobytes() for each in self._pick_scalars(scalars)]
        held, table = self._uploaded
        if held != wanted:  # a new buffer, since a queued launch may have yet to read the old one
            table = self._runtime.small_buffer(self._table.filled(offsets, scalars))
            self._uploaded = wanted, table
        with self._runtime.lock:
            self._runtime.launch(self._launches, lambda _: (table, *self._pick_buffers(buffers), *self._unused))


def _work(call: Call) -> int:
    return sum(launch.work for launch in passes_of(call).launches)


def _can_merge(call: Call) -> bool:
    launch = call.kernel.launch
    is_small = isinstance(launch, Passes) and _work(call) <= _MOST_WORK
    return is_small and all(can_be_a_step(source) for _, source in passes_of(call).passes)


def _runs_of(calls: Sequence[Call]) -> Iterator[tuple[bool, list[Call]]]:
    """The calls in order, in runs that each fit one launch, and whether to merge each."""
    for can_merge, grouped in groupby(calls, _can_merge):
        neighbours = list(grouped)
        if not can_merge or len(neighbours) < _SHORTEST_RUN:
            yield False, neighbours
            continue
        run: list[Call] = []
        buffers, work = set[int](), 0
        for call in neighbours:
            wanted = {buffer for buffer, _ in call.regions}
            if run and (len(buffers | wanted) > BUFFERS or work + _work(call) > _MOST_WORK_IN_A_LAUNCH):
                yield True, run
                run, buffers, work = [], set(), 0
            run.append(call)
            buffers, work = buffers | wanted, work + _work(call)
        yield True, run
