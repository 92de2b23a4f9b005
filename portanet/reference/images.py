"""Resizing, with coordinates kept as exact fractions."""

from collections.abc import Sequence

import numpy as np

from portanet.reference import Array


def resize(x: Array, out_shape: Sequence[int], mode: str = "bilinear") -> Array:
    (height, width), (new_height, new_width) = x.shape[-2:], out_shape[-2:]
    if mode.lower() == "nearest":
        return x[..., np.arange(new_height) * height // new_height, :][..., np.arange(new_width) * width // new_width]
    rows, columns = _weights(height, new_height), _weights(width, new_width)
    denominator = 4 * new_height * new_width
    if x.dtype.kind == "f":
        return np.asarray(rows @ x @ columns.T / denominator)
    scaled = rows.astype(object) @ x.astype(object) @ columns.T.astype(object)
    return np.asarray(np.where(scaled < 0, -(-scaled // denominator), scaled // denominator), x.dtype)


def _weights(length: int, new_length: int) -> Array:
    """How much of each old pixel goes into each new one, in parts of `2 * new_length`."""
    parts = 2 * new_length
    centres = np.clip((2 * np.arange(new_length) + 1) * length - new_length, 0, (length - 1) * parts)
    return np.asarray(np.maximum(parts - np.abs(centres[:, None] - np.arange(length) * parts), 0))
