"""Activation functions."""

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import DType
from portanet.errors import DTypeError
from portanet.ops.arithmetic import maximum
from portanet.ops.casting import stable_dtype
from portanet.ops.logic import where
from portanet.ops.operands import as_axis, as_tensor
from portanet.ops.operation import operation
from portanet.ops.pointwise import NUMBERS, elementwise
from portanet.ops.powers import exp, log
from portanet.ops.primitives import cast, spread, total
from portanet.ops.reductions import largest

__all__ = ["log_softmax", "relu", "softmax"]

_where_positive = Op(lambda grad, out: where(out <= 0, 0, grad), "relu")
_relu = Op(lambda x: maximum(x, 0), "relu").derivatives(x=lambda grad, out: _where_positive(grad, out))


@operation()
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(input, 0), which keeps NaN. The derivative at 0 is 0."""
    if inplace:
        raise DTypeError("relu: an op never changes its operand; leave out inplace, and write x = F.relu(x)")
    return elementwise("relu", _relu, NUMBERS, input)


def shifted(x: Tensor, axis: int, working: DType) -> Tensor:
    """`x` less its maximum along `axis`, so that no exponential overflows. Softmax does not depend on the shift."""
    return cast(x, working) - spread(cast(largest(x.detach(), axes=(axis,)), working), x.shape, (axis,))


def _row_sums(x: Tensor, axis: int) -> Tensor:
    return spread(total(x, axes=(axis,)), x.shape, (axis,))


def _result(value: Tensor, like: Tensor) -> Tensor:
    return cast(value, like.dtype) if like.dtype.is_float else value


@Op
def _softmax(x: Tensor, *, axis: int, working: DType) -> Tensor:
    weights = exp(shifted(x, axis, working))
    return _result(weights / _row_sums(weights, axis), x)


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
