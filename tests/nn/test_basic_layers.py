"""Activations, embeddings, dropout, resampling, containers and initial weights."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn, optim
from portanet.nn import functional as F
from tests.helpers.memory import resting_memory
from tests.helpers.parity import assert_parity, normal

ACTIVATIONS = [
    ("ReLU", {}),
    ("Softmax", {"dim": 0}),
    ("LogSoftmax", {"dim": -1}),
    ("LeakyReLU", {}),
    ("LeakyReLU", {"negative_slope": 0.2}),
    ("ELU", {}),
    ("ELU", {"alpha": 0.5}),
    ("GELU", {}),
    ("GELU", {"approximate": "tanh"}),
    ("SiLU", {}),
    ("Sigmoid", {}),
    ("Tanh", {}),
    ("Softplus", {}),
    ("Softplus", {"beta": 2.0, "threshold": 3.0}),
]
# Each function's slope far below zero, and far above.
FAR_DERIVATIVES = [
    (F.sigmoid, 0, 0),
    (F.tanh, 0, 0),
    (F.silu, 0, 1),
    (F.gelu, 0, 1),
    (partial(F.gelu, approximate="tanh"), 0, 1),
    (F.elu, 0, 1),
    (F.softplus, 0, 1),
    (partial(F.leaky_relu, negative_slope=0.25), 0.25, 1),
]
RESAMPLINGS = [
    ((7,), {"scale_factor": 2}),
    ((2,), {"size": 82}),  # in float32, 41 · (2 / 82) is just under 1
    ((5, 7), {"scale_factor": (1.7, 0.6)}),
    ((5, 3), {"scale_factor": (1.1, 2.3)}),
    ((5, 7), {"scale_factor": 1.7, "recompute_scale_factor": True}),
    ((5, 7), {"size": (8, 3), "mode": "nearest-exact"}),
    ((2, 3, 4), {"size": 5}),
    ((7,), {"scale_factor": 2.5, "mode": "linear"}),
    ((7,), {"size": 1, "mode": "linear", "align_corners": True}),
    ((5, 7), {"scale_factor": (1.1, 1.7), "mode": "bilinear"}),
    ((5, 7), {"size": (9, 4), "mode": "bilinear"}),
    ((1, 7), {"scale_factor": 2.5, "mode": "bilinear", "align_corners": True}),
    ((2, 3, 4), {"scale_factor": 2, "mode": "trilinear"}),
]
TOKENS = np.array([[1, 4, 4], [0, 5, 1]])


def derivative_of(function):
    return pn.grad(lambda x: function(x).sum())


def bytes_kept_by(function):
    before = resting_memory()
    result = function()
    assert result.requires_grad
    return pn.memory_stats().in_use - before


# Activations


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_an_activation_is_pytorchs(cpu, run, torch, name, options):
    assert_parity(lambda nn: nn.Sequential(nn.Linear(3, 4), getattr(nn, name)(**options)), 5 * normal(9, 3), run=run)
    assert_parity(lambda nn: getattr(nn, name)(**options), np.array([0, -0.0], np.float32), run=run)
    assert repr(getattr(nn, name)(**options)) == repr(getattr(torch.nn, name)(**options))


@pytest.mark.parametrize("dim", [0, -1])
def test_swiglu_gates_the_second_half_by_the_first(cpu, run, torch, dim):
    class Gate(torch.nn.Module):
        def forward(self, x):
            first, second = x.chunk(2, dim)
            return torch.nn.functional.silu(first) * second

    assert_parity(lambda library: nn.SwiGLU(dim) if library is nn else Gate(), 3 * normal(4, 6), run=run)


@pytest.mark.parametrize("dtype", [pn.float32, pn.float16], ids=str)
def test_derivatives_are_right_at_the_extremes(each_engine, run, dtype):
    far = pn.asarray([200, pn.finfo(dtype).max, math.inf], dtype=dtype)
    derivatives = run(lambda x: [derivative_of(function)(x) for function, *_ in FAR_DERIVATIVES])(
        pn.concat([-far, far])
    )
    assert [each.tolist() for each in derivatives] == [[below] * 3 + [above] * 3 for _, below, above in FAR_DERIVATIVES]


@pytest.mark.parametrize("function", [function for function, *_ in FAR_DERIVATIVES])
def test_second_derivatives_vanish_at_the_extremes(cpu, function):
    x = pn.asarray([-math.inf, -1e30, -200, 200, 1e30, math.inf])
    assert_array_equal(derivative_of(derivative_of(function))(x).numpy(), 0)


@pytest.mark.parametrize("function", [*(function for function, *_ in FAR_DERIVATIVES), F.swiglu])
def test_an_activation_keeps_nothing_but_its_operand_and_result(cpu, function):
    x = pn.ones((64, 1024), dtype=pn.float16, requires_grad=True)
    assert bytes_kept_by(lambda: function(x)) <= 2 * x.size


# Embedding


@pytest.mark.parametrize("padding_idx", [None, 4, -5])
def test_an_embedding_is_pytorchs(cpu, run, torch, padding_idx):
    assert_parity(lambda nn: nn.Embedding(6, 5, padding_idx), TOKENS, run=run)
    assert repr(nn.Embedding(6, 5, padding_idx)) == repr(torch.nn.Embedding(6, 5, padding_idx))


@pytest.mark.parametrize("freeze", [True, False])
def test_a_pretrained_table_is_copied_whole_and_draws_nothing(cpu, freeze):
    table, state = pn.asarray(normal(6, 2)), pn.get_rng_state()
    layer = nn.Embedding.from_pretrained(table, freeze, padding_idx=1)
    table[0] = 0
    assert_array_equal(layer(pn.asarray(TOKENS)).numpy(), normal(6, 2)[TOKENS])
    assert layer.weight.requires_grad is not freeze
    assert pn.get_rng_state() == state


@pytest.mark.parametrize("index", [4, -1])
def test_a_row_out_of_range_raises_and_spoils_no_weight(each_engine, run, index):
    layer = nn.Embedding(4, 3)
    opt, before = optim.SGD(layer.parameters(), lr=1), layer.weight.numpy()

    @run
    def step(tokens):
        opt.zero_grad()
        loss = layer(tokens).sum()
        loss.backward()
        opt.step()
        return loss

    with pytest.raises(IndexError, match=f"embedding: the index {index} is not one of the 4 rows; use 0 to 3"):
        step(pn.asarray([1, index])).item()
    assert_array_equal(layer.weight.numpy(), before)


def test_mixed_precision_converts_only_the_rows_and_sums_their_gradients_in_float32(cpu, run):
    with pn.use_precision("mixed_f16"):
        layer = nn.Embedding(100_000, 2)
    tokens = pn.zeros(70_001, dtype=pn.int64)
    resting = resting_memory()
    assert run(layer)(tokens[:2]).dtype is pn.float16
    assert pn.memory_stats().peak - resting < layer.weight.size
    run(layer)(tokens).astype(pn.float32).sum().backward()
    assert layer.weight.grad[0].tolist() == [70_001, 70_001]


# Dropout


def test_dropout_scales_the_survivors_and_their_gradients(each_engine, run):
    pn.manual_seed(0)
    x = pn.asarray(normal(100, 100), requires_grad=True)
    y = run(nn.Dropout(0.2))(x)
    y.sum().backward()
    survives = y.numpy() != 0
    assert survives.mean() == pytest.approx(0.8, abs=0.02)
    assert_array_equal(y.numpy(), np.where(survives, x.numpy() * 1.25, 0))
    assert_array_equal(x.grad.numpy(), survives * 1.25)


def test_five_compiled_calls_draw_the_five_masks_of_eager_ones(each_engine):
    def five_masks(dropout, dtype=pn.float32):
        pn.manual_seed(7)
        return [tuple((dropout(pn.ones(64, dtype=dtype)) != 0).tolist()) for _ in range(5)]

    compiled = pn.jit(nn.Dropout())
    masks = five_masks(compiled)
    assert len(set(masks)) == 5
    assert five_masks(compiled) == masks
    with pn.use_engine("cpu"):
        assert five_masks(F.dropout) == five_masks(F.dropout, pn.float16) == masks


@pytest.mark.parametrize(("p", "training", "factor"), [(0, True, 1), (0.5, False, 1), (1, False, 1), (1, True, 0)])
def test_dropout_draws_nothing_where_nothing_is_left_to_chance(cpu, run, p, training, factor):
    x, state = pn.asarray([2, math.inf], requires_grad=True), pn.get_rng_state()
    y = run(nn.Dropout(p).train(training))(x)
    y.sum().backward()
    assert y.tolist() == (x.tolist() if factor else [0, 0])
    assert x.grad.tolist() == [factor, factor]
    assert pn.get_rng_state() == state


def test_dropout_leaves_the_hosts_stream_alone_and_keeps_one_byte_an_element(cpu):
    x, host = pn.ones((64, 1024), dtype=pn.float16, requires_grad=True), pn.get_rng_state()["host"]
    assert bytes_kept_by(lambda: F.dropout(x + 1).sum()) <= 1.1 * x.size
    assert pn.get_rng_state()["host"] == host


@pytest.mark.parametrize(
    ("kind", "shape", "varying"),
    [
        ("Dropout1d", (8, 9, 5), 2),
        ("Dropout1d", (40, 5), 1),
        ("Dropout2d", (8, 9, 2, 3), 2),
        ("Dropout2d", (8, 9, 5), 2),
        ("Dropout3d", (8, 9, 2, 2, 2), 2),
        ("Dropout3d", (40, 2, 2, 2), 1),
    ],
)
def test_the_same_axes_are_dropped_together_as_in_pytorch(cpu, torch, recwarn, kind, shape, varying):
    for library in pn, torch:
        library.manual_seed(0)
        x = library.ones(shape).requires_grad_()
        y = getattr(library.nn, kind)()(x)
        y.sum().backward()
        values = y.detach().numpy()
        assert [np.ptp(values, axis).any() for axis in range(x.ndim)] == [axis < varying for axis in range(x.ndim)]
        assert (set(values.flat), x.grad.tolist()) == ({0, 2}, y.tolist())


# Shapes


@pytest.mark.parametrize(("lengths", "options"), RESAMPLINGS)
def test_upsampling_is_pytorchs(cpu, run, torch, lengths, options):
    assert_parity(lambda nn: nn.Upsample(**options), normal(2, 3, *lengths), run=run)
    assert repr(nn.Upsample(**options)) == repr(torch.nn.Upsample(**options))


def test_shuffling_pixels_is_pytorchs(cpu, torch):
    def build(nn):
        return nn.Sequential(nn.PixelShuffle(3), nn.PixelUnshuffle(2))

    assert_parity(build, normal(2, 18, 2, 4))
    assert repr(build(nn)) == repr(build(torch.nn))


def test_flatten_and_identity_are_pytorchs(cpu, run, torch):
    def build(nn):
        return nn.Sequential(nn.Flatten(2, -2), nn.Identity(3, bias=False), nn.Dropout(0.0), nn.Flatten())

    assert_parity(build, normal(2, 3, 4, 5, 2), run=run)
    assert repr(build(nn)) == repr(build(torch.nn))


# Containers


def test_lists_and_dicts_of_parameters_are_pytorchs(cpu, run, torch):
    def build(library_nn):
        library = pn if library_nn is nn else torch

        class Chain(library_nn.Module):
            def __init__(self):
                super().__init__()
                self.factors = library_nn.ParameterList(library.randn((3, 3)) for _ in range(2))
                self.factors += [library_nn.Parameter(library.ones((3, 3)))]
                self.factors[-1] = library.eye(3)
                self.named = library_nn.ParameterDict({name: library.randn((3,)) for name in ("shift", "old", "gain")})
                self.named["scale"] = self.named.pop("old")

            def forward(self, x):
                for factor in self.factors:
                    x = library.tanh(x @ factor)
                return x * self.named["gain"] + self.factors[0][0] + sum(self.named.values())

        return Chain()

    assert_parity(build, normal(4, 3), run=run)


def test_parameters_in_containers_are_shared_and_mistakes_are_named(cpu):
    held, named = nn.ParameterList([pn.ones(1), pn.ones(2)]), nn.ParameterDict()
    named.update([("b", held[1])])
    assert held[1:][0] is named["b"] is named.get("b")
    assert (len(held), "b" in named, "a" in named) == (2, True, False)
    for mistake, error, message in [
        (lambda: held[2], IndexError, "no parameter 2 among its 2"),
        (lambda: held.append(nn.ReLU()), TypeError, "modules go in nn.ModuleList"),
        (lambda: nn.ParameterList(pn.ones(2)), TypeError, "pass a list"),
        (lambda: named["a"], KeyError, "no parameter 'a'"),
        (lambda: named.update({"keys": pn.ones(1)}), ValueError, "already has an attribute keys"),
        (lambda: nn.ParameterDict([pn.ones(1)]), TypeError, "does not name its tensors"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def branches(nn):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
            self.layers += [nn.Tanh(), nn.Linear(3, 3, bias=False)]
            self.layers.insert(1, nn.SiLU())
            del self.layers[0]
            self.layers.append(self.layers.pop(-2))
            self.heads = nn.ModuleDict({"wide": nn.Linear(3, 5), "spare": nn.ELU(), "narrow": nn.Linear(3, 1)})
            self.heads.update([("wide", nn.Linear(3, 4))])
            self.heads["last"] = self.heads.pop("spare")

        def forward(self, x):
            for layer in self.layers[1:] + self.layers[:1]:
                x = layer(x)
            return (*(head(x) for head in self.heads.values()), self.heads["wide"](self.layers[-2](x)))

    return Branches()


def test_containers_are_pytorchs(cpu, run, torch):
    assert_parity(branches, normal(4, 3), run=run)
    assert repr(branches(nn)) == repr(branches(torch.nn))


def test_a_compiled_model_follows_changes_to_its_containers(cpu):
    layers, named = nn.ModuleList([nn.ReLU()]), nn.ModuleDict()
    count = pn.jit(lambda x: sum(layer(x) for layer in [*layers, *named.values()]))
    assert count(pn.ones(())).item() == 1
    layers.insert(0, nn.Identity())
    assert count(pn.ones(())).item() == 2
    named["more"] = nn.Identity()
    assert count(pn.ones(())).item() == 3
    named.clear()
    del layers[:1]
    assert count(pn.ones(())).item() == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_containers_can_be_copied(cpu, duplicate):
    original = nn.ModuleDict({"b": nn.ModuleList([nn.Embedding(2, 2)]), "a": nn.Tanh()})
    twin = duplicate(original)
    assert (list(twin), "a" in twin, "c" in twin) == (["b", "a"], True, False)
    assert twin["b"][0].weight is not original["b"][0].weight
    assert twin["b"][0].weight.tolist() == original["b"][0].weight.tolist()


# Initial weights


@pytest.mark.parametrize("shape", [(3, 4), (9, 7, 3, 2), (0, 3)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xavier_uniform_", {"gain": 2.0}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 0.2}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("orthogonal_", {"gain": -2.0}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": 0.5, "a": 0.0, "b": 1.5}),
        ("trunc_normal_", {"a": 1.0, "b": 3.0}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_initial_weights_are_pytorchs_and_leave_the_stream_in_step(cpu, torch, name, options, shape):
    def drawn(library):
        library.manual_seed(3)
        return getattr(library.nn.init, name)(library.zeros(shape), **options).numpy(), library.rand((3,)).numpy()

    for ours, theirs in zip(drawn(pn), drawn(torch), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: F.silu(pn.ones(2), inplace=True), TypeError, "silu: .* leave out inplace"),
        (lambda: F.elu(pn.ones(2), "1"), TypeError, "elu: expected a number"),
        (lambda: nn.Dropout(1.5), ValueError, "Dropout: 1.5 is not a probability"),
        (lambda: nn.Embedding(4, 2, sparse=True), ValueError, "Embedding: sparse is not supported"),
        (lambda: nn.Embedding(4, 2, padding_idx=-5), ValueError, "padding_idx=-5 is not one of the 4 rows"),
        (lambda: nn.Embedding.from_pretrained(pn.ones(3)), ValueError, "is no table"),
        (lambda: nn.Flatten()(pn.ones(3)), ValueError, "axis 1 is out of range"),
        (lambda: nn.ModuleList(nn.ReLU()), TypeError, "put them in a list"),
        (lambda: nn.ModuleList([nn.ReLU]), TypeError, "ModuleList: .* is not a module"),
        (lambda: nn.ModuleList([nn.ReLU()])[1], IndexError, "no module 1 among its 1"),
        (lambda: nn.ModuleList([nn.ReLU()])["0"], TypeError, "must be an integer"),
        (lambda: nn.ModuleList([nn.ReLU()])(pn.ones(1)), TypeError, "ModuleList cannot be called"),
        (lambda: nn.ModuleDict([nn.ReLU()]), TypeError, "does not name its modules"),
        (lambda: nn.ModuleDict({"a.b": nn.ReLU()}), ValueError, "cannot name a module"),
        (lambda: nn.ModuleDict({"train": nn.ReLU()}), ValueError, "cannot name a module"),
        (lambda: nn.ModuleDict({"a": nn.ReLU()})["b"], KeyError, "there is no module .*b"),
        (lambda: nn.init.xavier_normal_(pn.ones(3)), ValueError, "xavier_normal_: the shape .* has no fan"),
        (lambda: nn.init.trunc_normal_(pn.ones(3), a=1, b=0), ValueError, "trunc_normal_: cannot draw"),
    ],
)
def test_mistakes_name_the_cause(cpu, mistake, error, message):
    with pytest.raises(error, match=message) as caught:
        mistake()
    assert isinstance(caught.value, pn.PortanetError)
