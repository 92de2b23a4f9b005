"""The host generator: from one seed, the numbers that PyTorch's CPU generator draws."""

import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portanet.errors import ArgumentError, DTypeError

Array: TypeAlias = NDArray[Any]

_STATE_WORDS = 624
_WIDE_RANGE = 2**28  # from here on, the remainder of a single word would be noticeably biased
_BLOCK = 16  # normals are made this many at a time
_CHUNK = 1024 * _BLOCK  # keeps the temporaries of a large draw in the processor's cache


class MersenneTwister:
    """MT19937, turned into numbers the way PyTorch does it. Only the low 32 bits of `seed` count.

    Every draw returns a new array of shape `(count,)`. One that raises leaves the stream where it was.
    """

    def __init__(self, seed: int) -> None:
        # `MT19937(seed)` would hash the seed; `RandomState` expands it the classic way, as PyTorch does.
        seeded = np.random.RandomState(operator.index(seed) % 2**32).get_state(legacy=False)["state"]
        self._bits = _bit_generator(seeded["key"], seeded["pos"])
        self._kept_sine: float | None = None

    def uniform(self, count: int, low: float, high: float, dtype: np.dtype[Any]) -> Array:
        """Floats in `[low, high)`: the bits of `torch.empty(count).uniform_(low, high)`."""
        real = _arithmetic("uniform", dtype)
        largest = float(np.nextafter(np.array(np.inf, dtype), np.array(0, dtype)))
        if not (-largest <= low <= high <= largest and high - low <= largest):
            raise ArgumentError(
                f"uniform: cannot draw {dtype} from [{low}, {high}); "
                f"give low <= high, with both and their distance at most {largest:g} in size"
            )
        start, stop = real(low), real(high)

        def draw(size: int) -> Array:
            values = _fused_multiply_add(self._unit(size, real), stop - start, start).astype(dtype)
            values[values == stop.astype(dtype)] = start  # rounding must not reach the open end
            return values

        return _fill(np.empty(count, dtype), draw)

    def normal(self, count: int, mean: float, std: float, dtype: np.dtype[Any]) -> Array:
        """Gaussian floats: `torch.empty(count).normal_(mean, std)`, up to the rounding of `log`, `sin` and `cos`."""
        real = _arithmetic("normal", dtype)
        if not std >= 0:
            raise ArgumentError(f"normal: std={std} is not allowed; give a standard deviation of 0 or more")

        def draw(size: int) -> Array:
            return np.asarray(self._normal_blocks(size, real) * real(std) + real(mean))

        with np.errstate(over="ignore"):  # a tail beyond the dtype's range is infinite, as in PyTorch
            if count < _BLOCK:
                return np.array([self._one_normal() * std + mean for _ in range(count)], real).astype(dtype)
            ragged = count % _BLOCK
            values = np.empty(count, dtype)
            _fill(values[: count - ragged], draw)
            if ragged:
                if dtype == real:  # PyTorch first fills the tail with uniforms, unless it is in half precision
                    self._unit(ragged, real)
                values[-_BLOCK:] = draw(_BLOCK)
        return values

    def integers(self, count: int, low: int, high: int) -> NDArray[np.int64]:
        """Integers in `[low, high)`: `torch.randint(low, high, (count,))`."""
        low, high = operator.index(low), operator.index(high)
        if not -(2**63) <= low < high <= 2**63 or high - low == 2**64:
            raise ArgumentError(f"randint: cannot draw from [{low}, {high}); give low < high, both within int64")
        span = high - low
        draws = self._double_words(count) if span >= _WIDE_RANGE else self._words(count)
        # An offset of 2**63 or more wraps around as int64, and adding `low` wraps it back.
        return (draws % np.uint64(span)).astype(np.int64) + np.int64(low)

    def permutation(self, n: int) -> NDArray[np.int64]:
        """`0` to `n - 1` in random order, by a Fisher–Yates shuffle: `torch.randperm(n)`."""
        if n < 0:
            raise ArgumentError(f"randperm: n={n} is negative; give the number of items to shuffle")
        if n >= 2**32:
            raise ArgumentError(f"randperm: n={n} is over the limit of 2³² − 1; shuffle fewer items at a time")
        partners = np.arange(n, dtype=np.uint32)
        partners[:-1] += self._words(max(n - 1, 0)).astype(np.uint32) % (n - partners[:-1])
        return _after_swaps(partners).astype(np.int64)

    def state(self) -> dict[str, Any]:
        """A snapshot for `restore`: `words` (uint32, `(624,)`), `position` (int) and `kept_sine` (float or None)."""
        twister = self._bits.state["state"]
        return {"words": twister["key"].copy(), "position": int(twister["pos"]), "kept_sine": self._kept_sine}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot that `state` took. A malformed one raises `ArgumentError` and changes nothing."""
        if fault := _fault_in(state):
            raise ArgumentError(f"set_rng_state: {fault}; pass what get_rng_state() returned")
        self._bits = _bit_generator(np.asarray(state["words"], np.uint32), int(state["position"]))
        self._kept_sine = state["kept_sine"]

    def _words(self, count: int) -> NDArray[np.uint64]:
        """The next 32-bit words of the stream."""
        return self._bits.random_raw(count)

    def _double_words(self, count: int) -> NDArray[np.uint64]:
        words = self._words(2 * count)
        return (words[0::2] << np.uint64(32)) | words[1::2]

    def _unit(self, count: int, real: type[np.floating[Any]]) -> Array:
        """Uniforms in `[0, 1)`, each from as many low bits of a draw as `real` holds."""
        draws, digits = (self._double_words(count), 53) if real is np.float64 else (self._words(count), 24)
        return np.asarray(draws & np.uint64(2**digits - 1), real) * math.ldexp(1, -digits)

    def _one_normal(self) -> float:
        """Box–Muller in double. It makes two normals, so the second waits for the next call."""
        if self._kept_sine is not None:
            sine, self._kept_sine = self._kept_sine, None
            return sine
        first, second = self._unit(2, np.float64).tolist()
        angle, radius = math.tau * first, math.sqrt(-2 * math.log1p(-second))
        self._kept_sine = radius * math.sin(angle)
        return radius * math.cos(angle)

    def _normal_blocks(self, count: int, real: type[np.floating[Any]]) -> Array:
        """Box–Muller on whole blocks, each of 8 radii and then 8 angles."""
        blocks = self._unit(count, real).reshape(-1, 2, _BLOCK // 2)
        radius, angle = np.sqrt(-2 * np.log(1 - blocks[:, 0])), math.tau * blocks[:, 1]
        blocks[:, 0], blocks[:, 1] = radius * np.cos(angle), radius * np.sin(angle)
        return blocks.reshape(-1)


def _bit_generator(words: NDArray[np.uint32], position: int) -> np.random.MT19937:
    bits = np.random.MT19937(0)
    bits.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": position}}
    return bits


def _fault_in(state: object) -> str | None:
    """What is wrong with a supposed snapshot, if anything."""
    if not isinstance(state, Mapping) or set(state) != {"words", "position", "kept_sine"}:
        return "the host generator's state must be a dict of 'words', 'position' and 'kept_sine'"
    words, position, sine = state["words"], state["position"], state["kept_sine"]
    if not (isinstance(words, np.ndarray) and words.shape == (_STATE_WORDS,) and words.dtype.kind in "iu"):
        return f"'words' must be an array of {_STATE_WORDS} integers"
    if words.min() < 0 or not 0 < int(words.max()) < 2**32:
        return "'words' must be unsigned 32-bit values, not all zero"
    if not (isinstance(position, int | np.integer) and 0 <= position <= _STATE_WORDS):
        return f"'position' is {position!r}, not an integer from 0 to {_STATE_WORDS}"
    if not (sine is None or (isinstance(sine, float) and math.isfinite(sine))):
        return f"'kept_sine' is {sine!r}, not a finite float or None"
    return None


def _arithmetic(op: str, dtype: np.dtype[Any]) -> type[np.floating[Any]]:
    """Half precision is drawn in `float32` and rounded."""
    if dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise DTypeError(f"{op}: cannot draw {dtype}; use float16, bfloat16, float32 or float64")
    return np.float64 if dtype.itemsize == 8 else np.float32


def _fill(values: Array, draw: Callable[[int], Array]) -> Array:
    for start in range(0, len(values), _CHUNK):
        values[start : start + _CHUNK] = draw(min(_CHUNK, len(values) - start))
    return values


def _fused_multiply_add(unit: Array, scale: np.floating[Any], offset: np.floating[Any]) -> Array:
    """`unit * scale + offset` with a single rounding, which NumPy lacks. `unit` holds draws from `[0, 1)`.

    This is Boldo and Melquiond's emulation: a sum rounded to odd remembers in its last bit that it was
    inexact, so rounding it again cannot mistake it for a tie.
    """
    factor, addend = float(scale), float(offset)
    if addend == 0:
        return unit * factor
    if unit.dtype == np.float32:  # the product of two float32s is exact in float64
        return _sum_rounded_to_odd(unit.astype(np.float64) * factor, addend).astype(np.float32)
    if not 2.0**-900 < factor < 2.0**900:  # the partial products below would underflow or overflow
        return np.array([float(Fraction(u) * Fraction(factor) + Fraction(addend)) for u in unit.tolist()])
    product, product_error = _exact_product(unit, factor)
    total, total_error = _exact_sum(product, addend)
    fused: Array = total + _sum_rounded_to_odd(total_error, product_error)
    return fused


def _sum_rounded_to_odd(a: Array, b: Array | float) -> Array:
    """`a + b` if float64 holds it, else whichever of its two neighbours has an odd last bit."""
    total, error = _exact_sum(a, b)
    move = (error != 0) & (total.view(np.int64) & 1 == 0)
    total[move] = np.nextafter(total[move], np.copysign(np.inf, error[move]))
    return total


def _exact_sum(a: Array, b: Array | float) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _exact_product(a: Array, b: float) -> tuple[Array, Array]:
    """The rounded product, and what the rounding lost (Dekker's TwoProduct)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(np.asarray(b))
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Array) -> tuple[Array, Array]:
    """Two floats of 26 bits that add up to `x`, so that their products are exact (Veltkamp's splitting)."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _after_swaps(partners: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """0, 1, ... after each place i in turn is swapped with `partners[i]` ≥ i, with no loop over the swaps.

    Swap i takes what the previous swap with the same partner left there, or else the partner's own number. What a swap
    leaves is what the last swap with place i left there, and so on back. All those chains are followed at once.
    """
    pairs = np.empty((len(partners), 2), "<u4")  # each is sorted as one number, whose high half is the partner
    left = np.arange(len(partners), dtype=np.uint32)
    pairs[:, 0], pairs[:, 1] = left, partners
    pairs.view("<u8").sort(axis=0)
    swap, partner = pairs.T
    left[partner] = swap  # of several, NumPy keeps the last
    unfinished = np.flatnonzero(partner[1:] == partner[:-1])
    taken = swap[unfinished]
    while unfinished.size:
        partner[1:][unfinished] = further = left.take(taken)
        has_moved = np.flatnonzero(further != taken)
        unfinished, taken = unfinished.take(has_moved), further.take(has_moved)
    left[swap] = partner
    return left
