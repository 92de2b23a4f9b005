"""Losses. They are computed in the `stable` slot, and are never narrower than `float32`.

Each has a `reduction`: "mean", "sum", or "none" for the losses as they are. Weights get no gradient.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from portanet.core.dispatch import needs_gradient
from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, bool_, int64
from portanet.errors import ArgumentError, DTypeError, GradientError, ShapeError
from portanet.nn.functional.activations import sigmoid
from portanet.ops.arithmetic import clip
from portanet.ops.casting import stable_dtype
from portanet.ops.faults import check
from portanet.ops.floats import sign
from portanet.ops.gathering import gather, one_of, take_checked, with_length
from portanet.ops.logic import where
from portanet.ops.operands import as_integer, as_real, as_tensor, on_device_of, result_dtype, unify
from portanet.ops.operation import operation
from portanet.ops.powers import exp, log, log1p, logaddexp
from portanet.ops.primitives import along, broadcast, cast, positions_along, reshape, spread, total
from portanet.ops.reductions import largest
from portanet.ops.views import fitted

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
]

Reduction: TypeAlias = Literal["mean", "sum", "none"]
KLReduction: TypeAlias = Reduction | Literal["batchmean"]

_MOST_CLASSES_COMPARED = 64  # in nll_loss: with more, a gather repays its launches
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


def _as_weight(name: str, option: str, weight: Tensor, x: Tensor) -> Tensor:
    weight = on_device_of(name, x, weight, stable_dtype(x).arithmetic)
    if needs_gradient([weight._live()]):
        raise GradientError(f"{name}: {option} needs a gradient, which a loss does not give it; pass {option}.detach()")
    return weight


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def _for_each_loss(grad: Tensor, x: Tensor, reduction: str) -> Tensor:
    """The cotangent of the losses before `_reduced`."""
    return broadcast(grad, x.shape) / x.size if reduction == "mean" else broadcast(grad, x.shape)


def _weighted_nll(coefficient: Tensor, nll: Tensor) -> Tensor:
    """coefficient · nll, a negative log-likelihood. 0 · ∞ is 0 here, so that a class of probability 0 is harmless."""
    if coefficient.dtype is bool_:
        return where(coefficient, nll, 0)
    return coefficient * where((coefficient != 0) | (abs(nll) < math.inf), nll, 0)


# Regression


def _regression(name: str, penalty: Callable[..., Tensor], derivative: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loss of x − y. The backward pass recomputes that, as in half precision it would take more memory to keep."""

    def forward(x: Tensor, y: Tensor, *, working: DType, reduction: str, **settings: float) -> list[Tensor]:
        return [_reduced(penalty(cast(x, working) - cast(y, working), **settings), reduction)]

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
        fitted(name, weight := _as_weight(name, "weight", weight, x), x.shape)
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
    return [_reduced(_scaled(where(is_sound, (p - 1) * of_no - p * of_yes, math.nan), weight), reduction)]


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
        None if each is None else _as_weight(name, option, each, logits)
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
    positive = _weighted_nll(_scaled(p, weight, pos_weight), logaddexp(-x, 0))
    return [_reduced(positive + _weighted_nll(_scaled(1 - p, weight), logaddexp(x, 0)), reduction)]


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
    return [_reduced(p * ratios, reduction)]


def _kl_backward(
    grad: Tensor, x: Tensor, target: Tensor, *, working: DType, is_log: bool, reduction: str
) -> list[Tensor]:
    each, (p, ratios) = _for_each_loss(grad, x, reduction), _probabilities_and_ratios(x, target, working, is_log)
    d_target = p * (ratios + 1) if is_log else where(p == 0, 0, ratios + 1)
    return [cast(-each * p, x.dtype), cast(each * d_target, target.dtype)]


_divergence = Fused(_kl_div, _kl_backward)


# Multi-class classification


@operation(compute="nothing")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """−weight[target] · input[target], where `input` holds the logarithms of probabilities.

    `target` holds class indices. The shapes, `weight`, `ignore_index` and the mean are those of `cross_entropy`.
    """
    if result_dtype([target]).is_float:
        raise DTypeError("nll_loss: the targets are floats, not class indices; convert them with astype")
    return _classification("nll_loss", _nll, input, target, weight, ignore_index, reduction, 0.0)


