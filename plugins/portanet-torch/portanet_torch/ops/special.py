"""Special functions that portanet lacks, out of those that it has."""

import math

from numpy.polynomial import Polynomial

import portanet as pn
from portanet import Tensor
from portanet_torch.table import pointwise

_SHIFT = 10  # from here on, the asymptotic series below are good to float64's last digits
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B₂, B₄, ...


@pointwise("erfc")
def _erfc(x: Tensor) -> Tensor:
    """Laplace's continued fraction in the tail, where 1 − erf(x) would lose its digits."""
    tail = denominator = pn.maximum(x, 2)
    for term in range(60 if x.dtype is pn.float64 else 16, 0, -1):
        denominator = tail + term / 2 / denominator
    return pn.where(x > 2, pn.exp(-tail * tail) / denominator / math.sqrt(math.pi), 1 - pn.erf(x))


@pointwise("erfinv")
def _erfinv(y: Tensor) -> Tensor:
    """Winitzki's approximation, refined by Newton's method."""
    size, a = abs(y), 0.147
    logarithm = pn.log1p(-size) + pn.log1p(size)
    middle = 2 / (math.pi * a) + logarithm / 2
    x = pn.sqrt(pn.maximum(pn.sqrt(middle * middle - logarithm / a) - middle, 0))
    for _ in range(4 if y.dtype is pn.float64 else 2):
        excess = pn.where(size > 0.5, (1 - size) - _erfc(x), pn.erf(x) - size)
        x = x - excess * pn.exp(x * x) * (math.sqrt(math.pi) / 2)
    return pn.copysign(pn.where(size == 1, math.inf, x), y)


@pointwise("lgamma")
def _lgamma(x: Tensor) -> Tensor:
    """Stirling's series, after reflection and a shift."""
    positive = pn.where(x < 0, 1 - x, x)
    is_small = positive < _SHIFT
    z = pn.where(is_small, positive + _SHIFT, positive)
    # log Γ(z) − log Γ(positive), with each factor divided by z so that the large terms cancel before they are rounded
    ratio = math.prod([(positive + step) / z for step in range(_SHIFT)], start=pn.ones_like(z))
    series = sum(each / (2 * k * (2 * k - 1)) / z ** (2 * k - 1) for k, each in enumerate(_BERNOULLI, 1))
    found = (positive - 0.5) * pn.log(z) - z + math.log(2 * math.pi) / 2 + series - pn.where(is_small, pn.log(ratio), 0)
    reflected = pn.log(math.pi / abs(pn.sin(math.pi * (x - pn.round(x))))) - found
    return pn.where(pn.isinf(x), math.inf, pn.where((x == 1) | (x == 2), 0, pn.where(x < 0, reflected, found)))


@pointwise("digamma")
def _digamma(x: Tensor) -> Tensor:
    """The derivative of Stirling's series, after reflection and a shift."""
    positive = pn.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = sum(each / (2 * k) / z ** (2 * k) for k, each in enumerate(_BERNOULLI, 1))
    found = pn.log(z) - 0.5 / z - series - sum(1 / (positive + step) for step in range(_SHIFT))
    reflected = pn.where(x == pn.round(x), math.nan, found - math.pi / pn.tan(math.pi * (x - pn.round(x))))
    return pn.where(x == 0, pn.copysign(math.inf, -x), pn.where(x < 0, reflected, found))


@pointwise("polygamma")
def _polygamma(n: int, x: Tensor) -> Tensor:
    """(−1)ⁿ⁺¹ n! ζ(n + 1, x) by the Euler-Maclaurin formula, and for negative x by reflection."""
    if n == 0:
        return _digamma(x)
    positive = pn.where(x < 0, 1 - x, x)
    z, factorial = positive + _SHIFT, math.factorial
    series = sum(
        each * (factorial(2 * k + n - 1) / factorial(2 * k)) / z ** (2 * k + n) for k, each in enumerate(_BERNOULLI, 1)
    )
    terms = 0.5 / z ** (n + 1) + sum(1 / (positive + step) ** (n + 1) for step in range(_SHIFT))
    found = (-1) ** (n + 1) * (float(factorial(n - 1)) / z**n + float(factorial(n)) * terms + series)
    derivative = Polynomial([0, 1])  # of cot(πx), as a polynomial in it
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    cotangent = 1 / pn.tan(math.pi * (x - pn.round(x)))
    poles = sum(float(each) * cotangent**power for power, each in enumerate(derivative.coef) if each)
    return pn.where(x < 0, (-1) ** n * found - math.pi * poles, found)


@pointwise("gcd")
def _gcd(x: Tensor, y: Tensor) -> Tensor:
    """Euclid's algorithm, for as many steps as the dtype's worst case takes."""

    def step(pair: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
        a, b = pair
        return (pn.where(b == 0, a, b), pn.where(b == 0, b, a % b)), None

    first, second = pn.broadcast_arrays(abs(x), abs(y))
    found: Tensor = pn.scan(step, (first, second), length=12 * x.dtype.itemsize + 1)[0][0]
    return found
