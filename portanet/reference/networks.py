"""Activations, layers and losses."""

from typing import Any

import numpy as np

from portanet.reference import Array
from portanet.reference.linalg import matmul


def log_softmax(x: Array, dim: int = -1) -> Any:
    shifted = x - np.max(x, dim, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.sum(np.exp(shifted), dim, keepdims=True))


def softmax(x: Array, dim: int = -1) -> Any:
    return np.exp(log_softmax(x, dim))


def linear(x: Array, weight: Array, bias: Array | None = None) -> Any:
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T) + bias


def mse_loss(x: Array, target: Array, reduction: str = "mean") -> Any:
    return _reduced((x - target) ** 2, reduction)


def cross_entropy(logits: Array, target: Array, reduction: str = "mean") -> Any:
    classes = min(logits.ndim - 1, 1)
    surprise = -log_softmax(logits, classes)
    if target.dtype.kind == "f":
        return _reduced(np.sum(target * surprise, classes), reduction)
    return _reduced(np.take_along_axis(surprise, np.expand_dims(target, classes), classes).squeeze(classes), reduction)


def _reduced(losses: Array, reduction: str) -> Any:
    return {"none": losses, "sum": np.sum(losses), "mean": np.sum(losses) / np.float64(np.size(losses))}[reduction]
