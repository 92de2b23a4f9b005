"""Reading and writing at indices."""

import operator
from typing import Any

import numpy as np

import portanet as pn
from portanet.conformance.calls import Call, Input, integers, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import INTEGERS, NUMBERS, Record
from portanet.conformance.records.manipulation import with_length
from portanet.conformance.tolerances import SUM
from portanet.conformance.values import TERMS
from portanet.layout import Shape
from portanet.reference import Array, indexing

_MATRIX = ones(2, 3)


def _slice(d: Draw, length: int) -> slice:
    start, stop = (d.integer(-length - 1, length + 1) if d.flag() else None for _ in range(2))
    return slice(*((None, None) if d.flag() else (start, stop)), d.option(None, 2, -1, -3))


def _basic_key(d: Draw, shape: Shape) -> tuple[Any, ...]:
    parts: list[Any] = [d.integer(-n, n - 1) if d.option(False, False, True) and n else _slice(d, n) for n in shape]
    if d.flag():
        first = d.option(*range(len(parts) + 1))
        parts[first : d.option(*range(first, len(parts) + 1))] = [...]
    if d.flag():
        parts.insert(d.option(*range(len(parts) + 1)), None)
    return tuple(parts)


def _array_key(d: Draw, shape: Shape) -> tuple[Any, ...]:
    """Arrays that broadcast, side by side or apart, among slices and integers."""
    picks, certain = d.shape(range(3), elements=12), d.option(*range(len(shape)))
    kinds = ["array" if axis == certain else d.option("slice", "array", "integer") for axis in range(len(shape))]
    return tuple(
        d.indices(d.narrower(picks), n)
        if kind == "array"
        else _slice(d, n)
        if kind == "slice"
        else d.integer(-n, n - 1)
        for kind, n in zip(kinds, shape, strict=True)
    )


def _mask_key(d: Draw, shape: Shape) -> tuple[Any, ...]:
    first = d.option(0, *range(len(shape)))
    return (*[slice(None)] * first, d.mask(shape[first : d.option(*range(first + 1, len(shape) + 1))]))


def _sliced(d: Draw) -> Call:
    x = d.tensor()
    return Call(x, _basic_key(d, x.shape))


def _picked(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 5), least=1))
    return Call(x, _array_key(d, x.shape))


def _masked(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)))
    return Call(x, _mask_key(d, x.shape))


def _filled(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)))
    return Call(x, d.mask(x.shape[: d.option(*range(1, x.ndim + 1))]), d.number())


def _with_value(d: Draw, read: Call) -> Call:
    x, key = read.args
    shape = x.values[tuple(part.values if isinstance(part, Input) else part for part in key)].shape
    return Call(x, key, d.number() if d.option(False, False, True) else d.tensor(d.narrower(shape)))


def _write(x: pn.Tensor, key: Any, value: Any) -> list[pn.Tensor]:
    """Write to a copy twice, once while `x` shares its buffer and once in place. `x` must not change."""
    written = x.copy()
    written[key] = value
    written[key] = value
    return [written, x]


def _written(x: Array, key: Any, value: Array) -> list[Array]:
    return [indexing.assigned(x, key, value), x]


def _taken(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4), least=1))
    axis = d.axis(x.ndim)
    named = {} if x.ndim == 1 and d.flag() else {"axis": axis}
    return Call(x, d.indices(d.shape([1, 1, 0, 2], elements=20), x.shape[axis]), **named)


def _taken_along(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4), least=1))
    axis = d.axis(x.ndim)
    others = tuple(d.option(length, length, 1) for length in x.shape)
    return Call(x, d.indices(with_length(others, axis, d.length()), x.shape[axis]), axis=axis)


def _scattered(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4), least=1), TERMS)
    axis = d.axis(x.ndim)
    shape = with_length(x.shape, axis, d.length())
    return Call(x, d.indices(shape, x.shape[axis]), d.tensor(shape, TERMS), axis=axis)


def _classes(d: Draw) -> Call:
    count = d.length(1)
    return Call(d.holding(d.rng.integers(0, count, d.shape(range(3), elements=40))), count)


_BAD_KEYS = [(2,), (0, 0, 0), (..., ...), (0.5,)]
_BAD_ARRAYS = [(integers([2]),), (0, integers([-4])), (integers([0, 1]), integers([0, 1, 2]))]
_BAD_MASK = ones(3, dtype="bool")

RECORDS = [
    Record(
        "x[slices]",
        operator.getitem,
        _sliced,
        through=operator.getitem,
        raises={IndexError: [Call(_MATRIX, key) for key in _BAD_KEYS]},
    ),
    Record(
        "x[arrays]",
        operator.getitem,
        _picked,
        through=operator.getitem,
        raises={IndexError: [Call(_MATRIX, key) for key in _BAD_ARRAYS]},
    ),
    Record(
        "x[mask]",
        operator.getitem,
        _masked,
        through=operator.getitem,
        modes=("eager",),
        raises={IndexError: [Call(_MATRIX, _BAD_MASK)]},
    ),
    Record(
        "x[slices] = v",
        _written,
        lambda d: _with_value(d, _sliced(d)),
        through=_write,
        modes=("eager", "compiled"),
        raises={IndexError: [Call(_MATRIX, key, 0) for key in _BAD_KEYS], ValueError: [Call(_MATRIX, 0, ones(2))]},
    ),
    Record(
        "x[arrays] = v",
        _written,
        lambda d: _with_value(d, _picked(d)),
        through=_write,
        modes=("eager", "compiled"),
        raises={IndexError: [Call(_MATRIX, key, 0) for key in _BAD_ARRAYS]},
    ),
    Record(
        "x[mask] = number",
        _written,
        _filled,
        through=_write,
        modes=("eager", "compiled"),
        raises={IndexError: [Call(_MATRIX, _BAD_MASK, 0)]},
    ),
    Record("x[mask] = v", _written, lambda d: _with_value(d, _masked(d)), through=_write, modes=("eager",)),
    Record(
        "take",
        np.take,
        _taken,
        raises={
            IndexError: [Call(ones(4, 2), integers([4]), axis=0)],
            TypeError: [Call(ones(3), ones(1))],
            ValueError: [Call(_MATRIX, integers([0]))],
        },
    ),
    Record(
        "take_along_axis",
        np.take_along_axis,
        _taken_along,
        raises={IndexError: [Call(_MATRIX, integers([[-4]]))], ValueError: [Call(_MATRIX, integers([0]))]},
    ),
    Record(
        "scatter_add",
        indexing.scatter_add,
        _scattered,
        SUM,
        dtypes=NUMBERS,
        raises={
            IndexError: [Call(ones(3), integers([3]), ones(1))],
            ValueError: [Call(ones(3), integers([0, 1]), ones(3))],
        },
    ),
    Record("one_hot", indexing.one_hot, _classes, dtypes=INTEGERS, raises={IndexError: [Call(integers([3]), 3)]}),
]
