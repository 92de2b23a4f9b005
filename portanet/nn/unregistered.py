"""Warns of submodules and parameters in a plain list or dict, where nothing would train, move or save them."""

from __future__ import annotations

import os
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portanet.core.parameter import Parameter
from portanet.errors import PortanetWarning

if TYPE_CHECKING:
    from portanet.nn.module import Module

_CONTAINERS = (list, tuple, dict, set, deque)
_BOOKKEEPING = frozenset({"_members", "_buffers", "_hooks", "_reported"})
# The search is bounded: it runs on every call of parameters(), and a container may be huge or hold itself.
_MOST_ITEMS, _MOST_LEVELS = 32, 3
_LIBRARY = f"{Path(__file__).parents[1]}{os.sep}"


def warn_if_unregistered(owner: Module, module_class: type) -> None:
    """Warn once for each such attribute. A list of layers that are also registered is harmless."""
    attributes = vars(owner)
    for name in [name for name, value in attributes.items() if isinstance(value, _CONTAINERS)]:
        if name in _BOOKKEEPING or name in attributes.get("_reported", ()):
            continue
        held = [item for item in _items(attributes[name]) if isinstance(item, (module_class, Parameter))]
        known = _member_ids(owner) if held else set()
        if unregistered := [item for item in held if id(item) not in known]:
            attributes["_reported"] = (*attributes.get("_reported", ()), name)
            warnings.warn(_message(owner, name, unregistered[0]), PortanetWarning, stacklevel=user_stacklevel())


def _items(container: Any, levels: int = _MOST_LEVELS) -> Iterator[object]:
    for item in islice(container.values() if isinstance(container, dict) else container, _MOST_ITEMS):
        if not isinstance(item, _CONTAINERS):
            yield item
        elif levels > 1:
            yield from _items(item, levels - 1)


def _member_ids(owner: Module) -> set[int]:
    return {id(owner)} | {id(member) for _, module in owner._walk() for _, member in module._members}


def _message(owner: Module, name: str, item: object) -> str:
    container = vars(owner)[name]
    kind = "Dict" if isinstance(container, dict) else "List"
    remedy = f"use nn.Module{kind}"
    if isinstance(item, Parameter):
        remedy = f"use nn.Parameter{kind}, or make each an attribute with register_parameter"
    return (
        f"{type(owner).__name__}.{name} is a plain {type(container).__name__}, so the {type(item).__name__} in it "
        f"will not be trained, moved or saved; {remedy}"
    )


def user_stacklevel() -> int:
    """The `stacklevel`, for this function's caller, of the nearest frame outside portanet."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY):
        level, frame = level + 1, frame.f_back
    return level
