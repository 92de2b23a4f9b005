"""Resizing, with coordinates kept as exact fractions; sampling at the points of a grid; and shuffling pixels."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from portanet.reference import Array


def resize(x: Array, out_shape: Sequence[int], mode: str = "bilinear") -> Array:
    scaled, denominator = x if x.dtype.kind == "f" else x.astype(object), 1
    for axis, new_length in enumerate(out_shape[2 - x.ndim :], 2):
        length = x.shape[axis]
        if mode.lower() == "nearest":
            scaled = np.take(scaled, np.arange(new_length) * length // new_length, axis)
            continue
        if mode == "bicubic":
            weights = cubic_matrix((np.arange(new_length) + 0.5) * length / new_length - 0.5, length)
        else:
            weights, denominator = _weights(length, new_length), denominator * 2 * new_length
        scaled = np.moveaxis(np.moveaxis(scaled, axis, -1) @ weights.T.astype(scaled.dtype), -1, axis)
    if x.dtype.kind == "f":
        return np.asarray(scaled / denominator)
    return np.asarray(np.where(scaled < 0, -(-scaled // denominator), scaled // denominator), x.dtype)


def _weights(length: int, new_length: int) -> Array:
    """How much of each old pixel goes into each new one, in parts of `2 * new_length`."""
    parts = 2 * new_length
    centres = np.clip((2 * np.arange(new_length) + 1) * length - new_length, 0, (length - 1) * parts)
    return np.asarray(np.maximum(parts - np.abs(centres[:, None] - np.arange(length) * parts), 0))


def _keys(offset: Array) -> Any:
    """The kernel of cubic convolution, with a = −3/4."""
    d = np.abs(offset)
    return np.select([d <= 1, d < 2], [np.polyval([5, -9, 0, 4], d), np.polyval([-3, 15, -24, 12], d)]) / 4


def cubic_matrix(places: Array, length: int) -> Array:
    """How much of each pixel goes into each place, if the pixels at the ends go on for ever."""
    pixels = np.arange(-3, length + 3)
    return np.asarray(_keys(places[:, None] - pixels) @ np.eye(length)[np.clip(pixels, 0, length - 1)])


def grid_sample(
    x: Array, grid: Array, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Any:
    """The image is padded far enough for every point, so the points themselves are never moved."""
    lengths = np.array(x.shape[2:])
    low, high = (0, lengths - 1) if align_corners else (-0.5, lengths - 0.5)
    places = low + (grid[..., ::-1] + 1) / 2 * (high - low)
    if mode == "nearest" and padding_mode == "reflection":  # a tie goes to the even pixel of the image itself
        period = np.maximum(2 * (high - low), 1)
        places = low + period / 2 - np.abs((places - low) % period - period / 2)
    margin = int(np.abs(places).max(initial=0)) + 3
    padding: Any = {"zeros": "constant", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    sources = [np.pad(np.arange(1, length + 1), margin, padding[padding_mode]) for length in lengths]
    framed = np.moveaxis(np.pad(x, [(0, 0)] * 2 + [(1, 0)] * len(lengths)), 1, -1)  # with a zero at index 0
    examples = np.arange(len(x)).reshape(-1, *[1] * len(lengths))
    y = np.zeros((*grid.shape[:-1], x.shape[1]))
    for tap in product({"nearest": [0], "bilinear": [0, 1], "bicubic": [-1, 0, 1, 2]}[mode], repeat=len(lengths)):
        pixels = (np.rint(places) if mode == "nearest" else np.floor(places)).astype(int) + tap
        weights = _keys(places - pixels) if mode == "bicubic" else 1 - np.abs(places - pixels) * (mode == "bilinear")
        found = framed[(examples, *[each[pixels[..., axis] + margin] for axis, each in enumerate(sources)])]
        y += found * weights.prod(-1, keepdims=True)
    return np.moveaxis(y, -1, 1)


def affine_grid(theta: Array, size: Sequence[int], align_corners: bool | None = None) -> Any:
    ends = [(length > 1) if align_corners else 1 - 1 / length for length in size[2:]]
    axes = [np.linspace(-1, 1, length) * end for length, end in zip(size[2:], ends, strict=True)]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("nij,...j->n...i", theta, points)


def pixel_shuffle(x: Array, r: int) -> Array:
    y = np.zeros((*x.shape[:-3], x.shape[-3] // r**2, x.shape[-2] * r, x.shape[-1] * r), x.dtype)
    for i, j in np.ndindex(r, r):
        y[..., i::r, j::r] = x[..., i * r + j :: r**2, :, :]
    return y


def pixel_unshuffle(x: Array, r: int) -> Array:
    y = np.zeros((*x.shape[:-3], x.shape[-3] * r**2, x.shape[-2] // r, x.shape[-1] // r), x.dtype)
    for i, j in np.ndindex(r, r):
        y[..., i * r + j :: r**2, :, :] = x[..., i::r, j::r]
    return y
