"""Element-wise arithmetic. Integers wrap."""

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor, TensorLike
from portanet.dtypes import DType, bool_
from portanet.ops.logic import where
from portanet.ops.operands import as_tensor, common_shape, require, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import ANY, FLOATS, NUMBERS, elementwise, scalar_op
from portanet.ops.primitives import cast, reshape

_add = scalar_op("add").derivatives(x=lambda grad: grad, y=lambda grad: grad)
_subtract = scalar_op("subtract").derivatives(x=lambda grad: grad, y=lambda grad: -grad)
_multiply = scalar_op("multiply").derivatives(x=lambda grad, y: grad * y, y=lambda grad, x: grad * x)
_divide = scalar_op("divide").derivatives(x=lambda grad, y: grad / y, y=lambda grad, y, out: -(grad / y) * out)
_reciprocal = Op(lambda x: 1 / x).derivatives(x=lambda grad, out: -grad * out * out)
_negative = scalar_op("negative").derivatives(x=lambda grad: -grad)
_abs_gradient = Op(lambda grad, x: where(x == 0, 0, where(x < 0, -grad, grad)), "abs")
_abs = scalar_op("abs").derivatives(x=lambda grad, x: _abs_gradient(grad, x))


@Op
def _extremum_gradient(grad: Tensor, this: Tensor, other: Tensor, out: Tensor) -> Tensor:
    """The whole cotangent goes to the operand that won, or is NaN, and half to each of a tie."""
    return where(this == other, grad / 2, where((this == out) | (this != this), grad, 0))


_maximum, _minimum = (
    scalar_op(name).derivatives(
        x=lambda grad, x, y, out: _extremum_gradient(grad, x, y, out),
        y=lambda grad, x, y, out: _extremum_gradient(grad, y, x, out),
    )
    for name in ("maximum", "minimum")
)


@Op
def _plus(x: Tensor, y: Tensor) -> Tensor:
    return x | y if x.dtype is bool_ else _add(x, y)


@Op
def _times(x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype is bool_ else _multiply(x, y)


@operation()
def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 + x2. For bools, or."""
    return elementwise("add", _plus, ANY, x1, x2)


@operation()
def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 − x2."""
    return elementwise("subtract", _subtract, NUMBERS, x1, x2)


@operation()
def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 · x2. For bools, and."""
    return elementwise("multiply", _times, ANY, x1, x2)


@operation()
def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 / x2. Integers and bools give `float32`."""
    return elementwise("divide", _divide, FLOATS, x1, x2)


@operation()
def negative(x: Tensor, /) -> Tensor:
    """−x."""
    return elementwise("negative", _negative, NUMBERS, x)


@operation()
def positive(x: Tensor, /) -> Tensor:
    """+x, which is x."""
    return _unchanged("positive", x)


@operation()
def abs(x: Tensor, /) -> Tensor:
    """|x|. The lowest signed integer wraps to itself. The derivative at 0 is 0."""
    return elementwise("abs", _abs, NUMBERS, x)


@operation()
def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The larger of x1 and x2, or NaN if either is. A tie shares the gradient."""
    return elementwise("maximum", _maximum, ANY, x1, x2)


@operation()
def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The smaller of x1 and x2, or NaN if either is. A tie shares the gradient."""
    return elementwise("minimum", _minimum, ANY, x1, x2)


@operation()
def reciprocal(x: Tensor, /) -> Tensor:
    """1 / x. Integers and bools give `float32`."""
    return elementwise("reciprocal", _reciprocal, FLOATS, x)


@operation()
def clip(x: Tensor, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """x raised to `min`, then lowered to `max`, or NaN if any of them is. At a bound, the gradient goes to x.

    The result has the dtype of x, unless x holds integers and a bound is a float.
    """
    x = as_tensor("clip", x)
    require("clip", x.dtype, NUMBERS)
    bounds = [_within_limits(bound, x.dtype) for bound in (min, max) if bound is not None]
    dtype, tensors = unify("clip", x, *bounds)
    result = x.dtype if x.dtype.is_float or not dtype.is_float else dtype
    return _clip(*tensors, has_lower=min is not None, dtype=result) if bounds else reshape(x, x.shape)


def _within_limits(bound: TensorLike, dtype: DType) -> TensorLike:
    if not (isinstance(bound, int) and dtype.is_integer):
        return bound
    limits = dtype.limits
    return int(sorted([limits.min, bound, limits.max])[1])


@Op
def _clip(x: Tensor, *bounds: Tensor, has_lower: bool, dtype: DType) -> Tensor:
    common_shape("clip", x.shape, *[bound.shape for bound in bounds])
    for position, bound in enumerate(bounds):
        is_beyond = x < bound if has_lower and position == 0 else x > bound
        x = where(is_beyond | (bound != bound), bound, x)
    return cast(x, dtype)


@operation()
def real(x: Tensor, /) -> Tensor:
    """x itself, as there are no complex dtypes."""
    return _unchanged("real", x)


@operation()
def conj(x: Tensor, /) -> Tensor:
    """x itself, as there are no complex dtypes."""
    return _unchanged("conj", x)


def _unchanged(name: str, x: Tensor) -> Tensor:
    x = as_tensor(name, x)
    require(name, x.dtype, NUMBERS)
    return reshape(x, x.shape)


negate = negative
