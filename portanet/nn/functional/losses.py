"""Losses. They are computed in the `stable` slot, and are never narrower than `float32`."""

from typing import Literal, TypeAlias

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, int64
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.nn.functional.activations import log_softmax, shifted, softmax
from portanet.ops.casting import stable_dtype
from portanet.ops.faults import check
from portanet.ops.gathering import gather, with_length
from portanet.ops.operands import as_tensor, on_device_of, result_dtype, unify
from portanet.ops.operation import operation
from portanet.ops.powers import exp, log, square
from portanet.ops.primitives import cast, positions_along, reshape, spread, total
from portanet.ops.reductions import largest

__all__ = ["cross_entropy", "mse_loss"]

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def _reduced(name: str, losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"{name}: {reduction!r} is not a reduction; use 'mean', 'sum' or 'none'")
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


@operation(compute="nothing")
def mse_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """(input − target)² for two tensors of one shape, averaged, summed or left as it is."""
    _, (x, y) = unify("mse_loss", input, target, floats=True)
    if x.shape != y.shape:
        raise ShapeError(
            f"mse_loss: the input has shape {x.shape} and the target {y.shape}; reshape one to the other's, "
            "since broadcasting would compare the wrong pairs"
        )
    return _mse(x, y, working=stable_dtype(x, y).arithmetic, reduction=reduction)


@Op
def _mse(x: Tensor, y: Tensor, *, working: DType, reduction: str) -> Tensor:
    return _reduced("mse_loss", square(cast(x, working) - cast(y, working)), reduction)


@operation(compute="nothing")
def cross_entropy(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """−log softmax(input)[target], averaged, summed or left as it is.

    `input` holds logits, not probabilities: (classes,), (batch, classes) or (batch, classes, ...). `target` holds class
    indices, in that shape without the classes, or each class's probability, in that very shape.
    """
    logits = as_tensor("cross_entropy", input)
    target = on_device_of("cross_entropy", logits, target, result_dtype([target]))
    if not logits.dtype.is_float or target.dtype.kind == "bool":
        raise DTypeError(
            f"cross_entropy: expected float logits with integer or float targets, not {logits.dtype} with "
            f"{target.dtype}; convert them with astype"
        )
    axis = min(logits.ndim - 1, 1)
    if (
        axis < 0
        or not logits.shape[axis]
        or target.shape != (logits.shape if target.dtype.is_float else with_length(logits.shape, axis))
    ):
        raise ShapeError(
            f"cross_entropy: logits of shape {logits.shape} do not fit {target.dtype} targets of {target.shape}; "
            "with logits (batch, classes), pass integer classes (batch,) or float probabilities (batch, classes)"
        )
    working = stable_dtype(logits, target).arithmetic
    if target.dtype.is_float:
        losses = _soft_cross_entropy(logits, target, axis=axis, working=working)
    else:
        losses = _cross_entropy(logits, target, axis=axis, working=working)
    return _reduced("cross_entropy", losses, reduction)


@Op
def _soft_cross_entropy(logits: Tensor, probabilities: Tensor, *, axis: int, working: DType) -> Tensor:
    return -total(cast(probabilities, working) * log_softmax(cast(logits, working), axis), axes=(axis,))


@Op
def _cross_entropy(logits: Tensor, target: Tensor, *, axis: int, working: DType) -> Tensor:
    count, wide = logits.shape[axis], cast(target, int64)
    peak = cast(largest(logits, axes=(axis,)), working)
    message = f"cross_entropy: the target {{}} is not one of the {count} classes; use 0 to {count - 1}"
    classes = check((wide >= 0) & (wide < count), wide, message=message)
    chosen = gather(logits, reshape(classes, with_length(logits.shape, axis, 1)), axis=axis)
    log_total = log(total(exp(shifted(logits, axis, working)), axes=(axis,)))
    return log_total - (cast(reshape(chosen, target.shape), working) - peak)


@Op
def _cross_entropy_pullback(grad: Tensor, logits: Tensor, target: Tensor, *, axis: int, working: DType) -> Tensor:
    is_target = positions_along(logits, axis) == spread(cast(target, int64), logits.shape, (axis,))
    errors = softmax(cast(logits, working), axis) - cast(is_target, working)
    return cast(errors * spread(grad, logits.shape, (axis,)), logits.dtype)


_cross_entropy.derivatives(
    logits=lambda grad, logits, target, axis, working: _cross_entropy_pullback(
        grad, logits, target, axis=axis, working=working
    ),
    target=None,
)
