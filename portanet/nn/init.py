"""Fills a tensor, as PyTorch's functions of the same names do and from the same random stream. Each returns it."""

import math
from typing import Literal, TypeVar

from portanet.core.autodiff import no_grad
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, ShapeError
from portanet.ops import random
from portanet.ops.indexing import set_item

__all__ = ["calculate_gain", "constant_", "kaiming_uniform_", "normal_", "ones_", "uniform_", "zeros_"]

T = TypeVar("T", bound=Tensor)

_GAINS = {
    "linear": 1.0,
    "conv1d": 1.0,
    "conv2d": 1.0,
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 0.75,
}


def constant_(tensor: T, val: float) -> T:
    return _fill(tensor, val)


def zeros_(tensor: T) -> T:
    return _fill(tensor, 0)


def ones_(tensor: T) -> T:
    return _fill(tensor, 1)


def uniform_(tensor: T, a: float = 0.0, b: float = 1.0) -> T:
    """Uniform in [a, b)."""
    return _fill(tensor, random.uniform("uniform_", a, b, tensor.shape, tensor.dtype, tensor.device))


def normal_(tensor: T, mean: float = 0.0, std: float = 1.0) -> T:
    return _fill(tensor, random.normal("normal_", mean, std, tensor.shape, tensor.dtype, tensor.device))


def kaiming_uniform_(
    tensor: T, a: float = 0, mode: Literal["fan_in", "fan_out"] = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    """Uniform in ±gain·√(3 / fan), for a weight of shape (out, in, ...)."""
    if tensor.ndim < 2:
        raise ShapeError(f"kaiming_uniform_: the shape {tensor.shape} has no fan; a weight has two axes or more")
    if mode not in ("fan_in", "fan_out"):
        raise ArgumentError(f"kaiming_uniform_: {mode!r} is not a mode; use 'fan_in' or 'fan_out'")
    if tensor.size == 0:
        return tensor
    fan = tensor.shape[mode == "fan_in"] * math.prod(tensor.shape[2:])
    bound = math.sqrt(3.0) * (calculate_gain(nonlinearity, a) / math.sqrt(fan))
    return uniform_(tensor, -bound, bound)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's variance through `nonlinearity`. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2.0 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ArgumentError(f"calculate_gain: {nonlinearity!r} is unknown; use leaky_relu, {', '.join(_GAINS)}")
    return _GAINS[nonlinearity]


def _fill(tensor: T, value: Tensor | float) -> T:
    with no_grad():
        set_item(tensor, ..., value, may_skip=False)  # it is not an update, which a pending fault would skip
    return tensor
