"""Reductions and scans."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portanet.reference import Array, Axes
from portanet.reference.conversions import astype


def _accumulating(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose `dtype=` converts the terms but leaves a float total in `float64`."""

    def accumulate(x: Array, dtype: np.dtype[Any] | None = None, **options: Any) -> Any:
        terms = x if dtype is None else astype(x, dtype)
        return function(terms, dtype=None if dtype is None else terms.dtype, **options)

    return accumulate


def _scan(function: Callable[..., Array], initial: int) -> Callable[..., Any]:
    def scan(x: Array, dtype: Any, axis: int = 0, include_initial: bool = False) -> Array:
        running = function(x, axis=axis, dtype=dtype)
        return np.insert(running, 0, initial, axis=axis) if include_initial else running

    return _accumulating(scan)


total = _accumulating(np.sum)
product = _accumulating(np.prod)
cumulative_sum = _scan(np.cumsum, 0)
cumulative_prod = _scan(np.cumprod, 1)


def mean(x: Array, axis: Axes = None, keepdims: bool = False) -> Any:
    return np.sum(x, axis, keepdims=keepdims) / np.sum(np.ones_like(x), axis, keepdims=keepdims)


def var(x: Array, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Array:
    freedom = np.sum(np.ones_like(x), axis, keepdims=keepdims) - correction
    squares = np.sum((x - mean(x, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return np.where(freedom > 0, squares / freedom, np.nan)


def std(x: Array, **options: Any) -> Any:
    return np.sqrt(var(x, **options))


def logsumexp(x: Array, axis: Axes = None, keepdims: bool = False) -> Any:
    """For values whose exponentials a `float64` holds."""
    return np.log(np.sum(np.exp(x), axis, keepdims=keepdims))


def count_nonzero(x: Array, axis: Axes = None, keepdims: bool = False) -> Any:
    return np.sum(x != 0, axis, np.int64, keepdims=keepdims)
