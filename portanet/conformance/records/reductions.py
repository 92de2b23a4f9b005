"""Reductions and scans."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import FLOATS, INTEGERS, Record
from portanet.conformance.records.manipulation import with_length
from portanet.conformance.tolerances import CHOSEN, PRODUCT, STATISTIC, SUM, Tolerance
from portanet.conformance.values import ANY, FACTORS, MODERATE, TERMS, Domain
from portanet.reference import statistics

_BAD_AXES = [Call(ones(2, 3), axis=2), Call(ones(2, 3), axis=(0, -2))]
_NOTHING_TO_CHOOSE = Call(ones(2, 0), axis=1)
_NO_AXIS = [Call(ones(2, 3)), Call(ones(2, 3), axis=2)]


def reduced(d: Draw, domain: Domain = ANY, least: int = 0, **options: Any) -> Call:
    x = d.tensor(d.shape(least=least), domain)
    return Call(x, axis=d.axes(x.ndim), **d.some(keepdims=True, **options))


def _total_dtype(d: Draw) -> dict[str, Any]:
    return {} if d.smooth else d.some(dtype=d.other_dtype(FLOATS if d.dtype.is_float else INTEGERS))


def _searched(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 5), least=1))
    return Call(x, **d.some(axis=d.axis(x.ndim), keepdims=True))


def _scanned(d: Draw, domain: Domain) -> Call:
    x = d.tensor(d.shape(range(1, 4)), domain)
    axis = {} if x.ndim == 1 and d.flag() else {"axis": d.axis(x.ndim)}
    return Call(x, **axis, **d.some(include_initial=True), **_total_dtype(d))


def _spread(d: Draw) -> Call:
    if d.smooth:  # one element has no spread, and the root of that no derivative
        return Call(d.tensor(d.shape(range(1, 4), least=2), MODERATE), **d.some(axis=-1, correction=1))
    return reduced(d, MODERATE, correction=d.option(1, 0.5, 3))


def _differenced(d: Draw) -> Call:
    x = d.tensor(d.shape(range(1, 4)), TERMS)
    axis = d.axis(x.ndim)
    before, after = (d.tensor(with_length(x.shape, axis, d.length(most=3)), TERMS) for _ in range(2))
    return Call(x, axis=axis, **d.some(n=d.option(2, 3), prepend=before, append=after))


def _reduction(
    name: str,
    reference: Callable[..., Any],
    arguments: Callable[[Draw], Call],
    tolerance: Tolerance = CHOSEN,
    **options: Any,
) -> Record:
    return Record(name, reference, arguments, tolerance, raises={ValueError: _BAD_AXES}, **options)


RECORDS = [
    _reduction("sum", statistics.total, lambda d: reduced(d, TERMS, **_total_dtype(d)), SUM),
    _reduction("prod", statistics.product, lambda d: reduced(d, FACTORS, **_total_dtype(d)), PRODUCT),
    _reduction("mean", statistics.mean, lambda d: reduced(d, MODERATE), SUM, floating=True),
    _reduction("var", statistics.var, _spread, STATISTIC, floating=True),
    _reduction("std", statistics.std, _spread, STATISTIC, floating=True),
    _reduction(
        "logsumexp",
        statistics.logsumexp,
        lambda d: reduced(d, Domain(-120, 120, beyond="special") if d.flag() and not d.smooth else MODERATE),
        STATISTIC,
        floating=True,
    ),
    _reduction("all", np.all, reduced, differentiable=False),
    _reduction("any", np.any, reduced, differentiable=False),
    _reduction("count_nonzero", statistics.count_nonzero, reduced, differentiable=False),
    Record("max", np.max, lambda d: reduced(d, least=1), CHOSEN, raises={ValueError: [*_BAD_AXES, _NOTHING_TO_CHOOSE]}),
    Record("min", np.min, lambda d: reduced(d, least=1), CHOSEN, raises={ValueError: [*_BAD_AXES, _NOTHING_TO_CHOOSE]}),
    Record(
        "argmax", np.argmax, _searched, differentiable=False, raises={ValueError: [_BAD_AXES[0], _NOTHING_TO_CHOOSE]}
    ),
    Record(
        "argmin", np.argmin, _searched, differentiable=False, raises={ValueError: [_BAD_AXES[0], _NOTHING_TO_CHOOSE]}
    ),
    Record(
        "cumulative_sum", statistics.cumulative_sum, lambda d: _scanned(d, TERMS), SUM, raises={ValueError: _NO_AXIS}
    ),
    Record(
        "cumulative_prod",
        statistics.cumulative_prod,
        lambda d: _scanned(d, FACTORS),
        PRODUCT,
        raises={ValueError: _NO_AXIS},
    ),
    Record(
        "diff",
        np.diff,
        _differenced,
        STATISTIC,
        raises={ValueError: [Call(ones(3), n=-1), Call(ones())]},
    ),
]
