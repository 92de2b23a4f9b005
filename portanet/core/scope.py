"""The ambient modes. Each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from portanet.core.journal import Journal
    from portanet.core.offload import Offload
    from portanet.core.precision import Precision
    from portanet.core.trace import Trace
    from portanet.engines.device import Device


class Scope(threading.local):
    trace: Trace | None = None
    """Where ops are recorded instead of launched."""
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
    """The name of a function that is being run again, and must give what it gave before."""
    layer: str = ""
    """The running module's name, for the profiler."""
    phase: int = 0
    """How many backward passes are running, one inside another."""
    offload: Offload | None = None
    """The block of `offload_activations` that takes what the tape saves."""
    journals: tuple[Journal, ...] = ()
    """One for each `checkpoint` that is running."""

    @contextmanager
    def set(self, **modes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in modes}
        self.__dict__.update(modes)
        try:
            yield
        finally:
            self.__dict__.update(before)


scope = Scope()
