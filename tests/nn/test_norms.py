"""The normalization layers."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn
from portanet.nn import functional as F
from tests.helpers.memory import resting_memory
from tests.helpers.parity import assert_function_parity, assert_parity, normal

LAYERS = [
    ("BatchNorm2d", (3,), {}, (4, 3, 5, 2)),
    ("LayerNorm", (6,), {}, (2, 5, 6)),
    ("RMSNorm", (6,), {}, (2, 5, 6)),
    ("GroupNorm", (2, 6), {}, (3, 6, 4, 2)),
    ("BatchNorm1d", (3,), {"momentum": None}, (6, 3)),
    ("BatchNorm1d", (3,), {"affine": False, "momentum": 0.4, "eps": 0.1}, (1, 3, 7)),
    ("BatchNorm1d", (3,), {"track_running_stats": False, "bias": False}, (6, 3)),
    ("LayerNorm", ((5, 6),), {"bias": False, "eps": 0.1}, (2, 5, 6)),
    ("LayerNorm", (6,), {"elementwise_affine": False}, (6,)),
    ("RMSNorm", ((5, 6),), {"eps": 0.1, "elementwise_affine": False}, (2, 5, 6)),
    ("GroupNorm", (1, 6), {"affine": False, "eps": 0.1}, (3, 6)),
    ("InstanceNorm1d", (3,), {"track_running_stats": True, "momentum": None}, (3, 7)),
    ("InstanceNorm2d", (3,), {"affine": True, "track_running_stats": True, "momentum": 0.4}, (4, 3, 5, 2)),
    ("InstanceNorm3d", (3,), {"eps": 0.1}, (2, 3, 2, 3, 2)),
]
each_kind = pytest.mark.parametrize(("kind", "args", "options", "shape"), LAYERS[:4], ids=str)


@pytest.mark.parametrize(("kind", "args", "options", "shape"), LAYERS, ids=str)
def test_layers_match_pytorch(cpu, run, torch, kind, args, options, shape):
    assert_parity(lambda nn: getattr(nn, kind)(*args, **options), 1 + 2 * normal(*shape), run=run)
    assert repr(getattr(nn, kind)(*args, **options)) == repr(getattr(torch.nn, kind)(*args, **options))


@pytest.mark.long
@each_kind
def test_layers_match_pytorch_on_opencl(opencl, torch, kind, args, options, shape):
    assert_parity(lambda nn: getattr(nn, kind)(*args, **options), 1 + 2 * normal(*shape), run=pn.jit)


def test_the_gradient_through_running_statistics_matches_pytorch(cpu, run, torch):
    def build(nn):
        layer = nn.BatchNorm1d(3)
        layer.load_state_dict(layer.state_dict() | {"running_var": torch.tensor([0.5, 2, 3])})
        return layer.eval()

    assert_parity(build, normal(1, 3), run=run)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_default_eps_of_rms_norm_is_pytorchs(cpu, torch, dtype):
    x = np.full(4, 1e-8 if dtype == "float64" else 3e-4, dtype)
    assert_allclose(F.rms_norm(pn.asarray(x), 4), torch.nn.functional.rms_norm(torch.asarray(x), [4]), rtol=1e-3)


@pytest.mark.parametrize("mean", [0, 1e4])
def test_group_norm_of_channels_that_lie_last(engine, run, torch, mean):
    """Each channel is then summed apart. They differ in their means, so the group's variance is not theirs."""
    x = (mean + normal(2, 5, 7, 12) + 3 * normal(12, seed=1)).astype(np.float32)
    arrays, cotangent = (x, normal(12, seed=2), normal(12, seed=3)), normal(2, 12, 5, 7, seed=4)

    def both_passes(library, functional, cotangent, *operands):
        out, pull_back = library.vjp(lambda x, *rest: functional.group_norm(x.permute(0, 3, 1, 2), 4, *rest), *operands)
        return [out, *pull_back(cotangent)]

    ours = run(partial(both_passes, pn, F))(*map(pn.asarray, (cotangent, *arrays)))
    exact = both_passes(
        torch.func, torch.nn.functional, *[torch.asarray(each).double() for each in (cotangent, *arrays)]
    )
    for found, right in zip(ours, exact, strict=True):
        assert_allclose(found, right, rtol=1e-5, atol=1e-5)


def test_group_norm_takes_one_kernel_unless_it_sums_each_channel_apart(opencl):
    for x, is_one in (pn.ones((2, 12, 5, 7)) * 2, True), (pn.ones((2, 5, 7, 12)).permute(0, 3, 1, 2) * 2, False):
        with pn.profile() as profile:
            F.group_norm(x, 4)
        assert (len(profile.kernels) == 1) == is_one


