"""Roots, exponentials, logarithms and trigonometry. All take integers and bools as `float32`."""

from functools import partial

import numpy as np

from portanet.conformance.records.elementwise import binary, unary
from portanet.conformance.tolerances import DIVISION, HARD_FUNCTION, LIBRARY, LOGARITHM
from portanet.conformance.values import ANY, NONZERO, POSITIVE, UNIT, Domain
from portanet.reference import elementwise

_function = partial(unary, floating=True)

RECORDS = [
    _function("sqrt", np.sqrt, DIVISION, POSITIVE),
    _function("rsqrt", lambda x: 1 / np.sqrt(x), LIBRARY, POSITIVE),
    _function("cbrt", np.cbrt, LIBRARY, NONZERO),
    _function("exp", np.exp, LIBRARY),
    _function("expm1", np.expm1, LIBRARY),
    _function("log", np.log, LIBRARY, POSITIVE),
    _function("log1p", np.log1p, LIBRARY, Domain(-0.75, 4)),
    _function("log2", np.log2, LIBRARY, POSITIVE),
    _function("log10", np.log10, LIBRARY, POSITIVE),
    _function("sin", np.sin, LIBRARY),
    _function("cos", np.cos, LIBRARY),
    _function("tan", np.tan, LIBRARY, Domain(-1.25, 1.25)),
    _function("asin", np.arcsin, LIBRARY, UNIT),
    _function("acos", np.arccos, LIBRARY, UNIT),
    _function("atan", np.arctan, LIBRARY),
    _function("sinh", np.sinh, LIBRARY),
    _function("cosh", np.cosh, LIBRARY),
    _function("tanh", np.tanh, LIBRARY),
    _function("asinh", np.arcsinh, LIBRARY),
    _function("acosh", np.arccosh, LIBRARY, Domain(1.25, 4)),
    _function("atanh", np.arctanh, LIBRARY, UNIT),
    _function("erf", elementwise.erf, HARD_FUNCTION),
    binary("atan2", np.arctan2, LIBRARY, (NONZERO, ANY), floating=True),
    binary("hypot", np.hypot, LIBRARY, (NONZERO, ANY), floating=True),
    binary("logaddexp", np.logaddexp, LOGARITHM, floating=True),
]
