"""Activation functions. Except in `relu`, integers and bools give `float32`."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import DType, float32
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.ops import trigonometry
from portanet.ops.arithmetic import clip, maximum
from portanet.ops.casting import stable_dtype
from portanet.ops.joining import concat
from portanet.ops.logic import where
from portanet.ops.operands import as_axis, as_real, as_tensor
from portanet.ops.operation import operation
from portanet.ops.pointwise import NUMBERS, elementwise
from portanet.ops.powers import erf, exp, expm1, log, logaddexp
from portanet.ops.primitives import cast, part, spread, total
from portanet.ops.reductions import largest

__all__ = [
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "swiglu",
    "tanh",
]

Approximation: TypeAlias = Literal["none", "tanh"]

_SATURATED = 1000.0  # from here on, every gate is exactly 0 or 1, even in float64
_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

_where_positive = Op(lambda grad, out: where(out <= 0, 0, grad), "relu")
_relu = Op(lambda x: maximum(x, 0), "relu").derivatives(x=lambda grad, out: _where_positive(grad, out))


def refuse_inplace(name: str, inplace: bool) -> None:
    if inplace:
        raise DTypeError(f"{name}: an op never changes its operand; leave out inplace, and write x = F.{name}(x)")


@operation()
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(input, 0), which keeps NaN. The derivative at 0 is 0."""
    refuse_inplace("relu", inplace)
    return elementwise("relu", _relu, NUMBERS, input)


def widened(x: Tensor) -> Tensor:
    return cast(x, x.dtype.arithmetic if x.dtype.is_float else float32)


def _result(value: Tensor, like: Tensor) -> Tensor:
    return cast(value, like.dtype) if like.dtype.is_float else value


class _Activation:
    """An element-wise function that rounds once forward and once backward, and keeps one tensor for the backward pass.

    Both formulas take `(x, *settings)`. With `from_result`, `derivative` is given the output in place of x.
    """

    def __init__(
        self, name: str, value: Callable[..., Tensor], derivative: Callable[..., Tensor], *, from_result: bool = False
    ) -> None:
        back = Op(lambda grad, at, *, settings: _result(widened(grad) * derivative(widened(at), *settings), grad), name)
        self._op = Op(lambda x, *, settings: _result(value(widened(x), *settings), x), name)
        if from_result:
            self._op.derivatives(x=lambda grad, out, settings: back(grad, out, settings=settings))
        else:
            self._op.derivatives(x=lambda grad, x, settings: back(grad, x, settings=settings))

    def __call__(self, x: Tensor, *settings: float) -> Tensor:
        name = self._op.name
        return self._op(as_tensor(name, x), settings=tuple([float(as_real(name, each)) for each in settings]))


def _logistic(x: Tensor) -> Tensor:
    small = exp(where(x < 0, x, -x))  # it cannot overflow, and unlike abs, each branch is smooth through 0
    return where(x < 0, small, 1) / (1 + small)


def _bounded(x: Tensor) -> Tensor:
    """Where a gate is saturated, this keeps ∞ · 0 out of the derivative."""
    return clip(x, -_SATURATED, _SATURATED)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return maximum(x, -_SATURATED) * gate


def _silu_derivative(x: Tensor) -> Tensor:
    gate = _sigmoid(x)
    return gate * (1 + _bounded(x) * (1 - gate))


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _gelu_derivative(x: Tensor) -> Tensor:
    x = _bounded(x)
    return _normal_cdf(x) + x * exp(-0.5 * x * x) * (1 / math.sqrt(math.tau))


def _tanh_gate(x: Tensor) -> Tensor:
    """(1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u."""
    return _sigmoid(_TANH_SCALE * x * (1 + _TANH_CUBIC * x * x))


def _tanh_gelu_derivative(x: Tensor) -> Tensor:
    x = _bounded(x)
    gate = _tanh_gate(x)
    return gate * (1 + x * (1 - gate) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x))


_sigmoid = _Activation("sigmoid", _logistic, lambda out: out * (1 - out), from_result=True)
_tanh = _Activation("tanh", trigonometry.tanh, lambda out: 1 - out * out, from_result=True)
_silu = _Activation("silu", lambda x: _gated(x, _sigmoid(x)), _silu_derivative)
_gelus = {
    "none": _Activation("gelu", lambda x: _gated(x, _normal_cdf(x)), _gelu_derivative),
    "tanh": _Activation("gelu", lambda x: _gated(x, _tanh_gate(x)), _tanh_gelu_derivative),
}
_leaky_relu = _Activation(
    "leaky_relu",
    lambda x, leak: where(x > 0, x, x * leak),
    lambda x, leak: where(x > 0, 1, literal(leak, x.dtype, x.device)),
)
_elu = _Activation(
    "elu",
    lambda x, alpha: where(x > 0, x, alpha * expm1(x)),
    lambda x, alpha: where(x > 0, 1, alpha * exp(where(x > 0, 0, x))),
)
_softplus = _Activation(
    "softplus",
    lambda x, beta, threshold: where(beta * x > threshold, x, logaddexp(beta * x, 0) / beta),
    lambda x, beta, threshold: where(beta * x > threshold, 1, _sigmoid(beta * x)),
)


