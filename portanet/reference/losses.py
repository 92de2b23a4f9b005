"""Losses."""

from typing import Any

import numpy as np

from portanet.reference import Array
from portanet.reference.networks import log_softmax


def mse_loss(x: Array, target: Array, reduction: str = "mean") -> Any:
    return _reduced((x - target) ** 2, reduction)


def l1_loss(x: Array, target: Array, reduction: str = "mean") -> Any:
    return _reduced(np.abs(x - target), reduction)


def huber_loss(x: Array, target: Array, reduction: str = "mean", delta: float = 1) -> Any:
    error = np.abs(x - target)
    return _reduced(np.where(error <= delta, error**2 / 2, delta * (error - delta / 2)), reduction)


def smooth_l1_loss(x: Array, target: Array, reduction: str = "mean", beta: float = 1) -> Any:
    error = np.abs(x - target)
    return _reduced(np.where(error < beta, error**2 / np.float64(2 * beta), error - beta / 2), reduction)


def kl_div(x: Array, target: Array, reduction: str = "mean", log_target: bool = False) -> Any:
    losses = np.exp(target) * (target - x) if log_target else np.where(target == 0, 0, target * (np.log(target) - x))
    return _reduced(losses, "mean", (*x.shape, 1)[0]) if reduction == "batchmean" else _reduced(losses, reduction)


def binary_cross_entropy(x: Array, target: Array, weight: Any = 1, reduction: str = "mean") -> Any:
    likelihoods = target * np.maximum(np.log(x), -100) + (1 - target) * np.maximum(np.log1p(-x), -100)
    return _reduced(-np.asarray(weight, np.float64) * likelihoods, reduction)


def binary_cross_entropy_with_logits(
    x: Array, target: Array, weight: Any = 1, reduction: str = "mean", pos_weight: Any = 1
) -> Any:
    weight, pos_weight = np.asarray(weight, np.float64), np.asarray(pos_weight, np.float64)
    return _reduced(weight * (pos_weight * target * np.logaddexp(0, -x) + (1 - target) * np.logaddexp(0, x)), reduction)


def nll_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
) -> Any:
    surprise = -np.moveaxis(x, min(x.ndim - 1, 1), -1)
    weight = np.ones(surprise.shape[-1]) if weight is None else weight.astype(np.float64)
    if target.dtype.kind == "f":
        smoothed = (1 - label_smoothing) * np.moveaxis(target, min(x.ndim - 1, 1), -1) + label_smoothing / weight.size
        return _reduced(np.sum(weight * smoothed * surprise, -1), reduction)
    counts = target.astype(np.int64) != ignore_index
    classes = np.where(counts, target, 0)
    losses = weight[classes] * np.take_along_axis(surprise, classes[..., None], -1)[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * np.mean(weight * surprise, -1)
    return _reduced(np.where(counts, losses, 0), reduction, np.sum(weight[classes] * counts))


def cross_entropy(logits: Array, target: Array, **options: Any) -> Any:
    return nll_loss(log_softmax(logits, min(logits.ndim - 1, 1)), target, **options)


def _reduced(losses: Array, reduction: str, divisor: float | None = None) -> Any:
    mean = np.sum(losses) / np.float64(np.size(losses) if divisor is None else divisor)
    return {"none": losses, "sum": np.sum(losses), "mean": mean}[reduction]
