"""Guards, as in `torch.compile`: checks at each call that the Python values which a trace read are unchanged."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import chain, repeat
from operator import call, is_
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from portanet.core.containers import container_kind, items_of
from portanet.core.locations import ABSENT
from portanet.core.snapshot import MOST_ITEMS, ById, snapshot

BUILT_IN_CONTAINERS = dict, list, tuple, set, frozenset, MappingProxyType

_BY_VALUE = type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype
_CHANGEABLE = object()

ATTRIBUTE_CHANGES = SimpleNamespace(count=0)
"""Grows whenever an attribute of a module or an optimizer is set or deleted."""


class _Contents(NamedTuple):
    frozen: list[Hashable]
    """A flat snapshot of the value, to compare with a later one."""
    containers: list[tuple[Any, list[Any]]]
    """The mutable containers in the value, each with its keys and items."""
    is_by_parts: bool = True
    """Whether it is enough to compare those keys and items by identity. It is not for a NumPy array."""
    is_large: bool = False


class Attribute(NamedTuple):
    """Reads an object's own attribute, for a guard."""

    attributes: dict[str, Any]
    name: str

    def __call__(self) -> Any:
        return self.attributes.get(self.name, ABSENT)


class Guard:
    """A value, and how to read it again. Neither making the guard nor checking it runs any of the user's code.

    A value from outside the function may be a whole dataset, so only `MOST_ITEMS` of it are compared. A dataclass there
    is an object like any other, whose fields have guards of their own.
    """

    __slots__ = ("_contents", "_is_outside", "expected", "fixed_value", "label", "read")

    def __init__(self, read: Callable[[], Any], label: str, *, is_outside: bool = False) -> None:
        self.read, self.label, self._is_outside = read, label, is_outside
        self._remember(value := read(), _contents_of(value, is_outside))

    @property
    def is_large(self) -> bool:
        return self._contents.is_large

    def holds(self) -> bool:
        value, (frozen, containers, is_by_parts, _) = self.read(), self._contents
        # The fast path: the same objects as before. A bound method is a new object at each read, so it needs `==`.
        is_same = value is self.expected or (
            type(value) is MethodType is type(self.expected) and value == self.expected
        )
        if is_same and is_by_parts:
            for container, parts in containers:
                now = parts_of(container)
                if len(now) != len(parts) or not all(map(is_, now, parts)):
                    break
            else:
                return True
        if is_same and self._contents.is_large:
            return frozen == _by_size(value).frozen
        contents = _contents_of(value, self._is_outside)
        if contents.frozen != frozen:
            return False
        self._remember(value, contents)
        return True

    def _remember(self, value: Any, contents: _Contents) -> None:
        self.expected, self._contents = value, contents
        is_fixed = contents.is_by_parts and not contents.containers and type(value) is not MethodType
        self.fixed_value = value if is_fixed else _CHANGEABLE


class Guards:
    """A recording's guards. Most are attributes that still hold the same object, so those get one fast `is` check."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        self._partition()

    def first_broken(self) -> str | None:
        attributes, names, reads, values, others = self._fast_path
        now = chain(map(dict.get, attributes, names, repeat(ABSENT)), map(call, reads))
        are_identical = all(map(is_, now, values))
        for guard in others if are_identical else self._all:
            if not guard.holds():
                return guard.label
        if not are_identical:
            self._partition()
        return None

    def hold_apart_from_attributes(self) -> bool:
        _, names, reads, values, others = self._fast_path
        return all(map(is_, map(call, reads), values[len(names) :])) and all(guard.holds() for guard in others)

    def _partition(self) -> None:
        """Into flat lists. A large model has evicted all this from the cache, so each object touched costs a miss."""
        fixed = [guard for guard in self._all if guard.fixed_value is not _CHANGEABLE]
        fixed.sort(key=lambda guard: not isinstance(guard.read, Attribute))
        places = [guard.read for guard in fixed if isinstance(guard.read, Attribute)]
        self._fast_path = (
            [place.attributes for place in places],
            [place.name for place in places],
            [guard.read for guard in fixed[len(places) :]],
            [guard.fixed_value for guard in fixed],
            [guard for guard in self._all if guard.fixed_value is _CHANGEABLE],
        )


def parts_of(container: Any) -> list[Any]:
    """A container's keys and items. It bypasses a subclass's overrides, so that no user code runs."""
    kind = type(container)
    if kind is list or kind is tuple:
        return [*container]
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    for base in list, tuple, set, frozenset, deque:
        if isinstance(container, base):
            return [*base.__iter__(container)]  # type: ignore[arg-type]
    return [part for item in items_of(container) for part in item]


def _contents_of(value: Any, is_outside: bool) -> _Contents:
    frozen: list[Hashable] = []
    containers: list[tuple[Any, list[Any]]] = []
    opened: dict[int, int] = {}  # a container may hold itself
    pending, items, has_array = [value], 0, False
    while pending:
        each = pending.pop()
        is_array = isinstance(each, np.ndarray)
        is_container = isinstance(each, (*BUILT_IN_CONTAINERS, deque) if is_outside else BUILT_IN_CONTAINERS)
        items += each.size if is_array else len(each) if is_container else 0
        if is_outside and items > MOST_ITEMS:
            return _by_size(value)
        if id(each) in opened:
            frozen.append(opened[id(each)])
        elif is_container or (not is_outside and container_kind(each) == "dataclass"):
            opened[id(each)], parts = len(frozen), parts_of(each)
            frozen.append((ById(type(each)), len(parts)))
            pending += parts
            containers += [] if _is_immutable(each) else [(each, parts)]
        elif type(each) is MethodType:
            frozen.append((ById(each.__self__), ById(each.__func__)))
        else:
            has_array |= is_array
            frozen.append(snapshot(each) if is_array or isinstance(each, _BY_VALUE) else ById(each))
    return _Contents(frozen, containers, is_by_parts=not has_array)


def _by_size(value: Collection[Any]) -> _Contents:
    return _Contents([ById(value), len(value)], [], is_by_parts=False, is_large=True)


def _is_immutable(container: Any) -> bool:
    parameters = getattr(type(container), "__dataclass_params__", None)
    return isinstance(container, tuple | frozenset) or (parameters is not None and parameters.frozen)
