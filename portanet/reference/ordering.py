"""Sorting and sets. Sorting is stable, NaN is the largest value, and no NaN equals another."""

from typing import Any

import numpy as np

from portanet.reference import Array


def argsort(x: Array, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def sort(x: Array, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


def topk(x: Array, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    indices = np.take(argsort(x, axis, descending=largest), np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def unique_all(x: Array) -> tuple[Array, Array, Array, Array]:
    """The distinct values in order, where each first is, which of them each element is, and how often each occurs."""
    values, first, inverse, counts = np.unique(x.reshape(-1), True, True, True, equal_nan=False)
    return values, first, inverse.reshape(x.shape), counts


def isin(x: Array, among: Array, invert: bool = False) -> Any:
    return np.any(x[..., None] == among.reshape(-1), axis=-1) != invert
