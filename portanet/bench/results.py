"""What was measured, and whether it meets the targets."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from portanet.bench.frameworks import Place
from portanet.bench.rows import BenchCase, Row, Target


@dataclass(eq=False)
class Measurement:
    case: BenchCase
    place: Place | None
    about: dict[str, Any] = field(default_factory=dict)
    values: list[float] = field(default_factory=list)
    """One for each round, and none if there is a problem."""
    problem: str | None = None
    error: float | None = None
    checked_by: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return str(self.about.get("device") or (self.place.name if self.place else "host"))

    @property
    def is_ours(self) -> bool:
        """Whether a problem in this case is a failure of portanet's. A missing extra or plugin does not count."""
        name = self.case.framework
        return name == "portanet" or (name in ("gguf", "mpi4py", "portanet-torch") and bool(self.about))

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> list[float]:
        return [float(each) for each in np.quantile(self.values, [0.25, 0.75])]

    def over(self, other: "Measurement") -> float | None:
        """The median of each round's own ratio, since a shared machine drifts more than rivals differ."""
        ratios = [mine / theirs for mine, theirs in zip(self.values, other.values, strict=False) if theirs > 0]
        # The geometric mean of the two middle values, so that a.over(b) is the reciprocal of b.over(a).
        return math.sqrt(statistics.median_low(ratios) * statistics.median_high(ratios)) if ratios else None


@dataclass(frozen=True)
class Verdict:
    target: Target
    place: Place
    outcome: Literal["met", "missed", "undecided"]
    """Undecided if there is no ratio, or if the target holds but an absent rival might have been the best."""
    ratio: float | None
    best: str | None
    absent: list[str]


@dataclass(frozen=True)
class Result:
    row: Row
    measurements: list[Measurement]
    verdicts: list[Verdict]

    @property
    def has_failed(self) -> bool:
        return any(each.problem and each.is_ours for each in self.measurements)


def judge(target: Target, place: Place, by_label: Mapping[str, Measurement]) -> Verdict:
    measured = {label: each for label, each in by_label.items() if each.values}
    absent = [label for label in (target.ours, *target.theirs) if label not in measured]
    best = min(
        (label for label in target.theirs if label in measured), key=lambda at: measured[at].median, default=None
    )
    ratio = None
    if best and (ours := measured.get(target.ours)):
        ratio = measured[best].over(ours) if target.kind == "speed" else ours.over(measured[best])
    elif not target.theirs and target.ours in measured:
        ratio = measured[target.ours].median
    if ratio is None:
        return Verdict(target, place, "undecided", None, best, absent)
    holds = ratio >= target.bound if target.kind == "speed" else ratio <= target.bound
    return Verdict(target, place, "missed" if not holds else "undecided" if absent else "met", ratio, best, absent)
