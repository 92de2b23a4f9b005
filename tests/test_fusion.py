"""What shares a kernel, counted in launches, and how results lie in memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet import nn, optim
from portanet.nn import functional as F

long = pytest.mark.long


def launches(function, *arrays):
    """Of a compiled call, whose result must be that of eager ops on `cpu`."""
    compiled, given = pn.jit(function), [pn.asarray(each) for each in arrays]
    with pn.profile() as profile:
        result = compiled(*given)
    with pn.use_engine("cpu"):
        assert_allclose(result.numpy(), function(*map(pn.asarray, arrays)).numpy(), rtol=1e-5, atol=1e-5)
    return len(profile.kernels)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def own_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred / pn.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain


@long
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, gain: gain * x * pn.tanh(pn.log1p(pn.exp(x))), id="own-activation"),
        pytest.param(own_norm, id="own-norm"),
        pytest.param(lambda x, gain: own_norm(x + F.relu(x), gain) + x, id="own-norm-between-maps"),
        pytest.param(lambda x, gain: x / abs(x * gain).max(0), id="down-columns"),
        pytest.param(lambda x, gain: F.softmax(x * gain), id="softmax"),
        pytest.param(lambda x, gain: F.log_softmax(x, 1), id="log-softmax"),
        pytest.param(lambda x, gain: F.layer_norm(x, 50, gain, gain), id="layer-norm"),
        pytest.param(lambda x, gain: F.rms_norm(x, 50, gain), id="rms-norm"),
        pytest.param(lambda x, gain: F.group_norm(x, 2, gain[:6], gain[6:12]), id="group-norm"),
        pytest.param(lambda x, gain: F.cross_entropy(x[0], x[1] ** 2, reduction="none"), id="cross-entropy"),
        pytest.param(lambda x, gain: F.relu((x[0] @ x[1].T).T + gain[:6]), id="through-a-transpose"),
    ],
)
def test_one_kernel(opencl, function):
    assert launches(function, *normal((3, 6, 50), (50,))) == 1


@long
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_an_add_take_two_kernels_at_most(opencl, training):
    layers = {str(pn.asarray(0).device): nn.BatchNorm2d(5), "cpu:0": nn.BatchNorm2d(5).to("cpu")}

    for layer in layers.values():
        layer.train(training)
    assert launches(lambda x, skip: layers[str(x.device)](x) + skip, *normal((4, 5, 6, 7), (4, 5, 6, 7))) <= 2
    assert_allclose(*[layer.running_var.numpy() for layer in layers.values()], rtol=1e-5)


@long
def test_a_mean_cross_entropy_is_its_rows_and_their_mean(opencl):
    assert launches(F.cross_entropy, *normal((64, 10)), np.arange(64) % 10) == 2


def test_cross_entropy_takes_few_kernels_without_row_kernels_too(cpu):
    (logits,), target = normal((64, 10)), np.arange(64) % 10
    assert launches(F.cross_entropy, logits, target) == 5


def order(x):
    return x._value.layout.order


def test_results_lie_as_their_operands_do(cpu, run):
    x = pn.asarray(normal((2, 4, 4, 5))[0]).permute(0, 3, 1, 2)
    results = run(lambda x: [1 + x * pn.ones(4), pn.concat([x, x], axis=1), pn.pad(x, 1), F.max_pool2d(x, 2)])(x)
    assert {order(each) for each in results} == {(0, 2, 3, 1)}
    assert order(run(lambda x: x.sum(0))(x)) == (1, 2, 0)


def test_a_convolution_trains_without_moving_its_weight(cpu, run, compilations):
    layer, x = nn.Conv2d(3, 4, 3), pn.ones((2, 3, 5, 5))
    layer.load_state_dict({name: value.numpy() for name, value in layer.state_dict().items()})
    optimizer = optim.Adam(layer.parameters())

    @run
    def step():
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    step()
    compilations.clear()
    step()
    assert not compilations
    state = optimizer.state[layer.weight]
    assert {order(each) for each in (layer.weight, layer.weight.grad, state["exp_avg"])} == {(2, 3, 1, 0)}


def test_pieces_of_one_tensor_may_have_backward_passes_of_their_own(cpu):
    x = pn.asarray([1.0, 2.0, 3.0], requires_grad=True)
    first, _, last = pn.unstack(x)
    (first * 2).backward()
    (last * 3).backward()
    for piece in pn.split(x, [2, 1]):  # these overlap
        piece.sum().backward()
    assert x.grad.tolist() == [3, 2, 4]
