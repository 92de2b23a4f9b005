"""Works out the constants and the polynomials of the math functions, for either precision."""

import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import count, takewhile

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.chebyshev import chebpts1

import portanet as pn

_DIGITS = 1400  # binary, of π: a float64's exponents, and a window beyond them
_ZEROS = 64  # before the point in the table of 2/π, for the windows of small angles


def definitions(dtype: pn.DType) -> list[str]:
    """WGSL's `const` and `fn` declarations, in which `real` stands for the type."""
    return [*_format(dtype), *_numbers(dtype), *_series(dtype), *_erfc(dtype), *_two_over_pi(dtype)]


def _format(dtype: pn.DType) -> Iterator[str]:
    info, suffix = np.finfo(dtype.numpy), "lu" if dtype is pn.float64 else "u"
    yield f"const real_FRACTION_BITS = {info.nmant}u;"
    yield f"const real_BIAS = {info.maxexp - 1}i;"
    yield f"const real_SIGN = {1 << info.bits - 1:#x}{suffix};"
    yield f"const real_INFINITY = {(2 * info.maxexp - 1) << info.nmant:#x}{suffix};"


def _numbers(dtype: pn.DType) -> Iterator[str]:
    info, ln2 = np.finfo(dtype.numpy), 2 * _arctangent_of_reciprocal(3, sign=1)
    ln10 = 3 * ln2 + 2 * _arctangent_of_reciprocal(9, sign=1)
    unit = 2 ** (info.nmant - info.nexp)  # so that the head times any exponent is exact
    head, third = Fraction(math.floor(ln2 * unit), unit), Fraction(1, 3)

    def rest(exact: Fraction) -> Fraction:
        return exact - Fraction(float(dtype.numpy.type(float(exact))))

    yield from _constants(LN2=ln2, LN2_REST=rest(ln2), LN2_HEAD=head, LN2_TAIL=ln2 - head, LOG2_E=1 / ln2)
    yield from _constants(THIRD=third, THIRD_REST=rest(third), LOG10_E=1 / ln10, LOG10_E_REST=rest(1 / ln10))
    yield from _constants(PI=math.pi, SQRT_HALF=math.sqrt(0.5), SATURATED=-math.log(info.eps / 4))  # e^x ± 1 is e^x


def _series(dtype: pn.DType) -> Iterator[str]:
    """Taylor series, less the leading terms that the shaders add themselves."""
    epsilon = float(np.finfo(dtype.numpy).eps)

    def series(name: str, reach: float, coefficient: Callable[[int], float], weight: float) -> str:
        """Of an argument up to `reach`, for a sum that is then multiplied by up to `weight`."""
        needed = takewhile(lambda n: abs(coefficient(n)) * reach**n * weight > epsilon / 16, count())
        return _polynomial(f"{name}_series", map(coefficient, needed))

    quarter_turn, eighth = (math.pi / 4) ** 2, math.tan(math.pi / 8) ** 2
    yield series("exp", math.log(2) / 2, lambda n: 1 / math.factorial(n + 2), math.log(2) / 2)
    yield series("atanh", eighth**2, lambda n: 1 / (2 * n + 5), 1)  # `pow` magnifies its error a thousand times
    yield series("sin", quarter_turn, lambda n: -((-1) ** n) / math.factorial(2 * n + 3), quarter_turn)
    yield series("cos", quarter_turn, lambda n: -((-1) ** n) / math.factorial(2 * n + 2), quarter_turn)
    yield series("atan", eighth, lambda n: -((-1) ** n) / (2 * n + 3), eighth)
    yield series("erf", 1, lambda n: 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)), 1)


def _erfc(dtype: pn.DType) -> Iterator[str]:
    """A Chebyshev fit of erfc(x) · e^(x²) in 1 / x, from 1 to where erf(x) rounds to 1."""
    saturated, degree = (6, 22) if dtype is pn.float64 else (4, 8)
    scaled = np.vectorize(lambda inverse: math.erfc(1 / inverse) * math.exp(inverse**-2))
    domain = 1 / saturated, 1
    nodes = np.interp(chebpts1(2000), (-1, 1), domain)  # so many that the roundings of their values average out
    fit = Chebyshev.fit(nodes, scaled(nodes), degree, domain=domain)
    shift, scale = fit.mapparms()
    yield from _constants(ERF_SATURATED=saturated, ERFC_SHIFT=shift, ERFC_SCALE=scale)
    yield _polynomial("erfc_fit", Chebyshev(fit.coef).convert(kind=Polynomial).coef)


def _two_over_pi(dtype: pn.DType) -> Iterator[str]:
    """Entry n holds the 64 bits from bit 32 n on, so that any 32 lie within one."""
    pi = 16 * _arctangent_of_reciprocal(5, sign=-1) - 4 * _arctangent_of_reciprocal(239, sign=-1)  # Machin's formula
    limbs = 3 * dtype.itemsize // 4
    entries = (np.finfo(dtype.numpy).maxexp + _ZEROS) // 32 + limbs
    pairs = [math.floor(2 / pi * Fraction(2) ** (32 * at + 64 - _ZEROS)) % (1 << 64) for at in range(entries)]
    yield f"const real_LIMBS = {limbs}u;"
    yield f"const real_ZEROS_BEFORE_TWO_OVER_PI = {_ZEROS}i;"
    yield f"const real_TWO_OVER_PI = array({', '.join(f'{each:#x}lu' for each in pairs)});"


def _arctangent_of_reciprocal(n: int, *, sign: int) -> Fraction:
    """atan(1 / n), or with a positive `sign`, atanh(1 / n)."""
    terms = takewhile(bool, ((1 << _DIGITS) // (n ** (2 * k + 1) * (2 * k + 1)) for k in count()))
    return Fraction(sum(sign**k * term for k, term in enumerate(terms)), 1 << _DIGITS)


def _constants(**values: float | Fraction) -> Iterator[str]:
    return (f"const real_{name}: real = {float(value)!r};" for name, value in values.items())


def _polynomial(name: str, coefficients: Iterable[float]) -> str:
    """By Horner's rule, from the coefficients of rising powers."""
    highest, *others = reversed([float(each) for each in coefficients])
    steps = "".join(f"    sum = sum * x + {each!r};\n" for each in others)
    return f"fn real_{name}(x: real) -> real {{\n    var sum: real = {highest!r};\n{steps}    return sum;\n}}"
