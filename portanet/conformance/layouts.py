"""The ways that one array of values can lie in a buffer. Each is a view, so making one launches nothing."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import portanet as pn

Array: TypeAlias = NDArray[Any]

POISON = 0xFF  # as a byte of any float, NaN; as a bool, neither true nor false

# The last two hold only values that repeat along the first axis, or the last.
LAYOUTS = ("contiguous", "transposed", "strided", "offset", "reversed", "broadcast", "stretched")
LAYOUTS_OF_ANY_VALUES = LAYOUTS[:-2]


def fitted(values: Array, layout: str) -> Array:
    """The nearest values that `layout` can hold."""
    return np.broadcast_to(_stored(values, layout), values.shape).copy()


def laid_out(values: Array, layout: str) -> pn.Tensor:
    """A tensor of `values` on the current device. The gaps between its elements are poisoned."""
    if layout == "transposed":
        return pn.permute_dims(pn.asarray(values.T), tuple(reversed(range(values.ndim))))
    if layout == "reversed":
        return pn.asarray(np.flip(values))[(slice(None, None, -1),) * values.ndim]
    if layout == "strided":
        window = tuple(slice(1, None, 2) for _ in values.shape)
        return _inside(values, tuple(2 * length + 1 for length in values.shape), window)
    if layout == "offset":
        return _inside(values.reshape(-1), (values.size + 3,), (slice(3, None),)).reshape(values.shape)
    return pn.broadcast_to(pn.asarray(_stored(values, layout)), values.shape)


def _stored(values: Array, layout: str) -> Array:
    if layout in LAYOUTS_OF_ANY_VALUES or not values.ndim:
        return values
    return values[:1] if layout == "broadcast" else values[..., :1]


def _inside(values: Array, shape: tuple[int, ...], window: tuple[slice, ...]) -> pn.Tensor:
    whole = np.empty(shape, values.dtype)
    whole.reshape(-1).view(np.uint8).fill(POISON)
    whole[window] = values
    return pn.asarray(whole)[window]
