"""The values that fill an input."""

from dataclasses import dataclass
from math import ceil, floor, inf, nan, pi, prod
from typing import Any, Literal

import ml_dtypes
import numpy as np

from portanet.conformance.layouts import Array
from portanet.dtypes import DType

# Simplest first, which is the way that a failure shrinks. Whole numbers tie often, and add up exactly.
FLAVOURS = ("whole", "edges", "noise")

_GRID = 64


@dataclass(frozen=True)
class Domain:
    """Ordinary values lie from `low` to `high`, where the op is also differentiable but for isolated kinks."""

    low: float = -4
    high: float = 4
    either_sign: bool = False
    beyond: Literal["anything", "special", "nothing"] = "anything"
    """What else may appear: any value of the dtype; only NaN, infinities and zeros; or nothing."""
    wraps: bool = False
    """Whether integers span their dtype even so."""


ANY = Domain()
POSITIVE = Domain(0.25, 4)
NONZERO = Domain(0.5, 4, either_sign=True)
UNIT = Domain(-0.9, 0.9)
MODERATE = Domain(beyond="special")
FINITE = Domain(beyond="nothing")
# Whether a sum of huge floats overflows depends on the order of its terms, which is the engine's to choose.
TERMS = Domain(beyond="special", wraps=True)
FACTORS = Domain(0.7, 1.3, either_sign=True, beyond="special", wraps=True)


def float_info(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def edges(dtype: DType) -> Array:
    """The values at which implementations go wrong."""
    if dtype.is_float:
        info = float_info(dtype)
        limits = [float(info.max), float(info.tiny), float(info.eps), 1 + float(info.eps), 1 - float(info.epsneg)]
        sizes = [0, 0.5, 1, 1.5, 2, 2.5, 3, pi / 2, 9, 20, 89, 200, 710, 2**24, 2**31, 2**63, inf, *limits]
        return rounded(np.array([*sizes, *(-float(size) for size in sizes), nan]), dtype)
    if not dtype.is_integer:
        return np.array([False, True])
    low, high, width = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max, 8 * dtype.itemsize
    sizes = [0, 1, 2, 3, 5, 9, width - 1, width, width + 1, high // 2, high // 2 + 1, high - 1, high, high + 1]
    return np.array(sorted({n for size in sizes for n in (size, -size) if low <= n <= high}), dtype.numpy)


def rounded(values: Array, dtype: DType) -> Array:
    """Half precision is reached through `float32`, in which it is computed."""
    if np.asarray(values).dtype == dtype.numpy:
        return np.asarray(values)
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype.arithmetic.numpy).astype(dtype.numpy)


def sample(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...], domain: Domain, flavour: str) -> Array:
    size = prod(shape)
    if dtype.is_float:
        values = _floats(rng, dtype, size, domain, flavour)
    elif dtype.is_integer:
        values = _integers(rng, dtype, size, domain, flavour)
    else:
        values = rng.random(size) < (0.5 if flavour == "whole" else rng.choice([0.03, 0.5, 0.97]))
    return values.reshape(shape)


def smooth_sample(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...], domain: Domain, turn: int) -> Array:
    """Points of a grid that keeps clear of round numbers, and of the grids of the other `turn`s: no kinks, no ties."""
    grid = np.arange(ceil(domain.low * _GRID), floor(domain.high * _GRID))
    points = (rng.choice(grid, prod(shape), replace=prod(shape) > grid.size) + (1 + turn % 7) / 8) / _GRID
    return rounded(points * _signs(rng, points.size, domain), dtype).reshape(shape)


def _signs(rng: np.random.Generator, size: int, domain: Domain) -> Array:
    return rng.choice([-1, 1] if domain.either_sign else [1], size)


def _whole_numbers(rng: np.random.Generator, size: int, domain: Domain) -> Array:
    return rng.integers(ceil(domain.low), floor(domain.high), size, endpoint=True) * _signs(rng, size, domain)


def _floats(rng: np.random.Generator, dtype: DType, size: int, domain: Domain, flavour: str) -> Array:
    if flavour == "whole":
        return rounded(_whole_numbers(rng, size, domain), dtype)
    values = rounded(rng.uniform(domain.low, domain.high, size) * _signs(rng, size, domain), dtype)
    if domain.beyond == "anything":
        reach = rng.choice([8, float_info(dtype).maxexp - 3])
        scattered = rounded(rng.choice([-1, 1], size) * 2 ** rng.uniform(-reach, reach, size), dtype)
        return _mixed(rng, values, edges(dtype) if flavour == "edges" else scattered, 0.5)
    if domain.beyond == "special" and flavour == "edges":  # so few that some results stay finite
        return _mixed(rng, values, rounded(np.array([nan, inf, -inf, 0.0, -0.0]), dtype), 2 / (size + 2))
    return values


def _integers(rng: np.random.Generator, dtype: DType, size: int, domain: Domain, flavour: str) -> Array:
    small = _whole_numbers(rng, size, domain)
    values = (np.abs(small) if dtype.kind == "uint" else small).astype(dtype.numpy)
    if flavour == "whole" or not (domain.wraps or domain.beyond == "anything"):
        return values
    scattered = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype.numpy)
    return _mixed(rng, values, edges(dtype) if flavour == "edges" else scattered, 0.7)


def _mixed(rng: np.random.Generator, values: Array, others: Array, share: float) -> Array:
    chosen = np.flatnonzero(rng.random(values.size) < share)
    if chosen.size:
        values[chosen] = others[rng.integers(others.size, size=chosen.size)]
    return values
