"""Runs every kernel template on small ragged shapes against NumPy: `python kernel_workout.py DEVICE`."""

import sys

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn

rng = np.random.default_rng(0)


def whole_numbers(*shape):
    """Sums and products of these are exact in any order, so any difference is a fault."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def compare(function, *arrays):
    """`function` works on NumPy and on portanet. Compiled, all of its kernels are built at once."""
    results = pn.jit(lambda *tensors: function(pn, *tensors))(*map(pn.asarray, arrays))
    for result, expected in zip(results, function(np, *arrays), strict=True):
        assert_array_equal(result, expected)


def products(rows, depth, columns):
    def every_layout(xp, a, b, a_transposed, b_transposed, bias):
        halves = [xp.astype(each, xp.float16) for each in (a_transposed, b)]
        return [
            xp.maximum(a @ b + bias, 0),
            a_transposed.T @ b_transposed.T,
            halves[0].T @ halves[1],
            xp.astype(a, xp.int64)[::2, ::-1] @ xp.astype(b, xp.int64),
            a[:6].reshape(2, 3, depth) @ xp.stack([b, -b]),
        ]

    shapes = (rows, depth), (depth, columns), (depth, rows), (columns, depth), (columns,)
    compare(every_layout, *[whole_numbers(*shape) for shape in shapes])
    a, b = whole_numbers(rows, depth), whole_numbers(columns, depth)
    assert_array_equal(pn.asarray(a) @ pn.asarray(b).T, a @ b.T)  # eager kernels take their sizes as arguments


def reductions():
    def every_way(xp, x, long):
        return [x.sum(0) + 1, (x * x).sum(2), x.max((0, 2)), x.min(1), long.sum(), long.sum(0), xp.any(x > 2, axis=2)]

    compare(every_way, whole_numbers(37, 3, 43), whole_numbers(2101, 5))


def indexing():
    rows = np.array([4, 0, 4, 6])
    compare(lambda xp, x, rows: [x[rows], x[:, rows], xp.concat([x.T, x.T[::-1]])], whole_numbers(7, 19), rows)
    table = pn.asarray(whole_numbers(7, 19), requires_grad=True)
    table[pn.asarray(rows)].sum().backward()
    assert_array_equal(table.grad, np.bincount(rows)[:, None] * np.ones(19))
    try:
        table[pn.asarray(rows + 3)].numpy()
    except IndexError:
        return
    raise AssertionError("an index out of range was not reported")


def triangles():
    factor = np.tril(whole_numbers(2, 37, 37), -1) / 8 + 2 * np.eye(37, dtype=np.float32)
    assert_allclose(pn.cholesky(pn.asarray(factor @ factor.mT)), factor, atol=1e-5)


if __name__ == "__main__":
    pn.set_engine(sys.argv[1])
    products(35, 19, 18)
    reductions()
    indexing()
    triangles()
    print("passed")
