"""`pn.vmap`, alone and with the other transforms. The conformance suite checks it on each op."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn
from portanet.errors import TransformError
from portanet.nn import functional as F
from tests.helpers.memory import resting_memory
from tests.helpers.transforms import assert_same, gradients, looped, random


def test_axes_nest_as_the_arguments_and_results_do(cpu, run):
    @dataclasses.dataclass
    class Pair:
        left: pn.Tensor
        right: pn.Tensor

    def f(pair, named, power, *, shift):
        return {"sum": pair.left * pair.right + named["a"] ** power + shift, "shared": named["b"] * 2, "none": None}

    left, right, a, b, shift = random(4, 3), random(3, 4), random(3, 4), random(2), random(4, 3)
    mapped = pn.vmap(f, (Pair(0, 1), {"b": None, "a": -1}, None), {"sum": 1, "shared": None, "none": 0})
    result = run(mapped)(Pair(left, right), {"a": a, "b": b}, 2, shift=shift)
    assert_same(result, {"sum": left.T * right + a**2 + shift.T, "shared": b * 2, "none": None})


def test_arrays_constants_and_no_examples(cpu):
    assert_array_equal(pn.vmap(lambda x: x.sum())(np.ones((2, 3), np.float32)), [3, 3])
    assert_same(pn.vmap(lambda x: (1.5, pn.ones(2)))(random(3)), (pn.full(3, 1.5), pn.ones((3, 2))))
    assert pn.vmap(lambda x: x @ pn.ones((3, 5)))(pn.ones((0, 3))).shape == (0, 5)


def test_levels_nest_and_keep_apart(engine, run):
    xs, ys = random(3, 5), random(4, 5)
    distances = run(lambda xs, ys: pn.vmap(lambda x: pn.vmap(lambda y: ((x - y) ** 2).sum() + x @ y)(ys))(xs))
    assert_same(distances(xs, ys), ((xs[:, None] - ys) ** 2).sum(-1) + xs @ ys.T)


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2)), (4,)),
    "cnn": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Conv2d(4, 2, 2, 2)
        ),
        (1, 2, 6, 6),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True), (1, 3, 8)),
    "lstm": (lambda: nn.LSTM(3, 4), (5, 3)),
}


def loss_of(model):
    def loss(parameters, x):
        out = nn.functional_call(model, parameters, x)
        return pn.sin(out[0] if isinstance(out, tuple) else out).sum()

    return loss


@pytest.mark.parametrize("name", MODELS)
def test_per_example_gradients_are_those_of_a_loop(cpu, run, name):
    model = MODELS[name][0]()
    xs, parameters = random(3, *MODELS[name][1]), model.state_dict()
    gradient = pn.grad(loss_of(model))
    assert_same(run(pn.vmap(gradient, (None, 0)))(parameters, xs), looped(lambda x: gradient(parameters, x), xs))


@pytest.mark.parametrize("name", MODELS)
def test_a_module_under_vmap_trains_as_in_a_loop(cpu, run, name):
    model = MODELS[name][0]()
    xs = random(3, *MODELS[name][1])

    def loss(x):
        return loss_of(model)({}, x)

    assert_same(gradients(model, run(pn.vmap(loss))(xs)), gradients(model, looped(loss, xs)))


@pytest.mark.parametrize("name", MODELS)
def test_an_ensemble_is_a_vmap_over_parameters(cpu, name):
    models = [MODELS[name][0]() for _ in range(2)]
    stacked = looped(lambda model: model.state_dict(), models)
    x, both = random(*MODELS[name][1]), pn.value_and_grad(loss_of(models[0]))
    assert_same(pn.vmap(both, (0, None))(stacked, x), looped(lambda model: both(model.state_dict(), x), models))


@pytest.mark.parametrize(("name", "family"), [("mlp", "matmul"), ("cnn", "contraction"), ("transformer", "attention")])
@pytest.mark.long
def test_batches_use_the_real_kernels_and_no_more_launches(opencl, compilations, name, family):
    model = MODELS[name][0]()
    gradient, kernels = pn.grad(loss_of(model)), []
    for count in 2, 6:
        xs = random(count, *MODELS[name][1])
        found = pn.jit(pn.vmap(gradient, (None, 0)))(model.state_dict(), xs)
        kernels.append([step.action.name for step in compilations[-1].steps])
    assert len(kernels[0]) == len(kernels[1])
    assert any(family in each for each in kernels[1])
    with pn.use_engine("cpu"):
        gradient, xs = pn.grad(loss_of(model.to("cpu"))), xs.to_device("cpu")
        assert_same(found, looped(lambda x: gradient(model.state_dict(), x), xs))


def test_the_gradient_of_a_shared_weight_is_never_one_for_each_example(cpu):
    table, layer, tokens = nn.Embedding(500, 64), nn.Linear(64, 500), pn.arange(200)
    start = resting_memory()
    pn.vmap(lambda token: layer(table(token)).sum())(tokens).sum().backward()
    assert pn.memory_stats().peak - start < 10 * 500 * 64 * 4


def test_a_gradient_flows_through_per_example_gradients(cpu, run):
    """As in meta-learning: each task takes a step of its own, and the start is trained through it."""
    model = MODELS["mlp"][0]()
    loss, xs = loss_of(model), random(3, 4)

    def adapted(parameters, x):
        steps = pn.grad(loss)(parameters, x)
        return loss({name: each - 0.1 * steps[name] for name, each in parameters.items()}, -x)

    mapped = pn.grad(lambda parameters: pn.vmap(adapted, (None, 0))(parameters, xs).sum())
    plain = pn.grad(lambda parameters: sum(adapted(parameters, x) for x in xs))
    assert_same(run(mapped)(model.state_dict()), plain(model.state_dict()))


def test_detach_and_no_grad_hold_on_both_sides(cpu):
    def f(x):
        with pn.no_grad():
            frozen = pn.exp(x)
        return (x * x.detach() * frozen).sum()

    xs = random(3, 2)
    assert_same(pn.grad(lambda xs: pn.vmap(f)(xs).sum())(xs), xs * pn.exp(xs))
    assert_same(pn.vmap(pn.grad(f))(xs), xs * pn.exp(xs))


def test_a_custom_backward_is_used_on_both_sides(cpu, run):
    scaled = pn.custom_vjp(lambda x, w: (x * w, (x, pn.exp(w))), lambda saved, g: (3 * g * saved[1], g * saved[0]))
    xs, w = random(3, 2), random(2)
    inside = run(pn.vmap(pn.grad(lambda x, w: scaled(x, w).sum(), (0, 1)), (0, None)))(xs, w)
    outside = run(pn.grad(lambda xs, w: pn.vmap(scaled, (0, None))(xs, w).sum(), (0, 1)))(xs, w)
    assert_same(inside, (pn.broadcast_to(3 * pn.exp(w), (3, 2)), xs))
    assert_same(outside, (inside[0], xs.sum(0)))


@pytest.mark.parametrize("order", ["vmap(grad(checkpoint))", "grad(vmap(checkpoint))", "grad(checkpoint(vmap))"])
def test_a_checkpoint_gives_the_same_gradients_in_less_memory(cpu, run, order):
    def deep(x):
        for _ in range(8):
            x = pn.sin(x)
        return x

    def gradient_and_peak(checkpoint):
        def chain(x, block=deep):
            for _ in range(4):
                x = checkpoint(block, x)
            return x.sum()

        gradient = {
            "vmap(grad(checkpoint))": pn.vmap(pn.grad(chain)),
            "grad(vmap(checkpoint))": pn.grad(lambda xs: pn.vmap(chain)(xs).sum()),
            "grad(checkpoint(vmap))": pn.grad(lambda xs: chain(xs, pn.vmap(deep))),
        }[order]
        start = resting_memory()
        return gradient(xs), pn.memory_stats().peak - start, run(gradient)(xs)

    xs = random(4, 4096)
    (plain, most, _), (found, peak, compiled) = map(gradient_and_peak, [lambda f, x: f(x), nn.checkpoint])
    assert_same([found, compiled], [plain, plain])
    assert peak < 0.6 * most


def test_a_compiled_function_runs_under_vmap(cpu):
    f, xs = pn.jit(lambda x: pn.tanh(x).sum()), random(3, 2)
    assert_same(pn.vmap(f)(xs), looped(f, xs))
    assert_same(pn.vmap(pn.grad(f))(xs), looped(pn.grad(f), xs))


def test_a_symbolic_graph_may_hold_a_vmap(cpu):
    x = pn.graph.var("x")
    y = pn.vmap(lambda row: row @ row)(x)
    found = pn.graph.Executor([y, *pn.graph.gradient(y.sum(), [x])]).run({x: pn.asarray([[1.0, 2], [3, 4]])})
    assert_allclose(found[0], [5, 25])
    assert_allclose(found[1], [[2, 4], [6, 8]])


def test_each_example_draws_as_it_would_in_a_loop(cpu, run):
    for f in lambda x: F.dropout(x, 0.5), lambda x: x + pn.randn(40):
        pn.manual_seed(0)
        expected = looped(f, pn.ones((3, 40)))
        pn.manual_seed(0)
        assert_same(run(pn.vmap(f))(pn.ones((3, 40))), expected)
        assert np.any(expected[0].numpy() != expected[1].numpy())


def test_attention_drops_the_same_weights_in_both_passes(each_engine):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    def seeded(f, *args):
        pn.manual_seed(0)
        return f(*args)

    xs, gradient = random(2, 1, 4, 2), pn.grad(lambda x: attend(x).sum())
    assert_same(seeded(pn.vmap(gradient), xs), seeded(looped, gradient, xs))
    assert_same(seeded(pn.jacobian(attend), xs[0]).sum((0, 1, 2)), seeded(gradient, xs[0]))


def test_writes_reach_local_tensors_and_mapped_arguments(cpu, run):
    def f(x, counter):
        out = pn.zeros(3)
        out[1:] = x
        out *= x[0]
        counter += x.sum()
        return out

    xs, counters = random(4, 2), pn.ones(4)
    assert_same(run(pn.vmap(f))(xs, counters), pn.pad(xs, ((0, 0), (1, 0))) * xs[:, :1])
    assert_same(counters, 1 + xs.sum(1))
    gradient, spare = pn.grad(lambda x: f(x, pn.ones(())).sum()), pn.ones(4)
    assert_same(pn.grad(lambda xs: pn.vmap(f)(xs, spare).sum())(xs), looped(gradient, xs))


def test_a_write_to_one_outside_tensor_is_refused_and_undone(cpu, run):
    norm = nn.BatchNorm1d(2)
    with pytest.raises(TransformError, match="batch normalization"):
        run(pn.vmap(norm))(random(3, 4, 2))
    assert_array_equal(norm.running_mean, [0, 0])
    assert pn.vmap(norm.eval())(random(3, 4, 2)).shape == (3, 4, 2)


def test_a_shared_value_can_be_read(cpu):
    assert_same(
        pn.vmap(pn.grad(lambda w, x: x * w * w.item()), (None, 0))(pn.asarray(2.0), pn.ones(2)), pn.full(2, 2.0)
    )


def test_a_tensor_that_escapes_says_so(cpu, run):
    kept = []
    pn.vmap(kept.append)(random(3, 2))
    assert repr(kept[0]) == "Tensor(<batched>, shape=(2,), dtype=float32)"
    for use in lambda: kept[0] + 1, lambda: kept[0].reshape(1, 2):
        with pytest.raises(TransformError, match="kept outside"):
            run(use)()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pn.vmap(3), "expected a function"),
        (lambda x: pn.vmap(pn.add)(x, x.T), r"3 for axis 0 of the shape \(3, 2\), and 2 for axis 0"),
        (lambda x: pn.vmap(pn.sin, axis_size=4)(x), "4 for axis_size"),
        (lambda x: pn.vmap(pn.sin, None)(x), "nothing gives the number of examples"),
        (lambda x: pn.vmap(pn.sin, 2)(x), "in_axes"),
        (lambda x: pn.vmap(pn.sin, (0, 0))(x), "in_axes has a tuple of 2 where it needs the form of a tuple of 1"),
        (lambda x: pn.vmap(pn.sin, out_axes=2)(x), "out_axes"),
        (lambda x: pn.vmap(pn.sin, out_axes=None)(x), "differs between examples"),
        (lambda x: pn.vmap(pn.add)(x, 1.0), "a float has no axis"),
        (lambda x: pn.vmap(pn.add)(x, x.sum()), "0-d tensor"),
        (lambda x: pn.vmap(lambda x: x if x.sum() > 0 else -x)(x), "reading a tensor's value"),
        (lambda x: pn.vmap(lambda x: x[x > 0])(x), "shape depends on values"),
        (lambda x: pn.vmap(pn.one_hot)(pn.arange(3)), "one_hot without num_classes"),
        (lambda x: pn.vmap(lambda x: x.sum().backward())(x.requires_grad_()), "use pn.grad"),
        (lambda x: pn.vmap(lambda i: x[i])(pn.arange(5)).numpy(), "out of range"),
    ],
)
def test_mistakes_are_named(cpu, call, message):
    with pytest.raises(pn.PortanetError, match=message):
        call(random(3, 2))
