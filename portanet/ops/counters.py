"""A counter-based PRNG, like JAX's: each number is Threefry of a key and its position. Every engine gives the same."""

import hashlib
import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.core.dispatch import Op
from portanet.core.interpreter import Sample
from portanet.core.tensor import Tensor
from portanet.core.trace import forbid
from portanet.core.transfer import draw
from portanet.dtypes import DType, float64, int64, uint32, uint64
from portanet.engines.device import Device
from portanet.errors import ArgumentError
from portanet.layout import Shape
from portanet.ops.bits import shifted_left, shifted_right
from portanet.ops.operands import as_integer
from portanet.ops.powers import log, sqrt
from portanet.ops.primitives import cast, positions, reshape
from portanet.ops.trigonometry import cos

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_SIGNIFICANT_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


class Generator:
    """A random stream of its own, for the `generator=` of any draw. It is not tied to a device."""

    _rank = 0  # in a job, ranks draw different numbers from one state, so that one checkpoint serves them all

    def __init__(self, seed: int) -> None:
        self._lock = threading.Lock()
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> None:
        """Start again from `seed`."""
        self.set_state({"seed": as_integer("Generator", "the seed", seed), "draws": 0})

    def get_state(self) -> dict[str, int]:
        """The stream's place, as plain values that `pn.save` takes."""
        forbid("reading a generator's state", "call get_state outside the function")
        return {"seed": self._seed, "draws": self._draws}

    def set_state(self, state: dict[str, int]) -> None:
        forbid("creating or seeding a generator", "do it before the function")
        match state:
            case {"seed": int(seed), "draws": int(draws)}:
                self._seed, self._draws = seed, draws
            case _:
                raise ArgumentError("set_state: this is not what a generator's get_state returns")

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._seed,), self.get_state()

    __setstate__ = set_state

    def _next_key(self, device: Device) -> Tensor:
        """Two words that no other draw gets. Under jit, each call takes the next."""

        def advance() -> NDArray[Any]:
            with self._lock:
                self._draws += 1
                place = f"{self._seed} {self._draws}" + (f" {self._rank}" if self._rank else "")
                return np.frombuffer(hashlib.sha256(place.encode()).digest()[:8], "<u4")

        return draw(Sample(advance, uint32, (2,), device))


def threefry(key: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The Threefry-2×32 cipher with 20 rounds (Salmon et al., 2011), which needs only additions, rotations and xor."""
    keys = [key[0], key[1]]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    first, second = first + keys[0], second + keys[1]
    for injection in range(1, 6):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            first = first + second
            second = (shifted_left(second, bits) | shifted_right(second, 32 - bits)) ^ first
        first, second = first + keys[injection % 3], second + keys[(injection + 1) % 3] + injection
    return first, second


def _words(key: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    places = reshape(positions(math.prod(shape), key.device), shape)
    return threefry(key, cast(places, uint32), cast(shifted_right(places, 32), uint32))


@Op
def bits(key: Tensor, *, shape: Shape) -> Tensor:
    high, low = _words(key, shape)
    return shifted_left(cast(high, uint64), 32) | cast(low, uint64)


def _fraction(words: Tensor, dtype: DType) -> Tensor:
    """In [0, 1), from as many leading bits as `dtype` holds exactly."""
    width = 8 * words.dtype.itemsize
    kept = min(_SIGNIFICANT_BITS[dtype.name], width)
    return cast(shifted_right(words, width - kept), dtype.arithmetic) * 2.0**-kept


@Op
def uniform(key: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    return cast(_fraction(bits(key, shape=shape) if dtype is float64 else _words(key, shape)[0], dtype), dtype)


@Op
def normal(key: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    """The Box–Muller transform."""
    for_radius, for_angle = (_fraction(words, dtype.arithmetic) for words in _words(key, shape))
    return cast(sqrt(-2 * log(1 - for_radius)) * cos(2 * math.pi * for_angle), dtype)


@Op
def integers(key: Tensor, *, shape: Shape, low: int, high: int, dtype: DType) -> Tensor:
    drawn = bits(key, shape=shape)
    return cast(cast((drawn % (high - low) if high - low < 2**64 else drawn) + low % 2**64, int64), dtype)
