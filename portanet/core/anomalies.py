"""`detect_anomaly`: finds the op that first makes a NaN or an infinity."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from portanet.core.callers import users_line
from portanet.core.containers import items_of
from portanet.core.scope import scope
from portanet.core.tape import Entry, Pullback
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.values import unbatched
from portanet.errors import AnomalyError

R = TypeVar("R")


def detect_anomaly() -> AbstractContextManager[None]:
    """In this `with` block, raise `AnomalyError` at the first op, forward or backward, that makes a NaN or an infinity.

    The error names the op, its layer and the line that called it. An op that is given an infinity, such as a mask's,
    may pass it on. Every result is read back, and `jit` and `scan` run op by op, so it is for debugging only.
    """
    forbid("detect_anomaly", "put the `with` block around the call")
    return scope.set(detector=scope.detector or Detector())


class _Place(NamedTuple):
    op: str
    layer: str
    line: tuple[str, int] | None

    def __str__(self) -> str:
        layer = f" in the layer {self.layer}" if self.layer else ""
        return f"{self.op}{layer}" + (", called at {}:{},".format(*self.line) if self.line else "")


@dataclass(frozen=True)
class _PlacedPullback:
    pullback: Pullback
    place: _Place

    def __call__(self, *args: Any) -> Sequence[Tensor | None]:
        return self.pullback(*args)


class Detector:
    """Checks only the outermost op, since one may use infinities inside, as a masked softmax does."""

    def __init__(self) -> None:
        self._running: _Place | None = None

    def forward(self, op: str, call: Callable[[], R], given: Any) -> R:
        if self._running or scope.trace is not None:
            return call()
        place = _Place(op, scope.layer, users_line())
        return self._checked(str(place), place, call, given)

    def placed(self, pullback: Pullback) -> Pullback:
        """The pullback of the running op, which remembers where that was called."""
        return pullback if self._running is None else _PlacedPullback(pullback, self._running)

    def backward(self, entry: Entry, call: Callable[[], R], cotangents: dict[int, Tensor]) -> R:
        if scope.trace is not None:
            return call()
        is_placed = isinstance(entry.pullback, _PlacedPullback)
        place = getattr(entry.pullback, "place", _Place("an op", entry.layer, None))
        remedy = "" if is_placed else "; to learn which, run the forward pass in the block too"
        return self._checked(f"the backward pass of {place}", place, call, cotangents, remedy)

    def _checked(self, subject: str, place: _Place, call: Callable[[], R], given: Any, remedy: str = "") -> R:
        before, self._running = self._running, place
        try:
            result = call()
            for anomaly, is_one in ("a NaN", np.isnan), ("an infinity", np.isinf):
                if any(is_one(each).any() for each in _float_arrays(result)):
                    if not any(is_one(each).any() for each in _float_arrays(given)):
                        raise AnomalyError(f"{subject} made {anomaly}{remedy}")
                    if is_one is np.isnan:
                        raise AnomalyError(f"{subject} was given a NaN and passed it on; look where its input was made")
            return result
        finally:
            self._running = before


def _float_arrays(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Tensor):
        if tree.dtype.is_float:
            yield Tensor._of(unbatched(tree._value)).numpy()
    elif isinstance(tree, float | np.generic | np.ndarray):
        if np.asarray(tree).dtype.kind == "f":
            yield tree
    else:
        for _, item in items_of(tree):
            yield from _float_arrays(item)
