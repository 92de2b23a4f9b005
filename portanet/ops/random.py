"""Random tensors.

By default they come from the host's stream, which is PyTorch's: one seed gives a model the same weights in both. With a
`generator`, they are computed on the device.
"""

import math
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.core import transfer
from portanet.core.dispatch import Op
from portanet.core.interpreter import Sample
from portanet.core.mersenne import MersenneTwister
from portanet.core.placement import DeviceLike, as_device
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.dtypes import DType, DTypeLike, as_dtype, float32, int64
from portanet.errors import ArgumentError, DTypeError, ShapeError
from portanet.ops import counters
from portanet.ops.counters import Generator
from portanet.ops.faults import check
from portanet.ops.logic import where
from portanet.ops.operands import as_integer, as_shape, as_tensor, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS, INTEGERS
from portanet.ops.powers import log, log1p
from portanet.ops.primitives import cast, part
from portanet.ops.scans import running_maximum, running_sum
from portanet.ops.sorting import argsort, count_before

_lock = threading.Lock()
_stream = MersenneTwister(secrets.randbits(32))
default_generator = Generator(secrets.randbits(64))


def manual_seed(seed: int) -> None:
    """Start both default streams, the host's and the device's, again from `seed`."""
    global _stream
    forbid("seeding", "call manual_seed before the function")
    _stream = MersenneTwister(as_integer("manual_seed", "the seed", seed))
    default_generator.manual_seed(seed)


def get_rng_state() -> dict[str, Any]:
    """The place of both default streams, as plain values that `pn.save` takes."""
    forbid("reading the random state", "call get_rng_state outside the function")
    with _lock:
        state = _stream.state()
    return {"host": state | {"words": state["words"].tolist()}, "device": default_generator.get_state()}


def set_rng_state(state: dict[str, Any]) -> None:
    """Go back to where `get_rng_state` was called."""
    forbid("setting the random state", "call set_rng_state before the function")
    try:
        host = state["host"] | {"words": np.asarray(state["host"]["words"])}
        generator = Generator(0)
        generator.set_state(state["device"])
    except (KeyError, TypeError, ValueError):
        raise ArgumentError("set_rng_state: this is not what get_rng_state returns") from None
    with _lock:
        _stream.restore(host)
    default_generator.set_state(generator.get_state())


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
            return numbers(_stream, math.prod(lengths))

    return transfer.draw(Sample(next_numbers, dtype, lengths, as_device(device)))


def host_permutation(n: int) -> NDArray[np.int64]:
    """What `randperm(n)` draws, without taking room on a device."""
    with _lock:
        return _stream.permutation(n)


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


def _key(name: str, generator: Generator, dtype: DType, device: DeviceLike | None) -> Tensor:
    if not isinstance(generator, Generator):
        raise DTypeError(f"{name}: generator must be a pn.Generator, not {type(generator).__name__}")
    as_device(device).require(dtype)
    return generator._next_key(as_device(device))


def _floats(
    name: str,
    on_host: Callable[..., Tensor],
    on_device: Op,
    shape: int | Sequence[int],
    dtype: DTypeLike | None,
    device: DeviceLike | None,
    generator: Generator | None,
) -> Tensor:
    lengths, chosen = as_shape(name, shape), as_dtype(dtype or float32)
    if generator is None:
        return on_host(name, 0.0, 1.0, lengths, chosen, device)
    require(name, chosen, FLOATS)
    return on_device(_key(name, generator, chosen, device), shape=lengths, dtype=chosen)


@operation()
def rand(
    shape: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Numbers drawn uniformly from [0, 1)."""
    return _floats("rand", uniform, counters.uniform, shape, dtype, device, generator).requires_grad_(requires_grad)


@operation()
def randn(
    shape: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Numbers drawn from the normal distribution with mean 0 and variance 1."""
    return _floats("randn", normal, counters.normal, shape, dtype, device, generator).requires_grad_(requires_grad)


@operation()
def randint(
    low: int,
    high: int,
    shape: int | Sequence[int],
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Integers drawn uniformly from `low` up to, but not including, `high`. By default `int64`."""
    low, high = as_integer("randint", "low", low), as_integer("randint", "high", high)
    lengths, chosen = as_shape("randint", shape), _integer_dtype("randint", dtype, low, high)
    if low >= high:
        raise ArgumentError(f"randint: there is no integer from {low} up to {high}; low must be less than high")
    if generator is None:
        return draw("randint", lambda stream, count: stream.integers(count, low, high), lengths, chosen, device)
    key = _key("randint", generator, chosen, device)
    return counters.integers(key, shape=lengths, low=low, high=high, dtype=chosen)


@operation()
def randperm(
    n: int, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, generator: Generator | None = None
) -> Tensor:
    """0, 1, ..., n − 1 in random order. By default `int64`."""
    (n,) = as_shape("randperm", as_integer("randperm", "n", n))
    chosen = _integer_dtype("randperm", dtype, 0, n)
    if generator is None:
        return draw("randperm", MersenneTwister.permutation, n, chosen, device)
    return cast(argsort(counters.bits(_key("randperm", generator, chosen, device), shape=(n,))), chosen)


@operation(compute="nothing")
def multinomial(
    x: Tensor, /, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """`int64` classes (..., num_samples), drawn on the device in proportion to the weights (..., classes).

    Weights are finite and not negative. A row needs a positive one, and without `replacement`, one for each sample.
    """
    x, count = as_tensor("multinomial", x).detach(), as_integer("multinomial", "num_samples", num_samples)
    require("multinomial", x.dtype, FLOATS)
    if not x.ndim or count < 1 or x.shape[-1] < (1 if replacement else count):
        raise ShapeError(
            f"multinomial: cannot draw {count} from weights of shape {x.shape}; draw at least one, and without "
            "replacement no more than there are classes"
        )
    key = _key("multinomial", default_generator if generator is None else generator, x.dtype, x.device)
    return _multinomial(x, key, count=count, replacement=bool(replacement))


@Op
def _multinomial(x: Tensor, key: Tensor, *, count: int, replacement: bool) -> Tensor:
    weights, last = cast(x, x.dtype.arithmetic), x.ndim - 1
    positives = (weights > 0).sum(-1)
    check(
        (positives >= (1 if replacement else count)) & (weights.min(-1) >= 0) & (weights.max(-1) < math.inf),
        positives,
        message="multinomial: a row of weights holds a negative, infinite or NaN one, or too few positive ones ({})",
        error=ArgumentError,
    )
    if not replacement:  # the Gumbel top-k trick: sort by Exp(1) / weight, in log space
        uniforms = counters.uniform(key, shape=x.shape, dtype=weights.dtype)
        times = where(weights > 0, log(-log1p(-uniforms)) - log(weights), math.inf)
        return part(argsort(times), last, slice(count))
    # Inverse-CDF sampling. Rounding could make the CDF rise at a zero weight, which a running maximum prevents.
    totals = running_sum(weights / weights.max(-1, keepdims=True), axis=last)
    totals = running_maximum(where(weights > 0, totals, 0), axis=last)
    uniforms = counters.uniform(key, shape=(*x.shape[:-1], count), dtype=weights.dtype)
    return count_before(totals, (1 - uniforms) * totals[..., -1:], with_equals=False)


def _integer_dtype(name: str, dtype: DTypeLike | None, low: int, high: int) -> DType:
    chosen = as_dtype(dtype or int64)
    require(name, chosen, INTEGERS)
    limits = chosen.limits
    if low < limits.min or high - 1 > limits.max:
        raise ArgumentError(f"{name}: the integers from {low} up to {high} do not fit in {chosen}; use a wider dtype")
    return chosen
