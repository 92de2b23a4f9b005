"""Convolution and pooling over the last `count` axes, one output position at a time."""

from collections.abc import Callable, Sequence
from math import ceil, floor, prod
from typing import Any

import numpy as np

from portanet.reference import Array


def convolution(
    count: int,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    stride, dilation = _each(count, stride), _each(count, dilation)
    reach = dilation * (np.array(weight.shape[2:]) - 1)
    both_ends = reach * (padding == "same") if isinstance(padding, str) else 2 * _each(count, padding)
    x = np.pad(x, [(0, 0)] * (x.ndim - count) + [(total // 2, total - total // 2) for total in both_ends])
    lengths = (x.shape[-count:] - reach - 1) // stride + 1
    leading, features = x.shape[: -count - 1], len(weight)
    filters = weight.reshape(groups, features // groups, prod(weight.shape[1:]))
    y = np.zeros((*leading, features, *lengths))
    for place in np.ndindex(*lengths):
        patch = x[_window(place * stride, reach, dilation)].reshape(*leading, groups, 1, filters.shape[-1])
        y[(..., *place)] = (patch * filters).sum(-1).reshape(*leading, features)
    return _biased(count, y, bias)


def transposed_convolution(
    count: int,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    stride, padding, dilation = _each(count, stride), _each(count, padding), _each(count, dilation)
    leading, (channels, features, *taps) = x.shape[: -count - 1], weight.shape
    reach = dilation * (np.array(taps) - 1)
    lengths = (np.array(x.shape[-count:]) - 1) * stride + reach + 1 + output_padding
    filters = weight.reshape(groups, channels // groups, features * prod(taps))
    y = np.zeros((*leading, groups * features, *lengths))
    for place in np.ndindex(*x.shape[-count:]):
        stamp = (x[(..., *place)].reshape(*leading, groups, channels // groups, 1) * filters).sum(-2)
        y[_window(place * stride, reach, dilation)] += stamp.reshape(*leading, groups * features, *taps)
    return _biased(count, y[_window(padding, lengths - 2 * padding - 1, _each(count, 1))], bias)


def max_pool(
    count: int,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    windows = _sliding(x.shape[-count:], kernel_size, stride, padding, dilation, ceil_mode)
    return _pooled(x, windows, lambda values, _: values.max(-1, initial=lowest))


def average_pool(
    count: int,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    def mean(values: Array, size_with_padding: int) -> Any:
        return values.sum(-1) / (divisor_override or (size_with_padding if count_include_pad else values.shape[-1]))

    return _pooled(x, _sliding(x.shape[-count:], kernel_size, stride, padding, 1, ceil_mode), mean)


def adaptive_average_pool(count: int, x: Array, output_size: Any) -> Any:
    sizes = [size or length for size, length in zip(_each(count, output_size), x.shape[-count:], strict=True)]
    windows = [
        [range(floor(at * length / size), ceil((at + 1) * length / size)) for at in range(size)]
        for size, length in zip(sizes, x.shape[-count:], strict=True)
    ]
    return _pooled(x, windows, lambda values, size: values.sum(-1) / size)


def _each(count: int, sizes: Any) -> Array:
    return np.broadcast_to(sizes, count)


def _window(starts: Array, reach: Array, dilation: Array) -> tuple[Any, ...]:
    return (..., *map(slice, starts, starts + reach + 1, dilation))


def _biased(count: int, y: Array, bias: Array | None) -> Any:
    return y if bias is None else y + bias.reshape(bias.shape + (1,) * count)


def _sliding(
    lengths: Sequence[int], kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[list[range]]:
    """For each axis, the positions in each window. They may lie in the padding, but not beyond it."""
    settings = [_each(len(lengths), each) for each in (kernel_size, stride or kernel_size, padding, dilation)]
    windows = []
    for length, taps, step, margin, spacing in zip(lengths, *settings, strict=True):
        extent = spacing * (taps - 1) + 1
        count = (ceil if ceil_mode else floor)((length + 2 * margin - extent) / step) + 1
        starts = range(-margin, length, step)[:count]
        windows.append([range(start, min(start + extent, length + margin), spacing) for start in starts])
    return windows


def _pooled(x: Array, windows: Sequence[Sequence[range]], combine: Callable[[Array, int], Any]) -> Any:
    """`combine` gets the values of a window that lie in `x`, along the last axis, and the window's whole size."""
    leading, lengths = x.shape[: -len(windows)], x.shape[-len(windows) :]
    y = np.zeros((*leading, *map(len, windows)), x.dtype)
    for place in np.ndindex(*map(len, windows)):
        window = [along[at] for along, at in zip(windows, place, strict=True)]
        inside = [[at for at in each if 0 <= at < length] for each, length in zip(window, lengths, strict=True)]
        values = x[(..., *np.ix_(*inside))].reshape(*leading, prod(map(len, inside)))
        y[(..., *place)] = combine(values, prod(map(len, window)))
    return y
