"""What an engine's `DeviceInfo` declines, it is never sent."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet import nn
from portanet.engines import Kernel, ScalarProgram, Store
from portanet.nn import functional as F
from tests.helpers.engines import RowsInNumPy


def written_slots(spec):
    if written := getattr(spec, "out", None) or getattr(spec, "target", None):
        return {written.slot}
    programs = [each for name in spec.__slots__ if isinstance(each := getattr(spec, name), ScalarProgram)]
    return {step.operand.slot for each in programs for step in each.instructions if isinstance(step, Store)}


class Watching(RowsInNumPy):
    """Notes the most buffers and scalars of any launch, and whether one had a written buffer in two regions."""

    def __init__(self, **limits):
        self.limits, self.buffers, self.scalars, self.has_aliased = limits, 0, 0, False

    def describe(self):
        return replace(super().describe(), **self.limits)

    def compile(self, specs):
        def watched(spec, kernel):
            def launch(regions, scalars):
                buffers = [id(buffer) for buffer, _ in regions]
                self.buffers, self.scalars = max(self.buffers, len(set(buffers))), max(self.scalars, len(scalars))
                self.has_aliased |= any(buffers.count(buffers[slot]) > 1 for slot in written_slots(spec))
                kernel.launch(regions, scalars)

            return Kernel(kernel.name, launch)

        return list(map(watched, specs, super().compile(specs)))


def train(engine):
    with pn.use_engine(pn.Device("watching:0", engine, resolve=None)):
        pn.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 9))
        optimizer, tokens, log = pn.optim.AdamW(model.parameters()), pn.arange(9), pn.zeros(3)

        @pn.jit
        def step(at):
            optimizer.zero_grad()
            last, each = pn.scan(lambda total, row: (pn.tanh(total + row),) * 2, pn.zeros(9), model(tokens))
            loss = F.cross_entropy(each + last, tokens)
            loss.backward()
            optimizer.step()
            log[at] = loss.detach()

        for at in range(3):
            step(pn.asarray(at))
        return log.numpy()


def test_without_limits_a_step_works_in_place_with_many_buffers():
    train(engine := Watching())
    assert engine.has_aliased
    assert engine.buffers > 7


def test_an_engine_may_decline_to_work_in_place():
    assert_allclose(train(engine := Watching(in_place=False)), train(Watching()), rtol=1e-6)
    assert not engine.has_aliased


@pytest.mark.parametrize("most", [5, 7])
def test_buffers_are_counted_apart_from_scalars(most):
    assert_allclose(train(engine := Watching(max_bindings=most)), train(Watching()), rtol=1e-6)
    assert most - 1 <= engine.buffers <= most


def test_scalars_take_no_binding():
    with pn.use_engine(pn.Device("watching:0", engine := Watching(max_bindings=4), resolve=None)):
        assert_allclose(F.gelu(pn.ones(3), approximate="tanh").numpy(), np.full(3, 0.841192), rtol=1e-6)
    assert engine.scalars + engine.buffers > 4 >= engine.buffers
