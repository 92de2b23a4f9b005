"""Plain loops to compare `vmap` and `scan` with."""

import numpy as np
from numpy.testing import assert_allclose

import portanet as pn
from portanet.graph.trees import leaves, map_leaves, with_leaves


def random(*shape):
    """The same numbers in every run, and other ones for each shape."""
    return pn.asarray(np.random.default_rng([len(shape), *shape]).standard_normal(shape, np.float32))


def stacked(trees):
    return with_leaves(trees[0], map(pn.stack, zip(*[leaves(pn.Tensor, each) for each in trees], strict=True)))


def looped(function, xs):
    return stacked([function(x) for x in xs])


def gradients(model, losses):
    model.zero_grad()
    losses.sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_same(found, expected):
    """Two trees have one form, and tensors that agree within float32's rounding."""
    assert _form(found) == _form(expected)
    for ours, theirs in zip(leaves(pn.Tensor, found), leaves(pn.Tensor, expected), strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-5)


def _form(tree):
    return map_leaves(pn.Tensor, lambda x: (x.shape, x.dtype), tree)
