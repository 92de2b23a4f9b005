"""Changes of dtype."""

import math
from typing import Any

import numpy as np

from portanet.reference import Array


def astype(x: Array, dtype: np.dtype[Any]) -> Array:
    """The converted values. Floats come back as `float64` again."""
    if dtype.kind in "iu" and x.dtype.kind == "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        whole = [0 if math.isnan(each) else int(min(max(each, low), high)) for each in x.reshape(-1).tolist()]
        return np.array(whole, dtype).reshape(x.shape)
    if dtype.kind in "biu":
        return x.astype(dtype)
    return x.astype(np.float64 if dtype.itemsize == 8 else np.float32).astype(dtype).astype(np.float64)


def bitcast_convert(x: Array, dtype: np.dtype[Any]) -> Array:
    """`x` comes as it is stored."""
    if dtype.itemsize < x.itemsize:
        shape = (*x.shape, x.itemsize // dtype.itemsize)
    else:
        shape = x.shape if dtype.itemsize == x.itemsize else x.shape[:-1]
    stored = np.frombuffer(x.tobytes(), np.uint8)
    return (stored != 0 if dtype.kind == "b" else stored.view(dtype)).reshape(shape)
