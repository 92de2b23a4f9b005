"""Pytrees, as in JAX: tensors nested in mappings, sequences and dataclasses."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from portanet.core.containers import container_kind, items_of, map_items
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError

L = TypeVar("L")

ARRAYS: Any = Tensor | np.ndarray
NUMERIC: Any = ARRAYS | np.generic | int | float


def map_leaves(kind: type[L], function: Callable[[L], Any], tree: Any) -> Any:
    """A copy of `tree` with each leaf of type `kind` replaced by `function(leaf)`, in order."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (tuple, list):  # most results are, and every replay comes here
        return type(tree)([map_leaves(kind, function, item) for item in tree])
    if container_kind(tree):
        return map_items(partial(map_leaves, kind, function), tree)
    return tree


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """A copy of `tree` with these in place of its tensors, in order."""
    remaining = iter(replacements)
    return map_leaves(Tensor, lambda _: next(remaining), tree)


def map_prefix(name: str, function: Callable[[Any, Any], Any], prefix: Any, tree: Any) -> Any:
    """A copy of `tree` with `function(leaf, subtree)` wherever `prefix`, which nests as its top does, has a leaf."""
    if not container_kind(prefix):
        return function(prefix, tree)
    items = _matching_items(name, prefix, tree)
    return map_items(lambda item: map_prefix(name, function, next(items), item), tree)


def paired_leaves(name: str, given: Any, tree: Any) -> list[tuple[Any, Tensor]]:
    """For each tensor in `tree`, what stands at its place in `given`, and that tensor."""
    if isinstance(tree, Tensor):
        return [(given, tree)]
    if not container_kind(tree):
        return []
    pairs = zip(_matching_items(name, given, tree), items_of(tree), strict=True)
    return [pair for each, (_, item) in pairs for pair in paired_leaves(name, each, item)]


def _matching_items(name: str, given: Any, tree: Any) -> Iterator[Any]:
    """The items of `given`, in the order of the same keys in `tree`."""
    ours, theirs = (dict(items_of(each)) if container_kind(each) else None for each in (given, tree))
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        raise ArgumentError(f"{name} has {_outline(given)} where it needs the form of {_outline(tree)}")
    return (ours[key] for key in theirs)


def _outline(tree: Any) -> str:
    if not container_kind(tree):
        return "None" if tree is None else f"a {type(tree).__name__}"
    keys = [key for key, _ in items_of(tree)]
    return f"a {type(tree).__name__} of {len(keys) if isinstance(tree, tuple | list) else keys}"


def leaves(kind: type[L], tree: Any) -> list[L]:
    return [leaf for leaf in _all_leaves(kind, tree) if isinstance(leaf, kind)]


def other_leaves(kind: type[L], tree: Any) -> list[Any]:
    """What stands in `tree` beside the leaves of type `kind`."""
    return [leaf for leaf in _all_leaves(kind, tree) if not isinstance(leaf, kind)]


def _all_leaves(kind: type, tree: Any) -> Iterator[Any]:
    if isinstance(tree, kind) or not container_kind(tree):
        yield tree
    else:
        for _, item in items_of(tree):
            yield from _all_leaves(kind, item)
