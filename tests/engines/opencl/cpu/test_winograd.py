"""3×3 convolutions by Winograd's algorithm. On whole numbers it is exact, so it must equal the `cpu` engine."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from portanet.engines.opencl.cpu.schedule import CpuSchedule
from portanet.nn import functional as F
from portanet.workout.comparing import whole_numbers
from tests.helpers.engines import kernels_checked_on_the_host, on_schedule

# batch, channels, features, height, width, and conv2d's options
CASES = [
    (1, 16, 16, 3, 3, {"padding": 1}),
    (2, 65, 70, 5, 8, {"padding": 1}),  # the last slab and the last block are narrower than a vector
    (3, 130, 129, 7, 6, {"padding": (0, 2)}),
    (9, 17, 64, 23, 21, {"padding": (3, 1)}),  # several blocks of patches, and a gradient in parts
    (2, 40, 132, 6, 6, {"padding": 1, "groups": 2}),
]


def schedule(vector_bytes=32, compute_units=3):
    return on_schedule(CpuSchedule(compute_units, vector_bytes, local_memory=32 << 10, max_group_size=1))


def both_passes(x, weight, **options):
    out, pull_back = pn.vjp(partial(F.conv2d, **options), x, weight)
    return [out, *pull_back(out % 3 - 1)]


def winograd_kernels_checked(function, *arrays, **options):
    return kernels_checked_on_the_host(function, *arrays, **options).count("winograd")


@pytest.mark.long
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_ragged_shapes(opencl, vector_bytes):
    with schedule(vector_bytes):
        for batch, channels, features, *lengths, options in CASES:
            shapes = (batch, channels, *lengths), (features, channels // options.get("groups", 1), 3, 3)
            assert winograd_kernels_checked(partial(both_passes, **options), *whole_numbers(*shapes)) == 3


@pytest.mark.long
def test_halves_examples_and_an_epilogue_that_writes_in_place(opencl):
    def several(x, weights):
        residual = F.conv2d(x, weights[0], padding=1)
        return [
            pn.maximum(F.conv2d(x, weights[1], padding=1) + residual, 0),
            F.conv2d(x.astype(pn.float16), weights[0].astype(pn.float16)),
            *pn.vmap(partial(both_passes, padding=1), in_axes=(None, 0))(x, weights),
        ]

    with schedule():
        assert winograd_kernels_checked(several, *whole_numbers((2, 18, 7, 7), (2, 21, 18, 3, 3)), run=pn.jit) == 6


@pytest.mark.long
def test_a_pixel_reaches_only_its_own_windows(opencl):
    x, weight = np.zeros((1, 16, 9, 9), np.float32), np.random.default_rng(0).random((16, 16, 3, 3), np.float32)
    x[0, 3, 2, 3], x[0, 5, 7, 6] = np.nan, 1e30
    reached = np.zeros((9, 9), bool)
    reached[1:4, 2:5] = reached[6:9, 5:8] = True
    with schedule():
        out = F.conv2d(pn.asarray(x), pn.asarray(weight), padding=1).numpy()
    assert_array_equal(out[0] != 0, np.broadcast_to(reached, (16, 9, 9)))


@pytest.mark.long
def test_it_can_be_turned_off(opencl, monkeypatch):
    monkeypatch.setenv("PORTANET_OPENCL_WINOGRAD", "0")
    x = np.ones((1, 16, 4, 4), np.float32)
    x[0, 0, 1, 1] = np.inf
    with schedule():
        assert winograd_kernels_checked(lambda x, w: [F.conv2d(x, w, padding=1)], x, np.ones((16, 16, 3, 3), "f")) == 0


@pytest.mark.long
def test_new_sizes_build_no_kernel(opencl):
    gradient = pn.jit(pn.grad(lambda weight, x: F.conv2d(x, weight, padding=1).sum()), specialize=False)
    with schedule():
        weight, built = pn.ones((16, 16, 3, 3)), []
        for batch in 2, 3, 4, 400:
            x = pn.ones((batch, 16, 6, 6))
            assert gradient(weight, x).numpy()[0, 0, 1, 1] == 36 * batch
            built.append(x.device.engine.runtime.kernels_built)
    assert built[-1] == built[-2]
