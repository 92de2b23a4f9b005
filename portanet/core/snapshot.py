"""Freezes Python values, so that a guard can tell later whether they have changed."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from operator import call, is_
from typing import Any

import numpy as np

from portanet.core.tensor import Tensor

_MUTABLE = object()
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
    kind: Any = type(value)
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
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(snapshot, value))
    if isinstance(value, slice):
        return kind, snapshot((value.start, value.stop, value.step))
    if dataclasses.is_dataclass(kind):
        return snapshot([kind, *[getattr(value, field.name, None) for field in dataclasses.fields(kind)]])
    return (kind, value) if isinstance(value, Hashable) else _Identity(value)


class Guard:
    """A Python value that steered recorded code, and how to read it again."""

    __slots__ = ("_expected", "_items", "_read", "_value", "label")

    def __init__(self, read: Callable[[], Any], label: str) -> None:
        self._read = read
        self.label = label
        value = read()
        self._expected = snapshot(value)
        self._remember(value)

    def holds(self) -> bool:
        value, items = self._read(), self._items
        if value is self._value:
            return True
        if items is not None and type(value) is list and len(value) == len(items) and all(map(is_, value, items)):
            return True
        if snapshot(value) != self._expected:
            return False
        self._remember(value)
        return True

    def _remember(self, value: Any) -> None:
        """Every replay asks every guard, and nearly always finds the very same objects, which needs no snapshot."""
        self._value = value if _is_immutable(value) else _MUTABLE
        self._items = list(value) if type(value) is list and all(map(_is_immutable, value)) else None


class Guards:
    """A recording's guards. Most are attributes that still hold the same object, and those are checked in one sweep."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        self._sort()

    def first_broken(self) -> str | None:
        reads, values, others = self._sweep
        is_swept = all(map(is_, map(call, reads), values))
        for guard in others if is_swept else self._all:
            if not guard.holds():
                return guard.label
        if not is_swept:
            self._sort()
        return None

    def _sort(self) -> None:
        fixed = [guard for guard in self._all if guard._value is not _MUTABLE]
        others = [guard for guard in self._all if guard._value is _MUTABLE]
        self._sweep = [guard._read for guard in fixed], [guard._value for guard in fixed], others


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    if dataclasses.is_dataclass(kind := type(value)):
        parts = tuple([getattr(value, field.name, None) for field in dataclasses.fields(kind)])
        return bool(value.__dataclass_params__.frozen) and _is_immutable(parts)
    return not isinstance(value, list | dict | set)
