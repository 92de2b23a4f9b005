"""Writes at indices. Of duplicates the last wins, which NumPy does not promise."""

from typing import Any

import numpy as np

from portanet.reference import Array


def assigned(x: Array, key: Any, value: Array) -> Array:
    places = np.arange(x.size).reshape(x.shape)[key]
    result = x.flatten()
    for place, each in np.broadcast(places, value):
        result[place] = each
    return result.reshape(x.shape)


def scatter_add(x: Array, indices: Array, updates: Array, axis: int = 0) -> Array:
    points: list[Array] = list(np.indices(indices.shape))
    points[axis] = indices
    result = x.copy()
    np.add.at(result, tuple(points), updates)
    return result


def one_hot(x: Array, num_classes: int) -> Array:
    return np.eye(num_classes, dtype=np.int64)[x]
