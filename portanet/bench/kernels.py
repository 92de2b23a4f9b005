"""One function of some arrays, as a loop to time and as the result to expect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from portanet.bench.frameworks import Framework
from portanet.bench.rows import Array, Case, Check, Loop

# Takes the framework and the operands on its device, and returns a function that queues the work.
Kernel = Callable[..., Callable[[], Any]]


@dataclass(frozen=True)
class Problem:
    operands: Callable[[], Sequence[Array]]
    reference: Callable[..., Array]
    """Plain NumPy, which is given the operands in `float64`."""
    tolerance: float = 1e-5

    def case(self, framework: str, kernel: Kernel, label: str | None = None) -> Case:
        check = Check(self._expected, self.tolerance)
        return Case(label or framework, framework, partial(self._loop, kernel), check)

    def _expected(self, framework: Framework) -> Array:
        return self.reference(*(each.astype(np.float64) for each in self.operands()))

    def _loop(self, kernel: Kernel, framework: Framework) -> Loop:
        queue = kernel(framework, *map(framework.put, self.operands()))

        def call() -> Any:
            result = queue()
            framework.wait()
            return result

        return Loop(call, framework.get(call()))


def normal(*shapes: tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]
