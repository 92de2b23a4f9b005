"""Thread-local modes, such as `no_grad`, the default device and the trace in progress."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from portanet.core.anomalies import Detector
    from portanet.core.interpreter import Interpreter
    from portanet.core.offload import Offload
    from portanet.core.precision import Precision
    from portanet.core.trace import Trace
    from portanet.engines.device import Device


class Scope(threading.local):
    interpreters: tuple[Interpreter, ...] = ()
    """What each op passes through, from the last to the first."""
    trace: Trace | None = None
    """The first interpreter, if it is one that records ops instead of launching them."""
    recording: bool = True
    """Whether ops join the tape."""
    device: Device | None = None
    """The choice of `use_engine`."""
    precision: Precision | None = None
    """The choice of `use_precision`, which new modules keep."""
    slots: Precision | None = None
    """The profile of the module whose `forward` is running."""
    draws_weights: bool = True
    """False inside `skip_init`."""
    repeating: str = ""
    """The name of a `custom_vjp` whose forward is being rerun, and so may not draw random numbers."""
    is_transposing: bool = False
    """Whether the backward pass that is running is for `jvp`, which then differentiates it."""
    layer: str = ""
    """The running module's name, for the profiler."""
    phase: int = 0
    """How many backward passes are running, one inside another."""
    offload: Offload | None = None
    """The block of `offload_activations` that takes what the tape saves."""
    detector: Detector | None = None
    """What checks each result under `detect_anomaly`."""

    def set(self, **modes: Any) -> AbstractContextManager[None]:
        return _Setting(modes)

    def tracing(self, trace: Trace | None) -> AbstractContextManager[None]:
        """Send ops straight to `trace`, or with None launch them."""
        return self.set(trace=trace, interpreters=() if trace is None else (trace,))


class _Setting:
    """Sets modes for a `with` block. Ctrl-C could leave a `@contextmanager` suspended, to restore stale modes later.

    Python may raise a pending Ctrl-C after any call, so neither method makes one once it has begun to change the modes.
    """

    def __init__(self, modes: dict[str, Any]) -> None:
        self._modes = modes

    def __enter__(self) -> None:
        self._before = {name: getattr(scope, name) for name in self._modes}
        self._current = vars(scope)
        self._current |= self._modes

    def __exit__(self, *details: object) -> None:
        self._current |= self._before


scope = Scope()
