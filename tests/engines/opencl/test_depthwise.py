"""Depthwise convolutions on both schedules. On whole numbers they are exact, so they must equal the `cpu` engine."""

from functools import partial

import numpy as np
import pytest

import portanet as pn
from portanet.engines.opencl.cpu.schedule import CpuSchedule
from portanet.nn import functional as F
from portanet.workout.comparing import whole_numbers
from tests.helpers.engines import gpu, kernels_checked_on_the_host, on_schedule

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("opencl")]

SCHEDULES = {
    "wide vectors": CpuSchedule(2, 64, local_memory=32 << 10, max_group_size=1),
    "narrow vectors and a small cache": CpuSchedule(3, 16, local_memory=32 << 10, max_group_size=1, most_cached=512),
    "gpu": gpu(compute_units=2),
}
# The image, the taps, and the options
CASES = [
    ((2, 32, 5, 19), (3, 3), {"padding": 1}),
    ((5, 24, 20, 11), (5, 5), {"padding": (4, 2), "stride": 2}),  # bands that straddle images, and a short last one
    ((1, 19, 9, 30), (2, 2), {"stride": (1, 3)}),  # some pixels are in no window
    ((2, 3, 8, 9), (3, 2), {"padding": 5, "dilation": (2, 3)}),  # some windows are all padding
    ((2, 8, 45), (14,), {"padding": 7}),  # two runs of taps
]


def both_passes(x, weight, **options):
    convolve = F.conv2d if x.ndim == 4 else F.conv1d
    out, pull_back = pn.vjp(partial(convolve, groups=x.shape[1], **options), x, weight)
    return [out, *pull_back(out % 3 - 1)]


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    with on_schedule(SCHEDULES[request.param]):
        yield


def test_ragged_shapes(schedule):
    for shape, taps, options in CASES:
        arrays = whole_numbers(shape, (shape[1], 1, *taps))
        assert kernels_checked_on_the_host(partial(both_passes, **options), *arrays).count("depthwise") >= 2


def test_several_filters_for_each_channel(schedule):
    arrays = whole_numbers((2, 6, 5, 9), (18, 1, 3, 3))
    assert kernels_checked_on_the_host(partial(both_passes, padding=1, stride=2), *arrays).count("depthwise") == 2


def test_halves_examples_and_an_epilogue_with_a_residual(schedule):
    def several(x, weights):
        residual = F.conv2d(x, weights[0], padding=1, groups=20)
        return [
            pn.maximum(F.conv2d(x, weights[1], weights[0, :, 0, 0, 0], padding=1, groups=20) + residual, 0),
            *both_passes(x.astype(pn.float16), weights[0].astype(pn.float16)),
            *pn.vmap(partial(both_passes, padding=2), in_axes=(None, 0))(x, weights),
        ]

    arrays = whole_numbers((2, 20, 7, 7), (2, 20, 1, 3, 3))
    assert kernels_checked_on_the_host(several, *arrays, run=pn.jit).count("depthwise") == 8


def test_an_infinite_pixel_reaches_only_its_own_taps(schedule):
    """A strip's last windows lie past the image's, and would multiply it by zero."""

    def filters_gradient(x, weight):
        return [pn.grad(lambda weight: F.conv2d(x, weight, groups=4).sum())(weight)]

    x = np.ones((1, 4, 5, 5), np.float32)
    x[0, 1, 4, 4] = np.inf
    assert "depthwise" in kernels_checked_on_the_host(filters_gradient, x, np.ones((4, 1, 3, 3), np.float32))
