"""A search for cliffs: every op that PyTorch has too, in a few layouts and at two sizes."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from portanet.bench.frameworks import Framework
from portanet.bench.rows import Array, BenchCase, Figure, ResultCheck, Row, Shapes, Target
from portanet.bench.sweep.operands import LAYOUTS, Operands
from portanet.bench.sweep.ops import OPS, RANDOM, WITHOUT_GRADIENT
from portanet.bench.training import REFERENCES

TOLERANCE = 2e-3  # PyTorch too is that far off in a float32 product of millions
_LONG_NORMS = {"cosine_similarity", "normalize", "vector_norm"}  # of which it is further off, unless in float64
_SLOWEST = 0.3
_MOST_GROWTH = 40  # at ten times the size, which also leaves the caches. A quadratic op would take 100.
_CALLS, _ENOUGH_SECONDS = 25, 0.05
_FEWEST_CALLS = 3  # one of them may stop to build the kernel that merges a long op's launches
_SAMPLES = 1009  # of a result, to check


def rows(shapes: Shapes) -> Iterator[Row]:
    elements = shapes.elements or 1_000_000
    for name in OPS:
        cases, targets = [], []
        for layout, is_backward in product(LAYOUTS, [False] if name in WITHOUT_GRADIENT else [False, True]):
            label = layout + ", backward" * is_backward
            for ours, size in (label, elements), (f"{label}, ×10", 10 * elements):
                task = partial(measure, name, layout, size, is_backward)
                exact = partial(task, calls=0, dtype=np.float64 if name in _LONG_NORMS else np.float32)
                check = None if name in RANDOM else ResultCheck.like(exact, TOLERANCE, REFERENCES)
                cases += [BenchCase(ours, "portanet", task, check), BenchCase(f"torch, {ours}", "torch", task, None)]
                targets.append(Target(ours, "speed", _SLOWEST, [f"torch, {ours}"]))
            targets.append(Target(f"{label}, ×10", "cost", _MOST_GROWTH, [label]))
        yield Row(f"sweep-{name}", f"{name} of about {elements:,} elements, and of ten times that", cases, targets)


def measure(
    name: str,
    layout: str,
    elements: int,
    is_backward: bool,
    framework: Framework,
    calls: int = _CALLS,
    dtype: type = np.float32,
) -> Figure:
    """The median time of a few calls. If `is_backward`, a call runs both passes, and its result is a gradient."""
    operands = Operands(framework, layout, elements, is_backward, dtype)

    def call() -> Any:
        result = OPS[name](operands)
        result = result[0] if isinstance(result, tuple) else result
        return operands.gradient_of(result) if is_backward else result

    sample, times = _sample(framework.get(call())), list[float]()
    while len(times) < calls and (len(times) < _FEWEST_CALLS or sum(times) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        result = call()
        framework.wait()
        times.append(time.perf_counter() - start)
        del result
    return Figure(statistics.median(times or [0]), sample)


def _sample(result: Array) -> Array:
    places = np.linspace(0, result.size - 1, _SAMPLES).astype(np.int64)
    return np.asarray(result.flat[places], np.float64)
