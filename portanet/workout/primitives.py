"""Every scalar primitive, on every kind of dtype."""

import numpy as np
from numpy.testing import assert_array_equal

import portanet as pn
from portanet.workout.comparing import Array, compare, exercise, floats, pairs, whole_numbers

INTEGERS = [pn.int8, pn.int16, pn.int32, pn.int64, pn.uint8, pn.uint16, pn.uint32, pn.uint64]


@exercise
def float_arithmetic() -> None:
    def exact(x: pn.Tensor, y: pn.Tensor) -> list[pn.Tensor]:
        return [
            *(x + y, x - y, x * y + x, -x, abs(x), pn.floor(x), pn.round(x), pn.copysign(x, y), x % y),
            *(pn.maximum(x, y), pn.minimum(x, y), x == y, x != y, x < y, x <= y, pn.where(x < 1, x, y)),
            *(pn.signbit(pn.where(pn.isnan(x), 0, -x)), x + pn.arange(x.size), pn.where(x > 0, pn.nan, -pn.inf)),
        ]

    values = [0.0, -0.0, 0.5, -2.5, 1 + 2**-12, 7.3, -1e30, np.inf, np.nan]
    for dtype in floats():
        compare(exact, *pairs(values, dtype.numpy))


@exercise
def float_functions() -> None:
    def library(x: pn.Tensor, y: pn.Tensor) -> list[pn.Tensor]:
        powers = pn.sqrt, pn.cbrt, pn.exp, pn.expm1, pn.log, pn.log1p, pn.log2, pn.log10, pn.erf
        angles = pn.sin, pn.cos, pn.tan, pn.asin, pn.acos, pn.atan
        hyperbolic = pn.sinh, pn.cosh, pn.tanh, pn.asinh, pn.acosh, pn.atanh
        return [x / y, x**y, pn.hypot(x, y), pn.atan2(x, y), *[each(x) for each in powers + angles + hyperbolic]]

    values = [0.0, 1e-5, -0.3, 0.9, -1.0, 2.0, 11.5, -200.0, 1e9, -np.inf, np.nan]
    for dtype in floats():
        x, y = pairs(values, dtype.numpy)
        # OpenCL allows `pow` and `erf` 16 ulp, NumPy has one of its own, and subnormals may flush.
        compare(library, x, y, ulps=17, atol=float(np.finfo(dtype.numpy).tiny))


@exercise
def long_formulas() -> None:
    """In long rows, a CPU takes these two vectors at a time, and whatever is fused with them."""

    def fused(x: pn.Tensor, half: pn.Tensor, wide: pn.Tensor) -> list[pn.Tensor]:
        return [
            pn.where(x > 0, pn.exp(x), pn.tanh(half.astype(pn.float32))),
            pn.erf(x) * pn.cos(x),
            pn.exp(wide) ** 1.5,
        ]

    x = np.linspace(-5, 5, 3 * 541, dtype=np.float32).reshape(3, 541)
    compare(fused, x, x[0].astype(np.float16), x.astype(floats()[-1].numpy), ulps=17)


@exercise
def integer_arithmetic() -> None:
    def wrapping(*operands: pn.Tensor) -> list[pn.Tensor]:
        results = []
        for x, y in zip(operands[::2], operands[1::2], strict=True):
            results += [x + y, x - y, x * y, -x, abs(x), x // y, x << y, x >> y, (x & y) ^ (~x | y)]
            results += [pn.maximum(x, y), pn.minimum(x, y), pn.where(x == y, x, 1), x != y, x < y, x <= y]
        return results

    def edges(dtype: pn.DType) -> list[Array]:
        limits = pn.iinfo(dtype)
        return pairs([limits.min, limits.max, 0, 3, limits.bits, -1 if limits.min else 1, limits.max // 3], dtype.numpy)

    def logic(p: pn.Tensor, q: pn.Tensor) -> list[pn.Tensor]:
        return [p & q, p | q, p ^ q, ~p, p == q, p != q, p < q, p <= q, pn.maximum(p, q), pn.minimum(p, q)]

    # Narrow integers are promoted before any arithmetic, and wide ones are emulated on GPUs.
    compare(wrapping, *[each for dtype in (pn.int8, pn.uint16, pn.int32, pn.int64, pn.uint64) for each in edges(dtype)])
    compare(lambda p, q: [*logic(p, q), pn.where(p, q, ~q)], *pairs([0, 1, 1, 0, 1], bool))


@exercise
def conversions() -> None:
    wide = floats()[1:]

    def every_way(x: pn.Tensor, whole: pn.Tensor, *stored: pn.Tensor) -> list[pn.Tensor]:
        halves = [x.astype(dtype) for dtype in (pn.float16, pn.bfloat16)]
        return [
            *[x.astype(dtype) for dtype in (pn.bool, *INTEGERS, *wide)],
            *[whole.astype(dtype) for dtype in (pn.bool, *INTEGERS, pn.float32)],
            *[each.astype(pn.float32) for each in stored],
            *[pn.clip(whole.astype(pn.int32).astype(pn.int64), low, 33) for low in (-33, 0)],
            whole.astype(pn.int32).astype(pn.int64) < 33,
            *halves,
            *[each.astype(pn.float32) * 3 for each in halves],
        ]

    ties = [2049, 2051, 257, 259, 1 + 2**-11 + 2**-20]  # of float16 and of bfloat16, and just past one
    x = np.array([0, -0.9, 1.5, -129, 255.9, 3e-6, 65519, 65520, 2**31, -3e9, 2**63, 2e19, np.inf, np.nan, *ties], "f")
    whole = np.resize([0, -1, 256, 2**24 + 1, -(2**31) - 1, 2**63 - 1, -(2**63)], x.size)
    with np.errstate(over="ignore"):
        stored = [x.astype(dtype.numpy) for dtype in (pn.float16, pn.bfloat16)]
    compare(every_way, x, whole, *stored, *[whole.astype(dtype.numpy) for dtype in (pn.bool, *INTEGERS)])


@exercise
def unaligned_vectors() -> None:
    """In rows of an odd length, a vector may start at any element. An instruction that assumes more crashes."""

    def read_and_write(*tables: pn.Tensor) -> list[pn.Tensor]:
        results = []
        for x in tables:
            results += [x.max(0), x[:, 1:] != x[:, 1:], pn.concat([x, pn.ones_like(x)], axis=1)]
        return results

    (x,) = whole_numbers((3, 67))
    compare(read_and_write, *[x.astype(dtype.numpy) for dtype in (pn.int8, pn.float16, pn.bfloat16, *floats())])


@exercise
def eager_ops() -> None:
    """Their numbers, sizes and strides are arguments."""
    a, b, row = whole_numbers((5, 19), (7, 19), (63,))
    assert_array_equal((pn.asarray(a) @ pn.asarray(b).T)[::-1, 1:] * 3, (a @ b.T)[::-1, 1:] * 3)
    for step in 2, 3, -2:  # the last vector ends with the buffer
        assert_array_equal(pn.asarray(row)[::step] * 3, row[::step] * 3)
