"""Powers, roots, exponentials and logarithms. But for `pow` and `square`, integers and bools give `float32`."""

from portanet.core.dispatch import Op
from portanet.core.tensor import Operand, Tensor
from portanet.ops.logic import where
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS, NUMBERS, elementwise, scalar_op
from portanet.ops.primitives import zero

_sqrt = scalar_op("sqrt").derivatives(x=lambda grad, out: grad / (2 * out))
_exp = scalar_op("exp").derivatives(x=lambda grad, out: grad * out)
_expm1 = scalar_op("expm1").derivatives(x=lambda grad, x: grad * _exp(x))
_log = scalar_op("log").derivatives(x=lambda grad, x: grad / x)
_log1p = scalar_op("log1p").derivatives(x=lambda grad, x: grad / (1 + x))
_tanh = scalar_op("tanh").derivatives(x=lambda grad, out: grad * (1 - out * out))
_float_pow = scalar_op("pow").derivatives(
    # At a zero exponent or base the power is flat, though the formula would give 0 · ∞.
    x=lambda grad, x, y: grad * y * where((y == 0) & (x == 0), 1, x) ** (y - 1),
    y=lambda grad, x, y, out: grad * out * _log(where((x == 0) & (y >= 0), 1, x)),
)
_square = Op(lambda x: x * x, "square").derivatives(x=lambda grad, x: grad * (2 * x))
_cube = Op(lambda x: x * x * x, "cube").derivatives(x=lambda grad, x: grad * (3 * _square(x)))


@Op
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.is_float:
        return _float_pow(base, exponent)
    power, squared = zero(base) + 1, base
    for bit in range(8 * base.dtype.itemsize - (base.dtype.kind == "int")):
        power = where(exponent & (1 << bit) != 0, power * squared, power)
        squared = squared * squared
    return where((exponent < 0) & (abs(base) != 1), 0, power)


@operation()
def pow(x1: Operand, x2: Operand, /) -> Tensor:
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
def tanh(x: Tensor, /) -> Tensor:
    """The hyperbolic tangent."""
    return elementwise("tanh", _tanh, FLOATS, x)