@operation(compute="nothing")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """−Σ weight · q · log softmax(input) over the C classes, with q = (1 − ε) · p + ε / C for `label_smoothing` ε.

    `input` holds logits, not probabilities: (classes,), (batch, classes) or (batch, classes, ...). `target` holds each
    class's probability p in that very shape, or class indices in that shape without the classes. `weight` is
    (classes,). An index equal to `ignore_index` has no loss, and the mean divides by the other indices' total weight.
    """
    if not 0 <= as_real("cross_entropy", label_smoothing) <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing={label_smoothing} is not allowed; use 0 to 1")
    return _classification(
        "cross_entropy", _categorical, input, target, weight, ignore_index, reduction, float(label_smoothing)
    )


def _classification(
    name: str,
    fused: Fused,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: Reduction,
    smoothing: float,
) -> Tensor:
    x = as_tensor(name, input)
    target = on_device_of(name, x, target, result_dtype([target]))
    if not x.dtype.is_float or target.dtype is bool_:
        raise DTypeError(
            f"{name}: expected float logits or log-probabilities with integer or float targets, not {x.dtype} with "
            f"{target.dtype}; convert them with astype"
        )
    axis, is_soft = min(x.ndim - 1, 1), target.dtype.is_float
    if axis < 0 or not x.shape[axis] or target.shape != (x.shape if is_soft else with_length(x.shape, axis)):
        raise ShapeError(
            f"{name}: an input of shape {x.shape} does not fit {target.dtype} targets of {target.shape}; with "
            "(batch, classes), pass integer classes (batch,), or to cross_entropy float probabilities (batch, classes)"
        )
    ignored = as_integer(name, "ignore_index", ignore_index)
    if is_soft and ignored >= 0:
        raise ArgumentError(f"{name}: probabilities have no index to ignore; leave out ignore_index={ignored}")
    if weight is not None and (weight := _as_weight(name, "weight", weight, x)).shape != (x.shape[axis],):
        raise ShapeError(f"{name}: the weight has shape {weight.shape}; pass one a class, ({x.shape[axis]},)")
    options = {"ignored": ignored, "reduction": as_reduction(name, reduction), "smoothing": smoothing}
    return fused(x, target, weight, working=stable_dtype(x, target).arithmetic, **options)[0]


