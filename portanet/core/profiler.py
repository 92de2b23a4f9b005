"""Times each launch."""

import atexit
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from portanet import settings


@dataclass(frozen=True)
class KernelRecord:
    """One launch. `layer` is the innermost module that asked for it, forward or backward, and is empty outside any."""

    name: str
    layer: str
    start: float
    seconds: float


@dataclass(eq=False)
class Profile:
    kernels: list[KernelRecord] = field(default_factory=list)

    def table(self) -> str:
        """Launches and time by layer and kernel, slowest first."""
        times: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        for kernel in self.kernels:
            times[kernel.layer or "-", kernel.name].append(kernel.seconds)
        total = sum(kernel.seconds for kernel in self.kernels) or 1.0
        rows = [("layer", "kernel", "launches", "ms", "share")] + [
            (layer, name, str(len(each)), f"{1e3 * sum(each):.3f}", f"{sum(each) / total:.1%}")
            for (layer, name), each in sorted(times.items(), key=lambda item: -sum(item[1]))
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>", widths, strict=True))
            for row in rows
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        origin = self.kernels[0].start if self.kernels else 0.0
        events = [
            {"name": each.name, "cat": each.layer, "ph": "X", "pid": 0, "tid": 0}
            | {"ts": 1e6 * (each.start - origin), "dur": 1e6 * each.seconds}
            for each in self.kernels
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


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
        each.kernels.append(KernelRecord(name, layer, start, seconds))


@cache
def start_if_asked() -> None:
    """Honour `PORTANET_PROFILE`, once."""
    if settings.profile_at_exit():
        whole_run = Profile()
        running.append(whole_run)
        atexit.register(lambda: print(whole_run.table(), file=sys.stderr))
