"""Freezes Python values, so that a guard can tell later whether they have changed."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from portanet.core.tensor import Tensor

_PLAIN = frozenset({type(None), bool, int, str, bytes})


class _Identity:
    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


def snapshot(value: Any, on_tensor: Callable[[Tensor], Hashable] = _Identity) -> Hashable:
    """Something equal to a later snapshot only if `value` still means the same. 1, 1.0 and True all differ."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, Tensor):
        return on_tensor(value)
    if isinstance(value, list | tuple):
        return kind, *[snapshot(item, on_tensor) for item in value]
    if isinstance(value, dict):
        return kind, *[(snapshot(key), snapshot(item, on_tensor)) for key, item in value.items()]
    if isinstance(value, float | np.generic):
        return kind, repr(value)  # NaN is then equal to itself, and −0 is not 0
    if isinstance(value, set):
        return kind, frozenset(map(snapshot, value))
    if dataclasses.is_dataclass(kind):
        return kind, *[snapshot(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return (kind, value) if isinstance(value, Hashable) else _Identity(value)


def is_immutable(value: Any) -> bool:
    """Whether `value` always has the same snapshot, so that finding the same object again is enough."""
    return not isinstance(value, list | tuple | dict | set) and not dataclasses.is_dataclass(type(value))
