"""Tensors nested in lists, tuples and dicts."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

L = TypeVar("L")


def map_leaves(kind: type[L], function: Callable[[L], Any], tree: Any) -> Any:
    """A copy of `tree` with each leaf of type `kind` replaced by `function(leaf)`, in order."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # keeps the class, and a defaultdict's factory
        mapped.update({key: map_leaves(kind, function, item) for key, item in tree.items()})
        return mapped
    if isinstance(tree, list | tuple):
        items = [map_leaves(kind, function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def leaves(kind: type[L], tree: Any) -> list[L]:
    found: list[L] = []
    map_leaves(kind, found.append, tree)
    return found


def other_leaves(kind: type[L], tree: Any) -> list[Any]:
    """What stands in `tree` beside the leaves of type `kind`."""
    if isinstance(tree, dict | list | tuple):
        return [
            leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in other_leaves(kind, item)
        ]
    return [] if isinstance(tree, kind) else [tree]
