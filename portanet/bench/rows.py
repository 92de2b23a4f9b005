"""What a benchmark is made of. Tasks and checks travel to other processes, so they must pickle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from portanet.bench.frameworks import Framework, Place
from portanet.reference import Array as Array


@dataclass(frozen=True)
class Shapes:
    """What the user asked for in place of the standard shapes."""

    batch_size: int | None = None
    width: int | None = None
    layers: int | None = None
    tokens: int | None = None
    sizes: tuple[int, ...] = ()
    elements: int | None = None


@dataclass(frozen=True)
class TimedLoop:
    """Work to time again and again."""

    call: Callable[[], object]
    """Does the work once, and waits for it."""
    result: Array | None = None
    details: Callable[[], dict[str, Any]] = dict
    """More for the JSON. It is called after the timing."""


@dataclass(frozen=True)
class Figure:
    """A measurement that the task took by itself."""

    value: float
    result: Array | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ResultCheck:
    expected: Callable[[Framework], Array]
    tolerance: float
    """For the largest difference, as a share of the largest expected value."""
    by: tuple[str, ...] = ("numpy",)
    """The first of these frameworks that works computes what is expected."""
    is_on_device: bool = False
    """Whether a rival computes it where portanet runs, as the host would take too long."""

    @classmethod
    def like(cls, task: Callable[[Framework], TimedLoop | Figure], tolerance: float, by: tuple[str, ...]) -> Self:
        """Expect the result that another task gives."""
        return cls(partial(_result_of, task), tolerance, by)

    @staticmethod
    def error(found: Array | None, expected: Array) -> float:
        if found is None or found.shape != expected.shape:
            return np.inf
        return float(np.abs(found - expected).max() / (np.abs(expected).max() or 1))


@dataclass(frozen=True)
class BenchCase:
    """One line of a row's table."""

    label: str
    framework: str
    task: Callable[[Framework], TimedLoop | Figure]
    check: ResultCheck | None
    process: Literal["shared", "fresh", "cold", "warm"] = "shared"
    """The framework's long-lived process, or a new one whose caches are the user's, empty, or filled by one run."""


@dataclass(frozen=True)
class Target:
    """A bound on one case, as a multiple of the best of some others. They are named by their labels.

    With no others, the bound is a cost in the row's own unit.
    """

    ours: str
    kind: Literal["speed", "cost"]
    """A speed must be at least the bound, and a cost, in time or in memory, at most."""
    bound: float
    theirs: Sequence[str]
    applies: Callable[[Place], bool] = lambda place: True
    is_goal: bool = False
    """A stretch goal, which the summary does not count."""


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    cases: Sequence[BenchCase]
    targets: Sequence[Target] = ()
    unit: Literal["seconds", "bytes", "nats", "kernels"] = "seconds"
    operations: int | None = None
    """Floating-point operations in a call."""
    traffic: int | None = None
    """Bytes that a call must read and write."""


def _result_of(task: Callable[[Framework], TimedLoop | Figure], framework: Framework) -> Array:
    return np.asarray(task(framework).result)
