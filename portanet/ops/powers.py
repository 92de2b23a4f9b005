"""Powers, roots, exponentials and logarithms. But for `pow` and `square`, integers and bools give `float32`."""

import math

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor, TensorLike
from portanet.core.transfer import literal
from portanet.ops.arithmetic import maximum
from portanet.ops.bits import shifted_right
from portanet.ops.logic import where
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS, NUMBERS, elementwise, formula, scalar_op

_sqrt = scalar_op("sqrt").derivatives(x=lambda grad, out: grad / (2 * out))
_exp = scalar_op("exp").derivatives(x=lambda grad, out: grad * out)
_expm1 = scalar_op("expm1").derivatives(x=lambda grad, x: grad * _exp(x))
_log = scalar_op("log").derivatives(x=lambda grad, x: grad / x)
_log1p = scalar_op("log1p").derivatives(x=lambda grad, x: grad / (1 + x))
_log2 = scalar_op("log2").derivatives(x=lambda grad, x: grad / (x * math.log(2)))
_log10 = scalar_op("log10").derivatives(x=lambda grad, x: grad / (x * math.log(10)))
_cbrt = scalar_op("cbrt").derivatives(x=lambda grad, out: grad / (3 * out * out))
_rsqrt = formula(lambda x: 1 / _sqrt(x)).derivatives(x=lambda grad, x, out: grad * (-0.5 * out / x))
_erf = scalar_op("erf").derivatives(x=lambda grad, x: grad * (2 / math.sqrt(math.pi)) * _exp(-x * x))
_hypot = scalar_op("hypot").derivatives(
    x=lambda grad, x, out: grad * (x / where(out == 0, 1, out)),
    y=lambda grad, y, out: grad * (y / where(out == 0, 1, out)),
)
_float_pow = scalar_op("pow").derivatives(
    # At a zero exponent or base the power is flat, though the formula would give 0 · ∞.
    x=lambda grad, x, y: grad * y * where((y == 0) & (x == 0), 1, x) ** (y - 1),
    y=lambda grad, x, y, out: grad * out * _log(where((x == 0) & (y >= 0), 1, x)),
)
_square = Op(lambda x: x * x, "square").derivatives(x=lambda grad, x: grad * (2 * x))
_cube = formula(lambda x: x * x * x).derivatives(x=lambda grad, x: grad * (3 * _square(x)))


@Op
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.is_float:
        return _float_pow(base, exponent)
    power = literal(1, base.dtype, base.device, base.shape)
    squared, bits_left = base, exponent  # exponentiation by squaring
    for _ in range(8 * base.dtype.itemsize - (base.dtype.kind == "int")):
        power = where(bits_left & 1 != 0, power * squared, power)
        squared, bits_left = squared * squared, shifted_right(bits_left, 1)
    return where((exponent < 0) & (abs(base) != 1), 0, power)


@operation()
def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 to the power x2. An integer to a negative power is truncated toward zero, and 0 to one gives 0."""
    if isinstance(x1, Tensor) and x1.dtype.is_float and type(x2) in (int, float) and x2 in (2, 3):
        return _square(x1) if x2 == 2 else _cube(x1)  # many times faster than the general power
    return elementwise("pow", _pow, NUMBERS, x1, x2)


@operation()
def square(x: Tensor, /) -> Tensor:
    """x²."""
    return elementwise("square", _square, NUMBERS, x)


@operation()
def sqrt(x: Tensor, /) -> Tensor:
    """√x."""
    return elementwise("sqrt", _sqrt, FLOATS, x)


@operation()
def exp(x: Tensor, /) -> Tensor:
    """eˣ."""
    return elementwise("exp", _exp, FLOATS, x)


@operation()
def expm1(x: Tensor, /) -> Tensor:
    """eˣ − 1, accurate near 0."""
    return elementwise("expm1", _expm1, FLOATS, x)


@operation()
def log(x: Tensor, /) -> Tensor:
    """The natural logarithm."""
    return elementwise("log", _log, FLOATS, x)


@operation()
def log1p(x: Tensor, /) -> Tensor:
    """log(1 + x), accurate near 0."""
    return elementwise("log1p", _log1p, FLOATS, x)


@operation()
def log2(x: Tensor, /) -> Tensor:
    """The logarithm to base 2."""
    return elementwise("log2", _log2, FLOATS, x)


@operation()
def log10(x: Tensor, /) -> Tensor:
    """The logarithm to base 10."""
    return elementwise("log10", _log10, FLOATS, x)


@operation()
def rsqrt(x: Tensor, /) -> Tensor:
    """1 / √x."""
    return elementwise("rsqrt", _rsqrt, FLOATS, x)


@operation()
def cbrt(x: Tensor, /) -> Tensor:
    """The real cube root: cbrt(−8) is −2."""
    return elementwise("cbrt", _cbrt, FLOATS, x)


@operation()
def erf(x: Tensor, /) -> Tensor:
    """The error function, (2 / √π) ∫₀ˣ exp(−t²) dt."""
    return elementwise("erf", _erf, FLOATS, x)


@operation()
def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """√(x1² + x2²), without overflow. The derivative at the origin is 0."""
    return elementwise("hypot", _hypot, FLOATS, x1, x2)


def _difference(x: Tensor, y: Tensor) -> Tensor:
    """x − y, but 0 for equal infinities."""
    return where((x == y) & (abs(x) == math.inf), 0, x - y)


@formula
def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return maximum(x, y) + _log1p(_exp(-abs(_difference(x, y))))


@Op
def _logaddexp_vjp(grad: Tensor, this: Tensor, other: Tensor) -> Tensor:
    difference = _difference(this, other)
    small = _exp(where(difference < 0, difference, -difference))  # unlike abs, each branch is smooth through a tie
    return grad * (where(difference < 0, small, 1) / (1 + small))


_logaddexp.derivatives(x=lambda grad, x, y: _logaddexp_vjp(grad, x, y), y=lambda grad, x, y: _logaddexp_vjp(grad, y, x))


@operation()
def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    return elementwise("logaddexp", _logaddexp, FLOATS, x1, x2)
