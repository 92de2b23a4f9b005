"""Where the elements of an N-dimensional array lie in a flat buffer."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import inf, prod
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    """Element `(i, j, ...)` lies at `offset + i * strides[0] + j * strides[1] + ...`, counted in elements.

    An axis of length one always has stride zero, so layouts that address the same elements are equal.
    The methods trust their arguments: ops validate them.
    """

    shape: Shape
    strides: Strides
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements follow one another in row-major order."""
        return self.strides == contiguous(self.shape).strides

    @property
    def order(self) -> Axes:
        """The axes, from the slowest in memory to the fastest. One with no stride stays behind its predecessor."""
        steps = list(accumulate(map(abs, self.strides), lambda before, step: step or before, initial=inf))[1:]
        return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))

    @property
    def is_dense(self) -> bool:
        """Whether the elements follow one another in some order of the axes."""
        return self.is_contiguous or self.permute(self.order).is_contiguous

    def permute(self, axes: Sequence[int]) -> "Layout":
        return Layout(tuple([self.shape[i] for i in axes]), tuple([self.strides[i] for i in axes]), self.offset)

    def broadcast(self, shape: Shape) -> "Layout":
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def select(self, ranges: Sequence[range]) -> "Layout":
        """Keep the positions `ranges[axis]` along each axis."""
        shape = tuple(map(len, ranges))
        if 0 in shape:
            return contiguous(shape)
        steps = list(zip(ranges, self.strides, strict=True))
        strides = tuple([stride * kept.step if len(kept) > 1 else 0 for kept, stride in steps])
        return Layout(shape, strides, self.offset + sum([kept.start * stride for kept, stride in steps]))

    def reshape(self, shape: Shape) -> "Layout | None":
        """The same elements in the same order under another shape, or None if that takes a copy."""
        if self.is_contiguous or 0 in shape:
            return Layout(shape, contiguous(shape).strides, self.offset)
        lengths, (steps,) = coalesce(self.shape, [self.strides])
        runs = list(zip(lengths, steps, strict=True))
        strides = []
        remaining, step = 1, 0
        for length in reversed(shape):
            if length > 1 and remaining == 1:
                remaining, step = runs.pop()
            if remaining % length:
                return None
            strides.append(step if length > 1 else 0)
            remaining, step = remaining // length, step * length
        return Layout(shape, tuple(reversed(strides)), self.offset)


@lru_cache(maxsize=4096)
def contiguous(shape: Shape) -> Layout:
    """The row-major layout of `shape`."""
    return Layout(shape, tuple([prod(shape[axis + 1 :]) if length != 1 else 0 for axis, length in enumerate(shape)]))


def dense(shape: Shape, order: Axes) -> Layout:
    """The layout of `shape` that has no gap, and its axes in `order` from the slowest to the fastest."""
    return contiguous(tuple([shape[axis] for axis in order])).permute(inverse(order))


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    """The shape with these lengths in the place of that axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def inverse(axes: Axes) -> Axes:
    """The permutation that undoes `axes`."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def coalesce(shape: Shape, operands: Iterable[Strides]) -> tuple[Shape, list[Strides]]:
    """Merge the neighbouring axes that every operand walks as one. The result has at least one axis."""
    operands = list(operands)
    lengths: list[int] = []
    innermost: list[int] = []  # of each merged run of axes, the one whose stride the run takes
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        if lengths and all(strides[innermost[-1]] == strides[axis] * length for strides in operands):
            lengths[-1] *= length
            innermost[-1] = axis
        else:
            lengths.append(length)
            innermost.append(axis)
    if not lengths:
        return (1,), [(0,)] * len(operands)
    return tuple(lengths), [tuple([strides[axis] for axis in innermost]) for strides in operands]


def reach(shape: Shape, strides: Strides) -> int:
    """How far from the first element the farthest one lies."""
    return sum(abs(stride) * (length - 1) for length, stride in zip(shape, strides, strict=True))


def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `value`."""
    return -(-value // multiple) * multiple
