"""Arithmetic, rounding, signs and bounds."""

import numpy as np

from portanet.conformance.calls import Call, ones
from portanet.conformance.drawing import Draw
from portanet.conformance.record import NUMBERS, Record
from portanet.conformance.records.elementwise import binary, unary
from portanet.conformance.tolerances import CHOSEN, DIVISION, HARD_FUNCTION
from portanet.conformance.values import ANY, NONZERO, POSITIVE
from portanet.reference import elementwise
from portanet.reference.elementwise import of_floats_only


def _clipped(d: Draw) -> Call:
    x = d.tensor()
    return Call(x, **d.some(min=d.number() if d.flag() else d.tensor(d.narrower(x.shape)), max=d.tensor(x.shape)))


def _cleaned(d: Draw) -> Call:
    return Call(d.tensor(), **d.some(nan=1.5, posinf=7.0, neginf=-9.0))


RECORDS = [
    binary("add", np.add),
    binary("subtract", np.subtract, dtypes=NUMBERS),
    binary("multiply", np.multiply),
    binary("divide", np.divide, DIVISION, (ANY, NONZERO), floating=True),
    binary("floor_divide", elementwise.floor_divide, DIVISION, (ANY, NONZERO), NUMBERS),
    binary("remainder", elementwise.remainder, domains=(ANY, NONZERO), dtypes=NUMBERS),
    binary("pow", elementwise.power, HARD_FUNCTION, (POSITIVE, ANY), NUMBERS),
    binary("maximum", np.maximum, CHOSEN),
    binary("minimum", np.minimum, CHOSEN),
    binary("copysign", np.copysign, floating=True),
    binary("nextafter", np.nextafter, CHOSEN, floating=True, widened=False, differentiable=False),
    unary("negative", np.negative, dtypes=NUMBERS),
    unary("negate", np.negative, dtypes=NUMBERS),
    unary("positive", np.positive, dtypes=NUMBERS),
    unary("abs", np.abs, dtypes=NUMBERS),
    unary("sign", np.sign, CHOSEN, dtypes=NUMBERS),
    unary("square", np.square, dtypes=NUMBERS),
    unary("reciprocal", np.reciprocal, DIVISION, NONZERO, floating=True),
    unary("floor", of_floats_only(np.floor)),
    unary("ceil", of_floats_only(np.ceil)),
    unary("trunc", of_floats_only(np.trunc)),
    unary("round", of_floats_only(np.rint)),
    unary("real", np.real, dtypes=NUMBERS),
    unary("conj", np.conj, dtypes=NUMBERS),
    Record(
        "clip",
        elementwise.clip,
        _clipped,
        CHOSEN,
        dtypes=NUMBERS,
        arity=3,
        raises={ValueError: [Call(ones(3), ones(2))]},
    ),
    Record("nan_to_num", elementwise.nan_to_num, _cleaned, arity=1, widened=False),
]
