"""Ops that choose an algorithm by their sizes, on sizes that the conformance suite's small ones do not reach."""

import itertools
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet.nn import functional as F
from portanet.testing import gradcheck

rng = np.random.default_rng(0)


def assert_both_passes_as_pytorchs(torch, ours, theirs, *arrays):
    results = []
    for library, function in (pn, ours), (torch, theirs):
        leaves = [library.asarray(each.copy()).requires_grad_() for each in arrays]
        out = function(*leaves)
        out.backward(library.asarray(np.cos(np.arange(np.prod(out.shape))).reshape(out.shape)))
        results.append([each.detach().numpy() for each in (out, *[leaf.grad for leaf in leaves])])
    for found, expected in zip(*results, strict=True):
        assert_allclose(found, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (5, 3), (5, 4), (7, 6)])
def test_a_transposed_convolution_phase_by_phase(cpu, torch, taps, stride):
    for dilation, padding, groups in itertools.product((1, 2, 3), (0, 1, 4), (1, 2)):
        options = {"stride": stride, "padding": padding, "output_padding": 1, "groups": groups, "dilation": dilation}
        arrays = [rng.standard_normal(shape) for shape in [(2, 4, 4), (4, 16, taps), (16 * groups,)]]
        functions = [partial(each.conv_transpose1d, **options) for each in (F, torch.nn.functional)]
        assert_both_passes_as_pytorchs(torch, *functions, *arrays)


def test_the_gradient_of_a_strided_convolution_phase_by_phase(each_engine, torch):
    functions = [partial(each.conv2d, stride=2, padding=1) for each in (F, torch.nn.functional)]
    assert_both_passes_as_pytorchs(torch, *functions, *map(rng.standard_normal, [(2, 17, 7, 6), (5, 17, 3, 3)]))


@pytest.mark.parametrize(("length", "count"), [(14, 3), (3, 14), (7, 9), (25, 11), (11, 25), (10, 4)])
def test_uneven_pooling_each_way(cpu, torch, length, count):
    functions = [partial(each.adaptive_avg_pool2d, output_size=(count, 2)) for each in (F, torch.nn.functional)]
    assert_both_passes_as_pytorchs(torch, *functions, rng.standard_normal((2, 3, length, 5)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nll_loss_of_many_classes_reads_only_the_targets(cpu, torch, reduction):
    x, weight, target = rng.standard_normal((4, 70, 2)), rng.random(70), rng.integers(1, 70, (4, 2))
    x[:, 0], target[1, 1] = -np.inf, -100

    def loss(library, x):
        given = [library.asarray(each) for each in (target, weight)]
        return library.nn.functional.nll_loss(x, *given, reduction=reduction)

    assert_both_passes_as_pytorchs(torch, partial(loss, pn), partial(loss, torch), x)
    target[0, 0] = 70
    with pytest.raises(IndexError, match="the target 70 is not one of the 70 classes"):
        loss(pn, pn.asarray(x)).numpy()


@pytest.mark.parametrize("length", [1, 2, 3, 6, 7, 13])
def test_two_derivatives_of_a_running_product_with_zeros(cpu, length):
    x = rng.uniform(0.5, 2, (length, 3))
    x[length // 2, 1:] = x[0, 2] = 0
    running = partial(pn.cumulative_prod, axis=0, include_initial=True)
    assert gradcheck(running, x) < 1e-6
    assert gradcheck(pn.grad(lambda x: pn.sin(running(x)).sum()), x) < 1e-6


@pytest.mark.parametrize("count", [0, 1, 2, 3, 50, 20_001])
def test_randperm_is_pytorchs_shuffle(cpu, torch, count):
    for library in pn, torch:
        library.manual_seed(count)
    assert_array_equal(pn.randperm(count), torch.randperm(count))
    assert_array_equal(pn.rand(2), torch.rand(2))


@pytest.mark.parametrize(
    "resample",
    [
        partial(F.interpolate, size=(7, 4)),
        partial(F.interpolate, size=(7, 4), mode="bilinear"),
        partial(F.interpolate, size=(7, 4), mode="bicubic"),
        partial(F.adaptive_avg_pool2d, output_size=(11, 2)),
    ],
)
def test_an_image_stays_channels_last(cpu, resample):
    x = rng.standard_normal((2, 13, 5, 3)).transpose(0, 3, 1, 2)
    found = resample(pn.asarray(x.transpose(0, 2, 3, 1)).permute(0, 3, 1, 2))
    assert found._value.layout.order == (0, 2, 3, 1)
    assert_allclose(found, resample(pn.asarray(x)), atol=1e-12)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_nonzero_of_sparse_and_dense_masks(engine, share):
    mask = rng.random((40, 50)) < share
    assert_array_equal(pn.stack(pn.nonzero(pn.asarray(mask))), np.nonzero(mask))


@pytest.mark.parametrize("offset", [-6, -2, 0, 1, 6])
def test_the_diagonal_of_a_transpose_is_a_view(cpu, offset):
    x = rng.standard_normal((2, 5, 3))
    given = pn.asarray(x).mT
    with pn.profile() as profile:
        found = pn.linalg.diagonal(given, offset=offset)
    assert profile.kernels == []
    assert_array_equal(found, np.linalg.diagonal(x.mT, offset=offset))
