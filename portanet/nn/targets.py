"""Picks a model's layers by the ends of their paths, as PEFT's `target_modules` does."""

from collections.abc import Collection
from typing import TypeVar

from portanet.errors import ArgumentError

L = TypeVar("L")


def picked(name: str, layers: dict[str, L], targets: Collection[str] | None, kind: str) -> dict[str, L]:
    """Those whose paths end in one of `targets`, or with None, all. A target that fits no layer is an error."""
    if targets is None:
        return layers
    endings = tuple(f".{target}" for target in ([targets] if isinstance(targets, str) else targets))
    for ending in endings:
        if not any(f".{path}".endswith(ending) for path in layers):
            names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
            raise ArgumentError(f"{name}: no {kind}'s path ends in {ending[1:]!r}; they end in {names or 'nothing'}")
    return {path: layer for path, layer in layers.items() if f".{path}".endswith(endings)}
