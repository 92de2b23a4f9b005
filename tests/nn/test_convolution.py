"""Convolution, pooling and attention against PyTorch. The conformance suite checks their kernels, and under jit."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn
from portanet.nn import functional as F
from tests.helpers.parity import assert_parity, normal

LINES, IMAGES, VOLUMES = (2, 4, 9), (2, 4, 7, 8), (2, 4, 5, 4, 6)
LAYERS = [
    ("Conv1d", (4, 6, 3), {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}, LINES),
    ("Conv1d", (4, 3, 4), {"padding": "same", "padding_mode": "circular", "bias": False}, LINES[1:]),
    ("Conv2d", (4, 5, 3), {"padding": 1}, IMAGES),
    ("Conv2d", (4, 8, (2, 3)), {"stride": (2, 3), "padding": (0, 2), "groups": 4, "padding_mode": "reflect"}, IMAGES),
    ("Conv2d", (4, 2, 2), {"padding": "same", "dilation": (1, 2), "padding_mode": "replicate"}, IMAGES),
    ("ConvTranspose1d", (4, 6, 3), {"padding": 3, "dilation": 2, "output_padding": 1, "bias": False}, LINES),
    ("ConvTranspose2d", (4, 6, (3, 4)), {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2}, IMAGES),
    ("MaxPool1d", (3, 2, 1, 2), {}, LINES),
    ("MaxPool2d", (2,), {}, IMAGES),
    ("MaxPool2d", (4, 3, 1), {"ceil_mode": True}, IMAGES),
    ("AvgPool1d", ((2,), (2,), (1,)), {"ceil_mode": True}, LINES),
    ("AvgPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGES),
    ("AvgPool2d", (4, 3, 2), {"ceil_mode": True, "count_include_pad": False}, IMAGES[1:]),
    ("AvgPool2d", (2,), {"divisor_override": 3}, IMAGES),
    ("AdaptiveAvgPool1d", (4,), {}, LINES),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGES),
    ("AdaptiveAvgPool2d", ((10, None),), {}, IMAGES),
    ("Conv3d", (4, 6, (2, 3, 3)), {"stride": (2, 1, 2), "padding": 1, "dilation": (2, 1, 1), "groups": 2}, VOLUMES),
    ("Conv3d", (4, 4, 2), {"padding": "same", "groups": 4, "padding_mode": "replicate"}, VOLUMES[1:]),
    ("ConvTranspose3d", (4, 2, 3), {"stride": (2, 1, 2), "padding": 1, "output_padding": (1, 0, 0)}, VOLUMES),
    ("MaxPool3d", ((3, 2, 2), 2, 1, (1, 2, 1)), {"ceil_mode": True}, VOLUMES),
    ("AvgPool3d", (3, 2, 1), {"ceil_mode": True}, VOLUMES),
    ("AvgPool3d", (3, 2, 1), {"count_include_pad": False}, VOLUMES[1:]),
    ("AvgPool3d", (2,), {"divisor_override": 3}, VOLUMES),
    ("AdaptiveAvgPool3d", ((3, None, 2),), {}, VOLUMES),
    ("AdaptiveAvgPool3d", ((1, 2, 3),), {}, VOLUMES),
]


@pytest.mark.parametrize(("kind", "args", "options", "shape"), LAYERS, ids=str)
def test_layers_match_pytorch(cpu, torch, kind, args, options, shape):
    assert_parity(lambda nn: getattr(nn, kind)(*args, **options), normal(*shape))
    assert repr(getattr(nn, kind)(*args, **options)) == repr(getattr(torch.nn, kind)(*args, **options))


def test_an_output_size_is_pytorchs(cpu, torch):
    assert_parity(lambda nn: nn.ConvTranspose2d(4, 2, 3, stride=3), normal(*IMAGES), output_size=(23, 24))


def test_a_small_cnn_matches_pytorch(cpu, torch):
    def build(nn):
        return nn.Sequential(
            nn.Conv2d(4, 5, 3, bias=False),
            nn.BatchNorm2d(5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(30, 3),
        )

    assert_parity(build, normal(*IMAGES), run=pn.jit)


def test_a_small_cnn_of_volumes_matches_pytorch(cpu, torch):
    def build(nn):
        layers = nn.Conv3d(4, 5, 2, bias=False), nn.BatchNorm3d(5), nn.AvgPool3d(2, 1), nn.MaxPool3d(2)
        return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1))

    assert_parity(build, normal(*VOLUMES), run=pn.jit)


@pytest.mark.parametrize(("pool", "shape"), [("max_pool2d", IMAGES), ("max_pool3d", VOLUMES)], ids=["2d", "3d"])
@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), (4, 1, 2)], ids=str)
@pytest.mark.parametrize("value", [0, -np.inf], ids=str)
def test_the_first_of_tied_maxima_gets_the_gradient(cpu, run, torch, pool, shape, settings, value):
    x = np.where(normal(*shape) > 1, 1, value).astype(np.float32)
    theirs = torch.tensor(x, requires_grad=True)
    getattr(torch.nn.functional, pool)(theirs, *settings).sum().backward()
    assert_array_equal(run(pn.grad(lambda x: getattr(F, pool)(x, *settings).sum()))(pn.asarray(x)), theirs.grad)


@pytest.mark.parametrize(
    ("key_heads", "mask", "options"),
    [
        (4, None, {"is_causal": True}),
        (2, normal(3, 5) > -1, {"enable_gqa": True, "scale": 0.3}),
        (1, normal(2, 1, 3, 5), {}),
    ],
    ids=["causal", "grouped", "biased"],
)
def test_attention_matches_pytorch(cpu, torch, key_heads, mask, options):
    def build(library):
        layer = library.Identity()
        layer.forward = partial(library.functional.scaled_dot_product_attention, **options)
        return layer

    key, value = normal(2, key_heads, 5, 6, seed=1), normal(2, key_heads, 5, 7, seed=2)
    assert_parity(build, normal(2, 4, 3, 6), key, value, mask)


def test_attention_drops_whole_weights_and_scales_the_others(cpu, run):
    query, key, value = pn.asarray(normal(50, 4)), pn.asarray(normal(40, 4, seed=1)), pn.eye(40)
    weights = F.scaled_dot_product_attention(query, key, value).numpy()
    thinned = run(partial(F.scaled_dot_product_attention, dropout_p=0.25))(query, key, value).numpy()
    assert (thinned == 0).mean() == pytest.approx(0.25, abs=0.05)
    assert_allclose(thinned, (thinned != 0) * weights / 0.75, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "groups is 4, and must divide"),
        (lambda: nn.Conv2d(4, 6, (3, 3, 3)), "kernel_size is"),
        (lambda: nn.Conv2d(4, 6, 3, stride=2, padding="same"), "with a stride of 1"),
        (lambda: nn.Conv2d(4, 6, 3, padding_mode="mirror"), "use zeros, reflect"),
        (lambda: nn.Conv2d(3, 6, 3)(pn.ones((2, 8, 8, 3))), "put the channels straight after the batch"),
        (lambda: nn.ConvTranspose2d(4, 2, 3, stride=2)(pn.ones(IMAGES), (30, 30)), r"use \(15, 17\)"),
        (lambda: nn.MaxPool2d(2, return_indices=True), "return_indices is not supported"),
    ],
)
def test_mistakes_are_named(cpu, call, message):
    with pytest.raises(pn.PortanetError, match=message):
        call()


def test_a_grouped_sum_in_half_precision_is_rounded_once_after_the_bias(cpu):
    x, weight, bias = pn.full((1, 4, 2), 1.0), pn.asarray([[[2048.0], [1]]] * 4), pn.full(4, -2048.0)
    y = nn.functional.conv1d(*[each.astype(pn.float16) for each in (x, weight, bias)], groups=2)
    assert y.tolist() == [[[1, 1]] * 4]
