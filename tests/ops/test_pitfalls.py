"""Wrong numbers that other frameworks have shipped, each with the right one."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from portanet.nn import functional as F

pytestmark = pytest.mark.usefixtures("engine")

rng = np.random.default_rng(0)


def test_empty_shapes_give_zeros_from_a_dirty_pool(run):
    dirt = [pn.full(size, math.nan) for size in (1, 12) * 4]
    del dirt
    product, total = run(lambda a, b: (a @ b, a.sum(1)))(pn.ones((3, 0)), pn.ones((0, 4)))
    assert_array_equal(product.numpy(), np.zeros((3, 4), np.float32), strict=True)
    assert total.tolist() == [0, 0, 0]


@pytest.mark.long
def test_the_last_of_over_two_billion_elements(run):
    size = 2**31 + 8
    try:
        x = pn.zeros(size, dtype=pn.int8)
    except MemoryError as refusal:
        assert f"{size:,}" in str(refusal) or "no room" in str(refusal)  # noqa: PT017  (either outcome is right)
        return
    x[-1] = 7
    assert run(lambda x, at: x[at])(x, pn.asarray([size - 1, size - 2])).tolist() == [7, 0]
    del x
    pn.empty_cache()


def test_row_four_of_four_is_an_error(run):
    table = pn.ones((4, 3))
    with pytest.raises(IndexError, match="index 4 is out of range"):
        run(lambda rows: table[rows])(pn.asarray([0, 4])).numpy()
    assert table[pn.asarray([3, -4])].tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize("power", [3, 8, 12, 15, 16])
def test_sizes_around_powers_of_two(power):
    for size in (2**power - 1, 2**power, 2**power + 1):
        host = rng.integers(-9, 10, size).astype(np.float32)  # every sum of these is exact
        x = pn.asarray(host)
        assert_array_equal(pn.argsort(x), np.argsort(host, kind="stable"))
        assert_array_equal(pn.cumulative_sum(x), np.cumsum(host))
        assert (x.sum().item(), (x @ x).item()) == (host.sum(), host @ host)


def test_nan_is_never_dropped(run):
    host = np.where(np.eye(67), np.nan, 1).astype(np.float32)
    results = run(lambda x: (x.max(0), x.max(1), x.min(1), x.argmax(1), F.relu(x)))(pn.asarray(host))
    for result, expected in zip(results, [np.nan, np.nan, np.nan, np.arange(67), host], strict=True):
        assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_edges(run, dtype):
    lowest = np.iinfo(dtype).min
    x, y = (pn.asarray(np.array(values * 7, dtype)) for values in ([-9, 5, lowest], [2, 0, -1]))
    quotients, remainders = run(lambda x, y: (x // y, x % y))(x, y)
    assert (quotients.tolist(), remainders.tolist()) == ([-5, 0, lowest] * 7, [1, 0, 0] * 7)


def test_half_precision_sums_do_not_overflow(run):
    mean, gradient = run(lambda x: (x.mean(), pn.grad(pn.max)(x)))(pn.ones(100_000, dtype=pn.float16))
    assert mean.item() == 1
    assert_array_equal(gradient, np.float16(1e-5))
    assert gradient.numpy().sum(dtype=np.float64) == pytest.approx(1, abs=100_000 * 2.0**-25)  # half a step each


def test_a_slope_keeps_its_digits_in_double_precision():
    x = pn.asarray([-1.0, 2.0], dtype=pn.float64, device="cpu")
    assert pn.grad(lambda x: F.leaky_relu(x).sum())(x).tolist() == [0.01, 1]


def test_reinterpreted_bits_are_a_value_of_their_own(run):
    def bits_then_write(x):
        bits = pn.bitcast_convert(x[1:, ::2], pn.int32)
        x += 1
        return bits

    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = pn.asarray(array)
    assert_array_equal(run(bits_then_write)(x), array[1:, ::2].view(np.int32))
    bits = run(lambda x: pn.bitcast_convert(x, pn.int32))(x)
    bits += 1
    assert_array_equal(x, array + 1)
    assert_array_equal(bits, (array + 1).view(np.int32) + 1)
