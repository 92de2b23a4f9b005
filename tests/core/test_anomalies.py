"""`pn.detect_anomaly` names the first op that makes a NaN or an infinity, with its layer and the user's line."""

import math
import re

import pytest

import portanet as pn
from portanet import nn, optim
from portanet.errors import AnomalyError
from portanet.nn import functional as F


class Root(nn.Module):
    def forward(self, x):
        return pn.sqrt(x) * 2


class Net(nn.Module):
    def __init__(self):
        self.root = Root()

    def forward(self, x):
        return self.root(x + 1).sum()


PLACE = f"sqrt in the layer Net/root:Root, called at {re.escape(__file__)}:{Root.forward.__code__.co_firstlineno + 1},"
WRAPPERS = {
    "plain": lambda net: net,
    "jit": pn.jit,
    "vmap": lambda net: lambda x: pn.vmap(net)(x).sum(),
    "checkpoint": lambda net: lambda x: nn.checkpoint(net, x),
    "scan": lambda net: lambda x: pn.scan(lambda total, each: (total + net(each), None), 0.0, x)[0],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_op_its_layer_and_its_line_are_named(engine, wrapper):
    f = WRAPPERS[wrapper](Net())
    assert math.isnan(f(pn.asarray([3.0, -2.0])).item())
    with pn.detect_anomaly():
        assert pn.grad(f)(pn.asarray([3.0, 0.0])).tolist() == [0.5, 1]
        with pytest.raises(AnomalyError, match=f"^{PLACE} made a NaN"):
            f(pn.asarray([3.0, -2.0]))
        loss = f(pn.asarray([3.0, -1.0], requires_grad=True))
        with pytest.raises(AnomalyError, match=f"^the backward pass of {PLACE} made an infinity"):
            loss.backward()


def test_a_backward_pass_alone_is_checked_too(cpu):
    loss = Net()(pn.asarray([-1.0], requires_grad=True))
    with (
        pn.detect_anomaly(),
        pytest.raises(AnomalyError, match=r"layer Net/root:Root made an infinity; .* forward pass"),
    ):
        loss.backward()


def test_masks_and_ordinary_training_raise_nothing(cpu):
    layers = nn.TransformerEncoderLayer(8, 2, 8), nn.LSTM(8, 4)
    optimizer = optim.AdamW([each for layer in layers for each in layer.parameters()])
    with pn.detect_anomaly():
        mask = pn.triu(pn.full((3, 3), -math.inf), k=1)
        logits = layers[1](layers[0](pn.randn((3, 8)) + F.softmax(mask + 1, -1).sum(), mask))[0]
        F.cross_entropy(logits, pn.arange(3)).backward()
        optimizer.step()
    assert all(pn.isfinite(each.grad).all() for each in layers[0].parameters())


def test_a_nan_in_the_data_is_told_apart(cpu):
    x = pn.asarray([1.0, math.nan])
    with pn.detect_anomaly():
        assert pn.where(pn.isnan(x), 0, x).tolist() == [1, 0]
        with pytest.raises(AnomalyError, match=r"^exp, called at .* was given a NaN"):
            pn.exp(x)


def test_a_bad_update_leaves_its_target(cpu):
    x = pn.ones(2)
    with pn.detect_anomaly(), pytest.raises(AnomalyError, match=r"an update, called at .* made an infinity"):
        x /= 0
    assert x.tolist() == [1, 1]


def test_it_is_refused_inside_jit(cpu):
    with pytest.raises(pn.PortanetError, match="put the `with` block around the call"):
        pn.jit(pn.detect_anomaly)()
