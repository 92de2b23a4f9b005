"""Element-wise ops whose special cases are not NumPy's, or that NumPy lacks."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from portanet.reference import Array, integers

erf = np.vectorize(math.erf, otypes=[np.float64])


def power(x: Array, y: Array) -> Any:
    # `np.power` takes a square root for an exponent of 0.5, which differs at −0 and −∞.
    return np.float_power(x, y) if x.dtype.kind == "f" else integers.power(x, y)


def floor_divide(x: Array, y: Array) -> Array:
    if x.dtype.kind != "f":
        return integers.floor_divide(x, y)
    return np.where(np.isinf(x) | np.isinf(y), x / y, np.floor_divide(x, y))  # the standard's special cases


def remainder(x: Array, y: Array) -> Any:
    return np.remainder(x, y) if x.dtype.kind == "f" else integers.remainder(x, y)


def of_floats_only(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`function`, through which integers pass unchanged."""
    return lambda x: function(x) if x.dtype.kind == "f" else x


def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


def nan_to_num(x: Array, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> Array:
    """`x` comes as it is stored, since its dtype's limits are the defaults."""
    if x.dtype.kind in "biu":
        return x
    wide, largest = x.astype(np.float64), float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    return np.nan_to_num(
        wide, nan=nan, posinf=largest if posinf is None else posinf, neginf=-largest if neginf is None else neginf
    )
