"""The hook through which engines register."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import pluggy

from portanet.engines.interface import ComputeEngine

hookspec = pluggy.HookspecMarker("portanet")
hookimpl = pluggy.HookimplMarker("portanet")

EngineFactory: TypeAlias = Callable[[], ComputeEngine | Sequence[ComputeEngine]]


class Hooks(Protocol):
    """What a module in the entry point group `portanet` implements."""

    @hookspec
    def portanet_engines(self) -> Mapping[str, EngineFactory]:
        """Map each engine name to a factory, which returns an engine, or one for each device.

        A factory is called once, when its engine is first wanted, so drivers load there and not on import. If it
        raises, the message is shown as the reason that the engine does not work.
        """
