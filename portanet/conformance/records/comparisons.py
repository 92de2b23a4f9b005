"""Comparisons, tests of floats, logic and `where`."""

import numpy as np

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import Record
from portanet.conformance.records.elementwise import binary, unary
from portanet.conformance.values import MODERATE


def _chosen(d: Draw) -> Call:
    shape = d.shape()
    x, y = d.tensor(d.narrower(shape)), d.number() if d.flag() else d.tensor(d.narrower(shape))
    return Call(d.mask(d.narrower(shape)), x, y)


def _compared(d: Draw) -> Call:
    """The bounds are far from any ratio of small whole numbers, so that rounding does not decide."""
    x = d.tensor(domain=MODERATE)
    return Call(x, d.tensor(d.narrower(x.shape), MODERATE), **d.some(rtol=0.2718, atol=0.5772, equal_nan=True))


RECORDS = [
    binary("equal", np.equal),
    binary("not_equal", np.not_equal),
    binary("less", np.less),
    binary("less_equal", np.less_equal),
    binary("greater", np.greater),
    binary("greater_equal", np.greater_equal),
    binary("logical_and", np.logical_and),
    binary("logical_or", np.logical_or),
    binary("logical_xor", np.logical_xor),
    unary("logical_not", np.logical_not),
    unary("isnan", np.isnan),
    unary("isinf", np.isinf),
    unary("isfinite", np.isfinite),
    unary("signbit", np.signbit, floating=True),
    Record("isclose", np.isclose, _compared, floating=True, raises={ValueError: [Call(ones(2), ones(3))]}),
    Record(
        "where",
        np.where,
        _chosen,
        raises={TypeError: [Call(ones(2), 1, 0)], ValueError: [Call(ones(2, dtype="bool"), ones(3), 0)]},
    ),
]
