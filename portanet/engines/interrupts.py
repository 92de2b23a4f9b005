"""Defers Ctrl-C during a change that must not be left half done, and raises it again if a finaliser swallows it."""

import _signal  # `signal` wraps these calls in enums, which would cost a small step a tenth of its time
import _thread
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from time import monotonic
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_MOST_SECONDS_DEFERRED = 3.0  # a second Ctrl-C after this gets through, as the device or another rank may have hung
_SECONDS_TO_LEAVE_THE_HOOK = 0.05  # an interrupt that is raised inside the hook would be ignored again


class CriticalSection:
    """A Ctrl-C between `begin` and `end` reaches the program's handler at `end`. Call that in a `finally`."""

    _handler: Any = None
    _pressed_at: float | None = None

    def begin(self) -> None:
        if self._handler is None and callable(handler := _signal.getsignal(_signal.SIGINT)):
            try:
                self._handler = handler
                _signal.signal(_signal.SIGINT, self._defer)
            except ValueError:  # this is not the main thread, so it is never interrupted
                self._handler = None

    def end(self) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._pressed_at is not None:
                self._handler(_signal.SIGINT, sys._getframe())

    def _defer(self, number: int, frame: FrameType | None) -> None:
        if self._pressed_at is None:
            self._pressed_at = monotonic()
        elif monotonic() - self._pressed_at > _MOST_SECONDS_DEFERRED:
            self._pressed_at = None
            self._handler(number, frame)


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """`function` as a critical section: a Ctrl-C takes effect as it returns, unless another comes 3 s later."""

    @wraps(function)
    def whole(*args: P.args, **kwargs: P.kwargs) -> R:
        section = CriticalSection()
        try:
            section.begin()
            return function(*args, **kwargs)
        finally:
            section.end()

    return whole


@cache
def repeat_lost_interrupts() -> None:
    """Python ignores what a finaliser raises, and tensors die so often that one interrupt in 25 lands in one."""
    earlier = sys.unraisablehook

    def hook(lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type is KeyboardInterrupt and _is_ours(lost):
            threading.Timer(_SECONDS_TO_LEAVE_THE_HOOK, _thread.interrupt_main).start()
        else:
            earlier(lost)

    sys.unraisablehook = hook


def _is_ours(lost: "sys.UnraisableHookArgs") -> bool:
    module = lost.exc_traceback.tb_frame.f_globals.get("__name__", "") if lost.exc_traceback else ""
    return module.partition(".")[0] in ("portanet", "pyopencl", "weakref")