@operation()
def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(−input))."""
    return _sigmoid(input)


@operation()
def tanh(input: Tensor) -> Tensor:
    """sinh(input) / cosh(input)."""
    return _tanh(input)


@operation()
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """input · sigmoid(input), which is 0 at −∞."""
    refuse_inplace("silu", inplace)
    return _silu(input)


@operation()
def gelu(input: Tensor, *, approximate: Approximation = "none") -> Tensor:
    """x · Φ(x), with the normal distribution's Φ. "tanh" takes (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2 for Φ."""
    if approximate not in _gelus:
        raise ArgumentError(f"gelu: {approximate!r} is not an approximation; use 'none' or 'tanh'")
    return _gelus[approximate](input)


@operation()
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """input where it is positive, else negative_slope · input."""
    refuse_inplace("leaky_relu", inplace)
    return _leaky_relu(input, negative_slope)


@operation()
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """input where it is positive, else alpha · (exp(input) − 1)."""
    refuse_inplace("elu", inplace)
    return _elu(input, alpha)


@operation()
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta · input)) / beta, or input itself where beta · input is above `threshold`."""
    if beta == 0:
        raise ArgumentError("softplus: beta is 0, which the result is divided by; pass another, such as 1")
    return _softplus(input, beta, threshold)


def _halves(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    half = x.shape[axis] // 2
    return widened(part(x, axis, slice(half))), widened(part(x, axis, slice(half, None)))


@Op
def _swiglu(x: Tensor, *, axis: int) -> Tensor:
    gates, values = _halves(x, axis)
    return _result(_silu(gates) * values, x)


@Op
def _swiglu_pullback(grad: Tensor, x: Tensor, *, axis: int) -> Tensor:
    gates, values = _halves(x, axis)
    derivatives = values * _silu_derivative(gates), _silu(gates)
    return concat([_result(widened(grad) * each, grad) for each in derivatives], axis=axis)


_swiglu.derivatives(x=lambda grad, x, axis: _swiglu_pullback(grad, x, axis=axis))


@operation(pytorch_names=True)
def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """silu(a) · b, where a and b are the first and second halves of `input` along `dim`: (..., 2n) gives (..., n)."""
    x = as_tensor("swiglu", input)
    axis = as_axis("swiglu", dim, x.ndim)
    if x.shape[axis] % 2:
        raise ShapeError(f"swiglu: the shape {x.shape} has no halves along dim={dim}; make that length even")
    return _swiglu(x, axis=axis)


def shifted(x: Tensor, axis: int, working: DType) -> Tensor:
    """Safe softmax: subtracting the maximum along `axis` changes no result, and no exponential can overflow."""
    return cast(x, working) - spread(cast(largest(x.detach(), axes=(axis,)), working), x.shape, (axis,))


def _row_sums(x: Tensor, axis: int) -> Tensor:
    return spread(total(x, axes=(axis,)), x.shape, (axis,))


@Op
def _softmax(x: Tensor, *, axis: int, working: DType) -> Tensor:
    weights = exp(shifted(x, axis, working))
    return _result(weights * spread(1 / total(weights, axes=(axis,)), x.shape, (axis,)), x)


@Op
def _softmax_pullback(grad: Tensor, out: Tensor, *, axis: int, working: DType) -> Tensor:
    wide_grad, probabilities = cast(grad, working), cast(out, working)
    return cast(probabilities * (wide_grad - _row_sums(wide_grad * probabilities, axis)), grad.dtype)


@Op
def _log_softmax(x: Tensor, *, axis: int, working: DType) -> Tensor:
    scores = shifted(x, axis, working)
    return _result(scores - spread(log(total(exp(scores), axes=(axis,))), x.shape, (axis,)), x)


@Op
def _log_softmax_pullback(grad: Tensor, out: Tensor, *, axis: int, working: DType) -> Tensor:
    wide_grad = cast(grad, working)
    return cast(wide_grad - exp(cast(out, working)) * _row_sums(wide_grad, axis), grad.dtype)


_softmax.derivatives(x=lambda grad, out, axis, working: _softmax_pullback(grad, out, axis=axis, working=working))
_log_softmax.derivatives(
    x=lambda grad, out, axis, working: _log_softmax_pullback(grad, out, axis=axis, working=working)
)


@operation(compute="nothing", pytorch_names=True)
def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """exp(input) / Σ exp(input) along `dim`, computed in the `stable` slot and returned in the input's dtype."""
    x = as_tensor("softmax", input)
    return _softmax(x, axis=as_axis("softmax", dim, x.ndim), working=stable_dtype(x))


@operation(compute="nothing", pytorch_names=True)
def log_softmax(input: Tensor, dim: int = -1) -> Tensor:
    """input − log Σ exp(input) along `dim`, computed in the `stable` slot and returned in the input's dtype."""
    x = as_tensor("log_softmax", input)
    return _log_softmax(x, axis=as_axis("log_softmax", dim, x.ndim), working=stable_dtype(x))
