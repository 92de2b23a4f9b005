"""The CPU kernels' paths that only large arrays take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet.engines.opencl.cpu.schedule import CpuSchedule
from portanet.nn import functional as F
from portanet.workout.comparing import whole_numbers, with_gradients
from tests.helpers.engines import kernels_checked_on_the_host, on_schedule

pytestmark = pytest.mark.long


@pytest.mark.parametrize("shape", [(5000, 2), (3000, 7), (40, 1100), (3, 9, 2500)], ids=str)
def test_scans_along_each_axis(opencl, shape):
    (x,) = whole_numbers(shape)
    for axis in range(x.ndim):
        found = pn.cumulative_sum(pn.asarray(x), axis=axis, include_initial=True)
        assert_array_equal(found, np.cumulative_sum(x, axis=axis, include_initial=True))


def test_a_long_running_sum_does_not_stall(opencl):
    """Added one by one, the terms would stop counting at 2²⁴."""
    x = pn.concat([pn.full((1,), 2.0**24), pn.ones(1 << 20)])
    assert_allclose(pn.cumulative_sum(x)[-1].item(), 2**24 + 2**20, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_sorts_of_many_rows_are_stable(opencl, dtype):
    x = (np.random.default_rng(0).integers(-50, 50, (37, 700)) * 1_000_003).astype(dtype)
    for axis in 0, 1:
        order = np.argsort(-x, axis, stable=True)
        assert_array_equal(pn.argsort(pn.asarray(x), axis=axis, descending=True), order)
        assert_array_equal(pn.topk(pn.asarray(x), 30, axis).indices, order.take(range(30), axis))


@pytest.mark.parametrize("width", [5, 9])
def test_short_rows_in_narrow_vectors(opencl, width):
    x, row, b = whole_numbers((70, 300, width), (width,), (300, width - 1))
    assert_array_equal(pn.asarray(x)[::-1] + pn.asarray(row), x[::-1] + row)
    assert_array_equal(pn.asarray(x).sum(axis=(0, 1)), x.sum(axis=(0, 1)))
    tall = np.tile(x[..., 0], (30, 1))
    assert_array_equal(pn.asarray(tall.T.copy()).T @ pn.asarray(b), tall @ b)


@pytest.mark.parametrize("width", [2, 3, 4, 7, 13, 31, 47])
def test_ragged_rows_written_in_place(opencl, width):
    """A row's last vector overlaps the one before, and must not take that one's results for its operands."""
    x, row = whole_numbers((70_001 // width, width), (width,))

    def update(x, row):
        x += row * pn.arange(width, dtype=pn.float32)
        return x > row, x.astype(pn.float16)

    for run in update, pn.jit(update):
        given, expected = pn.asarray(x), x + row * np.arange(width)
        assert_array_equal(run(given, pn.asarray(row)), [expected > row, expected])
        assert_array_equal(given, expected)


@pytest.mark.parametrize(("dtype", "rows"), [(np.float32, 37), (np.float16, 37), (np.int8, 7), (np.int64, 13)])
def test_transposed_operands_in_ragged_squares(opencl, dtype, rows):
    x, y, z = (each.astype(dtype) for each in whole_numbers((rows, 181, 53), (53, 181, rows), (rows, 53, 181)))

    def update(x, y, z, flags):
        x += pn.where(flags.permute(2, 1, 0), y.permute(2, 1, 0), 2 * z.permute(0, 2, 1))

    for run in update, pn.jit(update):
        given = pn.asarray(x)
        run(given, pn.asarray(y), pn.asarray(z), pn.asarray(y > 0))
        assert_array_equal(given, x + np.where(y.T > 0, y.T, 2 * z.mT))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.bool_])
@pytest.mark.parametrize("axis", [0, 1])
def test_gathers_run_in_the_map_that_reads_them(opencl, dtype, axis):
    x, places = whole_numbers((37, 37))[0].astype(dtype), np.random.default_rng(0).integers(0, 37, (2, 37))

    def update(x, first, second):
        x[...] = pn.maximum(pn.take(x[::-1], first, axis=axis), pn.take(x.T, second, axis=axis)) * x

    with on_schedule(CpuSchedule(2, 32, local_memory=32 << 10, max_group_size=1)), pn.profile() as profile:
        given = pn.asarray(x)
        pn.jit(update)(given, *map(pn.asarray, places))
    assert_array_equal(given, np.maximum(x[::-1].take(places[0], axis), x.T.take(places[1], axis)) * x)
    assert [name for each in profile.kernels if "gather" in (name := each.name.partition("_")[0])] == ["gathermap"]


@pytest.mark.parametrize("dtype", [pn.float16, pn.bfloat16])
def test_a_gather_that_is_only_copied_keeps_every_bit(opencl, dtype):
    bits = np.arange(65536, dtype=np.uint16).reshape(-1, 16)
    reread = pn.jit(lambda x, rows: pn.bitcast_convert(x[rows], pn.uint16))
    assert_array_equal(reread(pn.bitcast_convert(pn.asarray(bits), dtype), pn.arange(len(bits))), bits)


@pytest.mark.parametrize("shape", [(9001, 200), (20_011, 70), (4001, 300)], ids=str)
def test_long_columns(opencl, shape):
    (x,) = whole_numbers(shape)
    assert_array_equal(pn.asarray(x).sum(axis=0), x.sum(axis=0))
    assert_array_equal(pn.jit(lambda x: x - x.sum(axis=0))(pn.asarray(x)), x - x.sum(axis=0))


@pytest.mark.parametrize("shape", [(300, 70, 21), (41, 301, 32), (9000, 9, 5)], ids=str)
def test_columns_of_many_narrow_images(opencl, shape):
    (x,) = whole_numbers(shape)
    assert_array_equal(pn.asarray(x).sum(axis=1), x.sum(axis=1))
    assert_array_equal(pn.jit(lambda x: x - x.sum(1, keepdims=True))(pn.asarray(x)), x - x.sum(1, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(500,), (500, 4), (500, 3, 7)], ids=str)
def test_indices_into_a_table_that_is_not_cached(opencl, shape, dtype, monkeypatch, capsys):
    places = np.random.default_rng(0).integers(0, 500, 20_000)
    (table,), distinct = whole_numbers(shape), np.arange(500)[::-3]

    def read_and_write(table, places, distinct):
        written = table * 2
        written[distinct] = table[: len(distinct)]
        return [*with_gradients(lambda table: pn.take(table, places, axis=0), table), written]

    monkeypatch.setenv("PORTANET_DEBUG", "kernels")
    with on_schedule(CpuSchedule(2, 32, local_memory=32 << 10, max_group_size=1, most_cached=1024)):
        assert "scatter" in kernels_checked_on_the_host(read_and_write, table.astype(dtype), places, distinct)
    assert "min(turn + ahead" in capsys.readouterr().err


def test_one_element_of_each_of_many_rows(opencl):
    (x,), places = whole_numbers((70_001, 3)), np.random.default_rng(0).integers(0, 3, (70_001, 1))

    def picked(x, places):
        return with_gradients(lambda x: pn.take_along_axis(x, places), x)

    assert {"gather", "scatter"} <= set(kernels_checked_on_the_host(picked, x, places))


def test_an_eager_product_of_two_vectors_width(opencl):
    a, b = whole_numbers((1003, 130), (130, 2 * pn.asarray(0).device.info.vector_lanes - 1))
    assert_array_equal(pn.asarray(a) @ pn.asarray(b), a @ b)


def test_many_operands_of_which_only_some_have_equal_strides(opencl):
    (x,) = whole_numbers((90, 90))

    def combine(x):
        views = [each[at : at + 37, at : at + 37] for each in (x, x.T, x[::2], x[::-1]) for at in range(3)]
        return views[0] + sum(number * each for number, each in enumerate(views))

    assert_array_equal(pn.fuse(combine)(pn.asarray(x)), combine(x))


@pytest.mark.parametrize("rows", [47, 49, 64, 101])
def test_a_transposed_first_operand_in_ragged_groups(opencl, rows):
    a, b = whole_numbers((300, rows), (300, 200))
    assert_array_equal(pn.asarray(a).T @ pn.asarray(b), a.T @ b)


@pytest.mark.parametrize("channels", [32, 24, 12])
def test_pooling_vectors_of_channels(opencl, channels):
    def pooled(x):
        x = x.permute(0, 3, 1, 2)
        maxima = with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1), x)
        return [each.numpy() for each in maxima + with_gradients(lambda x: F.avg_pool2d(x, 4, 1, 2), x)]

    (x,) = whole_numbers((2, 7, 6, channels))
    x[0, 3, 3, ::5], x[1, :3, :3, 1] = np.nan, -np.inf
    results = pooled(pn.asarray(x))
    with pn.use_engine("cpu"):
        for result, right in zip(results, pooled(pn.asarray(x)), strict=True):
            assert_array_equal(result, right)


def test_pow_is_within_4_ulp_whatever_its_neighbours_are(opencl):
    rng = np.random.default_rng(0)
    bases = [np.exp(rng.uniform(-87, 88, 50_000)), rng.uniform(0.6, 1.5, 50_000), rng.normal(1, 1e-4, 50_000)]
    x = np.concatenate(bases).astype(np.float32)
    y = (rng.uniform(-120, 120, x.size) / np.maximum(np.abs(np.log2(x)), 1e-7)).astype(np.float32)
    found, exact = pn.pow(pn.asarray(x), pn.asarray(y)).numpy(), x.astype(np.float64) ** y
    assert (np.abs(found - exact) / np.spacing(exact.astype(np.float32))).max() <= 4
    assert_array_equal(pn.pow(pn.asarray(x), pn.ones(x.shape)), x)
    x[::3] = -1
    assert_array_equal(pn.pow(pn.asarray(x), pn.asarray(y)).numpy()[1::3], found[1::3])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.int64, np.uint16, np.bool_])
def test_sorted_values_keep_their_bits(opencl, dtype):
    """They are worked out from their keys, which do not tell −0 from 0, or one NaN from another."""
    words = np.random.default_rng(0).integers(0, 256, 600 * np.dtype(dtype).itemsize, np.uint8)
    x = words > 127 if dtype is np.bool_ else words.view(dtype)
    if x.dtype.kind == "f":
        x[:12] = [0, -0.0, np.nan, -np.nan, np.inf, -np.inf] * 2
    for largest, count in (False, 600), (True, 600), (True, 20):
        values, indices = pn.topk(pn.asarray(x), count, largest=largest)
        with pn.use_engine("cpu"):
            assert_array_equal(indices, pn.topk(pn.asarray(x), count, largest=largest).indices)
        assert values.numpy().tobytes() == x[indices.numpy()].tobytes()


@pytest.mark.parametrize(("first", "step"), [(-300, 1), (2**40 - 300, 1), (-(2**50), 2**42), (7, 0)])
def test_keys_that_differ_in_only_some_bits(opencl, first, step):
    x = first + step * np.random.default_rng(0).integers(0, 600, 2000)
    assert_array_equal(pn.argsort(pn.asarray(x)), np.argsort(x, stable=True))


@pytest.mark.parametrize("place", [0, 21, 47, 49])
def test_a_check_in_a_vector_names_the_value_of_its_own_lane(opencl, place):
    labels = np.arange(50) % 7
    labels[place] = 99
    for call in pn.take, lambda x, labels: F.nll_loss(pn.broadcast_to(x, (50, 7)), labels):
        with pytest.raises(IndexError, match="99"):
            call(pn.ones(7), pn.asarray(labels)).numpy()
