"""A compiled function whose arguments change size."""

import warnings

import numpy as np
import pytest

import portanet as pn
from portanet import nn
from portanet.graph import jit
from portanet.nn import functional as F
from tests.helpers.transforms import assert_same, random


def is_specialized(plan):
    return {spec.specialize for spec in plan.specs()}


def test_later_sizes_build_no_kernel_and_are_right(opencl):
    def attend(x):
        return F.softmax(x @ x.T / x.shape[0], -1) @ x

    compiled, runtime, built = pn.jit(attend), pn.asarray(0).device.engine.runtime, []
    for length in (20, 33, 50, 64, 17, 257, 100):  # all wider than a vector
        x = np.random.default_rng(length).normal(size=(length, 24)).astype(np.float32)
        found = compiled(pn.asarray(x)).numpy()
        built.append(runtime.kernels_built)
        with pn.use_engine("cpu"):
            np.testing.assert_allclose(found, attend(pn.asarray(x)).numpy(), atol=1e-5)
    assert len(set(built[2:])) == 1


def test_a_training_step_over_any_sizes_equals_the_eager_one(cpu):
    def train(wrap):
        pn.manual_seed(0)
        embed, lstm, head = layers = nn.ModuleList([nn.Embedding(9, 4), nn.LSTM(4, 4), nn.Linear(4, 3)])
        opt = pn.optim.SGD(layers.parameters(), lr=0.5)

        @wrap
        def step(tokens):
            opt.zero_grad()
            F.cross_entropy(head(lstm(embed(tokens))[0].sum(axis=0) / len(tokens)), tokens[0] % 3).backward()
            opt.step()

        for shape in (5, 2), (7, 2), (1, 3), (4, 1), (7, 2), (30, 6):
            step(pn.randint(0, 9, shape))
        return layers.state_dict()

    assert_same(train(pn.jit), train(lambda step: step))


def test_the_backward_pass_of_a_compiled_module_takes_any_size_too(cpu, compilations):
    model = nn.Linear(3, 2)
    compiled = pn.jit(model)
    for rows in 4, 5, 6:
        x = random(rows, 3)
        model.zero_grad()
        compilations.clear()
        compiled(x).backward(pn.ones((rows, 2)))
        assert_same(model.weight.grad, pn.ones((2, rows)) @ x)
    assert not any(True in is_specialized(plan) for plan in compilations)


def test_kernels_that_the_change_does_not_reach_are_kept(cpu, compilations):
    compiled, weight = pn.jit(lambda x, weight: (pn.exp(x), weight + 1)), random(7)
    for x in random(3), random(4):
        compiled(x, weight)
    assert is_specialized(compilations[-1]) == {True, False}


def test_a_loop_keeps_its_bodys_kernels_at_a_new_length(cpu, compilations):
    compiled, start = pn.jit(lambda xs: pn.scan(lambda c, x: (pn.tanh(c + x), None), start, xs)[0]), random(3)
    bodies = []
    for xs in random(4, 3), random(9, 3):
        compiled(xs)
        bodies += [step.body.specs() for plan in compilations for step in plan.steps if step.body]
        compilations.clear()
    assert len(bodies) == 2
    assert bodies[0] == bodies[1]


@pytest.mark.parametrize(
    ("specialize", "expected"),
    [(None, [True, False, True]), (True, [True, True]), (False, [False, False])],
)
def test_which_shapes_are_specialized(cpu, compilations, monkeypatch, specialize, expected):
    monkeypatch.setattr(jit, "_REPLAYS_BEFORE_SPECIALIZING", 3)
    compiled, first, recurring = pn.jit(pn.exp, specialize=specialize), random(3), random(4)
    compilations.clear()
    for x in first, *[recurring] * 8:
        compiled(x)
    assert list(map(is_specialized, compilations)) == [{each} for each in expected]


def test_new_sizes_warn_only_once_programs_push_one_another_out(cpu, monkeypatch):
    monkeypatch.setattr(jit, "_MOST_FOR_ANY_SIZE", 12)
    compiled = pn.jit(lambda x: x + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for length in range(2, 15):
            compiled(pn.ones(length))
    with pytest.warns(pn.errors.PortanetWarning, match="keep to 12 shapes"):
        [compiled(pn.ones(length)) for length in range(15, 25)]
