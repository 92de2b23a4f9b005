"""Activity analysis: which of a loop's values a derivative passes through.

Giving the others cotangents of zero would not do, since zero times an infinite derivative is NaN.
"""

from collections.abc import Iterable

from portanet.graph.step import Step


class Activity:
    """Inputs and outputs are known by their positions. The first of each are the carries."""

    def __init__(self, step: Step) -> None:
        self._sources, self._carries = step.sources(), range(len(step.carries))

    def reached_from(self, inputs: Iterable[int]) -> set[int]:
        """The outputs that depend on those inputs, after any number of steps."""
        active = set(inputs)
        while True:
            reached = {at for at, sources in enumerate(self._sources) if sources & active}
            reached |= active.intersection(self._carries)
            if active >= reached.intersection(self._carries):
                return reached
            active |= reached.intersection(self._carries)

    def leading_to(self, outputs: Iterable[int]) -> set[int]:
        """The inputs that those outputs depend on, after any number of steps."""
        needed = set(outputs)
        while True:
            leading = needed.intersection(self._carries).union(*[self._sources[at] for at in needed])
            if needed >= leading.intersection(self._carries):
                return leading
            needed |= leading.intersection(self._carries)
