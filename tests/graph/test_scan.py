"""`pn.scan` gives what a Python loop gives, from one trace of its body."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from portanet import nn, optim
from portanet.errors import IndexingError
from portanet.nn import functional as F
from tests.helpers.memory import resting_memory
from tests.helpers.transforms import assert_same, gradients, looped, random, stacked


def python_scan(fn, carry, xs, reverse=False):
    ys, order = [], -1 if reverse else 1
    for x in list(xs)[::order]:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, stacked(ys[::order])


def rnn(scan, reverse=False):
    def loss(w, h, xs):
        def step(h, x):
            h = pn.tanh(h @ w + x)
            return h, (h * x, h.sum())

        last, (products, sums) = scan(step, h, xs, reverse=reverse)
        return pn.sin(last).sum() + pn.sin(products).sum() + (sums * pn.arange(len(xs))).sum()

    return loss


OPERANDS = (3, 3), (2, 3), (5, 2, 3)


@pytest.mark.parametrize("reverse", [False, True])
def test_values_and_gradients_are_a_loops(each_engine, run, reverse):
    given = [random(*shape) for shape in OPERANDS]
    ours, plain = (pn.value_and_grad(rnn(scan, reverse), (0, 1, 2)) for scan in (pn.scan, python_scan))
    assert_same(run(ours)(*given), plain(*given))


TRANSFORMS = {
    "hessian": lambda f: pn.hessian(f, (0, 1)),
    "jvp": lambda f: lambda *given: pn.jvp(f, given, [pn.cos(each) for each in given]),
    "grad(jit)": lambda f: pn.grad(pn.jit(f), (0, 1, 2)),
    "grad(checkpoint)": lambda f: pn.grad(lambda *given: nn.checkpoint(f, *given), (0, 1, 2)),
    "vmap(grad)": lambda f: lambda w, h, xs: pn.vmap(pn.grad(f, (0, 1, 2)), (None, 0, 1))(w, h, xs),
    "grad(vmap)": lambda f: pn.grad(lambda w, h, xs: pn.vmap(f, (None, None, 1))(w, h[0], xs).sum(), (0, 1, 2)),
    "vmap of the closure": lambda f: lambda w, h, xs: pn.vmap(pn.grad(f), (0, None, None))(pn.stack([w, -w]), h, xs),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_transforms_apply_to_it(cpu, run, name):
    given = [random(*shape) / 2 for shape in OPERANDS]
    assert_same(run(TRANSFORMS[name](rnn(pn.scan)))(*given), TRANSFORMS[name](rnn(python_scan))(*given))


def halved_gradient(x):
    return pn.custom_vjp(lambda x: (pn.sin(x), pn.cos(x)), lambda slope, grad: (grad * slope / 2,))(x)


def written_without_grad(x):
    y = x * 2
    with pn.no_grad():
        y += 1
    return y * y


BODIES = {
    "grad": lambda scan, h, x: pn.grad(lambda h: pn.sin(h * x).sum())(h),
    "vmap": lambda scan, h, x: pn.vmap(lambda row: pn.tanh(row * h.sum()))(x),
    "scan": lambda scan, h, x: scan(lambda c, row: (pn.sin(c + row), c * x[0]), h[0], h)[1],
    "custom_vjp": lambda scan, h, x: halved_gradient(h + x),
    "checkpoint": lambda scan, h, x: nn.checkpoint(lambda h: pn.sin(pn.sin(h * x)), h),
    "jit": lambda scan, h, x: pn.jit(pn.sin)(h * x),
    "detach": lambda scan, h, x: pn.sin(h.detach() * h + x),
    "no_grad": lambda scan, h, x: pn.sin(written_without_grad(h)) + x,
    "split": lambda scan, h, x: pn.stack(pn.unstack(h * x)[::-1]),
    "layer_norm": lambda scan, h, x: F.layer_norm(h + x, (3,), x[0], x[1]),
    "array": lambda scan, h, x: h * pn.asarray([1.0, 0.5, 2]) + x,
}


@pytest.mark.parametrize("name", BODIES)
def test_the_body_may_use_anything(cpu, run, name):
    def both(scan):
        def loss(h, xs):
            last, ys = scan(lambda h, x: (BODIES[name](scan, h, x), h), h, xs)
            return last.sum() + pn.sin(ys).sum()

        return pn.value_and_grad(loss, (0, 1))

    given = random(2, 3), random(3, 2, 3)
    assert_same(run(both(pn.scan))(*given), both(python_scan)(*given))


def test_carries_may_swap_alias_and_count(engine, run):
    def step(carry, x):
        a, b, count, _, same = carry
        return (b, a + b, count + 1, x, same), {"a": a, "again": a, "x": x.T, "one": pn.ones(()), "none": None}

    start, xs = (random(2, 2).T, random(3, 2)[1:], pn.asarray(0), random(2, 2), random(4)), random(5, 2, 2)[::-1]
    before = [each.copy() for each in start]
    assert_same(run(pn.scan)(step, start, xs), python_scan(step, start, xs))
    assert_same(list(start), before)


def test_numbers_a_length_and_no_steps(cpu, run):
    assert_same(run(pn.scan)(lambda n, _: (n * 2, n), 1, length=4), (pn.asarray(16), pn.asarray([1, 2, 4, 8])))
    assert_same(run(pn.scan)(lambda c, x: (c + x, c), random(2), pn.ones((0, 2))), (random(2), pn.ones((0, 2))))
    assert_same(run(pn.scan)(lambda c, x: (c, c), pn.ones(0), pn.ones(3)), (pn.ones(0), pn.ones((3, 0))))
    assert_same(run(pn.scan)(lambda c, x: (None, x + 1), None, random(1, 2)), (None, random(1, 2) + 1))
    assert run(pn.scan)(lambda c, x: (None, None), None, length=3) == (None, None)


def test_the_body_runs_once_and_the_program_does_not_grow(cpu, compilations):
    calls, sizes = [], []

    def loss(xs):
        return pn.scan(lambda c, x: calls.append(1) or (pn.sin(c + x), c), pn.zeros(2), xs)[1].sum()

    for length in 4, 400:
        xs = random(length, 2)
        compilations.clear()
        pn.jit(pn.grad(loss))(xs)
        sizes.append([len(plan.steps) for plan in compilations])
    assert len(calls) == 2
    assert sizes[0] == sizes[1]


def test_an_eager_scan_is_compiled_once_and_follows_its_closure(cpu, compilations):
    def decayed(rate, w):
        return pn.scan(lambda c, x: (c * rate + w * x, None), pn.asarray(0.0), pn.ones(3))[0].item()

    assert decayed(0.5, pn.asarray(1.0)) == 1.75
    compilations.clear()
    assert decayed(0.5, pn.asarray(2.0)) == 3.5
    assert not compilations
    assert decayed(2.0, pn.asarray(1.0)) == 7


def test_the_backward_pass_keeps_only_the_carries(cpu):
    def step(h, _):
        for _ in range(10):
            h = pn.sin(h)
        return h, None

    h = random(4096)
    start = resting_memory()
    pn.grad(lambda h: pn.scan(step, h, length=50)[0].sum())(h)
    assert pn.memory_stats().peak - start < 80 * 4096 * 4


def test_a_module_trains_and_updates_its_buffers(cpu, run):
    def trained(scan, wrap):
        pn.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def train(xs):
            optimizer.zero_grad()
            scan(lambda h, x: (model(h + x), h), pn.zeros((4, 3)), xs)[1].max(0).sum().backward()
            optimizer.step()

        for is_training in True, True, False:
            model.train(is_training)
            train(random(3, 4, 3))
        assert not model[1].running_mean.requires_grad
        return model.state_dict()

    assert_same(trained(pn.scan, run), trained(python_scan, lambda f: f))


def test_the_backward_pass_sees_the_body_as_it_was(cpu):
    layer, scale, xs = nn.Linear(2, 2), [2.0], random(3, 2)
    ours, plain = (scan(lambda h, x: (layer(h + x) * scale[0], h), xs[0], xs)[0] for scan in (pn.scan, python_scan))
    scale[0] = 5.0
    with pn.no_grad():
        layer.weight *= 3
    assert_same(gradients(layer, ours), gradients(layer, plain))


def test_each_step_and_call_draws_anew_and_the_gradient_has_the_same_mask(cpu, run):
    both = run(lambda xs: pn.jvp(lambda xs: pn.scan(lambda c, x: (c, F.dropout(x, 0.5)), None, xs)[1], (xs,), (xs,)))
    pn.manual_seed(0)
    expected = looped(lambda x: F.dropout(x, 0.5), pn.ones((6, 30)))
    pn.manual_seed(0)
    for half in expected[:3], expected[3:]:
        assert_same(both(pn.ones((3, 30))), (half, half))
    noise = pn.vmap(lambda _: pn.scan(lambda c, _: (c, pn.randn(())), None, length=3)[1])(pn.ones(2))
    assert len(np.unique(noise.numpy())) == 6


def test_a_bad_index_in_the_body_is_reported_and_spoils_no_parameter(engine, run):
    table = nn.Embedding(4, 2)
    optimizer, before = optim.SGD(table.parameters(), lr=1), table.weight.numpy()

    def train(tokens):
        pn.scan(lambda total, token: (total + table(token).sum(), None), 0.0, tokens)[0].backward()
        optimizer.step()

    with pytest.raises(IndexingError, match="9"):
        (run(train)(pn.asarray([1, 9, 2])), pn.synchronize())
    assert_array_equal(table.weight.numpy(), before)


def test_with_jit_off_each_step_has_values(python):
    scanned = "pn.scan(lambda c, x: (c + x.item(), c), 0, pn.arange(4), reverse=True)"
    script = f"import portanet as pn; print({scanned}[1].tolist())"
    assert python(script, PORTANET_JIT=0, PORTANET_ENGINE="cpu").stdout == "[6, 5, 3, 0]\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pn.scan(3, 0, x), "expected a function"),
        (lambda x: pn.scan(lambda c, x: c, 0, x), "return a pair"),
        (lambda x: pn.scan(lambda c, x: (c, x), 0), "nothing gives the number of steps"),
        (lambda x: pn.scan(lambda c, x: (c, x), 0, (x, x.T)), r"3 for the shape \(3, 2\), and 2 for"),
        (lambda x: pn.scan(lambda c, x: (c, x), 0, x, length=4), "4 for length"),
        (lambda x: pn.scan(lambda c, x: (c, x), 0, x.sum()), "0-d tensor"),
        (lambda x: pn.scan(lambda c, x: (c, x), "a", x), "the carry holds a str"),
        (lambda x: pn.scan(lambda c, x: (c + x, x), 0.0, x), r"shape \(\) became \(2,\)"),
        (lambda x: pn.scan(lambda c, x: (c + x.sum(), x), 0, x), "int64 became float32"),
        (lambda x: pn.scan(lambda c, x: ((x, x), x), [x[0]], x), "a tuple of 2 where it needs the form of a list of 1"),
        (lambda x: pn.scan(lambda c, x: (x, x), None, x), "where init has None"),
        (lambda x: pn.scan(lambda c, x: (c, x.sum().item()), 0, x), "traced only once, so reading a tensor's value"),
        (lambda x: pn.scan(lambda c, x: (c, x.sum().backward()), 0, x.requires_grad_()), r"scan: .* backward\(\)"),
    ],
)
def test_mistakes_are_named(cpu, call, message):
    with pytest.raises(pn.PortanetError, match=message):
        call(random(3, 2))


def test_gradients_pass_through_an_outside_tensor_that_starts_without_one(cpu, run):
    def through_a_cache(xs):
        cache = pn.zeros(3)

        def step(at, x):
            cache[at] = x
            return at + 1, cache.sum()

        return pn.scan(step, 0, xs)[1].sum()

    assert run(pn.grad(through_a_cache))(pn.ones(3)).tolist() == [3, 2, 1]


def test_a_carry_that_the_loss_does_not_use_gives_no_nan(cpu):
    w, unused = pn.ones(2, requires_grad=True), pn.ones(2, requires_grad=True)

    def step(carry, x):
        h = carry[0] + w * x
        return (h, pn.sqrt((h * h).sum()), carry[2] + 1), h * unused

    (h, _, count), _ = pn.scan(step, (pn.zeros(2), 0.0, 0.0), pn.asarray([0.0, 1.0, 1.0]))
    h.sum().backward()
    assert w.grad.tolist() == [2, 2]
    assert unused.grad is None
    assert not count.requires_grad


def test_a_constant_carry_gives_no_nan_in_forward_mode(cpu):
    def integral(w):
        return pn.scan(lambda c, _: ((c[0] + w * w * pn.sqrt(c[1]), c[1] + 1), None), (0.0, 0.0), length=2)[0][0]

    assert pn.jvp(integral, (1.0,), (1.0,))[1].item() == pn.hessian(integral)(1.0).item() == 2


def test_stacked_layers_may_have_buffers(cpu, run):
    norm, x = nn.BatchNorm1d(3).eval(), random(5, 3)
    stacks = {name: pn.stack([each, each + 1]) for name, each in norm.state_dict().items()}
    found, _ = run(lambda x: pn.scan(lambda x, state: (nn.functional_call(norm, state, x), None), x, stacks))(x)
    for at in range(2):
        x = nn.functional_call(norm, {name: each[at] for name, each in stacks.items()}, x)
    assert_same(found, x)


def test_functional_call_passes_on_a_buffer_that_is_assigned(cpu, run):
    class Counter(nn.Module):
        def forward(self):
            self.count = self.count + 1

    counter, given = Counter(), pn.asarray(5)
    counter.register_buffer("count", pn.asarray(0))
    run(lambda count: nn.functional_call(counter, {"count": count}))(given)
    assert (given.item(), counter.count.item()) == (6, 0)
