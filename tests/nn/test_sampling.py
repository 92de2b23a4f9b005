"""Sampling at the points of a grid, and cubic resizing, against PyTorch."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet.nn import functional as F
from portanet.ops.primitives import order_of
from tests.helpers.parity import assert_function_parity, normal

pytestmark = pytest.mark.usefixtures("cpu")
each_padding = pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
each_alignment = pytest.mark.parametrize("align_corners", [False, True])


@each_padding
@each_alignment
@pytest.mark.parametrize(
    ("mode", "lengths"),
    [("bilinear", (4, 5)), ("nearest", (4, 5)), ("bicubic", (4, 5)), ("bilinear", (3, 1, 4)), ("nearest", (3, 1, 4))],
    ids=str,
)
def test_grid_sample_is_pytorchs(torch, mode, lengths, padding_mode, align_corners):
    grid = 1.5 * normal(2, *lengths[::-1], len(lengths), seed=1)
    grid[0] = np.round(grid[0] * 2) / 2  # on pixels, borders and mirrors, and halfway between pixels
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_function_parity("grid_sample", normal(2, 3, *lengths), grid, **options)


@each_padding
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_points_that_are_not_finite_read_nothing_outside_the_image(torch, mode, padding_mode):
    x, grid = normal(1, 1, 2, 2), np.float32([[[[np.nan, 0], [np.inf, 0], [0, -np.inf]]]])
    expected = torch.nn.functional.grid_sample(torch.asarray(x), torch.asarray(grid), mode, padding_mode, False)
    assert_allclose(F.grid_sample(x, grid, mode, padding_mode), expected, atol=1e-6)


@each_alignment
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 3, 2, 4)], ids=str)
def test_affine_grid_is_pytorchs(torch, size, align_corners):
    theta = normal(2, len(size) - 2, len(size) - 1)
    assert_function_parity("affine_grid", theta, size=size, align_corners=align_corners)


@pytest.mark.parametrize(
    "options",
    [{"size": (9, 3)}, {"size": (1, 7), "align_corners": True}, {"scale_factor": (1.7, 1.1)}],
    ids=str,
)
def test_bicubic_interpolation_is_pytorchs(torch, options):
    assert_function_parity("interpolate", normal(2, 3, 4, 5), mode="bicubic", **options)


@pytest.mark.parametrize(("mode", "old", "new"), [("bicubic", (4, 5), (9, 3)), ("trilinear", (2, 4, 5), (3, 9, 3))])
def test_resize_is_pytorchs_interpolation(torch, mode, old, new):
    x = normal(2, 3, *old)
    assert_allclose(
        pn.resize(x, new, mode), torch.nn.functional.interpolate(torch.asarray(x), new, mode=mode), atol=1e-5
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, (11, 17), mode="bilinear"),
        lambda x: pn.resize(x, (1, 1)),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: pn.roll(x, 2, axis=2),
        lambda x: F.leaky_relu(x),
        lambda x: x * pn.signbit(x),
    ],
)
def test_the_gradient_of_a_channels_last_image_lies_as_it_does(function):
    x = pn.randn((2, 5, 7, 3)).permute(0, 3, 1, 2)
    assert order_of(pn.grad(lambda x: function(x).sum())(x)) == order_of(x)


@each_alignment
def test_the_gradient_of_linear_interpolation_is_its_transpose(align_corners):
    for old, new in [(1, 5), (5, 1), (2, 41), (3, 9), (7, 7), (7, 8), (8, 16), (13, 5), (40, 3)]:
        options = [{"size": new}, {"scale_factor": (new + 0.9) / old}]
        for each in options:
            resampled = partial(F.interpolate, mode="linear", align_corners=align_corners, **each)
            matrix = resampled(pn.eye(old)[None])[0]
            _, pull_back = pn.vjp(resampled, pn.zeros((1, new, old)))
            assert_allclose(pull_back(pn.eye(new)[None])[0][0], matrix.T, atol=1e-6)


@pytest.mark.parametrize(("old", "new"), [(43_691, 65_536), (63_097, 59_298), (5_000_011, 7_000_003)])
def test_no_gradient_is_lost_where_places_are_rounded(old, new):
    out, pull_back = pn.vjp(partial(F.interpolate, size=new, mode="linear"), pn.zeros((1, 1, old)))
    assert_allclose(pull_back(pn.ones_like(out))[0].numpy().sum(dtype=np.float64), new, atol=1e-3, rtol=1e-8)


def test_an_infinite_cotangent_reaches_only_the_pixels_that_were_read():
    _, pull_back = pn.vjp(partial(F.interpolate, size=12, mode="linear"), pn.zeros((1, 1, 6)))
    (gradient,) = pull_back(pn.where(pn.arange(12) == 5, np.inf, 0.0)[None, None])
    assert gradient[0, 0].tolist() == [0, 0, np.inf, np.inf, 0, 0]
