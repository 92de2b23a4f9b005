"""Works out how a view, given by PyTorch's strides, is cut from a dense array by reshaping, slicing and permuting."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple, TypeAlias

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], int]
"""A shape, strides and an offset, in elements of a storage."""


class Window(NamedTuple):
    """The view is `storage.reshape(grid)[key].permute(axes)`, less its axes of length one or stride zero."""

    grid: tuple[int, ...]
    key: tuple[slice | int, ...] | None
    """None if it takes everything."""
    axes: tuple[int, ...]


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """`order` has the axes from the slowest in memory to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


@lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> Layout:
    return shape, dense_strides(shape, range(len(shape))), 0


@lru_cache(maxsize=4096)
def order_of(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def extent(layout: Layout) -> int:
    """The elements that a storage must have."""
    shape, strides, offset = layout
    return (
        offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if all(shape)
        else 0
    )


def repeats(layout: Layout) -> bool:
    """Whether it is expanded, so that several of its elements lie in one place."""
    return any(length > 1 and not stride for length, stride in zip(layout[0], layout[1], strict=True))


@lru_cache(maxsize=4096)
def covers(layout: Layout, size: int) -> bool:
    """Whether it has each element of a storage of that `size` exactly once."""
    cut = window(layout, size) if size else None
    return prod(layout[0]) == size and (not size or (cut is not None and cut.key is None))


@lru_cache(maxsize=4096)
def window(layout: Layout, size: int) -> Window | None:
    """None if there is none, as when its rows overlap."""
    shape, strides, offset = layout
    moving = [axis for axis in order_of(strides) if shape[axis] > 1 and strides[axis]]
    grid, index, pitch = [], list[slice | int](), size
    for axis in moving:
        inner = gcd(strides[axis], pitch)
        step, (start, offset) = strides[axis] // inner, divmod(offset, inner)
        stop = start + (shape[axis] - 1) * step + 1
        if stop > pitch // inner:
            return None
        grid.append(pitch // inner)
        index.append(slice(start, stop, step))
        pitch = inner
    if pitch > 1:
        grid.append(pitch)
        index.append(offset)
    is_whole = prod(shape[axis] for axis in moving) == size
    return Window(tuple(grid), None if is_whole else tuple(index), inverse(moving))
