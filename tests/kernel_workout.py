"""Runs every kernel template and scalar primitive on small ragged shapes, and compares with the `cpu` engine.

    python tests/kernel_workout.py opencl:radeon [EXERCISE ...]

A new kernel joins by an exercise here: test_opencl_kernels.py fails until it has one. Each `compare` is compiled as one
program, since builds are the cost. Shapes stay small enough for a simulator.
"""

import argparse
import os
import sys
import time
import traceback
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet.engines.opencl.engine import OpenCLEngine
from portanet.engines.pool import BufferPool, Storage
from portanet.nn import functional as F

EXERCISES = {}
EPSILON = float(np.finfo(np.float32).eps)
INTEGERS = [pn.int8, pn.int16, pn.int32, pn.int64, pn.uint8, pn.uint16, pn.uint32, pn.uint64]


def exercise(function):
    EXERCISES[function.__name__] = function
    return function


def compare(function, *arrays, ulps=0, atol=0.0):
    """`function` maps tensors to a list of them. By default the results must be equal."""
    with pn.use_engine("cpu"):
        wanted = pn.jit(function)(*map(pn.asarray, arrays))
    results = pn.jit(function)(*map(pn.asarray, arrays))
    for number, (result, expected) in enumerate(zip(results, wanted, strict=True)):
        where = f"result {number} of {function.__name__}, {result.dtype}"
        if ulps or atol:
            rtol = ulps * pn.finfo(result.dtype).eps
            assert_allclose(result.numpy(), expected.numpy(), rtol, atol, err_msg=where, strict=True)
        else:
            assert_array_equal(result.numpy(), expected.numpy(), err_msg=where, strict=True)


