"""Activations, and layers that select or resample."""

import math
from typing import Any

import numpy as np

from portanet.reference import Array
from portanet.reference.images import cubic_matrix
from portanet.reference.linalg import matmul

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def sigmoid(x: Array) -> Any:
    return np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def _gated(x: Array, gate: Array) -> Any:
    return np.where(x == -np.inf, 0.0, x * gate)


def silu(x: Array) -> Any:
    return _gated(x, sigmoid(x))


def gelu(x: Array) -> Any:
    return _gated(x, _erfc(-x / math.sqrt(2)) / 2)


def tanh_gelu(x: Array) -> Any:
    return _gated(x, (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Any:
    return np.where(x > 0, x, negative_slope * x)


def elu(x: Array, alpha: float = 1) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Any:
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def swiglu(x: Array, dim: int = -1) -> Any:
    gates, values = np.split(x, 2, dim)
    return silu(gates) * values


def log_softmax(x: Array, dim: int = -1) -> Any:
    shifted = x - np.max(x, dim, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.sum(np.exp(shifted), dim, keepdims=True))


def softmax(x: Array, dim: int = -1) -> Any:
    return np.exp(log_softmax(x, dim))


def linear(x: Array, weight: Array, bias: Array | None = None) -> Any:
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T) + bias


def embedding(indices: Array, weight: Array, padding_idx: int | None = None) -> Any:
    return weight[indices]


def interpolate(
    x: Array, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Any:
    """A `scale_factor` makes whole lengths here. The tests against PyTorch have the others."""
    old = np.array(x.shape[2:])
    lengths = np.broadcast_to(size, old.shape) if scale_factor is None else (old * scale_factor).astype(int)
    for axis, (before, after) in enumerate(zip(old, lengths, strict=True), 2):
        if mode.startswith("nearest"):
            centres = np.arange(after, dtype=np.float32) + np.float32(0.5 * (mode == "nearest-exact"))
            x = np.take(x, (centres * np.float32(before / after)).astype(int), axis, mode="clip")
            continue
        places = np.linspace(0, before - 1, after) if align_corners else (np.arange(after) + 0.5) * before / after - 0.5
        tents = np.maximum(1 - np.abs(np.clip(places, 0, before - 1)[:, None] - np.arange(before)), 0)
        weights = cubic_matrix(places, before) if mode == "bicubic" else tents
        x = np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)
    return x
