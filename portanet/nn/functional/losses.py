"""Losses. They are computed in the `stable` slot, and are never narrower than `float32`.

Each has a `reduction`: "mean", "sum", or "none" for the losses as they are. Weights get no gradient.
"""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from portanet.core.dispatch import needs_gradient
from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, bool_, int64
from portanet.errors import ArgumentError, GradientError, ShapeError
from portanet.nn.functional.activations import sigmoid
from portanet.ops.arithmetic import clip
from portanet.ops.casting import stable_dtype
from portanet.ops.faults import check
from portanet.ops.floats import sign
from portanet.ops.logic import where
from portanet.ops.operands import as_real, on_device_of, unify
from portanet.ops.operation import operation
from portanet.ops.powers import exp, log, log1p, logaddexp
from portanet.ops.primitives import broadcast, cast
from portanet.ops.views import fitted

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
]

Reduction: TypeAlias = Literal["mean", "sum", "none"]
KLReduction: TypeAlias = Reduction | Literal["batchmean"]

_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12  # PyTorch's floors in binary_cross_entropy and in its derivative


def as_reduction(name: str, reduction: Reduction) -> Reduction:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"{name}: {reduction!r} is not a reduction; use 'mean', 'sum' or 'none'")
    return reduction


def as_kl_reduction(name: str, reduction: KLReduction) -> KLReduction:
    if reduction not in ("batchmean", "mean", "sum", "none"):
        raise ArgumentError(f"{name}: {reduction!r} is not a reduction; use 'batchmean', 'mean', 'sum' or 'none'")
    return reduction


