"""Picks a model's layers by their kind, and by the ends of their paths as PEFT's `target_modules` does."""

from collections.abc import Collection
from typing import TypeVar

from portanet.core.trace import forbid
from portanet.errors import ArgumentError, DTypeError
from portanet.nn.module import Module

L = TypeVar("L", bound=Module)


def plain_layers(name: str, model: Module, *kinds: type[L]) -> dict[str, L]:
    """By their paths. A subclass that overrides `forward` is left out: it might ignore an adapter, or need floats."""
    forbid(f"calling {name}", "do that before the call")
    if not isinstance(model, Module):
        raise DTypeError(f"{name}: expected a module, not {type(model).__name__}")
    forwards = [kind.forward for kind in kinds]
    return {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, kinds) and type(layer).forward in forwards
    }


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
