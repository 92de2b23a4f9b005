"""Random tensors from the host's stream, which is PyTorch's: one seed gives a model the same weights in both."""

import secrets
import threading
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.core.mersenne import MersenneTwister
from portanet.core.placement import DeviceLike, as_device
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.transfer import host_call
from portanet.dtypes import DType, DTypeLike, as_dtype, float32, int64
from portanet.errors import ArgumentError
from portanet.ops.creation import with_gradient
from portanet.ops.operands import as_integer, as_shape, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS, INTEGERS

_lock = threading.Lock()
_stream = MersenneTwister(secrets.randbits(32))


def manual_seed(seed: int) -> None:
    """Start the random stream again from `seed`."""
    global _stream
    forbid("seeding", "call manual_seed before the function")
    _stream = MersenneTwister(as_integer("manual_seed", "the seed", seed))


def get_rng_state() -> dict[str, Any]:
    """The random stream's place, as plain values that `pn.save` takes."""
    forbid("reading the random state", "call get_rng_state outside the function")
    with _lock:
        state = _stream.state()
    return {"host": state | {"words": state["words"].tolist()}}


def set_rng_state(state: dict[str, Any]) -> None:
    """Go back to where `get_rng_state` was called."""
    forbid("setting the random state", "call set_rng_state before the function")
    try:
        host = state["host"] | {"words": np.asarray(state["host"]["words"])}
    except (KeyError, TypeError, ValueError):
        raise ArgumentError("set_rng_state: this is not what get_rng_state returns") from None
    with _lock:
        _stream.restore(host)


def draw(
    name: str,
    numbers: Callable[[MersenneTwister, int], NDArray[Any]],
    shape: int | Sequence[int],
    dtype: DType,
    device: DeviceLike | None,
) -> Tensor:
    """A tensor of `numbers(stream, count)`. Under jit, each call draws anew."""
    lengths = as_shape(name, shape)

    def next_numbers() -> NDArray[Any]:
        with _lock:
            return numbers(_stream, prod(lengths))

    return host_call(next_numbers, dtype, lengths, as_device(device))


def uniform(
    name: str, low: float, high: float, shape: int | Sequence[int], dtype: DType, device: DeviceLike | None
) -> Tensor:
    require(name, dtype, FLOATS)
    return draw(name, lambda stream, count: stream.uniform(count, low, high, dtype.numpy), shape, dtype, device)


def normal(
    name: str, mean: float, std: float, shape: int | Sequence[int], dtype: DType, device: DeviceLike | None
) -> Tensor:
    require(name, dtype, FLOATS)
    return draw(name, lambda stream, count: stream.normal(count, mean, std, dtype.numpy), shape, dtype, device)


@operation()
def rand(
    shape: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Numbers drawn uniformly from [0, 1)."""
    return with_gradient(uniform("rand", 0.0, 1.0, shape, as_dtype(dtype or float32), device), requires_grad)


@operation()
def randn(
    shape: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Numbers drawn from the normal distribution with mean 0 and variance 1."""
    return with_gradient(normal("randn", 0.0, 1.0, shape, as_dtype(dtype or float32), device), requires_grad)


@operation()
def randint(
    low: int, high: int, shape: int | Sequence[int], *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """Integers drawn uniformly from `low` up to, but not including, `high`. By default `int64`."""
    low, high = as_integer("randint", "low", low), as_integer("randint", "high", high)
    chosen = _integer_dtype("randint", dtype, low, high)
    if low >= high:
        raise ArgumentError(f"randint: there is no integer from {low} up to {high}; low must be less than high")
    return draw("randint", lambda stream, count: stream.integers(count, low, high), shape, chosen, device)


@operation()
def randperm(n: int, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """0, 1, ..., n − 1 in random order. By default `int64`."""
    n = as_integer("randperm", "n", n)
    return draw("randperm", MersenneTwister.permutation, n, _integer_dtype("randperm", dtype, 0, n), device)


def _integer_dtype(name: str, dtype: DTypeLike | None, low: int, high: int) -> DType:
    chosen = as_dtype(dtype or int64)
    require(name, chosen, INTEGERS)
    limits = np.iinfo(chosen.numpy)
    if low < limits.min or high - 1 > limits.max:
        raise ArgumentError(f"{name}: the integers from {low} up to {high} do not fit in {chosen}; use a wider dtype")
    return chosen
