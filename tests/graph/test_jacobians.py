"""`vjp`, `jvp`, `jacobian`, `hessian` and `functional_call`, with `torch.func` as the oracle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet import nn
from tests.helpers.transforms import assert_same, random


def model(library):
    def f(parameters, x):
        hidden = library.tanh(parameters["w"] @ x + parameters["b"])
        return hidden * x.sum(), {"norm": (hidden * hidden).sum()}

    return f


def arguments():
    return {"w": random(2, 3), "b": random(2)}, random(3)


def converted(tree, convert):
    if isinstance(tree, dict):
        return {key: converted(item, convert) for key, item in tree.items()}
    return tuple(converted(item, convert) for item in tree) if isinstance(tree, tuple) else convert(tree)


USES = {
    "jvp": lambda func, f, args: func.jvp(f, args, args),
    "vjp": lambda func, f, args: func.vjp(f, *args)[1](f(*args)),
    "jacobian": lambda func, f, args: (func.jacobian if func is pn else func.jacrev)(f, (0, 1))(*args),
    "hessian": lambda func, f, args: func.hessian(f, 1)(*args),
    "jvp of grad": lambda func, f, args: func.jvp(func.grad(lambda *args: f(*args)[1]["norm"]), args, args),
    "grad of jvp": lambda func, f, args: func.grad(lambda *args: func.jvp(f, args, args)[1][0].sum(), (0, 1))(*args),
    "jvp of jvp": lambda func, f, args: func.jvp(lambda *args: func.jvp(f, args, args)[1], args, args),
    "vmap of jvp": lambda func, f, args: func.vmap(lambda v: func.jvp(lambda x: f(args[0], x), args[1:], (v,)))(
        args[0]["w"]
    ),
    "jvp of vmap": lambda func, f, args: func.jvp(func.vmap(f, (None, 0)), *[(args[0], args[0]["w"])] * 2),
    "vmap of hessian": lambda func, f, args: func.vmap(func.hessian(f, 1), (None, 0))(args[0], args[0]["w"]),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", USES)
def test_derivatives_match_pytorch(cpu, run, torch, name):
    theirs = USES[name](torch.func, model(torch), converted(arguments(), lambda x: torch.asarray(x.numpy())))
    ours = run(lambda args: USES[name](pn, model(pn), args))(arguments())
    assert_same(ours, converted(theirs, lambda x: pn.asarray(x.numpy())))


def test_a_pullback_serves_many_cotangents_and_nothing_stays_on_the_tape(cpu):
    x = random(3)
    y, pullback = pn.vjp(pn.sin, x)
    for scale in 1, 2:
        (found,) = pullback(np.full(3, scale))
        assert_same(found, scale * pn.cos(x))
    results = y, found, *pn.jvp(pn.sin, (x,), (x,)), pn.hessian(pn.sin)(x), pn.vmap(pn.grad(pn.sin))(x)
    assert not any(each.requires_grad for each in results)


def test_aux_is_passed_through(cpu):
    def f(x):
        return (x * x).sum(), {"twice": 2 * x, "label": "a"}

    x = random(2)
    aux = {"twice": 2 * x, "label": "a"}
    assert_same(pn.grad(f, has_aux=True)(x), (2 * x, aux))
    assert_same(pn.value_and_grad(f, has_aux=True)(x), (((x * x).sum(), aux), 2 * x))
    assert_same(pn.hessian(f, has_aux=True)(x), (2 * pn.eye(2), aux))
    assert_same([pn.vjp(f, x, has_aux=True)[2], pn.jvp(f, (x,), (x,), has_aux=True)[2]], [aux, aux])
    assert not pn.grad(f, has_aux=True)(x)[1]["twice"].requires_grad


def test_results_that_do_not_vary_have_zero_tangents(cpu):
    x = random(2)
    assert_same(pn.jvp(lambda x: (x, x.argmax(), pn.ones(3)), (x,), (x,))[1], (x, pn.asarray(0), pn.zeros(3)))
    assert pn.jvp(lambda x: x**3, (2.0,), (1.0,))[1].item() == 12


def test_a_models_parameters_are_trained_through_its_derivatives(cpu, run):
    layer, x = nn.Linear(3, 1), random(3)
    run(lambda x: pn.jvp(layer, (x,), (x,))[1].sum() + pn.jacobian(layer)(x).sum())(x).backward()
    assert_same(layer.weight.grad, 1 + x[None])


def test_jvp_goes_through_a_custom_backward_a_checkpoint_and_jit(cpu, run):
    tripled = pn.custom_vjp(lambda x: (pn.exp(x),) * 2, lambda out, grad: (3 * grad * out,))
    x = random(3)
    for f in tripled, pn.jit(tripled), lambda x: nn.checkpoint(tripled, x):
        assert_same(run(lambda x, f=f: pn.jvp(f, (x,), (x,))[1])(x), 3 * x * pn.exp(x))
        assert_same(run(pn.jacobian(f))(x), 3 * pn.eye(3) * pn.exp(x))


class Tied(nn.Module):
    def __init__(self):
        self.first, self.norm, self.second = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x, scale=1):
        return self.second(self.norm(self.first(x))) * scale


def test_functional_call_uses_the_given_tensors_and_leaves_the_module(cpu, run):
    module, other, x = Tied(), Tied(), random(4, 2)
    before, parameters = module.state_dict(), {name: each.detach() for name, each in other.named_parameters()}
    buffers = {name: each.copy() for name, each in other.named_buffers()}

    def loss(parameters, buffers):
        return nn.functional_call(module, (parameters, buffers), x, {"scale": 2}, strict=True).max()

    gradient = run(pn.grad(loss))
    for _ in range(2):
        other.zero_grad()
        other(x, 2).max().backward()
        assert_same(gradient(parameters, buffers), {name: each.grad for name, each in other.named_parameters()})
    assert_same(buffers, dict(other.named_buffers()))
    assert_same(module.state_dict(), before)
    assert module.second.weight is module.first.weight


def test_functional_call_under_jit_compiles_once(cpu, compilations):
    module, x = Tied().eval(), random(4, 2)
    compiled = pn.jit(lambda bias: module(x) - nn.functional_call(module, {"second.bias": bias}, x))
    compiled(random(2))
    compilations.clear()
    found = compiled(random(2))
    assert not compilations
    assert_allclose(found.detach()[0], module.second.bias.detach() - random(2), atol=1e-6)


def test_functional_call_keeps_mixed_precision(cpu):
    class Scale(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(pn.ones(2))

        def forward(self, x):
            return x * self.weight

    with pn.use_precision("mixed_bf16"):
        module = Scale()
    x = pn.ones(2, dtype=pn.bfloat16)
    assert nn.functional_call(module, module.state_dict(), x).dtype is module(x).dtype is pn.bfloat16


def on_host(x):
    return pn.custom_vjp(lambda x: (x, None), lambda _, grad: (pn.asarray(grad.numpy()),))(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pn.jvp(pn.sin, x, x), r"write jvp\(f, \(x,\), \(v,\)\)"),
        (lambda x: pn.jvp(pn.add, (x, x), (x,)), "the tangent has a tuple of 1 where it needs the form of a list of 2"),
        (lambda x: pn.jvp(pn.sin, (x,), (x[1:],)), r"a tangent of shape \(1,\)"),
        (lambda x: pn.jvp(pn.sin, (x,), (None,)), "a tangent is a tensor"),
        (lambda x: pn.jvp(on_host, (x,), (x,)), "cannot be transposed"),
        (lambda x: pn.vjp(pn.sin, pn.arange(2)), "vjp: there is no derivative with respect to int64"),
        (lambda x: pn.vjp(lambda x: "a", x), "returned a str"),
        (lambda x: pn.vjp(pn.sin, x)[1](x.sum()), r"a cotangent of shape \(\)"),
        (lambda x: pn.vjp(pn.sin, x, has_aux=True), "returns a pair"),
        (lambda x: pn.jacobian(pn.argmax)(x), "int64 has no derivative"),
        (lambda x: pn.hessian(pn.sin, 1)(x), "hessian: argnums is 1"),
        (lambda x: nn.functional_call(pn.sin, {}, x), "expected a module"),
        (lambda x: nn.functional_call(Tied(), [x], x), "tensors by name"),
        (lambda x: nn.functional_call(Tied(), {"bias": x}, x), "no parameter or buffer 'bias'"),
        (lambda x: nn.functional_call(Tied(), {"first.weight": x}, x), r"first.weight has the shape \(2,\)"),
        (lambda x: nn.functional_call(Tied(), {"first.bias": x}, x, strict=True), "first.weight, .* is not given"),
        (lambda x: nn.functional_call(Tied(), [{"first.bias": x}] * 2, x), "in two of the dicts"),
        (lambda x: nn.functional_call(Tied(), Tied().state_dict() | {"first.weight": pn.eye(2)}, x), "are tied"),
    ],
)
def test_mistakes_are_named(cpu, call, message):
    with pytest.raises(pn.PortanetError, match=message):
        call(random(2))
