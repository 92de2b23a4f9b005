"""What `portanet tune` needs of an engine."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from portanet.engines.interface import ComputeEngine

Tiles: TypeAlias = tuple[int, ...]  # a named tuple of the engine's own


@runtime_checkable
class Tunable(Protocol):
    def tile_choices(self) -> Sequence[Tiles]:
        """Every setting that the device's limits allow, the default first."""

    def with_tiles(self, tiles: Tiles) -> ComputeEngine:
        """An engine for the same device that uses these."""

    def remember(self, tiles: Tiles) -> bool:
        """Have later processes use these. Returns whether they could be stored."""
