"""Position encodings, by way of complex numbers."""

from typing import Any

import numpy as np

from portanet.reference import Array


def rotary(x: Array, positions: Any = 0, base: float = 10000.0, interleaved: bool = False, divisors: Any = 1) -> Any:
    half = x.shape[-1] // 2
    real, imaginary = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    turned = (x[..., real] + 1j * x[..., imaginary]) * _turns(x, positions, base, divisors)
    result = np.empty_like(x)
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def sinusoidal_positions(x: Array, positions: Any = 0, base: float = 10000.0) -> Any:
    turns, result = _turns(x, positions, base), x.copy()
    result[..., 0::2] += turns.imag
    result[..., 1::2] += turns.real[..., : x.shape[-1] // 2]
    return result


def _turns(x: Array, positions: Any, base: float, divisors: Any = 1) -> Any:
    length, width = x.shape[-2:]
    places = positions if np.ndim(positions) else int(positions) + np.arange(length)
    return np.exp(1j * np.multiply.outer(places, base ** -(np.arange(0, width, 2) / width) / divisors))
