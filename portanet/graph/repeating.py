"""Calls a compiled function in a tight loop, such as decoding, with less checking than `jit` does at each call.

A deep model has thousands of guards and hundreds of probes, which take as long as a small device takes for its step.
"""

from collections.abc import Callable, Hashable
from operator import attrgetter, is_
from typing import Any, NamedTuple

from portanet.core.guards import ATTRIBUTE_CHANGES
from portanet.core.tensor import Tensor
from portanet.graph.jit import jit, modes, recordings_of, runs_plainly
from portanet.graph.recording import Recording

_value_of = attrgetter("_value")


class _LastCall(NamedTuple):
    key: Hashable
    recording: Recording
    others: list[Any]
    """What the probes found, but for the first argument."""
    tensors: list[Tensor]
    values: list[Any]
    """Those of the `tensors`, as the call left them."""


class Repeater:
    """Calls `compiled(first, *fixed)` under `no_grad`, for one tensor after another. What is `fixed` must not change.

    It keeps what the last call found, and looks again if any module's attribute has been set, any other guard has
    broken, or any tensor has been written since. So it misses only a change made straight to a module's `__dict__`.
    """

    def __init__(self, compiled: Callable[..., Any], *fixed: Any) -> None:
        self._compiled, self._fixed = compiled, fixed
        self._last: _LastCall | None = None

    def __call__(self, first: Tensor) -> Any:
        if runs_plainly():
            return self._compiled(first, *self._fixed)
        last, self._last = self._last, None
        key = modes(), first._value.signature(), ATTRIBUTE_CHANGES.count
        if (
            last is not None
            and last.key == key
            and all(map(is_, map(_value_of, last.tensors), last.values))
            and last.recording.holds_apart_from_attributes()
        ):
            recording, others, tensors = last.recording, last.others, last.tensors
        else:
            recording, (_, *others) = recordings_of(self._compiled).find((first, *self._fixed), {})
            tensors = [each for each in others if each is not None]
        result = recording.replay([first, *others], jit)
        self._last = _LastCall(key, recording, others, tensors, list(map(_value_of, tensors)))
        return result