def whole_numbers(*shapes):
    """Sums and products of these are exact in any order, so any difference is a fault."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]


def pairs(values, dtype):
    """Every value against every other, as two flat arrays."""
    return [each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2)]


def with_gradients(function, *inputs):
    """The output, and the gradient of half its squared sum with respect to each input."""
    inputs = [pn.asarray(each.detach(), requires_grad=True) for each in inputs]
    out = function(*inputs)
    out.backward(out.detach())
    return [out.detach(), *[each.grad for each in inputs]]


def floats():
    return [pn.float32, pn.float64] if pn.asarray(0).device.info.float64 else [pn.float32]


# Scalar primitives


@exercise
def float_arithmetic():
    def exact(x, y):
        return [
            *(x + y, x - y, x * y + x, -x, abs(x), pn.floor(x), pn.round(x), pn.copysign(x, y), x % y),
            *(pn.maximum(x, y), pn.minimum(x, y), x == y, x != y, x < y, x <= y, pn.where(x < 1, x, y)),
            *(pn.signbit(pn.where(pn.isnan(x), 0, -x)), x + pn.arange(x.size), pn.where(x > 0, pn.nan, -pn.inf)),
        ]

    values = [0.0, -0.0, 0.5, -2.5, 1 + 2**-12, 7.3, -1e30, np.inf, np.nan]
    for dtype in floats():
        compare(exact, *pairs(values, dtype.numpy))


@exercise
def float_functions():
    def library(x, y):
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
def long_formulas():
    """In long rows, a CPU takes these two vectors at a time, and whatever is fused with them."""

    def fused(x, half, wide):
        return [
            pn.where(x > 0, pn.exp(x), pn.tanh(half.astype(pn.float32))),
            pn.erf(x) * pn.cos(x),
            pn.exp(wide) ** 1.5,
        ]

    x = np.linspace(-5, 5, 3 * 541, dtype=np.float32).reshape(3, 541)
    compare(fused, x, x[0].astype(np.float16), x.astype(floats()[-1].numpy), ulps=17)


@exercise
def integer_arithmetic():
    def wrapping(*operands):
        results = []
        for x, y in zip(operands[::2], operands[1::2], strict=True):
            results += [x + y, x - y, x * y, -x, abs(x), x // y, x << y, x >> y, (x & y) ^ (~x | y)]
            results += [pn.maximum(x, y), pn.minimum(x, y), pn.where(x == y, x, 1), x != y, x < y, x <= y]
        return results

    def edges(dtype):
        limits = pn.iinfo(dtype)
        return pairs([limits.min, limits.max, 0, 3, limits.bits, -1 if limits.min else 1, limits.max // 3], dtype.numpy)

    def logic(p, q):
        return [p & q, p | q, p ^ q, ~p, p == q, p != q, p < q, p <= q, pn.maximum(p, q), pn.minimum(p, q)]

    # Narrow integers are promoted before any arithmetic, and wide ones are emulated on GPUs.
    compare(wrapping, *[each for dtype in (pn.int8, pn.uint16, pn.int32, pn.int64, pn.uint64) for each in edges(dtype)])
    compare(lambda p, q: [*logic(p, q), pn.where(p, q, ~q)], *pairs([0, 1, 1, 0, 1], bool))


@exercise
def conversions():
    wide = floats()[1:]

    def every_way(x, whole, *stored):
        halves = [x.astype(dtype) for dtype in (pn.float16, pn.bfloat16)]
        return [
            *[x.astype(dtype) for dtype in (pn.bool, *INTEGERS, *wide)],
            *[whole.astype(dtype) for dtype in (pn.bool, *INTEGERS, pn.float32)],
            *[each.astype(pn.float32) for each in stored],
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
def unaligned_vectors():
    """In rows of an odd length, a vector may start at any element. An instruction that assumes more crashes."""

    def read_and_write(*tables):
        results = []
        for x in tables:
            results += [x.max(0), x[:, 1:] != x[:, 1:], pn.concat([x, pn.ones_like(x)], axis=1)]
        return results

    (x,) = whole_numbers((3, 67))
    compare(read_and_write, *[x.astype(dtype.numpy) for dtype in (pn.int8, pn.float16, pn.bfloat16, *floats())])


@exercise
def eager_ops():
    """Their numbers, sizes and strides are arguments."""
    a, b = whole_numbers((5, 19), (7, 19))
    assert_array_equal((pn.asarray(a) @ pn.asarray(b).T)[::-1, 1:] * 3, (a @ b.T)[::-1, 1:] * 3)


OF_PRIMITIVES = list(EXERCISES.values())

# Kernel families


@exercise
def products(rows=35, depth=19, columns=18):
    widest = floats()[-1]

    def every_layout(a, b, a_transposed, b_transposed, bias):
        return [
            pn.maximum(a @ b + bias, 0),
            a_transposed.T @ b_transposed.T,
            a_transposed.astype(pn.float16).T @ b.astype(pn.float16),
            a.astype(pn.bfloat16)[:5] @ b_transposed.astype(pn.bfloat16).T,
            a.astype(pn.int64)[::4, ::-1] @ b.astype(pn.int64),
            a[:6].reshape(2, 3, depth).astype(widest) @ pn.stack([b, -b]),
        ]

    shapes = (rows, depth), (depth, columns), (depth, rows), (columns, depth), (columns,)
    compare(every_layout, *whole_numbers(*shapes))


@exercise
def deep_products():
    compare(lambda a, b, c: [a @ b, c.T @ a.T, a[0] @ c, a @ b[:, 0]], *whole_numbers((3, 263), (263, 5), (263, 9)))


@exercise
def split_products():
    compare(
        lambda a, b: [a @ b + 1, b.T.astype(pn.float16) @ a.T.astype(pn.float16)], *whole_numbers((2, 601), (601, 3))
    )


@exercise
def reductions():
    def every_way(x, long, holed, wide):
        return [
            *(x.sum(0) + 1, (x * x).sum(2), x.max((0, 2)), x.min(1), pn.any(x > 2, axis=2), x.argmax(2)),
            *(long.sum(), long.sum(0), long.astype(pn.float16).sum(1), holed.max(1)),
            *(pn.prod(x.astype(pn.int32) | 1, axis=2), wide.sum(0)),
        ]

    x, long, holed, wide = whole_numbers((37, 3, 43), (2101, 2), (19, 35), (35, 259))
    holed[range(18), range(0, 35, 2)] = np.nan
    compare(every_way, x, long, holed, wide)


@exercise
def rows():
    def spread(x, axis):
        """Sums of sums, with results for each row and for each point."""
        lifted = x - x.min(axis, keepdims=True)
        total = (lifted * lifted).sum(axis, keepdims=True)
        return [total + 1, pn.where(lifted > 1, total, x)]

    def every_way(x, long):
        siblings = [(x + 1).sum((0, 1)), (x * x).max((0, 1))]
        return [
            *spread(x, 2),
            *spread(x * 2, 0),
            *spread(x[:, 0, :5], 1),
            *spread(long, 0),
            *spread(long.T * 2, None),
            *siblings,
        ]

    compare(every_way, *whole_numbers((37, 2, 19), (701, 2)))
    compare(lambda x: [F.softmax(x)], *whole_numbers((3, 35)), ulps=16)


@exercise
def indexing():
    def every_way(x, rows):
        written = x.astype(pn.bfloat16)
        written[:, rows] = written[:, :4]
        return [*with_gradients(lambda x: x[rows], x), x[:, rows], written, pn.concat([x.T, x.T[::-1]])]

    (x,), rows = whole_numbers((7, 19)), np.array([4, 0, 4, 6])
    compare(every_way, x, rows)
    with np.testing.assert_raises_regex(IndexError, "7"):
        pn.jit(every_way)(pn.asarray(x), pn.asarray(rows + 1))[0].numpy()


@exercise
def convolutions():
    def every_way(x, weight, bias, grouped):
        return [
            *with_gradients(lambda *given: F.conv2d(*given, padding=1), x, weight, bias),
            *with_gradients(lambda *given: F.conv2d(*given, stride=2, dilation=(1, 2), groups=2), x, grouped),
            F.conv1d(x.reshape(2, 2, -1).astype(pn.float16), weight[:, :, 0].astype(pn.float16)),
            *with_gradients(lambda x: F.max_pool2d(x, 3, stride=2, padding=1), x),
        ]

    compare(every_way, *whole_numbers((2, 2, 5, 9), (3, 2, 3, 3), (3,), (6, 1, 2, 3)))


@exercise
def attention():
    attend = F.scaled_dot_product_attention

    def every_way(query, key, value, mask):
        return [
            *with_gradients(lambda *given: attend(*given, is_causal=True), query, key, value),
            *with_gradients(lambda *given: attend(*given, attn_mask=mask), query[:1, :5], key[:1], key[:1, :, :3]),
        ]

    def from_a_start(query, key, value, start):
        return with_gradients(lambda *given: attend(*given, is_causal=True, query_start=start), query, key, value)

    def of_one_projection(packed):
        return with_gradients(lambda x: attend(*pn.unstack(x.permute(2, 0, 3, 1, 4))), packed)

    def one_query(cache, start):  # a CPU's vectors then run along the depth
        return [attend(cache[:1], cache, cache, is_causal=True, query_start=start)]

    def halves(query, key, bias):
        query, key, bias = (each.astype(pn.float16) for each in (query, key, bias))
        return [attend(query, key, key, attn_mask=bias)]

    query, key, value, bias = (each / 4 for each in whole_numbers((2, 19, 4), (2, 17, 4), (2, 17, 6), (5, 17)))
    mask = (bias >= 0) & (np.arange(5) != 3)[:, None]  # one query sees no key
    compare(every_way, query, key, value, mask, ulps=32, atol=32 * EPSILON)
    # Enough rows for two vectors, and as many columns as lanes, which a CPU transposes.
    (rows,) = whole_numbers((33, 16))
    compare(lambda x: with_gradients(lambda x: attend(x, x[:3], x[:3]), x), rows / 4, ulps=32, atol=32 * EPSILON)
    compare(from_a_start, query, key, value, np.array([-3, 9]), ulps=32, atol=32 * EPSILON)
    # Enough heads for a CPU's cores, which then make all the gradients in one pass. The keys are ragged.
    heads = [each / 4 for each in whole_numbers((4, 19, 32), (4, 35, 32), (4, 35, 3))]
    compare(from_a_start, *heads, np.array([-3, 9, 0, 20]), ulps=32, atol=32 * EPSILON)
    compare(of_one_projection, whole_numbers((2, 5, 3, 2, 4))[0] / 4, ulps=32, atol=32 * EPSILON)
    compare(one_query, rows / 4, np.array(20), ulps=32, atol=32 * EPSILON)
    # A GPU's work-group shares a query, here over two tiles of keys and with more columns than members.
    few = [each / 4 for each in whole_numbers((2, 3, 5), (2, 70, 5), (2, 70, 67), (3, 70))]
    few[3] = (few[3] >= 0) & (np.arange(3) != 1)[:, None]
    compare(
        lambda *given: with_gradients(partial(attend, attn_mask=given[3]), *given[:3]), *few, ulps=32, atol=32 * EPSILON
    )
    compare(halves, np.tile(query[0, :5], 4), np.tile(key[0], 4), bias, ulps=1, atol=32 * EPSILON)


@exercise
def triangles():
    def factor_and_solve(a, factor, b):
        return [pn.cholesky(a), pn.triangular_solve(factor, b, upper=False)]

    noise, b = whole_numbers((2, 11, 11), (2, 11, 19))
    factor = np.tril(noise, -1) / 8 + 2 * np.eye(11, dtype=np.float32)
    compare(factor_and_solve, factor @ factor.mT, factor, b, ulps=32, atol=32 * EPSILON)


# Running it


class PosingEngine(OpenCLEngine):
    """A device that writes the kernels of another. With `any_shape`, they take their sizes as eager kernels do."""

    def __init__(self, device, *, any_shape=False, **limits):
        super().__init__(device)
        self._schedule = replace(self._schedule, **limits)
        self._any_shape = any_shape

    def compile(self, specs):
        return super().compile([replace(spec, specialize=False) if self._any_shape else spec for spec in specs])


class StrictPool(BufferPool):
    """Rounded sizes would hide an overrun, and recycled buffers a read of what was never written."""

    def take(self, nbytes, preferred=0):
        buffer = self._engine.allocate(max(nbytes, 1))
        if not os.environ.get("OCLGRIND_UNINITIALIZED"):  # which knows by itself what has not been written
            self._engine.upload(buffer, np.full(max(nbytes, 1), 0xFF, np.uint8))
        return Storage(self, buffer, 0)


def use(engine):
    device = pn.Device("workout:0", engine, resolve=None)
    device.pool = StrictPool(engine, device.info)
    return pn.use_engine(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device")
    parser.add_argument("exercises", nargs="*", default=EXERCISES, help=f"by default all: {', '.join(EXERCISES)}")
    parser.add_argument("--any-shape", action="store_true", help="pass sizes as arguments, as eager kernels do")
    parser.add_argument("--families", action="store_true", help="leave out the exercises of scalar primitives")
    for limit in ("--vector-bytes", "--most-cached", "--compute-units", "--max-group-size"):
        parser.add_argument(limit, type=int, default=argparse.SUPPRESS, help="in place of the device's own")
    options = vars(parser.parse_intermixed_args())
    device, names, failed = pn.asarray(0, device=options.pop("device")).device, options.pop("exercises"), []
    if options.pop("families"):
        names = [name for name in names if EXERCISES[name] not in OF_PRIMITIVES]
    with use(PosingEngine(device.engine.device, **options)):
        for name in names:
            start = time.process_time()
            try:
                EXERCISES[name]()
            except Exception:
                failed.append(name)
                traceback.print_exc(limit=3, file=sys.stdout)
            print(f"{name}: {'FAILED' if name in failed else 'ok'}, {time.process_time() - start:.1f} s", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
