"""Comparisons, tests of floats, logic and `where`."""

from functools import partial

import numpy as np

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import Record
from portanet.conformance.records.elementwise import binary, unary
from portanet.conformance.values import MODERATE

_of_one, _of_two = partial(unary, differentiable=False), partial(binary, differentiable=False)


def _chosen(d: Draw) -> Call:
    shape = d.shape()
    x, y = d.tensor(d.narrower(shape)), d.number() if d.flag() else d.tensor(d.narrower(shape))
    return Call(d.mask(d.narrower(shape)), x, y)


def _compared(d: Draw) -> Call:
    """The bounds are far from any ratio of small whole numbers, so that rounding does not decide."""
    x = d.tensor(domain=MODERATE)
    return Call(x, d.tensor(d.narrower(x.shape), MODERATE), **d.some(rtol=0.2718, atol=0.5772, equal_nan=True))


RECORDS = [
    _of_two("equal", np.equal),
    _of_two("not_equal", np.not_equal),
    _of_two("less", np.less),
    _of_two("less_equal", np.less_equal),
    _of_two("greater", np.greater),
    _of_two("greater_equal", np.greater_equal),
    _of_two("logical_and", np.logical_and),
    _of_two("logical_or", np.logical_or),
    _of_two("logical_xor", np.logical_xor),
    _of_one("logical_not", np.logical_not),
    _of_one("isnan", np.isnan),
    _of_one("isinf", np.isinf),
    _of_one("isfinite", np.isfinite),
    _of_one("signbit", np.signbit, floating=True),
    Record(
        "isclose",
        np.isclose,
        _compared,
        floating=True,
        differentiable=False,
        raises={ValueError: [Call(ones(2), ones(3))]},
    ),
    Record(
        "where",
        np.where,
        _chosen,
        raises={TypeError: [Call(ones(2), 1, 0)], ValueError: [Call(ones(2, dtype="bool"), ones(3), 0)]},
    ),
]
