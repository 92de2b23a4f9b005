"""Loops that a compiler turns into vectors: a fixed count, and a promise that the iterations are independent."""

from collections.abc import Sequence

from portanet.engines.codegen import Point, block

LANES = 16


def each_lane(lanes: int, lines: list[str]) -> list[str]:
    """Run the lines for each `lane`."""
    return (
        lines if lanes == 1 else ["#pragma omp simd", *block(f"for (index_t lane = 0; lane < {lanes}; lane++)", lines)]
    )


def moved(coordinates: Sequence[str], lanes: int) -> Point:
    """Inside `each_lane`, the point that is `lane` steps on from `coordinates`, along the last axis."""
    return Point(coordinates if lanes == 1 else [*coordinates[:-1], f"({coordinates[-1]} + lane)"])
