"""The sweep's operands, in each layout."""

from collections.abc import Callable, Hashable
from functools import cache
from math import isqrt, prod
from typing import Any

import numpy as np

import portanet as pn
from portanet.bench.frameworks import Framework
from portanet.bench.rows import Array
from portanet.layout import Shape

LAYOUTS = "tall", "wide", "transposed", "many small"

# By layout: an image's channels and area; a square matrix's side; the length and depth of a sequence for attention.
_IMAGES = dict(zip(LAYOUTS, [(4, 250_000), (256, 196), (32, 784), (4, 64)], strict=True))
_SIDES = dict(zip(LAYOUTS, [256, 1000, 64, 4], strict=True))
_SEQUENCES = dict(zip(LAYOUTS, [(1024, 64), (64, 256), (256, 64), (8, 16)], strict=True))


class Operands:
    """Makes each operand at its first use, and keeps it for the calls that are timed.

    Most ops take a matrix of `shape`, and work along `axis`: down a tall one, and along the rows of the others.
    """

    def __init__(self, framework: Framework, layout: str, elements: int, is_backward: bool, dtype: type) -> None:
        self.library = framework.module
        self.functional = self.library.nn.functional
        self.is_ours = self.library is pn
        self.elements, self.axis = elements, int(layout != "tall")
        side = isqrt(elements) // 2 * 2
        shapes = (elements // 8 * 2, 4), (4, elements // 8 * 2), (side, side), (elements // 8, 8)
        self.shape: Shape = shapes[LAYOUTS.index(layout)]
        self.length = self.shape[self.axis]
        self.device = getattr(framework, "device", None)
        self._framework, self._layout, self._is_backward = framework, layout, is_backward
        self._dtype = dtype
        self._made: dict[Hashable, Any] = {}

    @property
    def x(self) -> Any:
        return self.normal(self.shape)

    @property
    def y(self) -> Any:
        return self.normal(self.shape, seed=1)

    def normal(self, shape: Shape, seed: int = 0, *, is_fixed: bool = False) -> Any:
        return self._tensor(("normal", shape, seed), lambda: _normal(shape, seed), is_fixed)

    def between(self, low: float, high: float, shape: Shape | None = None, seed: int = 0) -> Any:
        """Only one with a `seed` of 0 gets a gradient."""
        shape = shape or self.shape
        return self._tensor((low, high, shape, seed), lambda: low + (high - low) * _uniform(shape, seed), seed > 0)

    def integers(self, high: int, shape: Shape | None = None, seed: int = 0) -> Any:
        shape = shape or self.shape
        return self._tensor((high, shape, seed), lambda: (_uniform(shape, seed) * (high - 0.5)).astype(np.int64))

    def flags(self, seed: int = 0) -> Any:
        return self._tensor(("flags", seed), lambda: _normal(self.shape, seed) > 0)

    def ordered(self) -> Any:
        return self._tensor("ordered", lambda: np.linspace(-4, 4, self.length, dtype=np.float32), is_fixed=True)

    def image_shape(self, dimensions: int = 2) -> Shape:
        channels, area = _IMAGES[self._layout]
        side = max(round(min(area, self.elements / channels) ** (1 / dimensions) / 2) * 2, 4)
        return max(round(self.elements / channels / side**dimensions), 1), channels, *[side] * dimensions

    def image(self, dimensions: int = 2) -> Any:
        return self.normal(self.image_shape(dimensions))

    def filters(self, dimensions: int) -> Any:
        return self.normal((self.image_shape()[1],) * 2 + (3,) * dimensions, seed=1)

    def per_channel(self, seed: int) -> Any:
        return self.normal(self.image_shape()[1:2], seed)

    def sequences(self, seed: int = 0) -> Any:
        length, depth = (min(each, isqrt(self.elements) // 2 * 2) for each in _SEQUENCES[self._layout])
        return self.normal((max(self.elements // (4 * length * depth), 1), 4, length, depth), seed)

    def matrices(self, seed: int = 0) -> Any:
        """Symmetric, and near the identity. A larger size has more of them, so that work grows with the elements."""
        side = min(_SIDES[self._layout], isqrt(self.elements))

        def make() -> Array:
            noise = _normal((max(self.elements // side**2, 1), side, side), seed)
            return np.asarray(np.eye(side, dtype=np.float32) + (noise + noise.mT) / np.float32(16 * side**0.5))

        return self._tensor(("matrices", seed), make)

    def gradient_of(self, result: Any) -> Any:
        """That of the first operand, from a cotangent that lies in memory as the result does."""
        leaves = [each for each in self._made.values() if each.requires_grad]
        if "cotangent" not in self._made:
            self._made["cotangent"] = 0 * result.detach() + self.normal(tuple(result.shape), 3, is_fixed=True)
        result.backward(self._made["cotangent"])
        gradient = leaves[0].grad
        for each in leaves:
            each.grad = None
        return gradient

    def _tensor(self, key: Hashable, make: Callable[[], Array], is_fixed: bool = False) -> Any:
        if key not in self._made:
            array = make()
            order, is_float = list(range(array.ndim)), array.dtype.kind == "f"
            if self._layout == "transposed" and array.ndim > 1:  # a matrix by columns, and an image channels last
                order.append(order.pop(min(array.ndim - 2, 1)))
            tensor = self._framework.put(np.array(array.transpose(order), self._dtype if is_float else None, order="C"))
            tensor = tensor.permute(tuple(np.argsort(order).tolist()))
            self._made[key] = tensor.requires_grad_(self._is_backward and is_float and not is_fixed)
        return self._made[key]


@cache
def _numbers(kind: str, count: int) -> Array:
    return np.asarray(getattr(np.random.default_rng(0), kind)(count, np.float32))


def _drawn(kind: str, shape: Shape, seed: int) -> Array:
    start, size = 7 * seed, prod(shape)
    return _numbers(kind, 1 << (start + size).bit_length())[start : start + size].reshape(shape)


def _normal(shape: Shape, seed: int) -> Array:
    return _drawn("standard_normal", shape, seed)


def _uniform(shape: Shape, seed: int) -> Array:
    return _drawn("random", shape, seed)
