"""Fills a tensor, as PyTorch's functions of the same names do and from the same random stream. Each returns it."""

import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from portanet.core.autodiff import no_grad
from portanet.core.foreign import refuse_pytorch
from portanet.core.mersenne import Array, MersenneTwister
from portanet.core.placement import DeviceLike
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.dtypes import DType
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import Shape
from portanet.ops import random
from portanet.ops.creation import zeros
from portanet.ops.indexing import set_item
from portanet.ops.operands import require
from portanet.ops.pointwise import FLOATS
from portanet.ops.views import broadcast_to

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

T = TypeVar("T", bound=Tensor)
Fan: TypeAlias = Literal["fan_in", "fan_out"]

_LEAST_ACCEPTED = 0.3  # if a smaller share of the normal lies within the bounds, PyTorch proposes uniform numbers
_GAINS = {
    "linear": 1.0,
    "conv1d": 1.0,
    "conv2d": 1.0,
    "conv3d": 1.0,
    "conv_transpose1d": 1.0,
    "conv_transpose2d": 1.0,
    "conv_transpose3d": 1.0,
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
    return _draw(tensor, partial(random.uniform, "uniform_", a, b))


def normal_(tensor: T, mean: float = 0.0, std: float = 1.0) -> T:
    return _draw(tensor, partial(random.normal, "normal_", mean, std))


def trunc_normal_(tensor: T, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> T:
    """Normal, but only in [a, b]. The bounds are values, not numbers of standard deviations."""
    refuse_pytorch("nn.init", tensor)
    require("trunc_normal_", tensor.dtype, FLOATS)
    if not (std > 0 and a <= b and math.isfinite(mean)):
        raise ArgumentError(
            f"trunc_normal_: cannot draw from [{a}, {b}] with mean={mean} and std={std}; "
            "give a <= b, a finite mean and a positive std"
        )
    numbers = partial(_truncated_normals, mean=mean, std=std, low=a, high=b, dtype=tensor.dtype.numpy)
    return _draw(tensor, partial(random.draw, "trunc_normal_", numbers))


def _truncated_normals(
    stream: MersenneTwister, count: int, *, mean: float, std: float, low: float, high: float, dtype: np.dtype[Any]
) -> Array:
    """Rejection sampling. Every round draws for all elements, filled or not, to use the stream as PyTorch does."""

    def propose_normal() -> tuple[Array, Array]:
        proposed = stream.normal(count, mean, std, dtype)
        return proposed, (proposed >= dtype.type(low)) & (proposed <= dtype.type(high))

    def propose_uniform() -> tuple[Array, Array]:
        proposed, chances = stream.uniform(count, low, high, dtype), stream.uniform(count, 0, 1, dtype)
        nearest = min(max(mean, low), high)
        excess = (proposed.astype(np.float64) - mean) ** 2 - (nearest - mean) ** 2
        return proposed, chances <= np.exp(-excess / (2 * std**2))

    normal = NormalDist(mean, std)
    propose = propose_normal if normal.cdf(high) - normal.cdf(low) > _LEAST_ACCEPTED else propose_uniform
    values, is_filled = propose()
    while not is_filled.all():
        proposed, is_accepted = propose()
        values, is_filled = np.where(is_filled, values, proposed), is_filled | is_accepted
    return values


def xavier_uniform_(tensor: T, gain: float = 1.0) -> T:
    """Glorot initialization: uniform in ±gain·√(6 / (fan_in + fan_out)), for a weight of shape (out, in, ...)."""
    bound = math.sqrt(3.0) * _xavier_std("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: T, gain: float = 1.0) -> T:
    """Glorot initialization: normal with std = gain·√(2 / (fan_in + fan_out)), for a weight of shape (out, in, ...)."""
    return normal_(tensor, 0.0, _xavier_std("xavier_normal_", tensor, gain))


def kaiming_uniform_(tensor: T, a: float = 0, mode: Fan = "fan_in", nonlinearity: str = "leaky_relu") -> T:
    """He initialization: uniform in ±gain·√(3 / fan), for a weight of shape (out, in, ...)."""
    bound = math.sqrt(3.0) * _kaiming_std("kaiming_uniform_", tensor, mode, calculate_gain(nonlinearity, a))
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: T, a: float = 0, mode: Fan = "fan_in", nonlinearity: str = "leaky_relu") -> T:
    """He initialization: normal with std = gain / √fan, for a weight of shape (out, in, ...)."""
    return normal_(tensor, 0.0, _kaiming_std("kaiming_normal_", tensor, mode, calculate_gain(nonlinearity, a)))


def orthogonal_(tensor: T, gain: float = 1) -> T:
    """`gain` times a random matrix whose rows, or else columns, are orthonormal. Axes after the first count as one."""
    refuse_pytorch("nn.init", tensor)
    require("orthogonal_", tensor.dtype, FLOATS)
    if tensor.ndim < 2:
        raise ShapeError(
            f"orthogonal_: the shape {tensor.shape} has no rows and columns; a weight has two axes or more"
        )
    numbers = partial(_orthogonal, rows=len(tensor), gain=gain, dtype=tensor.dtype)
    return _draw(tensor, partial(random.draw, "orthogonal_", numbers)) if tensor.size else tensor


def _orthogonal(stream: MersenneTwister, count: int, *, rows: int, gain: float, dtype: DType) -> Array:
    """The Q of a Gaussian matrix's QR. With the signs that make R's diagonal positive, it is uniformly distributed."""
    gaussian = stream.normal(count, 0, 1, dtype.arithmetic.numpy).reshape(rows, -1)
    is_wide = rows < gaussian.shape[1]
    q, r = np.linalg.qr(gaussian.T if is_wide else gaussian)
    q *= np.copysign(gain, gain * np.diagonal(r))
    return np.asarray(q.T if is_wide else q).astype(dtype.numpy).ravel()


def _fans(name: str, tensor: Tensor) -> dict[str, int]:
    """fan_in and fan_out: how many inputs reach one output, and the reverse. For an empty weight both are 1."""
    if tensor.ndim < 2:
        raise ShapeError(f"{name}: the shape {tensor.shape} has no fan; a weight has two axes or more")
    outputs, inputs, *window = tensor.shape
    return {"fan_in": inputs * math.prod(window) or 1, "fan_out": outputs * math.prod(window) or 1}


def _xavier_std(name: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2.0 / sum(_fans(name, tensor).values()))


def _kaiming_std(name: str, tensor: Tensor, mode: Fan, gain: float) -> float:
    fans = _fans(name, tensor)
    if mode not in fans:
        raise ArgumentError(f"{name}: {mode!r} is not a mode; use 'fan_in' or 'fan_out'")
    return gain / math.sqrt(fans[mode])


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's variance through `nonlinearity`. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2.0 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ArgumentError(f"calculate_gain: {nonlinearity!r} is unknown; use leaky_relu, {', '.join(_GAINS)}")
    return _GAINS[nonlinearity]


def blank(shape: Shape, dtype: DType, device: DeviceLike | None) -> Tensor:
    """Zeros for a new matrix. Under `skip_init` they take no memory until written, since loading may replace them."""
    if scope.draws_weights:
        return zeros(shape, dtype=dtype, device=device)
    return broadcast_to(zeros((), dtype=dtype, device=device), shape)


def _draw(tensor: T, numbers: Callable[..., Tensor]) -> T:
    refuse_pytorch("nn.init", tensor)
    return _fill(tensor, numbers(tensor.shape, tensor.dtype, tensor.device)) if scope.draws_weights else tensor


def _fill(tensor: T, value: Tensor | float) -> T:
    refuse_pytorch("nn.init", tensor)
    with no_grad():
        set_item(tensor, ..., value, may_skip=False)  # it is not an update, which a pending fault would skip
    return tensor