def test_a_large_mean_costs_no_digits(cpu, run):
    x = 1e4 + normal(3, 1000)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_allclose(run(nn.LayerNorm(1000))(pn.asarray(x)).detach(), expected, rtol=0, atol=1e-5)
    assert_array_equal(run(nn.LayerNorm(7))(pn.full(7, 1234.567)).detach(), np.zeros(7))


@each_kind
@pytest.mark.parametrize("preset", ["f16", "mixed_bf16"])
def test_half_precision_is_kept_and_squares_do_not_overflow(cpu, run, preset, kind, args, options, shape):
    with pn.use_precision(preset):
        layer = getattr(nn, kind)(*args)
    x = pn.asarray(1000 * normal(*shape), dtype=layer.precision.compute, requires_grad=True)
    y = run(layer)(x)
    y.backward(pn.ones_like(y))
    assert y.dtype is x.grad.dtype is x.dtype
    assert layer.weight.grad.dtype is layer.precision.param
    assert {each.dtype for each in layer.buffers()} <= {pn.float32, pn.int64}
    assert_array_equal(y.detach(), getattr(nn, kind)(*args)(x.astype(pn.float32)).astype(x.dtype).detach())


@pytest.mark.parametrize(
    "build", [lambda: nn.LayerNorm(256), lambda: nn.BatchNorm1d(256), lambda: nn.GroupNorm(2, 256)]
)
def test_no_value_as_large_as_the_input_is_stored_but_the_result_and_the_gradient(cpu, run, build):
    layer, x = build(), pn.ones((1024, 256), dtype=pn.float16, requires_grad=True)
    step = run(lambda x: layer(x).backward(x.detach()))
    resting = resting_memory()
    step(x)
    assert pn.memory_stats().peak - resting < 2.2 * 2 * x.size


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_pending_fault_leaves_the_running_statistics_alone(cpu, run, momentum):
    layer, table = nn.BatchNorm1d(3, momentum=momentum), pn.asarray(normal(4, 3))
    before = layer.state_dict()
    step = run(lambda rows: layer(table[rows]))
    step(pn.asarray([0, 1, 9]))
    with pytest.raises(IndexError):
        pn.synchronize()
    for name, value in layer.state_dict().items():
        assert_array_equal(value, before[name])
    step(pn.asarray([0, 1, 2]))
    assert layer.num_batches_tracked.item() == 1
    assert_allclose(layer.running_mean, (momentum or 1) * normal(4, 3)[:3].mean(0), rtol=1e-5)


def test_running_statistics_survive_an_empty_batch_and_can_be_reset(cpu):
    layer = nn.BatchNorm1d(3)
    assert layer(pn.zeros((0, 3))).shape == (0, 3)
    assert layer.running_var.tolist() == [1, 1, 1]
    layer(pn.asarray(normal(4, 3)))
    layer.reset_parameters()
    assert [each.tolist() for each in layer.buffers()] == [[0, 0, 0], [1, 1, 1], 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BatchNorm1d(3)(pn.ones((1, 3))), "one value a channel.*eval"),
        (lambda: nn.BatchNorm2d(3)(pn.ones((2, 3))), r"BatchNorm2d.*\(batch, channels, height, width\)"),
        (lambda: nn.BatchNorm1d(3)(pn.ones((2, 4))), r"weight has shape \(3,\).*needs \(4,\)"),
        (lambda: nn.GroupNorm(4, 6), "GroupNorm: 6 channels do not make 4"),
        (lambda: nn.LayerNorm(3)(pn.ones((3, 2))), r"does not end in the normalized_shape \(3,\)"),
    ],
)
def test_mistakes_are_named(cpu, call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_instance_norm_warns_of_other_channels_that_it_can_still_take(cpu):
    with pytest.warns(pn.PortanetWarning, match="has 5 channels, but num_features is 3"):
        assert nn.InstanceNorm1d(3)(pn.ones((2, 5, 3))).shape == (2, 5, 3)


@pytest.mark.parametrize("options", [{}, {"p": 1, "dim": (0, -1)}, {"p": np.inf, "dim": 0}, {"eps": 2.0}], ids=str)
def test_normalize_is_pytorchs(cpu, torch, options):
    assert_function_parity("normalize", normal(3, 4, 2), **options)


def test_a_vector_of_zeros_stays_zero_with_pytorchs_gradient(cpu, torch):
    assert_function_parity("normalize", np.zeros((2, 3), np.float32))
    assert_function_parity("cosine_similarity", np.zeros((2, 3), np.float32), normal(2, 3))
    assert F.normalize(pn.zeros((1, 2), dtype=pn.float16)).tolist() == [[0, 0]]


@pytest.mark.parametrize(("first", "second", "dim"), [((3, 4), (3, 4), 1), ((3, 1, 4), (5, 4), -1), ((3, 4), (1,), 0)])
def test_cosine_similarity_is_pytorchs(cpu, torch, first, second, dim):
    assert_parity(lambda nn: nn.CosineSimilarity(dim), normal(*first), normal(*second, seed=1))