def _pair(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    _, (x, y) = unify(name, input, target, floats=True)
    if x.shape != y.shape:
        raise ShapeError(
            f"{name}: the input has shape {x.shape} and the target {y.shape}; reshape one to the other's, "
            "since broadcasting would compare the wrong pairs"
        )
    return x, y


def as_loss_weight(name: str, option: str, weight: Tensor, x: Tensor) -> Tensor:
    weight = on_device_of(name, x, weight, stable_dtype(x).arithmetic)
    if needs_gradient([weight._live()]):
        raise GradientError(f"{name}: {option} needs a gradient, which a loss does not give it; pass {option}.detach()")
    return weight


def reduce_losses(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def _for_each_loss(grad: Tensor, x: Tensor, reduction: str) -> Tensor:
    """The cotangent of the losses before `reduce_losses`."""
    return broadcast(grad, x.shape) / x.size if reduction == "mean" else broadcast(grad, x.shape)


def weighted_nll(coefficient: Tensor, nll: Tensor) -> Tensor:
    """coefficient · nll, a negative log-likelihood. 0 · ∞ is 0 here, so that a class of probability 0 is harmless."""
    if coefficient.dtype is bool_:
        return where(coefficient, nll, 0)
    return coefficient * where((coefficient != 0) | (abs(nll) < math.inf), nll, 0)


# Regression


def _regression(name: str, penalty: Callable[..., Tensor], derivative: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loss of x − y. The backward pass recomputes that, as in half precision it would take more memory to keep."""

    def forward(x: Tensor, y: Tensor, *, working: DType, reduction: str, **settings: float) -> list[Tensor]:
        return [reduce_losses(penalty(cast(x, working) - cast(y, working), **settings), reduction)]

    def backward(
        grad: Tensor, x: Tensor, y: Tensor, *, working: DType, reduction: str, **settings: float
    ) -> list[Tensor]:
        grad_x = _for_each_loss(grad, x, reduction) * derivative(cast(x, working) - cast(y, working), **settings)
        return [cast(grad_x, x.dtype), cast(-grad_x, y.dtype)]

    def loss(input: Tensor, target: Tensor, reduction: Reduction, **settings: float) -> Tensor:
        x, y = _pair(name, input, target)
        return fused(x, y, working=stable_dtype(x, y).arithmetic, reduction=as_reduction(name, reduction), **settings)[
            0
        ]

    forward.__name__ = name
    fused = Fused(forward, backward)
    return loss


def _huber_penalty(error: Tensor, delta: float) -> Tensor:
    within = clip(error, -delta, delta)
    return within * (error - 0.5 * within)


_mse = _regression("mse_loss", lambda error: error * error, lambda error: 2 * error)
_l1 = _regression("l1_loss", abs, sign)
_huber = _regression("huber_loss", _huber_penalty, lambda error, delta: clip(error, -delta, delta))
_smooth_l1 = _regression(
    "smooth_l1_loss",
    lambda error, beta: _huber_penalty(error, beta) / beta if beta else abs(error),
    lambda error, beta: clip(error / beta, -1, 1) if beta else sign(error),
)


@operation(compute="nothing")
def mse_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """(input − target)² for two tensors of one shape, averaged, summed or left as it is."""
    return _mse(input, target, reduction)


@operation(compute="nothing")
def l1_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """|input − target| for two tensors of one shape. The derivative is 0 where they are equal."""
    return _l1(input, target, reduction)


@operation(compute="nothing")
def huber_loss(input: Tensor, target: Tensor, reduction: Reduction = "mean", delta: float = 1.0) -> Tensor:
    """e² / 2 for an error e = |input − target| up to `delta`, and delta · (e − delta / 2) beyond."""
    if not as_real("huber_loss", delta) > 0:
        raise ArgumentError(f"huber_loss: delta={delta} is not allowed; pass a positive delta")
    return _huber(input, target, reduction, delta=float(delta))


@operation(compute="nothing")
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: Reduction = "mean", beta: float = 1.0) -> Tensor:
    """e² / (2 · beta) for an error e = |input − target| up to `beta`, and e − beta / 2 beyond. The shapes are equal."""
    if not 0 <= as_real("smooth_l1_loss", beta) < math.inf:
        raise ArgumentError(f"smooth_l1_loss: beta={beta} is not allowed; pass a finite beta of 0 or more")
    return _smooth_l1(input, target, reduction, beta=float(beta))


# Binary classification


@operation(compute="nothing")
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """−weight · (target · log input + (1 − target) · log(1 − input)), where a logarithm is at least −100.

    `input` and `target` hold probabilities in one shape, to which `weight` broadcasts. One outside 0 to 1 raises at the
    next read. `binary_cross_entropy_with_logits` is more accurate than this after a sigmoid.
    """
    name = "binary_cross_entropy"
    x, target = _pair(name, input, target)
    if weight is not None:
        fitted(name, weight := as_loss_weight(name, "weight", weight, x), x.shape)
    working = stable_dtype(x, target).arithmetic
    return _of_probabilities(x, target, weight, working=working, reduction=as_reduction(name, reduction))[0]


def _floored_logs(x: Tensor) -> tuple[Tensor, Tensor]:
    """log x and log(1 − x)."""
    logs = (x == 0, log(where(x == 0, 1, x))), (x == 1, log1p(-where(x == 1, 0, x)))
    of_yes, of_no = [where(is_zero | (each < _LEAST_LOG), _LEAST_LOG, each) for is_zero, each in logs]
    return of_yes, of_no


def _bernoulli_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, *, working: DType, reduction: str
) -> list[Tensor]:
    x, p = cast(x, working), cast(target, working)
    message = (
        "binary_cross_entropy: an input or a target is not a probability, from 0 to 1; for logits, use "
        "binary_cross_entropy_with_logits"
    )
    is_stray = (x < 0) | (x > 1) | (p < 0) | (p > 1)
    is_sound = check(~is_stray, cast(~is_stray, int64), message=message, error=ArgumentError) != 0
    of_yes, of_no = _floored_logs(x)
    return [reduce_losses(_scaled(where(is_sound, (p - 1) * of_no - p * of_yes, math.nan), weight), reduction)]


def _bernoulli_backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, *, working: DType, reduction: str
) -> list[Tensor | None]:
    x, p = cast(input, working), cast(target, working)
    each, (of_yes, of_no) = _scaled(_for_each_loss(grad, x, reduction), weight), _floored_logs(x)
    d_input = (x - p) / clip(x * (1 - x), min=_LEAST_VARIANCE)
    return [cast(each * d_input, input.dtype), cast(each * (of_no - of_yes), target.dtype), None]


_of_probabilities = Fused(_bernoulli_loss, _bernoulli_backward)


@operation(compute="nothing")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """−weight · (pos_weight · target · log σ(input) + (1 − target) · log σ(−input)), where σ is the sigmoid.

    `input` holds logits, and `target` probabilities in the same shape, to which the weights broadcast.
    """
    name = "binary_cross_entropy_with_logits"
    logits, target = _pair(name, input, target)
    weights = [
        None if each is None else as_loss_weight(name, option, each, logits)
        for option, each in (("weight", weight), ("pos_weight", pos_weight))
    ]
    working = stable_dtype(logits, target).arithmetic
    return _binary(logits, target, *weights, working=working, reduction=as_reduction(name, reduction))[0]


def _scaled(x: Tensor, *weights: Tensor | None) -> Tensor:
    for weight in weights:
        if weight is not None:
            x = x * cast(broadcast(weight, fitted("binary_cross_entropy_with_logits", weight, x.shape)), x.dtype)
    return x


def _binary_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, *, working: DType, reduction: str
) -> list[Tensor]:
    x, p = cast(logits, working), cast(target, working)
    positive = weighted_nll(_scaled(p, weight, pos_weight), logaddexp(-x, 0))
    return [reduce_losses(positive + weighted_nll(_scaled(1 - p, weight), logaddexp(x, 0)), reduction)]


def _binary_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    *,
    working: DType,
    reduction: str,
) -> list[Tensor | None]:
    x, p = cast(logits, working), cast(target, working)
    each = _scaled(_for_each_loss(grad, x, reduction), weight)
    d_logit = (1 - p) * sigmoid(x) - _scaled(p, pos_weight) * sigmoid(-x)
    d_target = _scaled(logaddexp(-x, 0), pos_weight) - logaddexp(x, 0)
    return [cast(each * d_logit, logits.dtype), cast(each * d_target, target.dtype), None, None]


_binary = Fused(_binary_cross_entropy, _binary_backward)


# Distributions


@operation(compute="nothing")
def kl_div(input: Tensor, target: Tensor, *, reduction: KLReduction = "mean", log_target: bool = False) -> Tensor:
    """target · (log target − input), or 0 where target is 0, for two tensors of one shape.

    `input` holds the logarithms of probabilities, and so does `target` if `log_target`. "batchmean" divides the sum by
    the first length, which gives the Kullback–Leibler divergence. "mean" divides it by the number of elements.
    """
    x, y = _pair("kl_div", input, target)
    is_by_batch = as_kl_reduction("kl_div", reduction) == "batchmean"
    options = {"working": stable_dtype(x, y).arithmetic, "is_log": bool(log_target)}
    loss = _divergence(x, y, reduction="sum" if is_by_batch else reduction, **options)[0]
    return loss / len(x) if is_by_batch and x.ndim else loss


def _probabilities_and_ratios(x: Tensor, target: Tensor, working: DType, is_log: bool) -> tuple[Tensor, Tensor]:
    """The target's probabilities p, and log(p / q) for the input's q. Where p is 0, so is that."""
    y = cast(target, working)
    p = exp(y) if is_log else y
    return p, where(p == 0, 0, (y if is_log else log(where(p == 0, 1, p))) - cast(x, working))


def _kl_div(x: Tensor, target: Tensor, *, working: DType, is_log: bool, reduction: str) -> list[Tensor]:
    p, ratios = _probabilities_and_ratios(x, target, working, is_log)
    return [reduce_losses(p * ratios, reduction)]


def _kl_backward(
    grad: Tensor, x: Tensor, target: Tensor, *, working: DType, is_log: bool, reduction: str
) -> list[Tensor]:
    each, (p, ratios) = _for_each_loss(grad, x, reduction), _probabilities_and_ratios(x, target, working, is_log)
    d_target = p * (ratios + 1) if is_log else where(p == 0, 0, ratios + 1)
    return [cast(-each * p, x.dtype), cast(each * d_target, target.dtype)]


_divergence = Fused(_kl_div, _kl_backward)
