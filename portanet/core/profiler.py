"""Times each launch."""

import atexit
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from portanet import settings

LAYER_SEPARATOR = "/"
_NO_LAYER = "(no layer)"


@dataclass(frozen=True)
class KernelRecord:
    """One launch, forward or backward.

    `layer` has a step for each module that it ran inside, outermost first, as in `Net/blocks.0:Block/up:Linear`. A step
    is the module's name in its caller, and its class. Outside any module, `layer` is empty.
    """

    name: str
    layer: str
    start: float
    seconds: float


@dataclass(eq=False)
class Profile:
    kernels: list[KernelRecord] = field(default_factory=list)

    def table(self) -> str:
        """Launches and time by layer, as a tree in which each includes those inside it, and then by kernel."""
        total = _seconds(self.kernels) or 1.0

        def row(title: str, kernels: Sequence[KernelRecord]) -> tuple[str, ...]:
            return title, str(len(kernels)), f"{1e3 * _seconds(kernels):.3f}", f"{_seconds(kernels) / total:.1%}"

        def layers(kernels: Sequence[KernelRecord], depth: int) -> Iterator[tuple[str, ...]]:
            for step, inside in _slowest_first((_step(each, depth), each) for each in kernels):
                if step or not depth:
                    yield row("  " * depth + (step or _NO_LAYER), inside)
                if step:
                    yield from layers(inside, depth + 1)

        kernels = [row(*group) for group in _slowest_first((each.name, each) for each in self.kernels)]
        columns = ("launches", "ms", "share")
        rows = [("layer", *columns), *layers(self.kernels, 0), ("",) * 4, ("kernel", *columns), *kernels]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>>>", widths, strict=True)).rstrip()
            for row in rows
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open. Kernels lie under their layers' spans."""
        origin = min((each.start for each in self.kernels), default=0.0)

        def microseconds(time: float) -> float:
            return round(8e6 * (time - origin)) / 8  # exact in binary and in nanoseconds, so that spans nest exactly

        def event(name: str, category: str, first: KernelRecord, last: KernelRecord) -> dict[str, Any]:
            start, end = microseconds(first.start), microseconds(last.start + last.seconds)
            return {"name": name, "cat": category, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": end - start}

        def events(kernels: Sequence[KernelRecord], depth: int) -> Iterator[dict[str, Any]]:
            for step, run in groupby(kernels, lambda each: _step(each, depth)):
                inside = list(run)
                if step:
                    yield event(step, "layer", inside[0], inside[-1])
                    yield from events(inside, depth + 1)
                else:
                    yield from (event(one.name, "kernel", one, one) | {"args": {"layer": one.layer}} for one in inside)

        Path(path).write_text(json.dumps({"traceEvents": list(events(self.kernels, 0))}), encoding="utf-8")


def _step(kernel: KernelRecord, depth: int) -> str:
    """The layer that a kernel ran in at this depth of the nest, if it ran that deep."""
    return "".join(kernel.layer.split(LAYER_SEPARATOR)[depth : depth + 1])


def _seconds(kernels: Sequence[KernelRecord]) -> float:
    return sum(each.seconds for each in kernels)


def _slowest_first(keyed: Iterator[tuple[str, KernelRecord]]) -> list[tuple[str, list[KernelRecord]]]:
    groups: defaultdict[str, list[KernelRecord]] = defaultdict(list)
    for key, kernel in keyed:
        groups[key].append(kernel)
    return sorted(groups.items(), key=lambda group: -_seconds(group[1]))


running: list[Profile] = []


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every launch in a `with` block. Each is waited for, so the block runs slower than it otherwise would."""
    result = Profile()
    running.append(result)
    try:
        yield result
    finally:
        running.remove(result)


def record(name: str, layer: str, start: float, seconds: float) -> None:
    for each in running:
        each.kernels.append(KernelRecord(name, str(layer), start, seconds))


@cache
def start_if_asked() -> None:
    """Honour `PORTANET_PROFILE`, once."""
    if settings.profile_at_exit():
        whole_run = Profile()
        running.append(whole_run)
        atexit.register(lambda: print(whole_run.table(), file=sys.stderr))