class _Labels:
    """A classification's targets and options, as the coefficient of each log-probability in the loss.

    They are one-hot, smoothed and weighted. Comparing with each class, unlike a gather, fuses into one reduction.
    """

    def __init__(
        self,
        x: Tensor,
        target: Tensor,
        weight: Tensor | None,
        *,
        ignored: int,
        reduction: str,
        smoothing: float,
        working: DType,
    ) -> None:
        self.axis, self._shape = min(x.ndim - 1, 1), x.shape
        self._target, self._weight = target, weight
        self._ignored, self._reduction, self._smoothing, self._working = ignored, reduction, smoothing, working
        self.is_soft = target.dtype.is_float
        if self.is_soft:
            self._is_counted, coefficients = None, cast(target, working)
        else:
            classes = cast(self.across(target), int64)
            self._is_counted = classes != ignored
            coefficients = self._is_counted & (positions_along(x, self.axis) == classes)
        if smoothing:
            coefficients = self.counted((1 - smoothing) * cast(coefficients, working) + smoothing / x.shape[self.axis])
        self.coefficients = self._weighted(coefficients)

    def across(self, rows: Tensor) -> Tensor:
        """One value a row, repeated for each class."""
        return spread(rows, self._shape, (self.axis,))

    def counted(self, values: Tensor) -> Tensor:
        return values if self._is_counted is None else where(self._is_counted, values, 0)

    def loss(self, name: str, nlls: Tensor) -> list[Tensor]:
        """The loss, and what a mean of class indices divides by."""
        losses = _weighted_nll(self.coefficients, nlls).sum(self.axis)
        return self._reduced(losses, None if self.is_soft else self._classes_and_weights(name)[1])

    def picked_loss(self, name: str, log_probabilities: Tensor) -> list[Tensor]:
        """`loss` for class indices without smoothing, from one element of each row."""
        classes, weights = self._classes_and_weights(name)
        picked = gather(log_probabilities, reshape(classes, with_length(self._shape, self.axis, 1)), axis=self.axis)
        nlls = -cast(reshape(picked, classes.shape), self._working)
        return self._reduced(
            where(cast(self._target, int64) != self._ignored, _weighted_nll(weights, nlls), 0), weights
        )

    def _reduced(self, losses: Tensor, weights: Tensor | None) -> list[Tensor]:
        if self._reduction != "mean":
            return [losses if self._reduction == "none" else losses.sum()]
        if weights is None:
            return [losses.sum() / math.prod(with_length(self._shape, self.axis))]
        divisor = weights.sum()
        return [losses.sum() / divisor, divisor]

    def for_each_term(self, grad: Tensor, *divisor: Tensor) -> Tensor:
        """The cotangent of the terms that `loss` adds up."""
        if self._reduction == "none":
            return self.across(grad)
        each = broadcast(grad, self._shape)
        if self._reduction == "sum":
            return each
        return each / (divisor[0] if divisor else math.prod(with_length(self._shape, self.axis)))

    def of_whole_row(self, probabilities: Tensor) -> Tensor:
        """Each probability times the sum of its row's coefficients."""
        if self._weight is None and not self.is_soft:
            return probabilities
        return probabilities * self.across(total(self.coefficients, axes=(self.axis,)))

    def to_target(self, by_coefficient: Tensor) -> Tensor:
        return cast(self._weighted(by_coefficient) * (1 - self._smoothing), self._target.dtype)

    def _weighted(self, values: Tensor) -> Tensor:
        if self._weight is None:
            return values
        weights = broadcast(along(self._weight, self.axis, len(self._shape)), self._shape)
        return values * cast(weights, self._working)

    def _classes_and_weights(self, name: str) -> tuple[Tensor, Tensor]:
        """Each row's class and its weight. A target that is neither a class nor ignored raises an IndexError later."""
        labels = cast(self._target, int64)
        is_counted = labels != self._ignored
        classes = one_of(
            where(is_counted, labels, 0), count=self._shape[self.axis], things="classes", subject=f"{name}: the target"
        )
        if self._weight is None:
            return classes, cast(is_counted & (classes == labels), self._working)  # which fuses the range check
        return classes, where(is_counted, cast(take_checked(self._weight, classes, axis=0), self._working), 0)


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, **options: Any) -> list[Tensor]:
    labels = _Labels(x, target, weight, **options)
    if x.shape[labels.axis] > _MOST_CLASSES_COMPARED:
        return labels.picked_loss("nll_loss", x)
    return labels.loss("nll_loss", -cast(x, options["working"]))


def _nll_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *divisor: Tensor, **options: Any
) -> list[Tensor | None]:
    labels = _Labels(x, target, weight, **options)
    return [cast(_weighted_nll(labels.coefficients, -labels.for_each_term(grad, *divisor)), x.dtype), None, None]


def _cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None, **options: Any) -> list[Tensor]:
    """The log-sum-exp trick. The maximum and the log of the sum stay apart, as adding them would round the latter."""
    labels, working = _Labels(logits, target, weight, **options), options["working"]
    maximum = cast(largest(logits.detach(), axes=(labels.axis,)), working)
    log_sum = log(total(exp(cast(logits, working) - labels.across(maximum)), axes=(labels.axis,)))
    # Not the negation of logits − maximum above: the compiler would merge the two, and store the result.
    below_maximum = labels.across(maximum) - cast(logits, working)
    loss, *divisor = labels.loss("cross_entropy", labels.across(log_sum) + below_maximum)
    return [loss, maximum, log_sum, *divisor]


def _cross_entropy_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    maximum: Tensor,
    log_sum: Tensor,
    *divisor: Tensor,
    **options: Any,
) -> list[Tensor | None]:
    labels = _Labels(logits, target, weight, **options)
    log_probabilities = cast(logits, maximum.dtype) - labels.across(maximum) - labels.across(log_sum)
    each = labels.for_each_term(grad, *divisor)
    errors = labels.of_whole_row(exp(log_probabilities)) - cast(labels.coefficients, maximum.dtype)
    d_target = labels.to_target(-each * log_probabilities) if labels.is_soft else None
    return [cast(labels.counted(each * errors), logits.dtype), d_target, None]


_nll = Fused(_nll_loss, _nll_backward)
_categorical = Fused(_cross_entropy, _cross_entropy_backward)
