"""Sorting, searching and sets."""

from functools import partial

import numpy as np

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import Record
from portanet.conformance.tolerances import CHOSEN
from portanet.dtypes import int64
from portanet.reference import ordering

_BAD_AXIS = Call(ones(3), axis=1)


def _sorted(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)))
    return Call(x, **d.some(axis=d.axis(x.ndim), descending=True))


def _best(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)))
    axis = d.axis(x.ndim)
    return Call(x, x.shape[axis] - d.integer(0, x.shape[axis]), axis=axis, **d.some(largest=False))


def _located(d: Draw) -> Call:
    values = d.values((d.length(),))
    order = np.argsort(values.astype(np.float64) if d.dtype.is_float else values)
    if d.flag():
        return Call(d.holding(values), d.tensor(), sorter=d.holding(order, int64, operand=False))
    return Call(d.holding(values[order]), d.tensor(), **d.some(side="right"))


_sorting = partial(Record, costly=True)
_unique = partial(
    _sorting, arguments=lambda d: Call(d.tensor()), tolerance=CHOSEN, modes=("eager",), differentiable=False
)

RECORDS = [
    _sorting("sort", ordering.sort, _sorted, raises={ValueError: [_BAD_AXIS]}),
    _sorting("argsort", ordering.argsort, _sorted, differentiable=False, raises={ValueError: [_BAD_AXIS]}),
    _sorting("topk", ordering.topk, _best, several=True, raises={ValueError: [Call(ones(3), 4), Call(ones(3), -1)]}),
    Record(
        "searchsorted",
        np.searchsorted,
        _located,
        free_indices=False,
        differentiable=False,
        raises={ValueError: [Call(ones(2, 2), ones(2)), Call(ones(2), ones(2), side="middle")]},
    ),
    _sorting(
        "isin", ordering.isin, lambda d: Call(d.tensor(), d.tensor(), **d.some(invert=True)), differentiable=False
    ),
    Record(
        "nonzero",
        np.nonzero,
        lambda d: Call(d.tensor(d.shape(range(1, 4)))),
        modes=("eager",),
        differentiable=False,
        raises={ValueError: [Call(ones())]},
    ),
    _unique("unique_all", ordering.unique_all),
    _unique("unique_counts", lambda x: ordering.unique_all(x)[::3]),
    _unique("unique_inverse", lambda x: ordering.unique_all(x)[::2]),
    _unique("unique_values", lambda x: ordering.unique_all(x)[0]),
]
