"""Losses over several classes. They have the slot and the reductions of those in `losses`."""

import math
from typing import Any

from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, bool_, int64
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.layout import with_length
from portanet.nn.functional.losses import Reduction, as_loss_weight, as_reduction, weighted_nll
from portanet.ops.casting import stable_dtype
from portanet.ops.gathering import gather, one_of, take_checked
from portanet.ops.logic import where
from portanet.ops.operands import as_integer, as_real, as_tensor, on_device_of, result_dtype
from portanet.ops.operation import operation
from portanet.ops.powers import exp, log
from portanet.ops.primitives import along, broadcast, cast, positions_along, reshape, spread, total
from portanet.ops.reductions import largest

__all__ = ["cross_entropy", "nll_loss"]

_MOST_CLASSES_COMPARED, _MOST_ELEMENTS_COMPARED = 64, 1 << 18  # in nll_loss: with more, a gather repays its launches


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
    if weight is not None and (weight := as_loss_weight(name, "weight", weight, x)).shape != (x.shape[axis],):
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
        losses = weighted_nll(self.coefficients, nlls).sum(self.axis)
        return self.reduce_losses(losses, None if self.is_soft else self._classes_and_weights(name)[1])

    def picked_loss(self, name: str, log_probabilities: Tensor) -> list[Tensor]:
        """`loss` for class indices without smoothing, from one element of each row."""
        classes, weights = self._classes_and_weights(name)
        picked = gather(log_probabilities, reshape(classes, with_length(self._shape, self.axis, 1)), axis=self.axis)
        nlls = -cast(reshape(picked, classes.shape), self._working)
        return self.reduce_losses(
            where(cast(self._target, int64) != self._ignored, weighted_nll(weights, nlls), 0), weights
        )

    def reduce_losses(self, losses: Tensor, weights: Tensor | None) -> list[Tensor]:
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
    if x.shape[labels.axis] > _MOST_CLASSES_COMPARED or x.size > _MOST_ELEMENTS_COMPARED:
        return labels.picked_loss("nll_loss", x)
    return labels.loss("nll_loss", -cast(x, options["working"]))


def _nll_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *divisor: Tensor, **options: Any
) -> list[Tensor | None]:
    labels = _Labels(x, target, weight, **options)
    return [cast(weighted_nll(labels.coefficients, -labels.for_each_term(grad, *divisor)), x.dtype), None, None]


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
