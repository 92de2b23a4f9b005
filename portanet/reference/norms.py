"""Normalization."""

from typing import Any

import numpy as np

from portanet.reference import Array, Axes


def layer_norm(
    x: Array, shape: tuple[int, ...], weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Any:
    return _affine(_standardized(x, tuple(range(-len(shape), 0)), eps), weight, bias)


def rms_norm(x: Array, shape: tuple[int, ...], weight: Array | None = None, *, eps: float) -> Any:
    return _affine(x / np.sqrt(_mean(x**2, tuple(range(-len(shape), 0))) + eps), weight, None)


def group_norm(x: Array, groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5) -> Any:
    pieces = [_standardized(piece, tuple(range(1, x.ndim)), eps) for piece in np.split(x, groups, 1)]
    return np.moveaxis(_affine(np.moveaxis(np.concatenate(pieces, 1), 1, -1), weight, bias), -1, 1)


def batch_norm(
    x: Array,
    mean: Array | None,
    variance: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    eps: float = 1e-5,
) -> Any:
    x = np.moveaxis(x, 1, -1)
    if training or mean is None or variance is None:
        y = _standardized(x, tuple(range(x.ndim - 1)), eps)
    else:
        y = (x - mean.astype(np.float64)) / np.sqrt(variance.astype(np.float64) + eps)
    return np.moveaxis(_affine(y, weight, bias), -1, 1)


def instance_norm(
    x: Array,
    mean: Array | None = None,
    variance: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return batch_norm(x, mean, variance, weight, bias, eps=eps)
    y = _standardized(x, tuple(range(2, x.ndim)), eps)
    return np.moveaxis(_affine(np.moveaxis(y, 1, -1), weight, bias), -1, 1)


def normalize(x: Array, p: float = 2, dim: Axes = 1, eps: float = 1e-12) -> Any:
    sizes = np.abs(x)
    norms = (
        np.max(sizes, dim, keepdims=True, initial=0) if p == np.inf else np.sum(sizes**p, dim, keepdims=True) ** (1 / p)
    )
    return x / np.maximum(norms, eps)


def cosine_similarity(x1: Array, x2: Array, dim: int = 1, eps: float = 1e-8) -> Any:
    x1, x2 = np.broadcast_arrays(x1, x2)
    first, second = (np.maximum(np.sqrt(np.sum(each**2, dim)), eps) for each in (x1, x2))
    return np.sum(x1 * x2, dim) / (first * second)


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    return np.sum(x, axes, keepdims=True) / np.float64(np.prod([x.shape[axis] for axis in axes]))


def _standardized(x: Array, axes: tuple[int, ...], eps: float) -> Any:
    deviations = x - _mean(x, axes)
    deviations -= _mean(deviations, axes)  # what rounding left of a large mean
    return deviations / np.sqrt(_mean(deviations**2, axes) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Any:
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)
