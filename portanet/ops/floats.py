"""Ops on the particulars of floating point: signs, NaN, infinities and neighbours."""

import math

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor, TensorLike
from portanet.core.transfer import literal
from portanet.dtypes import float32, integer_type
from portanet.errors import ArgumentError
from portanet.ops.bits import bitcast_convert
from portanet.ops.logic import where
from portanet.ops.operands import as_tensor, common_shape, from_host, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import ANY, FLOATS, NUMBERS, elementwise, scalar_op
from portanet.ops.primitives import cast, reshape, rounded, zero

_copysign = scalar_op("copysign")
_isnan = Op(lambda x: x != x)
# A half-precision value overflows only as it is rounded.
_isinf = Op(lambda x: abs(rounded(x)) == math.inf if x.dtype.is_float else x != x)
_isfinite = Op(lambda x: abs(rounded(x)) < math.inf if x.dtype.is_float else x == x)
_signbit = Op(lambda x: _copysign(literal(1, x.dtype, x.device, x.shape), x) < 0)
_sign = Op(lambda x: where(x != x, x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype)))

_copysign.derivatives(
    x=lambda grad, x, out: where(x == 0, 0, where(_signbit(x) == _signbit(out), grad, -grad)), y=lambda grad: zero(grad)
)
_sign.derivatives(x=lambda grad: zero(grad))


@operation()
def isnan(x: Tensor, /) -> Tensor:
    """Whether x is NaN."""
    return elementwise("isnan", _isnan, ANY, x)


@operation()
def isinf(x: Tensor, /) -> Tensor:
    """Whether x is ±∞."""
    return elementwise("isinf", _isinf, ANY, x)


@operation()
def isfinite(x: Tensor, /) -> Tensor:
    """Whether x is neither NaN nor ±∞."""
    return elementwise("isfinite", _isfinite, ANY, x)


@operation()
def signbit(x: Tensor, /) -> Tensor:
    """Whether the sign bit is set, as it is for −0."""
    return elementwise("signbit", _signbit, FLOATS, x)


@operation()
def sign(x: Tensor, /) -> Tensor:
    """−1, 0 or 1, or NaN for NaN."""
    return elementwise("sign", _sign, NUMBERS, x)


@operation()
def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The magnitude of x1 with the sign of x2."""
    return elementwise("copysign", _copysign, FLOATS, x1, x2)


@Op
def _nextafter(x: Tensor, toward: Tensor) -> Tensor:
    """Floats of one sign are ordered as their bits are, so a neighbour is one integer away."""
    integer = integer_type(x.dtype.itemsize, signed=True)
    # Only the operands and the result are reinterpreted, since that needs them in memory.
    bits, goal = bitcast_convert(x, integer), bitcast_convert(toward, integer)
    off_zero = (goal & integer.limits.min) | 1
    neighbour = where(x == 0, off_zero, where((toward > x) == (x > 0), bits + 1, bits - 1))
    return bitcast_convert(where(_isnan(x), bits, where(_isnan(toward) | (x == toward), goal, neighbour)), x.dtype)


_nextafter.derivatives(x=lambda grad: grad, toward=lambda grad: zero(grad))


@operation()
def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to x1 in the direction of x2."""
    return elementwise("nextafter", _nextafter, FLOATS, x1, x2)


@operation()
def nan_to_num(x: Tensor, /, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`x` with NaN, +∞ and −∞ replaced, the infinities by default with the dtype's largest and lowest numbers.

    Integers pass through. The gradient passes where `x` is finite.
    """
    x = as_tensor("nan_to_num", x)
    if not x.dtype.is_float:
        return reshape(x, x.shape)
    largest = float(x.dtype.limits.max)
    numbers = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    return _nan_to_num(x, *[from_host("nan_to_num", number, x.dtype, x.device) for number in numbers])


@Op
def _nan_to_num(x: Tensor, nan: Tensor, posinf: Tensor, neginf: Tensor) -> Tensor:
    return where(_isfinite(x), x, where(_isnan(x), nan, where(x > 0, posinf, neginf)))


@operation()
def isclose(
    x1: TensorLike, x2: TensorLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |x1 − x2| <= atol + rtol·|x2|. An infinity is close only to itself."""
    if not (rtol >= 0 and atol >= 0):
        raise ArgumentError(f"isclose: the tolerances are {rtol} and {atol}, and must be zero or more")
    dtype, (x, y) = unify("isclose", x1, x2)
    common_shape("isclose", x.shape, y.shape)
    working = dtype.arithmetic if dtype.is_float else float32
    tolerances = [from_host("isclose", each, working, x.device) for each in (rtol, atol)]
    return _isclose(cast(x.detach(), dtype), cast(y.detach(), dtype), *tolerances, equal_nan=bool(equal_nan))


@Op
def _isclose(x: Tensor, y: Tensor, rtol: Tensor, atol: Tensor, *, equal_nan: bool) -> Tensor:
    if x.dtype.is_integer:  # subtracted before converting, or large neighbours would become equal
        distance = cast(cast(where(x > y, x - y, y - x), integer_type(x.dtype.itemsize, signed=False)), rtol.dtype)
    else:
        distance = abs(cast(x, rtol.dtype) - cast(y, rtol.dtype))
    is_close = (x == y) | (_isfinite(x) & _isfinite(y) & (distance <= atol + rtol * abs(cast(y, rtol.dtype))))
    return is_close | (_isnan(x) & _isnan(y)) if equal_nan else is_close
